"""Tests models that think, over HTTP and behind the gateway."""

import pytest

from bench.harness.inputs import user
from tests.engine.templates import GEMMA
from tests.frontends.openai import scripted
from tests.frontends.openai.scripted_server import scripted_server
from tests.frontends.openai.sdk import Invoice, connect, refusal
from tests.frontends.openai.test_tools import ask, prompt
from tests.frontends.peers import Gateway
from tests.frontends.wire import PATH

THOUGHT = "Is it {red}? Yes."
ZOOM = {
    "name": "zoom",
    "parameters": {"properties": {"by": {"type": "integer"}, "on": {"type": "string"}}},
}
TOOLS = [{"type": "function", "function": ZOOM}]
CALLED = [("zoom", '{"on": "5", "by": 5}')]
FORMAT = {
    "type": "json_schema",
    "json_schema": {
        "name": "a",
        "schema": Invoice.model_json_schema() | {"additionalProperties": False},
    },
}


@pytest.fixture(scope="module")
def starting(starting_qwen, tmp_path_factory):
    """Start the Qwen and the Gemma server at the same time."""
    marks = ["<|think|>", "<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>']
    with scripted_server(tmp_path_factory.mktemp("gemma"), GEMMA, marks, special=True) as gemma:
        # Other files share this server, and one of them makes a request fail.
        before = len(starting_qwen.log())
        yield starting_qwen, gemma
        assert "Traceback" not in starting_qwen.log()[before:] + gemma.log()


@pytest.fixture
def qwen(starting):
    return starting[0].wait_until_ready()


@pytest.fixture
def gemma(starting):
    return starting[1].wait_until_ready()


def chat(server, seed=scripted.THINKS, **fields):
    """Return the reasoning, the answer and the usage, which are the same whole and streamed."""
    options = {"model": "tiny", "messages": user("Hi"), "seed": seed, "extra_body": fields}
    with connect(server) as client:
        whole = client.chat.completions.create(**options)
        usage = {"include_usage": True}
        *chunks, last = client.chat.completions.create(**options, stream=True, stream_options=usage)
    message = whole.choices[0].message
    deltas = [chunk.choices[0].delta for chunk in chunks]
    for name in ("content", "reasoning", "reasoning_content"):
        joined = "".join(getattr(delta, name, None) or "" for delta in deltas)
        assert joined == (getattr(message, name, None) or "")
    thought = message.reasoning  # The field is there also without a thought.
    assert thought == getattr(message, "reasoning_content", None)
    assert whole.usage.completion_tokens_details == last.usage.completion_tokens_details
    return thought, message.content, whole.usage.completion_tokens_details.reasoning_tokens


def test_a_thought_has_fields_of_its_own(qwen, gemma):
    assert chat(qwen) == (THOUGHT, "Red. Or so.", len(THOUGHT) + 1)
    assert chat(qwen, stop=".") == (THOUGHT, "Red", len(THOUGHT) + 1)
    assert chat(qwen, max_tokens=5) == ("Is it", "", 5)
    assert chat(qwen, include_reasoning=False) == (None, "Red. Or so.", len(THOUGHT) + 1)
    assert chat(gemma, scripted.CHANNEL, reasoning_effort="low") == (THOUGHT, "Red.", len(THOUGHT))


def test_the_budget_closes_the_thought(qwen):
    thought, text, count = chat(qwen, thinking_token_budget=5, max_tokens=11)
    assert (thought, text, count) == ("Is it", "{red}", 5)


@pytest.mark.parametrize(
    "off",
    [
        {"reasoning_effort": "none"},
        {"reasoning": {"effort": "none"}},
        {"reasoning": {"enabled": False}},
        {"chat_template_kwargs": {"enable_thinking": False}},
    ],
)
def test_thinking_can_be_turned_off(qwen, off):
    assert prompt(qwen, qwen.tokenizer, messages=user("Hi"), **off).endswith("</think>\n\n")
    assert chat(qwen, scripted.TALK, **off) == (None, scripted.SCRIPTS[scripted.TALK], 0)


def test_a_wrong_effort_is_named_as_it_was_sent(qwen):
    fields = {"messages": user("Hi"), "reasoning_effort": "huge"}
    assert refusal(qwen, PATH, fields) == "reasoning_effort"
    fields = {"input": "Hi", "reasoning": {"effort": "huge"}}
    assert refusal(qwen, "/v1/responses", fields) == "reasoning.effort"


def test_a_schema_starts_after_the_thought(qwen, gemma):
    for server, seed in ((qwen, scripted.THINKS), (gemma, scripted.CHANNEL)):
        thought, text, _ = chat(server, seed, response_format=FORMAT)
        assert thought == THOUGHT
        Invoice.model_validate_json(text)


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_calls_follow_the_thought_in_the_models_own_format(qwen, gemma, choice):
    for server, seed in ((qwen, scripted.XML_CALL), (gemma, scripted.GEMMA_CALL)):
        assert ask(server, seed, tools=TOOLS, tool_choice=choice) == (None, CALLED, "tool_calls")
        assert chat(server, seed, tools=TOOLS, tool_choice=choice)[0] == THOUGHT


def test_a_mention_of_the_tag_makes_no_call(qwen):
    said = ask(qwen, scripted.MENTIONS, tools=TOOLS)
    assert said == ("Calls start with `<tool_call>`.", [], "stop")


@pytest.mark.parametrize("choice", ["auto", "required"])
def test_a_call_may_end_a_thought_that_was_left_open(qwen, choice):
    said = ask(qwen, scripted.CALL_IN_THOUGHT, tools=TOOLS, tool_choice=choice)
    assert said == (None, CALLED, "tool_calls")


def test_a_completion_is_all_text(qwen):
    fields = {"prompt": "<think>\n", "seed": scripted.THINKS, "max_tokens": 99}
    for more, text in (({}, scripted.SCRIPTS[scripted.THINKS]), ({"stop": "?"}, "Is it {red}")):
        reply = qwen.http.post("/v1/completions", json=fields | more).json()
        assert reply["choices"][0]["text"] == text


def test_a_thought_is_an_item_of_a_response_and_goes_back_to_the_model(qwen):
    options = {
        "model": "tiny",
        "tools": [{"type": "function", **ZOOM}],
        "reasoning": {"effort": "high"},
    }
    with connect(qwen) as client:
        for seed, kind in ((scripted.THINKS, "message"), (scripted.XML_CALL, "function_call")):
            options["extra_body"] = {"seed": seed}
            whole = client.responses.create(input="Hi", **options)
            with client.responses.stream(input="Hi", **options) as stream:
                deltas = [e.delta for e in stream if e.type == "response.reasoning_text.delta"]
                streamed = stream.get_final_response()
            for response in (whole, streamed):
                assert [item.type for item in response.output] == ["reasoning", kind]
                assert response.output[0].content[0].text == "".join(deltas) == THOUGHT
                assert response.usage.output_tokens_details.reasoning_tokens == len(THOUGHT) + 1
            counts = [
                client.responses.create(input=[*user("Hi"), *items], **options).usage.input_tokens
                for items in (whole.output, whole.output[1:])
            ]
            assert counts[0] - counts[1] == len(THOUGHT) + 2
        cut = client.responses.create(input="Hi", max_output_tokens=5, **options)
    assert [(item.type, item.status) for item in cut.output] == [("reasoning", "incomplete")]


def test_behind_the_gateway_schemas_and_calls_start_after_the_thought(qwen):
    flags = ("--reasoning-parser", "qwen3", "--tool-call-parser", "qwen_xml")
    with Gateway([f"grpc://{qwen.address}"], *flags) as gateway:
        gateway.wait_until_ready()

        def answer(**fields):
            fields |= {"model": "tiny", "messages": user("Hi"), "max_tokens": 200}
            message = gateway.http.post(PATH, json=fields).json()["choices"][0]["message"]
            assert message["reasoning_content"].strip() == THOUGHT
            return message

        Invoice.model_validate_json(answer(seed=scripted.THINKS, response_format=FORMAT)["content"])
        for choice in ("auto", "required"):
            [call] = answer(seed=scripted.XML_CALL, tools=TOOLS, tool_choice=choice)["tool_calls"]
            assert call["function"]["name"] == "zoom"
