"""Tests `/v1/messages` through Anthropic's own client."""

import base64
import json

import anthropic
import httpx2
import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from tests.frontends.faulty import SLOW
from tests.frontends.openai import scripted
from tests.frontends.openai.sdk import Invoice
from tests.frontends.openai.test_thinking import THOUGHT, ZOOM
from tests.frontends.wire import PATH, Http1, body
from tests.media.documents import drawing, pdf
from tests.test_readme import block

TOOL = {"name": "zoom", "input_schema": ZOOM["parameters"]}
ON = {"type": "adaptive"}
PLAIN = {"temperature": 0, "ignore_eos": True}


@pytest.fixture
def thinker(starting_qwen):
    return starting_qwen.wait_until_ready()


def connect(server, **keys):
    return anthropic.Anthropic(
        base_url=server.url,
        max_retries=0,
        timeout=120,
        http_client=httpx2.Client(trust_env=False),
        _strict_response_validation=True,
        **(keys or {"api_key": "sesame"}),
    )


def ask(server, extra, **options):
    """Return the message, which must be the same whole and streamed."""
    options = {"model": "tiny", "messages": user("Hi"), "max_tokens": 300} | options
    options["extra_body"] = extra if isinstance(extra, dict) else {"seed": extra}
    with connect(server) as client:
        whole = client.messages.create(**options)
        with client.messages.stream(**options) as stream:
            streamed = stream.get_final_message()

    def gist(message):
        usage = message.usage
        blocks = [part.model_dump(exclude={"id", "parsed_output"}) for part in message.content]
        prompt = usage.input_tokens + usage.cache_read_input_tokens
        return blocks, message.stop_reason, message.stop_sequence, prompt, usage.output_tokens

    assert gist(whole) == gist(streamed)
    return whole


def said(message):
    """Return the content of each block, and the stop reason."""
    fields = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(part, fields[part.type]) for part in message.content], message.stop_reason


def count(server, **options):
    with connect(server) as client:
        return client.messages.count_tokens(model="tiny", **options).input_tokens


def text(words):
    return {"type": "text", "text": words}


def encoded(kind, data, media_type, **more):
    source = {"type": "base64", "media_type": media_type, "data": data}
    return {"type": kind, "source": source, **more}


def test_images_and_documents_get_the_answer_that_a_chat_gets(server):
    url = data_uri(draw_image(3))
    pages = base64.b64encode(pdf(drawing(1), drawing(2))).decode()
    notes = {"type": "text", "media_type": "text/plain", "data": "Notes"}
    blocks = [
        encoded("image", url.partition(",")[2], "image/png", cache_control={"type": "ephemeral"}),
        encoded("document", pages, "application/pdf", title="Plan", detail="low"),
        {"type": "document", "source": notes, "citations": {"enabled": False}},
        {"type": "image", "source": {"type": "url", "url": url}, "detail": "low"},
    ]
    system = [text("x-anthropic-billing-header: cch=1"), text("Be brief."), text("Be kind.")]
    asked = {"system": system, "messages": [*user(*blocks), *user("What?")]}
    parts = [
        image_part(url, "high"),
        text("Plan\n"),
        {"type": "file", "file": {"file_data": pages, "detail": "low"}},
        text("Notes\n\n"),
        image_part(url, "low"),
        text("What?"),
    ]
    chat = [{"role": "system", "content": "Be brief.\n\nBe kind."}, *user(*parts)]
    expected = server.http.post(PATH, json=body(messages=chat)).json()
    reply = ask(server, PLAIN, max_tokens=8, thinking=ON, **asked)
    assert said(reply) == ([expected["choices"][0]["message"]["content"]], "max_tokens")
    usage = reply.usage
    total = expected["usage"]["prompt_tokens"]
    assert usage.input_tokens <= 16 and usage.input_tokens + usage.cache_read_input_tokens == total
    assert count(server, **asked) == total


def test_the_reply_goes_on_from_an_assistants_last_turn(server):
    begun = [*user("Hi"), {"role": "assistant", "content": "It is"}]
    chat = body(messages=begun, continue_final_message=True, add_generation_prompt=False)
    expected = server.http.post(PATH, json=chat).json()["choices"][0]["message"]["content"]
    assert said(ask(server, PLAIN, messages=begun, max_tokens=8))[0] == [expected]


