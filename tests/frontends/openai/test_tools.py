"""Tests tool calls, forced on a model that knows no tools, or chosen by one that does."""

import json
import shutil

import openai
import pytest
import transformers

from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.server import Server, foveal
from tests.frontends.faulty import SLOW
from tests.frontends.openai import scripted
from tests.frontends.openai.sdk import Invoice, connect, refusal
from tests.frontends.wire import PATH, body

BOOK = openai.pydantic_function_tool(Invoice, name="book")
CLOCK = {"type": "function", "function": {"name": "clock"}}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Rain or shine"}}
EARLIER = {"id": "c1", "type": "function", "function": {"name": "clock", "arguments": '{"tz": 1}'}}
TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}<|im_start|>assistant\n"
)


@pytest.fixture(scope="module")
def native(tiny_llm, tmp_path_factory):
    folder = shutil.copytree(tiny_llm, tmp_path_factory.mktemp("tools") / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["<tool_call>", "</tool_call>"])  # Each is one token, as in Qwen.
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    with Server(foveal(scripted.__name__), {"model": folder, "served_model_name": "tiny"}) as it:
        it.wait_until_ready().tokenizer = tokenizer
        yield it


def named(name):
    return {"type": "function", "function": {"name": name}}


def ask(server, seed, **options):
    """Return the text, the calls and the finish reason, which are the same whole and streamed."""
    options = {"model": "tiny", "messages": user("Hi"), "seed": seed, "max_tokens": 300} | options
    with connect(server) as client:
        [whole] = client.chat.completions.create(**options).choices
        chunks = [c.choices[0] for c in client.chat.completions.create(**options, stream=True)]
    calls = [(c.function.name, c.function.arguments) for c in whole.message.tool_calls or ()]
    streamed = []
    ids = set()
    for piece in (piece for chunk in chunks for piece in chunk.delta.tool_calls or ()):
        if piece.id:
            ids.add(piece.id)
            streamed.append((piece.function.name, ""))
        name, arguments = streamed[piece.index]
        streamed[piece.index] = (name, arguments + piece.function.arguments)
    assert (streamed, len(ids)) == (calls, len(calls))
    assert "".join(chunk.delta.content or "" for chunk in chunks) == (whole.message.content or "")
    assert chunks[-1].finish_reason == whole.finish_reason
    return whole.message.content, calls, whole.finish_reason


def prompt(server, tokenizer, **fields):
    return tokenizer.decode(server.http.post("/tokenize", json=fields).json()["tokens"])


def test_a_named_tool_is_called_once_with_arguments_that_fit(server):
    text, [(name, arguments)], reason = ask(
        server, 1, tools=[CLOCK, BOOK], tool_choice=named("book")
    )
    assert (text, name, reason) == (None, "book", "tool_calls")
    Invoice.model_validate_json(arguments)


def test_required_lets_the_model_pick(server):
    options = {"tools": [CLOCK, WEATHER], "tool_choice": "required"}
    for name in ("clock", "weather"):
        # This favours the name's first letter, and bans the end token.
        bias = {str(ord(name[0]) - 33): 100, "258": -100}
        assert ask(server, 1, logit_bias=bias, **options) == (None, [(name, "{}")], "tool_calls")


def test_arguments_arrive_in_pieces_that_the_clients_helper_joins(server):
    options = {"model": "tiny", "seed": SLOW, "tools": [BOOK], "tool_choice": named("book")}
    with connect(server) as client:
        with client.chat.completions.stream(messages=user("Hi"), **options) as stream:
            pieces = [e for e in stream if e.type == "tool_calls.function.arguments.delta"]
            [call] = stream.get_final_completion().choices[0].message.tool_calls
    assert len(pieces) > 1
    assert isinstance(call.function.parsed_arguments, Invoice)


@pytest.mark.parametrize(("max_tokens", "calls"), [(5, []), (24, []), (46, [("book", '{"se')])])
def test_a_call_that_is_cut_off_says_so(server, max_tokens, calls):
    text, *rest = ask(server, 1, tools=[BOOK], tool_choice="required", max_tokens=max_tokens)
    assert not text
    assert rest == [calls, "length"]


