"""An operator learns why a request was slow from its header, its log line and its spans."""

import json
import queue
import secrets

import numpy as np
import pytest
import tritonclient.grpc
from smg_grpc_proto import vllm_engine_pb2

from bench.harness.inputs import image_part
from bench.harness.server import foveal, hypercorn
from tests.frontends.conftest import SETTINGS
from tests.frontends.faulty import FAIL, SLOW
from tests.frontends.peers import Worker, png
from tests.frontends.server.collector import Collector, attributes
from tests.frontends.wire import PATH, body

CALLERS_SPAN = "b7ad6b7169203331"
PAGE = "https://app.example"


@pytest.fixture(scope="module")
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module", params=["asyncio", "trio"])
def server(request, tiny_vlm, collector):
    """`foveal serve` exports over gRPC, and hypercorn's trio worker over HTTP."""
    settings = SETTINGS | {"model": tiny_vlm, "allowed_origins": PAGE, "log_levle": "a typo"}
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        if request.param == "asyncio":
            flags = ["--log-format", "json", "--otlp-traces-endpoint", collector.grpc_url]
            command = [*foveal("tests.frontends.faulty"), *flags]
        else:
            patch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/protobuf")
            settings |= {"log_format": "json", "otlp_traces_endpoint": collector.http_url}
            command = hypercorn("trio", "tests.frontends.faulty:app")
        with Worker(command, settings) as server:
            patch.undo()
            yield server.wait_until_ready()
            assert all(json.loads(line)["message"] for line in server.log().splitlines())
            assert "FOVEAL_LOG_LEVLE is no setting" in server.log()
            for secret in ("PRIVATE", SETTINGS["api_key"]):
                assert secret not in server.log() + str(collector.requests)


def new_trace(flags="01"):
    trace_id = secrets.token_hex(16)
    return trace_id, {"traceparent": f"00-{trace_id}-{CALLERS_SPAN}-{flags}"}


def log_line(server, request_id):
    def lines():
        whole_lines = server.log().split("\n")[:-1]
        found = map(json.loads, whole_lines)
        return [line for line in found if line.get("request_id") == request_id]

    server.wait_until(lines, 60)
    [line] = lines()
    if "stages" in line:
        assert sum(line["stages"].values()) == pytest.approx(line["seconds"], abs=1e-4)
    return line


def milliseconds(server_timing):
    entries = (entry.split(";dur=") for entry in server_timing.split(", "))
    return {name: float(duration) for name, duration in entries}


def test_the_header_the_line_and_the_spans_tell_one_story(server, collector):
    trace_id, headers = new_trace()
    headers |= {"origin": PAGE, "tracestate": "vendor=7"}
    content = [image_part(png(1)), image_part(png(2)), {"type": "text", "text": "PRIVATE"}]
    request = body(content, n=2, seed=SLOW, max_tokens=4, top_p=0.5, stop="PRIVATE")
    response = server.http.post(PATH, json=request, headers=headers).raise_for_status()
    usage = response.json()["usage"]

    header = milliseconds(response.headers["server-timing"])
    total = header.pop("total")
    assert " ".join(header) == "receive tokenize fetch preprocess queue encode prefill decode send"
    assert sum(header.values()) == pytest.approx(total, abs=0.5)
    assert header["decode"] >= 3 * 20  # Each token after the first was held up for that long.
    assert "server-timing" in response.headers["access-control-expose-headers"]
    assert response.headers["timing-allow-origin"] == PAGE

    line = log_line(server, response.headers["x-request-id"])
    assert line["stages"]["decode"] * 1000 == pytest.approx(header["decode"], abs=0.1)
    assert (line["status"], line["outcomes"], line["trace_id"]) == ("200", ["length"], trace_id)
    assert line["prompt_tokens"] == usage["prompt_tokens"]
    assert line["completion_tokens"] == usage["completion_tokens"] == 8
    assert f"decode={line['stages']['decode']:.3f}"[:-1] in line["message"]

    [root] = collector.wait_for_roots(trace_id)
    assert (root.name, root.parent_span_id.hex()) == ("llm_request", CALLERS_SPAN)
    assert root.trace_state == "vendor=7" and not root.status.code
    expected = {
        "gen_ai.request.id": line["request_id"],
        "gen_ai.request.n": 2,
        "gen_ai.request.max_tokens": 4,
        "gen_ai.request.top_p": 0.5,
        "gen_ai.response.model": "tiny",
        "gen_ai.usage.prompt_tokens": usage["prompt_tokens"],
        "gen_ai.usage.completion_tokens": 8,
        "gen_ai.latency.e2e": line["seconds"],
        "gen_ai.latency.time_to_first_token": line["first_token_seconds"],
        "gen_ai.latency.time_in_queue": line["stages"]["queue"],
        "gen_ai.latency.time_in_model_decode": line["stages"]["decode"],
        "http.route": PATH,
    }
    found = attributes(root)
    assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    children = [span for span in collector.spans(trace_id) if span.parent_span_id == root.span_id]
    assert {"prefill", "decode"} <= {span.name for span in children}
    for span in children:
        assert root.start_time_unix_nano <= span.start_time_unix_nano
        assert span.end_time_unix_nano <= root.end_time_unix_nano