def test_max_tokens_may_pass_the_context_but_only_a_count_may_start_past_it(server):
    spare = 4096 - count(server, messages=user(""))
    reply = ask(server, PLAIN, messages=user("a" * (spare - 3)), max_tokens=32000)
    assert (reply.stop_reason, reply.usage.output_tokens) == ("model_context_window_exceeded", 3)
    assert count(server, messages=user("a" * (spare + 5))) == 4101
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long"):
        ask(server, PLAIN, messages=user("a" * spare))


def test_either_header_holds_the_key_and_errors_have_anthropics_shape(server):
    with connect(server, auth_token="sesame") as client:
        assert client.messages.count_tokens(model="tiny", messages=user("Hi")).input_tokens
    both = {"authorization": "Bearer other", "x-api-key": "sesame"}
    assert server.http.post("/v1/messages", json=body(), headers=both).status_code == 200
    for key, model, kind in (("other", "tiny", "authentication"), ("sesame", "x", "not_found")):
        with connect(server, api_key=key) as client, pytest.raises(anthropic.APIError) as caught:
            client.beta.messages.create(model=model, messages=user("Hi"), max_tokens=1)
        assert caught.value.body["type"] == "error"
        assert caught.value.body["error"]["type"] == f"{kind}_error"


def test_the_manuals_example(server, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "*")
    draw_image(0).save("photo.jpg")
    code = block("docs/anthropic.md", "python", "import").replace("unused", "sesame")
    # Left to chance, the tiny model now and then ends before its first word.
    code = code.replace("max_tokens=64", f"max_tokens=64, extra_body={PLAIN}")
    names = {}
    exec(code.replace(":8000", f":{server.port}"), names)
    (reply,) = names["stream"].get_final_message().content
    assert capsys.readouterr().out == reply.text != ""


def test_hanging_up_ends_the_request(server):
    request = body(max_tokens=3000, seed=SLOW, stream=True)
    before = server.metrics().get('requests_total{outcome="abort"}', 0)
    with Http1(server, request, "/v1/messages") as connection:
        assert connection.upload().status() == 200
    server.wait_until_idle()
    assert server.metrics()['requests_total{outcome="abort"}'] == before + 1


BROKEN = encoded("image", "AAAA", "image/png")
RESULT = {"type": "tool_result", "tool_use_id": "a", "content": [text("A"), BROKEN]}
STORED = {"type": "image", "source": {"type": "file"}}
UNIQUE = {"type": "array", "uniqueItems": True}
NO_SUCH_TOOL = {"type": "tool_reference", "name": "nope"}
WEB_SEARCH = {"type": "web_search_20250305", "name": "web"}
STRICT = {"name": "a", "strict": True, "input_schema": {"properties": {"a": UNIQUE}}}


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"system": "Hi", "messages": user(text("A"), BROKEN)}, "messages[0].content[1]: "),
        ({"messages": user(text("A"), RESULT)}, "messages[0].content[1].content[1]: "),
        (
            {"messages": user(STORED)},
            "messages[0].content[0].source.file_id: this field is required",
        ),
        (
            {"messages": user(BROKEN | {"citations": {"enabled": True}})},
            "messages[0].content[0].citations: ",
        ),
        ({"messages": user({"type": "tool_use"})}, "messages[0].content[0]: a block of type"),
        ({"messages": []}, "messages: "),
        ({"system": [BROKEN]}, "system[0]"),
        ({"max_tokens": -1}, "max_tokens: "),
        ({"stop_sequences": ["a" * 300]}, "stop_sequences"),
        ({"guided_choice": ["a"]}, "guided_choice: "),
        ({"tools": [{"type": "function", "function": {"name": "a"}}]}, "tools[0].type: "),
        (
            {"messages": user({"type": "tool_addition", "tool": NO_SUCH_TOOL})},
            "messages[0].content[0].tool: no tool is named",
        ),
        ({"n": 2}, "n: this parameter"),
        ({"temprature": 1, "temperature": None}, "temprature: this field is not supported; did"),
        ({"tools": [WEB_SEARCH], "tool_choice": {"type": "any"}}, "tool_choice: "),
        ({"tools": [TOOL | {"name": "a b"}]}, "tools[0].name: "),
        ({"tools": [STRICT], "tool_choice": {"type": "any"}}, "tools[0].input_schema.properties"),
        ({"tools": [TOOL], "tool_choice": {"type": "tool"}}, "tool_choice: "),
    ],
)
def test_a_mistake_is_named_as_it_was_sent(server, fields, start):
    reply = server.http.post("/v1/messages", json=body(**fields))
    assert (reply.status_code, reply.json()["error"]["type"]) == (400, "invalid_request_error")
    assert reply.json()["error"]["message"].startswith(start)


