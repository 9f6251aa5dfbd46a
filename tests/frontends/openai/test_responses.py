"""Tests `/v1/responses`. Its tool calls are tested with the other tools."""

import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from tests.frontends.openai.sdk import Invoice, connect, refusal
from tests.frontends.wire import PATH, body

URL = data_uri(draw_image(41, 128, 96))
IMAGE = {"type": "input_image", "image_url": URL, "detail": "low"}
QUESTION = user(IMAGE, {"type": "input_text", "text": "What?"})
OPTIONS = {"model": "tiny", "temperature": 0}


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def test_a_response_is_the_reply_to_the_same_chat(client, server):
    options = {"instructions": "Be brief.", "max_output_tokens": 8, "metadata": {"a": "b"}}
    options |= OPTIONS | {"extra_body": {"ignore_eos": True}}
    first = client.responses.create(input=QUESTION, **options)
    second = client.responses.create(input=[*QUESTION, *first.output, *user("Why?")], **options)
    messages = [{"role": "system", "content": "Be brief."}, *user(image_part(URL), "What?")]
    for response in (first, second):
        chat = server.http.post(PATH, json=body(messages=messages)).json()
        assert response.output_text == chat["choices"][0]["message"]["content"] != ""
        assert response.usage.total_tokens == chat["usage"]["total_tokens"]
        messages += [chat["choices"][0]["message"], *user("Why?")]
    assert (first.status, first.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert first.metadata == {"a": "b"}
    assert second.usage.input_tokens_details.cached_tokens > 0


def test_the_events_of_a_stream(client):
    options = {"input": QUESTION, "extra_body": {"regex": "[a-z]{12}"}, **OPTIONS}
    events = list(client.responses.create(stream=True, **options))
    assert list(dict.fromkeys(event.type.removeprefix("response.") for event in events)) == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    text = "".join(event.delta for event in events if event.type.endswith("delta"))
    assert text == events[-1].response.output_text == client.responses.create(**options).output_text
    assert len(text) == events[-1].response.usage.output_tokens == 12


def test_log_probabilities_are_those_of_the_same_chat(client, server):
    options = {"input": "Hi", "max_output_tokens": 8, "extra_body": {"ignore_eos": True}, **OPTIONS}
    options |= {"include": ["message.output_text.logprobs"], "top_logprobs": 2}
    chat = body(messages=user("Hi"), logprobs=True, top_logprobs=2)
    expected = server.http.post(PATH, json=chat).json()["choices"][0]["logprobs"]["content"]
    whole = client.responses.create(**options).output[0].content[0].logprobs
    events = client.responses.create(stream=True, **options)
    streamed = [t for event in events if event.type.endswith("delta") for t in event.logprobs]
    for got in (whole, streamed):
        assert [t.token for t in got] == [t["token"] for t in expected]
        assert [t.logprob for t in got] == pytest.approx([t["logprob"] for t in expected], abs=1e-4)
        assert {len(t.top_logprobs) for t in got} == {2}


def test_a_response_fits_its_schema(client):
    with client.responses.stream(input="Hi", text_format=Invoice, **OPTIONS) as stream:
        assert isinstance(stream.get_final_response().output_parsed, Invoice)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": []}, "input"),
        ({"input": [{"type": "item_reference"}]}, "input[0].id"),
        ({"input": [{"role": "king", "content": "Hi"}]}, "input[0].role"),
        ({"input": user("Hi", {"type": "input_image"})}, "input[0].content[1]"),
        (
            {"instructions": "Hi", "input": user("Hi", {**IMAGE, "image_url": "data:,"})},
            "input[0].content[1]",
        ),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"truncation": "middle"}, "truncation"),
        ({"n": 2}, "n"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"max_output_tokens": 5000}, "max_output_tokens"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": 1}}}}, "text.format"),
        ({"tools": [{"type": "functon", "name": "f", "parameters": {}}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].name"),
    ],
)
def test_a_mistake_is_named_as_the_caller_wrote_it(server, fields, param):
    assert refusal(server, "/v1/responses", {"input": "Hi", **fields}) == param
