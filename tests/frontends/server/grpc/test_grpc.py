"""What all the gRPC services share: the port, the key, limits, health and shutdown."""

import signal
import socket
import sys
import threading

import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from smg_grpc_proto import vllm_engine_pb2 as smg
from tritonclient.grpc import service_pb2, service_pb2_grpc

from bench.harness.ports import reserve_port
from bench.harness.server import Server, foveal, hypercorn
from tests.frontends.faulty import CRASH, SLOW
from tests.frontends.peers import Worker, failure, pb

FAULTY = "tests.frontends.faulty"
LINGERING = "tests.frontends.server.grpc.lingering:app"
GENERATE = "/vllm.grpc.engine.VllmEngine/Generate"
SERVING, NOT_SERVING = 1, 2
WITHOUT_GRPC = (
    "import runpy, sys; sys.modules.update(grpc=None, smg_grpc_proto=None);"
    "sys.modules['google.protobuf'] = None; runpy.run_module('frontends.cli', run_name='__main__')"
)


def request(count, **sampling):
    stopping = {"max_tokens": count, "ignore_eos": True}
    return pb.GenerateRequest(prompt="Hi", sampling=sampling, stopping=stopping)


def probes(server):
    """What every protocol says of liveness, what of readiness, and the words of those with any."""
    standard = health_pb2_grpc.HealthStub(server.channel)
    triton = service_pb2_grpc.GRPCInferenceServiceStub(server.channel)
    try:
        gateway = server.stub.HealthCheck(smg.HealthCheckRequest(), wait_for_ready=True, timeout=60)
    except grpc.RpcError as error:
        assert (error.code().name, error.details()) == ("UNAVAILABLE", "the engine is loading")
        gateway = smg.HealthCheckResponse(message="loading")
    openengine = server.control("Health")
    live = {
        standard.Check(health_pb2.HealthCheckRequest(service="liveness")).status == SERVING,
        triton.ServerLive(service_pb2.ServerLiveRequest()).live,
        *(server.http.get(path).is_success for path in ("/live", "/v2/health/live")),
    }
    paths = ("/health", "/v2/health/ready", "/v2/models/tensorrt_llm/ready")
    ready = {
        gateway.healthy,
        openengine.state == 2,
        standard.Check(health_pb2.HealthCheckRequest()).status == SERVING,
        triton.ServerReady(service_pb2.ServerReadyRequest()).ready,
        triton.ModelReady(service_pb2.ModelReadyRequest(name="tensorrt_llm")).ready,
        *(server.http.get(path).is_success for path in paths),
    }
    return live, ready, {gateway.message, openengine.checks[0].message}


def test_the_port_is_on_loopback_only(server):
    listening = [
        c.laddr for c in server.worker().net_connections() if c.status == psutil.CONN_LISTEN
    ]
    hosts = {at.ip for at in listening if server.address.endswith(f":{at.port}")}
    assert {host.removeprefix("::ffff:") for host in hosts} == {"127.0.0.1"}


@pytest.mark.parametrize("key", [None, "Bearer wrong", "sesame"])
def test_everything_but_health_needs_the_key(server, key):
    metadata = [("authorization", key)] if key else []
    for path in (
        GENERATE,
        "/vllm.grpc.engine.VllmEngine/GetTokenizer",
        "/vllm.grpc.engine.VllmEngine/Abort",
        "/openengine.v1.Inference/Generate",
        "/openengine.v1.Control/Abort",
        "/inference.GRPCInferenceService/ModelInfer",
        "/inference.GRPCInferenceService/ModelStreamInfer",
    ):
        call = server.channel.unary_stream(path)
        assert failure(lambda call=call: call(b"", metadata=metadata))[0] == "UNAUTHENTICATED"
    assert server.stub.HealthCheck(smg.HealthCheckRequest(), metadata=metadata).healthy


def test_calls_that_make_no_sense(server):
    def status(path, *messages):
        call = server.channel.stream_stream(path)
        return failure(lambda: call(iter(messages), **server.keyed))[0]

    assert status("/openengine.v1.Control/LoadLora", b"") == "UNIMPLEMENTED"
    assert status(GENERATE, b"\xff\xff") == "INVALID_ARGUMENT"
    assert status(GENERATE) == "INVALID_ARGUMENT"
    assert status("/grpc.health.v1.Health/Check", b"\x0a\x01x") == "NOT_FOUND"


def test_a_message_may_be_as_large_as_a_body(server):
    def send(size):
        tokenized = {"input_ids": [1], "original_text": "x" * size}
        given = smg.GenerateRequest(tokenized=tokenized, sampling_params={"max_tokens": 1})
        return server.smg("Generate", given)

    assert next(send(7 << 20)).complete.completion_tokens == 1
    assert failure(lambda: send(9 << 20))[0] == "RESOURCE_EXHAUSTED"