def test_the_end_of_a_call_never_leaks_into_its_arguments(server):
    length = len(scripted.call("clock", "{}")) - 3
    reply = ask(server, 1, tools=[CLOCK], tool_choice="required", max_tokens=length)
    assert reply == (None, [("clock", "{}")], "length")


def test_a_template_without_tools_is_shown_them_and_the_earlier_calls(server, tiny_vlm):
    image = image_part(data_uri(draw_image(1, 64, 48)))
    messages = [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [EARLIER]},
        {
            "role": "tool",
            "tool_call_id": "c1",
            "content": [{"type": "text", "text": "Noon"}, image],
        },
    ]
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_vlm)
    text = prompt(server, tokenizer, messages=messages, tools=[WEATHER], tool_choice="required")
    for shown in ("When?", "Rain or shine", 'called clock with {"tz": 1}', "Noon<fake"):
        assert shown in text
    text = prompt(server, tokenizer, messages=messages, tools=[WEATHER], tool_choice="none")
    assert "Rain or shine" not in text
    assert "user: The result of clock" in text

    image["image_url"]["url"] = "data:,"
    assert refusal(server, PATH, body(messages=messages)) == "messages[2].content[1]"


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": None}, "tool_choice"),  # This template cannot do auto.
        ({"tool_choice": "always"}, "tool_choice"),
        ({"tool_choice": named("other")}, "tool_choice"),
        ({"tools": []}, "tool_choice"),
        ({"tools": [CLOCK, CLOCK]}, "tools"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools[0].type"),
        ({"tools": [named('a"b')]}, "tools[0].function.name"),
        ({"tools": [{**CLOCK, "function": {"name": "a", "parameters": {"type": 1}}}]}, "tools"),
        ({"grammar": "start: /a/"}, "grammar"),
        (
            {"messages": [{"role": "assistant", "tool_calls": [{}]}]},
            "messages[0].tool_calls[0].function",
        ),
    ],
)
def test_a_mistake_is_named(server, fields, param):
    fields = {"tools": [CLOCK], "tool_choice": "required"} | fields
    assert refusal(server, PATH, body(**fields)) == param


def test_only_strict_refuses_a_keyword_that_cannot_be_enforced(server):
    days = {"type": "array", "uniqueItems": True}
    function = {"name": "f", "parameters": {"properties": {"days": days}}}
    fields = body(tools=[{"type": "function", "function": function}], tool_choice="required")
    assert server.http.post(PATH, json=fields).status_code == 200
    function["strict"] = True
    place = "tools[0].function.parameters.properties.days.uniqueItems"
    assert refusal(server, PATH, fields) == place
    flat = {"input": "Hi", "tools": [{"type": "function", **function}], "tool_choice": "required"}
    assert refusal(server, "/v1/responses", flat) == place.replace(".function", "")


def test_the_older_functions_get_the_older_reply(server):
    options = {"model": "tiny", "messages": user("Hi"), "seed": 1, "max_tokens": 300}
    options |= {"functions": [BOOK["function"]], "function_call": {"name": "book"}}
    with connect(server) as client:
        [whole] = client.chat.completions.create(**options).choices
        chunks = [c.choices[0] for c in client.chat.completions.create(**options, stream=True)]
    call = whole.message.function_call
    assert (call.name, whole.message.tool_calls) == ("book", None)
    assert whole.finish_reason == chunks[-1].finish_reason == "function_call"
    Invoice.model_validate_json(call.arguments)
    pieces = [chunk.delta.function_call for chunk in chunks if chunk.delta.function_call]
    assert "".join(piece.arguments for piece in pieces) == call.arguments


