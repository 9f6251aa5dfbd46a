"""Tests the official client against a real hypercorn process."""

import json

import openai
import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user, video_uri
from tests.engine.oracle import oracle
from tests.frontends.faulty import SLOW
from tests.frontends.openai.sdk import Invoice, connect, refusal
from tests.frontends.wire import PATH, Http1, body
from tests.media.samples import encode

IMAGE = draw_image(1, 128, 96)
URL = data_uri(IMAGE, "PNG")


@pytest.fixture
def client(server):
    with connect(server) as client:
        yield client


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}


def ask(client, messages, extra=None, **options):
    options = {"model": "tiny", "max_tokens": 24, "temperature": 0} | options
    extra = {"ignore_eos": True} | (extra or {})
    return client.chat.completions.create(messages=messages, extra_body=extra, **options)


@pytest.mark.parametrize("detail", ["low", "high", "auto"])
def test_a_question_about_an_image(client, tiny_vlm, detail):
    chat = user({"type": "image", "image": IMAGE}, "What?")
    prompt, tokens, values = oracle(tiny_vlm).greedy(chat, 24, do_image_splitting=detail != "low")
    reply = ask(client, user(image_part(URL, detail), "What?"), logprobs=True, top_logprobs=3)
    [choice] = reply.choices
    assert choice.message.content == oracle(tiny_vlm).tokenizer.decode(
        tokens, skip_special_tokens=True
    )
    assert (choice.message.role, choice.finish_reason, reply.model) == (
        "assistant",
        "length",
        "tiny",
    )
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(prompt), len(prompt) + 24)
    assert [token.logprob for token in choice.logprobs.content] == pytest.approx(values, abs=1e-3)
    for token in choice.logprobs.content:
        assert len(token.top_logprobs) == 3
        assert token.top_logprobs[0].bytes == token.bytes


def test_a_stream_gives_the_same_text_and_reports_reuse(client):
    chat = user(image_part(URL), "A question for the stream?")
    options = {"temperature": 1, "seed": 5, "logprobs": True, "extra": {"top_k": 50, "min_p": 0.01}}
    whole = ask(client, chat, **options)
    *chunks, last = ask(
        client, chat, stream=True, stream_options={"include_usage": True}, **options
    )
    choices = [chunk.choices[0] for chunk in chunks]
    assert "".join(choice.delta.content for choice in choices) == whole.choices[0].message.content
    assert [t for c in choices for t in c.logprobs.content] == whole.choices[0].logprobs.content
    assert [choice.finish_reason for choice in choices if choice.finish_reason] == ["length"]
    assert choices[0].delta.role == "assistant"
    assert (last.choices, last.usage.completion_tokens) == ([], 24)
    assert last.usage.prompt_tokens_details.cached_tokens == 48


def test_a_stop_string_never_leaks(client):
    options = {"logit_bias": {"64": 100, "65": 100}, "frequency_penalty": 2}  # These are a and b.
    text = ask(client, user("Hi"), **options).choices[0].message.content
    chunks = ask(client, user("Hi"), stop=[text[4:9]], stream=True, **options)
    assert set(text) == {"a", "b"}
    assert "".join(c.choices[0].delta.content for c in chunks) == text[: text.index(text[4:9])]


def test_video_and_urls(client, origin):
    video = user({"type": "video_url", "video_url": {"url": video_uri(1)}})
    counts = [
        ask(client, video, {"media_io_kwargs": {"video": {"num_frames": n}}}).usage.prompt_tokens
        for n in (1, 3)
    ]
    assert counts[1] - counts[0] > 2 * 9
    texts = [
        ask(client, user(image_part(url))).choices[0].message.content
        for url in (URL, origin.serve(encode(IMAGE)))
    ]
    assert texts[0] == texts[1]


def test_choices_share_one_download(server, origin):
    fields = body([image_part(origin.serve(encode(draw_image(77, 64, 48))))])
    several = server.http.post(PATH, json=fields | {"n": 3}).json()["choices"]
    assert len(origin.requests) == 1
    [alone] = server.http.post(PATH, json=fields).json()["choices"]
    assert [choice["message"] for choice in several] == [alone["message"]] * 3


def test_models(client):
    [model] = client.models.list()
    assert (model.id, model.max_model_len) == (client.models.retrieve("tiny").id, 4096)
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other/model")
    with pytest.raises(openai.NotFoundError):
        ask(client, user("Hi"), model="other")


