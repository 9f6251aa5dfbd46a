"""Tests `/v1/embeddings` and `/rerank`."""

import base64

import numpy as np
import pytest

from bench.harness.inputs import data_uri, draw_image, image_part, user
from tests.frontends.openai.sdk import connect, refusal

EMBEDDINGS = "/v1/embeddings"
RERANK = "/rerank"
PART = image_part(data_uri(draw_image(81, 64, 48)), "low")
BROKEN = image_part("data:,")


def vectors(server, **fields):
    reply = server.http.post(EMBEDDINGS, json=fields)
    assert reply.status_code == 200, reply.text
    return [each["embedding"] for each in reply.json()["data"]]


def test_the_official_client_gets_a_unit_vector_for_each_input(server):
    words = [f"Word {number}" for number in range(9)]  # The server admits fewer at once.
    with connect(server, strict=False) as client:  # It asks for base64, which its own type lacks.
        reply = client.embeddings.create(model="tiny", input=words)
        short = client.embeddings.create(model="tiny", input=words[3], dimensions=5)
    got = np.array([each.embedding for each in reply.data])
    assert [each.index for each in reply.data] == [*range(9)]
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("tiny", 54, 54)
    assert np.linalg.norm(got, axis=1) == pytest.approx(1)
    assert short.data[0].embedding == pytest.approx(got[3, :5] / np.linalg.norm(got[3, :5]))
    ids = server.http.post("/tokenize", json={"prompt": words[3]}).json()["tokens"]
    for given in (words[3], ids, [ids]):
        assert vectors(server, input=given) == [pytest.approx(got[3])]
    [half] = vectors(server, input=ids, encoding_format="base64", embed_dtype="float16")
    assert np.frombuffer(base64.b64decode(half), "<f2") == pytest.approx(got[3], abs=1e-3)
    assert np.linalg.norm(vectors(server, input=ids, use_activation=False)) > 2


def test_messages_are_embedded_as_vllm_takes_them(server):
    chats = [[{"role": "system", "content": "Go."}, *user(each)] for each in (PART, "A dog")]
    both = vectors(server, messages=chats, add_generation_prompt=True)
    assert both[0] != both[1] != vectors(server, messages=chats[1])[0]
    assert vectors(server, messages=user(PART), instruction="Go") == both[:1]
    assert vectors(server, input="A dog", instruction="Go") == both[1:]
    closed = vectors(server, input="<|im_start|>system: Go.<end_of_utterance>\nuser: A dog")
    assert vectors(server, messages=chats[1], continue_final_message=True) == closed


def test_documents_come_back_best_first(server):
    documents = ["A dog", {"content": [PART]}, {"text": "A cat"}, "A dog", "Rain", "Snow"]
    fields = {"model": "tiny", "query": "Pets", "documents": documents}
    reply = server.http.post(RERANK, json=fields).json()
    scores = [each["relevance_score"] for each in reply["results"]]
    assert 1 > scores[0] > scores[-1] > 0
    assert scores == sorted(scores, reverse=True)
    by_index = {each["index"]: each for each in reply["results"]}
    assert [by_index[n]["document"] for n in (1, 2)] == [{"multi_modal": [PART]}, {"text": "A cat"}]
    assert by_index[0]["relevance_score"] == by_index[3]["relevance_score"]
    assert reply["usage"]["total_tokens"] > reply["usage"]["prompt_tokens_details"]["cached_tokens"]

    fields |= {"top_n": 1, "return_documents": False, "use_activation": False}
    [best] = server.http.post("/v1/rerank", json=fields).json()["results"]
    logit = pytest.approx(np.log(scores[0] / (1 - scores[0])))
    assert best == {"index": reply["results"][0]["index"], "relevance_score": logit}
    [other] = server.http.post(RERANK, json=fields | {"instruction": "Go"}).json()["results"]
    assert other != best


def test_a_mistake_is_named(server):
    for path, fields, param in [
        (EMBEDDINGS, {}, "input"),
        (EMBEDDINGS, {"input": "a", "messages": user("a")}, "input"),
        (EMBEDDINGS, {"input": []}, "input"),
        (EMBEDDINGS, {"input": ["a"] * 2049}, "input"),
        (EMBEDDINGS, {"input": ["a", ""]}, "input[1]"),
        (EMBEDDINGS, {"input": "a" * 5000}, "input"),
        (EMBEDDINGS, {"input": [1, 10**6]}, "input[1]"),
        (EMBEDDINGS, {"input": "a", "dimensions": 0}, "dimensions"),
        (EMBEDDINGS, {"input": "a", "stream": True}, "stream"),
        (EMBEDDINGS, {"messages": []}, "messages"),
        (EMBEDDINGS, {"messages": user("a", BROKEN)}, "messages[0].content[1]"),
        (EMBEDDINGS, {"messages": [user("a"), user(BROKEN)]}, "messages[1][0].content[0]"),
        (RERANK, {"documents": ["a"]}, "query"),
        (RERANK, {"query": {"content": [BROKEN]}, "documents": "a"}, "query.content[0]"),
        (RERANK, {"query": "a", "documents": {"content": [BROKEN]}}, "documents.content[0]"),
        (
            RERANK,
            {"query": "a", "documents": ["b", {"content": [BROKEN]}]},
            "documents[1].content[0]",
        ),
        (RERANK, {"query": "a", "documents": [{"image": "b"}]}, "documents[0]"),
        (RERANK, {"query": "a", "documents": [{}]}, "documents[0]"),
        (RERANK, {"query": "a", "documents": ["b" * 5000]}, "documents[0]"),
    ]:
        assert refusal(server, path, fields) == param
    assert server.http.post(EMBEDDINGS, json={"input": "a", "model": "other"}).status_code == 404
