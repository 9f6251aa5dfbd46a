"""Tests vLLM's fields that shape the prompt, or tell about it."""

import json
from itertools import accumulate

import pytest

from bench.harness.inputs import user
from tests.frontends.openai.sdk import refusal

CHAT = "/v1/chat/completions"
COMPLETIONS = "/v1/completions"
RESPONSES = "/v1/responses"
BEGUN = [*user("Hi"), {"role": "assistant", "content": "Well,"}]
OPEN = "<|im_start|>user: Hi<end_of_utterance>\nassistant: Well,"


def post(server, path, **fields):
    """Return the reply, or its chunks if it is streamed."""
    fields = {"max_tokens": 3, "temperature": 0, "ignore_eos": True} | fields
    reply = server.http.post(path, json=fields)
    assert reply.status_code == 200, reply.text
    events = [line[6:] for line in reply.text.split("\n") if line.startswith("data: {")]
    return list(map(json.loads, events)) if fields.get("stream") else reply.json()


def test_a_message_is_continued_and_token_ids_come_back(server):
    [raw] = post(server, COMPLETIONS, prompt=OPEN, return_token_ids=True)["choices"]
    fields = {"messages": BEGUN, "continue_final_message": True, "return_token_ids": True}
    chat = post(server, CHAT, **fields, add_generation_prompt=False, echo=True, priority=-1)
    assert chat["prompt_token_ids"] == raw["prompt_token_ids"]
    assert chat["choices"][0]["token_ids"] == raw["token_ids"]
    assert chat["choices"][0]["message"]["content"] == "Well," + raw["text"]
    assert len(raw["token_ids"]) == 3

    first, *_ = chunks = post(server, CHAT, **fields, stream=True)
    assert first["prompt_token_ids"] == raw["prompt_token_ids"]
    assert [t for chunk in chunks for t in chunk["choices"][0]["token_ids"]] == raw["token_ids"]
    cut = post(server, CHAT, **fields, truncate_prompt_tokens=4.0)
    assert cut["prompt_token_ids"] == raw["prompt_token_ids"][-4:]


def test_an_echo_scores_a_prompt_as_lm_eval_asks(server):
    fields = {"logprobs": 1, "regex": "[a-z]+", "return_token_ids": True}
    [made] = post(server, COMPLETIONS, prompt="Hé", **fields)["choices"]
    ids = made["prompt_token_ids"] + made["token_ids"]
    asked = {"prompt": [ids], "echo": True, "logprobs": 1}
    [scored] = post(server, COMPLETIONS, **asked, max_tokens=1, seed=1234)["choices"]
    logprobs = scored["logprobs"]
    assert scored["text"].startswith("Hé" + made["text"])
    assert logprobs["token_logprobs"][0] is logprobs["top_logprobs"][0] is None
    assert logprobs["token_logprobs"][3:-1] == pytest.approx(
        made["logprobs"]["token_logprobs"], abs=1e-4
    )
    assert (logprobs["tokens"][0], logprobs["text_offset"]) == ("H", [0, 1, 1, 2, 3, 4, 5])

    reply = post(server, COMPLETIONS, **asked, max_tokens=0)
    [alone], [chunk] = (
        reply["choices"],
        post(server, COMPLETIONS, **asked, max_tokens=0, stream=True),
    )
    assert [alone] == chunk["choices"]
    assert (alone["text"], reply["usage"]["completion_tokens"]) == ("Hé" + made["text"], 0)
    assert alone["logprobs"]["token_logprobs"] == logprobs["token_logprobs"][:-1]


def test_an_echos_offsets_point_into_its_text(server):
    asked = {"prompt": "abcdé", "echo": True, "logprobs": 0, "truncate_prompt_tokens": 3}
    for side, expected in (("left", [3, 4, 4, 5]), ("right", [0, 1, 2, 5])):
        [choice] = post(server, COMPLETIONS, **asked, max_tokens=1, truncation_side=side)["choices"]
        assert choice["logprobs"]["text_offset"] == expected


def test_each_chunk_may_have_the_usage_so_far(server):
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"stream": True, "stream_options": options, "return_token_ids": True}
    *chunks, last = post(server, CHAT, messages=user("Hi"), **fields)
    made = accumulate(len(chunk["choices"][0]["token_ids"]) for chunk in chunks)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(made)
    assert (last["choices"], last["usage"]) == ([], chunks[-1]["usage"])


def test_prompt_logprobs_have_vllms_shape(server):
    chat = post(server, CHAT, messages=BEGUN, continue_final_message=True, prompt_logprobs=1)
    raw = post(server, COMPLETIONS, prompt=OPEN, prompt_logprobs=1, return_token_ids=True, n=2)
    first, second = raw["choices"]
    assert chat["prompt_logprobs"] == first["prompt_logprobs"] == second["prompt_logprobs"]
    assert first["prompt_logprobs"][0] is first["logprobs"] is None
    for token, entry in zip(
        first["prompt_token_ids"][1:], first["prompt_logprobs"][1:], strict=True
    ):
        (request_id_in_body, own), *_, (_, best) = [*entry.items()] * 2
        assert (request_id_in_body, best["rank"]) == (str(token), 1)
        assert (own["rank"] == 1) == (own["logprob"] == best["logprob"])
    assert next(iter(first["prompt_logprobs"][1].values()))["decoded_token"] == "u"


def test_a_mistake_is_named(server):
    for path, fields in [
        (CHAT, {"priority": "high"}),
        (CHAT, {"truncate_prompt_tokens": 0}),
        (CHAT, {"truncation_side": "middle"}),
        (CHAT, {"prompt_logprobs": 21}),
        (CHAT, {"bad_words": "a"}),
        (COMPLETIONS, {"max_tokens": 0}),
        (COMPLETIONS, {"continue_final_message": True}),
        (RESPONSES, {"prompt_logprobs": 0}),
        (RESPONSES, {"return_token_ids": True}),
        (RESPONSES, {"echo": True}),
    ]:
        prompt = {CHAT: {"messages": BEGUN}, COMPLETIONS: {"prompt": "a"}}.get(path, {"input": "a"})
        assert [refusal(server, path, prompt | fields)] == [*fields]
