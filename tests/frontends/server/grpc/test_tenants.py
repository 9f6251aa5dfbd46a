"""Callers with different API keys share no cache, and cannot see one another's requests."""

import pytest
from smg_grpc_proto import vllm_engine_pb2

from bench.harness.server import foveal
from tests.frontends.faulty import SLOW
from tests.frontends.peers import Worker, failure, pb, png, question
from tests.frontends.wire import PATH

TEXT = "A secret that is longer than a few blocks of the cache. " * 2


@pytest.fixture(scope="module")
def server(tiny_vlm):
    command = [*foveal("tests.frontends.faulty"), str(tiny_vlm), "--api-key", "alice", "bob"]
    with Worker(command, {"served_model_name": "tiny"}) as server:
        server.http.headers["authorization"] = "Bearer alice"
        yield server.wait_until_ready()


def as_caller(server, key):
    server.keyed["metadata"] = (("authorization", f"Bearer {key}"),)
    server.http.headers["authorization"] = f"Bearer {key}"
    return server


def work(server):
    metrics = server.metrics()
    return metrics["media_decodes_total"], metrics["cached_tokens_total"]


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (PATH, question(TEXT, png(1), cache_salt="the same")),
        ("/v1/embeddings", {"messages": question(TEXT, png(2))["messages"]}),
        ("/rerank", {"query": {"content": question(TEXT, png(3))["messages"][0]["content"]}}),
        ("/tokenize", question(TEXT, png(4))),
        ("/v1/media/encode", {"input": {"type": "image_url", "image_url": png(5)}}),
        ("/v2/models/tiny/generate", {"text_input": TEXT, "image_url": png(6)}),
    ],
)
def test_a_route_reuses_only_its_own_callers_work(server, path, body):
    body = body | {"documents": ["a"]} if path == "/rerank" else body
    for key, decodes in (("alice", 1), ("bob", 1), ("alice", 0)):
        before = work(server)
        as_caller(server, key).http.post(path, json=body).raise_for_status()
        after = work(server)
        assert after[0] - before[0] == decodes
        if decodes:
            assert after[1] == before[1]


def test_a_key_is_one_tenant_on_every_protocol(server):
    def over_grpc(key):
        request = vllm_engine_pb2.GenerateRequest(text=TEXT, sampling_params={"max_tokens": 1})
        [response] = as_caller(server, key).smg("Generate", request)
        return response.complete.cached_tokens

    body = {"prompt": TEXT, "max_tokens": 1}
    as_caller(server, "bob").http.post("/v1/completions", json=body, headers={"x-api-key": "alice"})
    assert over_grpc("bob") == 0
    assert over_grpc("alice") > 90


def test_a_caller_can_abort_only_its_own_requests(server):
    fields = {"sampling": {"seed": SLOW}, "stopping": {"max_tokens": 4000, "ignore_eos": True}}
    call = as_caller(server, "alice").generate(
        pb.GenerateRequest(request_id="mine", prompt="Hi", **fields)
    )
    next(call)
    bob = as_caller(server, "bob")
    assert failure(lambda: [bob.control("Abort", request_id="mine")])[0] == "NOT_FOUND"
    bob.control("Abort", all_requests={})
    list(
        bob.generate(pb.GenerateRequest(request_id="mine", prompt="Hi", stopping={"max_tokens": 1}))
    )
    assert server.aborts() == 0
    as_caller(server, "alice").control("Abort", request_id="mine")
    list(call)
    assert server.aborts() == 1