def test_a_model_thinks_only_on_request(thinker):
    assert said(ask(thinker, scripted.TALK)) == ([scripted.SCRIPTS[scripted.TALK]], "end_turn")
    reply = ask(thinker, scripted.THINKS, thinking=ON, output_config={"effort": "high"})
    assert said(reply) == ([THOUGHT, "Red. Or so."], "end_turn")
    assert reply.usage.output_tokens_details.thinking_tokens == len(THOUGHT) + 1
    short = {"type": "enabled", "budget_tokens": 5}
    reply = ask(thinker, scripted.THINKS, thinking=short, max_tokens=11)
    assert said(reply) == (["Is it", "{red}"], "max_tokens")


def test_a_stop_sequence_is_named_and_an_empty_reply_has_a_text(thinker):
    reply = ask(thinker, scripted.TALK, stop_sequences=["none", "It"])
    assert (said(reply), reply.stop_sequence) == (([""], "stop_sequence"), "It")


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_calls_and_their_thought_go_back_to_the_model(thinker, display):
    options = {"tools": [TOOL], "thinking": ON | {"display": display}}
    reply = ask(thinker, scripted.XML_CALLS, **options)
    shown = THOUGHT if display == "summarized" else ""
    inputs = [{"on": "5", "by": 5}, {"by": 2}]
    assert said(reply) == ([shown, "Zooming.", *inputs], "tool_use")
    ids = [call.id for call in reply.content[2:]]
    results = [{"type": "tool_result", "tool_use_id": id_, "content": "No"} for id_ in ids]
    results[1]["is_error"] = True
    turns = [*user("Hi"), {"role": "assistant", "content": reply.content}, *user(*results)]
    calls = [{"function": {"name": "zoom", "arguments": json.dumps(value)}} for value in inputs]
    chat = [
        *user("Hi"),
        {"role": "assistant", "content": "Zooming.", "reasoning": THOUGHT, "tool_calls": calls},
        *({"role": "tool", "content": result} for result in ("No", [text("Error: "), text("No")])),
    ]
    chat = {"messages": chat, "tools": [{"type": "function", "function": ZOOM}]}
    expected = thinker.http.post("/tokenize", json=chat).json()["count"]
    assert count(thinker, messages=turns, **options) == expected


def test_the_choice_of_tool_is_followed(thinker):
    def after_thought(choice, **options):
        options |= {"tools": [TOOL], "tool_choice": choice, "thinking": ON}
        blocks, reason = said(ask(thinker, scripted.XML_CALLS, **options))
        return blocks[1:], reason

    one = {"type": "auto", "disable_parallel_tool_use": True}
    assert after_thought(one) == (["Zooming.", {"on": "5", "by": 5}], "tool_use")
    assert after_thought({"type": "none"})[1] == "end_turn"
    assert after_thought({"type": "auto"}, max_tokens=50) == (["Zooming.", {}], "max_tokens")


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "book"}])
def test_any_model_can_be_made_to_call(server, choice):
    tool = {"name": "book", "input_schema": Invoice.model_json_schema()}
    [arguments], reason = said(ask(server, {"temperature": 0}, tools=[tool], tool_choice=choice))
    assert Invoice.model_validate(arguments) and reason == "tool_use"


def test_the_client_parses_a_structured_reply(thinker):
    with connect(thinker) as client:
        options = {
            "model": "tiny",
            "messages": user("Hi"),
            "extra_body": {"seed": scripted.INVOICE},
        }
        reply = client.messages.parse(max_tokens=99, output_format=Invoice, **options)
    assert reply.parsed_output == Invoice(seller="<tool_", currency="EUR", total=5)
    form = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    assert said(ask(thinker, scripted.TALK, output_config={"format": form}))[0] == ['"yes"']


def test_a_failure_midway_is_an_error_event(thinker):
    options = {"model": "tiny", "messages": user("Hi"), "extra_body": {"seed": scripted.BREAKS}}
    with connect(thinker) as client, pytest.raises(anthropic.APIStatusError) as caught:
        list(client.messages.create(max_tokens=9, stream=True, **options))
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (200, "api_error")