@pytest.mark.parametrize("stream", [False, True])
def test_a_mistake_is_refused_before_any_stream_starts(client, origin, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        ask(client, user("Hi", image_part("data:image/png;base64,PGh0bWw+")), stream=stream)
    assert (caught.value.param, caught.value.type) == (
        "messages[0].content[1]",
        "invalid_request_error",
    )
    with pytest.raises(openai.APIStatusError) as caught:
        ask(client, user(image_part(origin.serve(bytes(2**20 + 1)))), stream=stream)
    assert caught.value.status_code == 413


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": "Hi"}, "messages"),
        ({"messages": None}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": 10**30}, "max_tokens"),
        ({"max_completion_tokens": 0}, "max_completion_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"use_beam_search": True}, "use_beam_search"),
        ({"best_of": 2}, "best_of"),
        ({"mm_processor_kwargs": []}, "mm_processor_kwargs"),
        ({"logit_bias": {"cat": 1}}, "logit_bias"),
        ({"max_completion_tokens": 5000}, "max_completion_tokens"),
        ({"n": 0}, "n"),
        ({"n": 5}, "n"),  # This server admits fewer.
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"response_format": {"type": "yaml"}}, "response_format.type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        ({"response_format": schema_format({"type": "cat"})}, "response_format"),
        ({"response_format": {"type": "json_object"}, "regex": "a"}, "regex"),
    ],
)
def test_a_wrong_or_unsupported_field_is_named(server, fields, param):
    assert refusal(server, PATH, body(**fields)) == param


def test_nulls_and_fields_without_effect_are_accepted(server):
    fields = {"top_p": None, "stop": None, "n": 1, "user": "someone", "tools": [], "model": None}
    assert server.http.post(PATH, json=body(**fields)).status_code == 200


def test_n_choices_are_the_replies_to_successive_seeds(client, server):
    chat = user(image_part(data_uri(draw_image(21, 64, 48))), "Hi")
    options = {"temperature": 1}
    before = server.metrics()["encoder_tiles_total"]
    reply = ask(client, chat, n=3, seed=7, **options)
    server.wait_until_idle()
    assert server.metrics()["encoder_tiles_total"] == before + 1
    alone = [ask(client, chat, seed=seed, **options) for seed in (7, 8, 9)]
    texts = [one.choices[0].message.content for one in alone]
    assert len(set(texts)) == 3
    assert [(c.index, c.message.content) for c in reply.choices] == list(enumerate(texts))
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        alone[0].usage.prompt_tokens,
        3 * 24,
    )

    chunks = ask(client, chat, n=3, seed=7, stream=True, **options)
    choices = [choice for chunk in chunks for choice in chunk.choices]
    for index, text in enumerate(texts):
        own = [choice for choice in choices if choice.index == index]
        assert "".join(choice.delta.content for choice in own) == text
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", "length")


@pytest.mark.parametrize("stream", [False, True])
def test_choices_that_started_are_aborted_when_a_later_one_is_refused(server, stream):
    endless = body(seed=SLOW, max_tokens=4000)
    with Http1(server, endless).upload():
        server.wait_until(lambda: server.metrics()["requests_running"])
        assert server.http.post(PATH, json={**endless, "n": 4, "stream": stream}).status_code == 429
        server.wait_until(lambda: server.metrics()["requests_running"] == 1, 20)


def test_a_disconnect_stops_every_choice(server):
    aborted = 'requests_total{outcome="abort"}'
    before = server.metrics().get(aborted, 0)
    with Http1(server, body(seed=SLOW, max_tokens=4000, n=3, stream=True)).upload():
        server.wait_until(lambda: server.metrics()["requests_running"] == 3)
    server.wait_until_idle()
    assert server.metrics()[aborted] == before + 3


def test_a_reply_fits_its_schema(client):
    options = {"model": "tiny", "temperature": 1, "seed": 1, "max_tokens": 200}
    chat = user(image_part(URL), "Read the invoice.")
    reply = client.chat.completions.parse(messages=chat, response_format=Invoice, **options)
    assert isinstance(reply.choices[0].message.parsed, Invoice)
    with client.chat.completions.stream(messages=chat, response_format=Invoice, **options) as s:
        assert s.get_final_completion().choices[0].message.parsed == reply.choices[0].message.parsed


def test_json_object(client):
    options = {"response_format": {"type": "json_object"}, "logit_bias": {"92": 100}}  # This is }.
    [choice] = ask(client, user("Hi"), **options).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == ({}, "stop")


def test_a_developer_message_is_a_system_message(client):
    def reply(role):
        return ask(client, [{"role": role, "content": "Be brief."}, *user("Hi")]).choices[0]

    assert reply("developer") == reply("system") != reply("user")