def test_auto_leaves_the_choice_to_the_model(native):
    tools = [WEATHER, CLOCK]
    assert ask(native, scripted.TALK, tools=tools) == (scripted.SCRIPTS[scripted.TALK], [], "stop")
    calls = [("weather", scripted.TRICKY), ("clock", "{}")]
    assert ask(native, scripted.TWO_CALLS, tools=tools) == ("Let me look.", calls, "tool_calls")
    assert ask(native, scripted.TWO_CALLS, tools=tools, parallel_tool_calls=False)[1] == calls[:1]
    assert ask(native, scripted.ONE_CALL, tools=tools) == (None, calls[1:], "tool_calls")


def test_auto_can_call_only_what_is_allowed(native):
    only = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [named("book")]}}
    for seed, choice in ((scripted.UNKNOWN_TOOL, "auto"), (scripted.ONE_CALL, only)):
        tools = [BOOK] if choice == "auto" else [BOOK, CLOCK]
        _, [(name, arguments)], _ = ask(native, seed, tools=tools, tool_choice=choice)
        assert name == "book"
        Invoice.model_validate_json(arguments)  # The tool is strict.


def test_auto_with_a_response_format_gives_one_or_the_other(native):
    schema = {"name": "invoice", "schema": Invoice.model_json_schema()}
    options = {"tools": [CLOCK], "response_format": {"type": "json_schema", "json_schema": schema}}
    assert ask(native, scripted.INVOICE, **options)[0] == scripted.SCRIPTS[scripted.INVOICE]
    assert ask(native, scripted.ONE_CALL, **options)[1] == [("clock", "{}")]
    assert ask(native, scripted.TALK, **options, max_tokens=1)[0] in ("{", "<", "<tool_call>")


def test_a_template_with_tools_gets_them_as_they_were_sent(native):
    messages = [
        {"role": "assistant", "content": None, "tool_calls": [EARLIER]},
        {"role": "tool", "tool_call_id": "c1", "content": "Noon"},
    ]
    text = prompt(native, native.tokenizer, messages=messages, tools=[WEATHER])
    assert text.startswith(json.dumps(WEATHER))
    assert '"arguments": {"tz": 1}}</tool_call><|im_end|><|im_start|>tool\nNoon<' in text


def test_calls_are_items_of_a_response(native):
    tools = [{"type": "function", "name": name} for name in ("weather", "clock")]
    options = {"model": "tiny", "tools": tools, "extra_body": {"seed": scripted.TWO_CALLS}}
    with connect(native) as client:
        whole = client.responses.create(input="Hi", **options)
        with client.responses.stream(input="Hi", **options) as stream:
            events = list(stream)
            streamed = stream.get_final_response()
        results = [
            {"type": "function_call_output", "call_id": item.call_id, "output": "Fine"}
            for item in whole.output[1:]
        ]
        following = client.responses.create(input=[*user("Hi"), *whole.output, *results], **options)
    calls = [("weather", scripted.TRICKY), ("clock", "{}")]
    for response in (whole, streamed):
        assert response.output_text == "Let me look."
        assert [(item.name, item.arguments) for item in response.output[1:]] == calls
    joined = {e.output_index: e.snapshot for e in events if e.type.endswith("arguments.delta")}
    assert joined == {1: scripted.TRICKY, 2: "{}"}

    earlier = [{"function": {"name": name, "arguments": arguments}} for name, arguments in calls]
    messages = [
        *user("Hi"),
        {"role": "assistant", "content": "Let me look.", "tool_calls": earlier},
    ]
    messages += [{"role": "tool", "content": "Fine"}] * 2
    as_chat = {"messages": messages, "tools": [named("weather"), named("clock")]}
    assert (
        following.usage.input_tokens == native.http.post("/tokenize", json=as_chat).json()["count"]
    )


def test_a_failure_midway_ends_the_stream_with_an_error(native):
    options = {"model": "tiny", "stream": True, "extra_body": {"seed": scripted.BREAKS}}
    with connect(native) as client:
        *_, last = client.responses.create(input="Hi", **options)
        assert (last.type, last.response.error.code) == ("response.failed", "server_error")
        chunks = client.chat.completions.create(messages=user("Hi"), n=2, **options)
        with pytest.raises(openai.APIError, match=last.response.error.message):
            list(chunks)
    native.wait_until_idle()
