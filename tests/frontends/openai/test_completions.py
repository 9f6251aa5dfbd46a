"""Tests `/v1/completions` and `/tokenize`."""

import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from tests.frontends.openai.sdk import connect, refusal
from tests.frontends.wire import PATH, body

# The client warns that this route is deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")

OPTIONS = {"model": "tiny", "temperature": 0, "extra_body": {"ignore_eos": True}}
TEMPLATED = "<|im_start|>user: Hi<end_of_utterance>\nassistant:"


@pytest.fixture
def complete(server):
    with connect(server) as client:
        yield lambda prompt, **options: client.completions.create(
            prompt=prompt, **OPTIONS | options
        )


def tokenize(server, **fields):
    return server.http.post("/tokenize", json=fields).json()


def test_a_prompt_is_taken_as_it_is_in_text_or_in_ids(server, complete):
    chat = server.http.post(PATH, json=body("Hi", max_tokens=16)).json()
    ids = tokenize(server, prompt=TEMPLATED)["tokens"]
    assert ids == tokenize(server, messages=user("Hi"))["tokens"]
    for prompt in (TEMPLATED, ids, [ids]):
        reply = complete(prompt)
        assert reply.choices[0].text == chat["choices"][0]["message"]["content"]
        assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (len(ids), 16)


def test_several_prompts_with_several_choices_each(server, complete):
    options = {"temperature": 1, "echo": True}
    reply = complete(["One", "Three"], n=2, seed=1, **options)
    texts = [
        complete(p, seed=s, **options).choices[0].text for p in ("One", "Three") for s in (1, 2)
    ]
    assert [(choice.index, choice.text) for choice in reply.choices] == list(enumerate(texts))
    assert texts[3].startswith("Three")
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (8, 64)

    options |= OPTIONS | {"temperature": 1, "stream_options": {"include_usage": True}}
    with connect(server, strict=False) as client:  # Its type does not allow an unfinished choice.
        *chunks, last = client.completions.create(
            prompt=["One", "Three"], n=2, seed=1, stream=True, **options
        )
    choices = [chunk.choices[0] for chunk in chunks]
    assert ["".join(c.text for c in choices if c.index == n) for n in range(4)] == texts
    assert last.usage.total_tokens == 72


def test_logprobs_and_their_offsets(complete):
    [choice] = complete("Hi", logprobs=2, extra_body={"regex": "aéb"}).choices
    logprobs = choice.logprobs
    assert (choice.text, logprobs.text_offset) == ("aéb", [2, 3, 3, 4])
    assert logprobs.tokens == ["a", "\ufffd", "\ufffd", "b"]
    assert logprobs.top_logprobs[0]["a"] == logprobs.token_logprobs[0] < 0


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt": None}, "prompt"),
        ({"prompt": []}, "prompt"),
        ({"prompt": [1, "a"]}, "prompt[1]"),
        ({"prompt": [10**6]}, "prompt[0]"),
        ({"prompt": "a" * 5000}, "prompt"),
        ({"prompt": list("abcde")}, "prompt"),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 3}, "best_of"),
    ],
)
def test_a_mistake_is_named(server, fields, param):
    assert refusal(server, "/v1/completions", {"prompt": "Hi", **fields}) == param


def test_tokenize_tells_what_media_costs_without_encoding_it(server):
    url = data_uri(draw_image(31, 128, 96))
    request = body([image_part(url, "low"), image_part(url, "high")])
    before = server.metrics()["encoder_tiles_total"]
    counted = tokenize(server, **request)
    assert server.metrics()["encoder_tiles_total"] == before
    used = server.http.post(PATH, json=request).json()["usage"]["prompt_tokens"]
    assert (counted["count"], len(counted["tokens"]), counted["max_model_len"]) == (
        used,
        used,
        4096,
    )
    low, high = counted["media_tokens"]
    assert 9 < low < 13 * 9 < high
    assert low + high == used - tokenize(server, **body(""))["count"]


def test_tokenize_names_a_mistake(server):
    assert refusal(server, "/tokenize", {}) == "messages"
    assert refusal(server, "/tokenize", {"prompt": ["a", "b"]}) == "prompt"
    assert refusal(server, "/tokenize", body([image_part("data:,")])) == "messages[0].content[0]"


def test_tokenize_counts_past_the_context(server):
    image = image_part(data_uri(draw_image(31, 128, 96)), "high")

    def count(length):
        texts = [{"type": "text", "text": "a" * length}]
        asked = ({"prompt": "a" * length}, body(texts), body([image, *texts]))
        return [tokenize(server, **fields)["count"] - length for fields in asked]

    assert count(300_000) == count(5000) == count(1)
    assert refusal(server, PATH, body("a" * 5000)) == "messages"
    assert refusal(server, "/tokenize", {"prompt": "a" * (4 * 2**20 - 30)}) == "prompt"


def test_detokenize_undoes_tokenize(server):
    text = TEMPLATED + " Zürich 🙂"
    for expected, kind in ((text, int), (text, float), ("", int)):
        given = list(map(kind, tokenize(server, prompt=expected)["tokens"]))
        reply = server.http.post("/detokenize", json={"model": "tiny", "tokens": given})
        assert reply.json() == {"prompt": expected}
    for wrong in (-1, 10**6, "a"):
        assert refusal(server, "/detokenize", {"tokens": [1, wrong]}) == "tokens[1]"
    assert server.http.post("/detokenize", json={"model": "x", "tokens": []}).status_code == 404