def test_a_client_that_does_not_read_holds_nobody_up_and_loses_nothing(server):
    given = request(600)
    given.response.return_output_logprobs, given.response.output_candidates.top_n = True, 20
    small_window = {"grpc.http2.bdp_probe": 0, "grpc.http2.lookahead_bytes": 1024}
    with grpc.insecure_channel(server.address, small_window.items()) as channel:
        call = channel.unary_stream("/openengine.v1.Inference/Generate")
        stream = call(given.SerializeToString(), **server.keyed)
        first = next(stream)
        server.wait_until_idle()
        events = [pb.GenerateResponse.FromString(data) for data in (first, *stream)]
    counts = [len(event.token.tokens) for event in events]
    assert sum(counts) == 600
    assert max(counts) > 300  # it was joined while the window was full, not queued


def test_stalled_calls_make_way(server):
    check, done = "/grpc.health.v1.Health/Check", threading.Event()

    def stalled(path, count):
        call = server.channel.stream_stream(path)
        return [call(iter(done.wait, True), **server.keyed) for _ in range(count)]

    try:
        uploads, checks = stalled(GENERATE, 16), stalled(check, 20)
        assert server.channel.unary_unary(check)(b"\x0a\x08liveness", timeout=60) == b"\x08\x01"
        server.smg("Abort", smg.AbortRequest(request_ids=["a"]))
        assert list(server.generate(request(1)))[-1].usage.completion_tokens == 1
        assert not any(call.done() for call in uploads)
        assert server.metrics()["media_bytes_held"] >= 8 << 20  # each counts as the largest
        server.wait_until(lambda: any(call.done() for call in checks))
        assert "RESOURCE_EXHAUSTED" in {call.code().name for call in checks if call.done()}
    finally:
        done.set()
    server.wait_until(lambda: not server.metrics()["media_bytes_held"])


def test_one_fatal_error_shows_on_every_protocol(tiny_llm):
    with Worker(hypercorn("asyncio", LINGERING), {"model": tiny_llm}) as server:
        assert probes(server.wait_until_ready()) == ({True}, {True}, {"ready"})
        watch = health_pb2_grpc.HealthStub(server.channel).Watch(
            health_pb2.HealthCheckRequest(service="liveness"), timeout=60
        )
        assert next(watch).status == SERVING
        given = smg.GenerateRequest(text="Hi", sampling_params={"seed": SLOW, "ignore_eos": True})
        other = server.smg("Generate", given)
        server.wait_until_running()
        [event] = server.generate(request(1, seed=CRASH))
        live, ready, [words] = probes(server)
        assert (live, ready, next(watch).status) == ({False}, {False}, NOT_SERVING)
        assert event.error.message.startswith("SystemExit: the device is gone")
        assert (words, event.error.code) == (f"dead: {event.error.message}", 12)
        assert failure(lambda: other) == ("UNAVAILABLE", event.error.message)


@pytest.mark.parametrize("command", [foveal(FAULTY), hypercorn("trio", f"{FAULTY}:app")])
def test_loading_then_ready_then_draining(tiny_llm, tmp_path, command):
    settings = {"model": tiny_llm, "test_gate": tmp_path / "go", "shutdown_timeout": 3}
    with Worker(command, settings) as server:
        server.wait_until(lambda: server.http.get("/live"))
        assert probes(server) == ({True}, {False}, {"loading"})
        assert failure(lambda: server.generate(request(1)))[0] == "UNAVAILABLE"
        (tmp_path / "go").touch()
        server.wait_until_ready()
        short, long = (server.generate(request(count, seed=SLOW)) for count in (25, 4000))
        server.wait_until_running(2)
        server.process.send_signal(signal.SIGTERM)
        server.wait_until(lambda: server.control("Health").checks[0].message == "draining")
        assert failure(lambda: server.generate(request(1)))[0] == "UNAVAILABLE"
        assert list(short)[-1].usage.completion_tokens == 25
        cut = list(long)[-1].error
        assert (cut.code, cut.retryable) == (11, True)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("command", [foveal(), hypercorn()])
def test_a_port_in_use_stops_start_up_with_one_line(command):
    with socket.create_server(("127.0.0.1", 0), reuse_port=True) as taken:
        with Server(command, {"grpc_port": taken.getsockname()[1]}) as server:
            assert server.process.wait(60) == 1 or command != foveal()
            assert server.log().count(": cannot listen") == 1
            assert "Traceback" not in server.log()


def test_without_the_extra_http_works_and_grpc_says_what_is_missing(tiny_llm):
    command = [sys.executable, "-c", WITHOUT_GRPC, "serve", "--port", "{port}"]
    with Server(command, {"grpc_port": reserve_port()}) as server:
        assert server.process.wait(60) == 1
        [line] = server.log().splitlines()
        assert "[grpc]" in line
    with Server(command, {"model": tiny_llm, "served_model_name": "org/name"}) as server:
        server.wait_until_ready()
        response = server.http.post("/v2/models/org/name/generate", json={"text_input": "Hi"})
        assert response.json()["text_output"].startswith("Hi")