@pytest.mark.parametrize(
    ("path", "request_", "stage"),
    [
        ("/v1/completions", {"prompt": ["PRIVATE", "Ho"], "max_tokens": 2}, "decode"),
        ("/v1/embeddings", {"input": ["PRIVATE", "Ho", "Ha"]}, "prefill"),
        ("/v1/messages", {"messages": body()["messages"], "max_tokens": 1}, "prefill"),
        ("/v1/responses", {"input": "PRIVATE", "max_output_tokens": 1}, "prefill"),
        (
            "/v2/models/tiny/generate",
            {"text_input": "Hi", "sampling_param_max_tokens": 1},
            "prefill",
        ),
        ("/tokenize", {"prompt": "PRIVATE"}, "tokenize"),
    ],
)
def test_every_whole_reply_has_the_header(server, path, request_, stage):
    response = server.http.post(path, json=request_).raise_for_status()
    assert stage in milliseconds(response.headers["server-timing"])
    assert stage in log_line(server, response.headers["x-request-id"])["stages"]


def test_a_request_that_the_engine_never_saw_has_no_stages(server, collector):
    trace_id, headers = new_trace()
    listing = server.http.get("/v1/models", headers=headers)
    refusal = server.http.post(PATH, json=body(max_tokens=0), headers=headers)
    for response in (listing, refusal):
        assert "server-timing" not in response.headers
        assert "stages" not in log_line(server, response.headers["x-request-id"])
    [root] = collector.wait_for_roots(trace_id)
    assert (root.name, attributes(root)["http.response.status_code"]) == (f"POST {PATH}", 400)


def test_a_failed_download_and_a_failed_stream_are_timed(server, collector, origin):
    response = server.http.post(PATH, json=body([image_part(origin.url("/PRIVATE"))]))
    assert response.status_code == 400
    assert "fetch" in milliseconds(response.headers["server-timing"])

    trace_id, headers = new_trace()
    response = server.http.post(PATH, json=body(stream=True, seed=FAIL), headers=headers)
    assert response.status_code == 200 and "server-timing" not in response.headers
    assert log_line(server, response.headers["x-request-id"])["outcomes"] == ["error"]
    [root] = collector.wait_for_roots(trace_id)
    assert root.status.code == root.status.STATUS_CODE_ERROR


def test_a_client_that_leaves_is_timed_until_then(server, collector):
    trace_id, headers = new_trace()
    request = body(stream=True, max_tokens=900, seed=SLOW)
    before = server.metrics()["inter_token_seconds_count"]
    with server.http.stream("POST", PATH, json=request, headers=headers) as response:
        server.wait_until(lambda: server.metrics()["inter_token_seconds_count"] > before)
    line = log_line(server, response.headers["x-request-id"])
    assert (line["status"], line["outcomes"]) == ("disconnected", ["abort"])
    assert line["stages"]["decode"] >= 0.02
    [root] = collector.wait_for_roots(trace_id)
    assert attributes(root)["gen_ai.response.finish_reasons"] == ["abort"]


def test_the_caller_decides_on_sampling_and_a_bad_context_starts_a_new_trace(server, collector):
    unsampled, headers = new_trace(flags="00")
    response = server.http.post(PATH, json=body(), headers=headers)
    assert "trace_id" not in log_line(server, response.headers["x-request-id"])
    _, headers = new_trace()
    server.http.post(PATH, json=body(), headers=headers | {"tracestate": "PRIVATE words"})
    response = server.http.post(PATH, json=body(), headers={"traceparent": "PRIVATE"})
    trace_id = log_line(server, response.headers["x-request-id"])["trace_id"]
    [root] = collector.wait_for_roots(trace_id)
    assert not root.parent_span_id and not collector.spans(unsampled)


def test_a_grpc_call_has_a_trailer_a_line_and_spans(server, collector):
    trace_id, headers = new_trace()
    request = vllm_engine_pb2.GenerateRequest(
        tokenized={"input_ids": [5, 6, 7]}, sampling_params={"max_tokens": 3, "ignore_eos": True}
    )
    call = server.stub.Generate(request, metadata=tuple((server.headers | headers).items()))
    list(call)
    trailers = dict(call.trailing_metadata())
    assert "decode" in milliseconds(trailers["server-timing"])
    line = log_line(server, trailers["x-request-id"])
    assert (line["status"], line["prompt_tokens"], line["completion_tokens"]) == ("OK", 3, 3)
    [root] = collector.wait_for_roots(trace_id)
    assert root.parent_span_id.hex() == CALLERS_SPAN
    assert attributes(root)["rpc.method"].endswith("VllmEngine/Generate")


def test_each_request_of_a_triton_stream_is_reported_while_the_stream_lasts(server, collector):
    trace_id, headers = new_trace()
    text = tritonclient.grpc.InferInput("text_input", [1], "BYTES")
    text.set_data_from_numpy(np.array(["PRIVATE"], object))
    count = tritonclient.grpc.InferInput("sampling_param_max_tokens", [1], "INT32")
    count.set_data_from_numpy(np.array([1], np.int32))
    results = queue.Queue()
    with tritonclient.grpc.InferenceServerClient(server.address) as client:
        client.start_stream(lambda result, error: results.put(0), headers=server.headers | headers)
        for model in ("tiny", "another"):
            client.async_stream_infer(model, [text, count])
            results.get(timeout=60)
        roots = collector.wait_for_roots(trace_id, count=2)
    ids = sorted(attributes(root)["gen_ai.request.id"] for root in roots)
    answered, refused = [log_line(server, request_id) for request_id in ids]
    assert answered["status"] == "OK" and "prefill" in answered["stages"]
    assert refused["status"] == "NOT_FOUND"
