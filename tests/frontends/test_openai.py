"""The official client against a real hypercorn process."""

import openai
import pytest

from bench.inputs import data_uri, image_part, picture, user, video_uri
from tests.engine.oracle import oracle
from tests.frontends.wire import PATH, body
from tests.media.samples import encode

PICTURE = picture(1, 128, 96)
URL = data_uri(PICTURE, "PNG")


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="sesame", max_retries=0) as client:
        yield client


def ask(client, messages, extra=None, **options):
    options = {"model": "tiny", "max_tokens": 24, "temperature": 0} | options
    extra = {"ignore_eos": True} | (extra or {})
    return client.chat.completions.create(messages=messages, extra_body=extra, **options)


@pytest.mark.parametrize("detail", ["low", "high", "auto"])
def test_a_question_about_an_image(client, tiny_vlm, detail):
    chat = user({"type": "image", "image": PICTURE}, "What?")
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
    options = {"logit_bias": {"64": 100, "65": 100}, "frequency_penalty": 2}  # a and b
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
        for url in (URL, origin.serve(encode(PICTURE)))
    ]
    assert texts[0] == texts[1]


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
    ],
)
def test_a_wrong_or_unsupported_field_is_named(server, fields, param):
    response = server.http.post(PATH, json=body(**fields))
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)


def test_nulls_and_fields_without_effect_are_accepted(server):
    fields = {"top_p": None, "stop": None, "n": 1, "user": "someone", "tools": [], "model": None}
    assert server.http.post(PATH, json=body(**fields)).status_code == 200
