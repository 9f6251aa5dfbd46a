"""The exporter follows its variables, and no collector can hold up the server."""

import sys
import threading

import pytest

from engine import Settings, StartupError
from frontends._server.reports import Ending, RequestReport
from frontends._server.tracing import export
from frontends._server.tracing.startup import open_tracer
from tests.frontends.server.collector import Collector, attributes

ENDING = Ending(
    request_id="it", method="POST", path="/v1", route="/v1", status=429, note="", is_routine=False
)


@pytest.fixture
def collector():
    with Collector() as collector:
        yield collector


@pytest.fixture(params=["grpc", "http/protobuf"])
def settings(request, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", request.param)
    url = collector.grpc_url if request.param == "grpc" else collector.http_url
    return Settings(otlp_traces_endpoint=url)


@pytest.mark.parametrize("service", [None, "ocr"])
def test_the_last_spans_are_sent_at_shutdown(collector, settings, monkeypatch, caplog, service):
    monkeypatch.setattr(export, "_FLUSH_SECONDS", 60)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_HEADERS", "x-key=sesame,PRIVATE")
    if service:
        monkeypatch.setenv("OTEL_SERVICE_NAME", service)
    with open_tracer(settings) as tracer:
        RequestReport(tracer, {}).finish(ENDING)
    [request] = collector.requests
    assert attributes(request.resource_spans[0].resource)["service.name"] == (service or "foveal")
    assert collector.headers[0]["x-key"] == "sesame"
    assert collector.headers[0].get("path", "/v1/traces") == "/v1/traces"
    assert "not of the form name=value" in caplog.text and "PRIVATE" not in caplog.text


def test_a_collector_that_hangs_costs_a_bounded_queue(collector, settings, monkeypatch, caplog):
    monkeypatch.setattr(export, "_FLUSH_SECONDS", 0)
    monkeypatch.setenv("OTEL_BSP_MAX_QUEUE_SIZE", "20")
    monkeypatch.setenv("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "1")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "60")
    # The SDK leaves out a warning that it has given in the last seconds, in any test.
    monkeypatch.setattr("opentelemetry.sdk._shared_internal._logger.filters", [])
    collector.answering.clear()
    with open_tracer(settings) as tracer:
        RequestReport(tracer, {}).finish(ENDING)
        collector.wait_until(collector.spans)
        for _ in range(200):
            RequestReport(tracer, {}).finish(ENDING)
    assert len(collector.spans()) == 1  # The requests and the shutdown did not wait for it.
    [warning] = [record for record in caplog.records if record.levelname == "WARNING"]
    assert warning.getMessage().startswith("Tracing: Queue full")

    flushes = [thread for thread in threading.enumerate() if thread.name == "foveal-spans"]
    collector.answering.set()
    for flush in flushes:
        flush.join()
    assert len(collector.spans()) == 1 + 20


@pytest.mark.parametrize(
    ("endpoint", "variables", "cause"),
    [
        ("grpc://127.0.0.1:port", {}, "must be like grpc://collector:4317"),
        ("http://", {}, "must be like grpc://collector:4317"),
        ("http://me:PRIVATE@127.0.0.1:{port}", {}, "use OTEL_EXPORTER_OTLP_TRACES_HEADERS"),
        ("127.0.0.1:{port}", {"EXPORTER_OTLP_PROTOCOL": "http/json"}, "not 'http/json'"),
        ("127.0.0.1:{port}", {"EXPORTER_OTLP_PROTOCOL": "http/protobuf"}, "needs an http://"),
        ("127.0.0.1:{port}", {"BSP_MAX_QUEUE_SIZE": "-1"}, "max_queue_size"),
        ("127.0.0.1:{port}", {"EXPORTER_OTLP_COMPRESSION": "zip"}, "OTLP_COMPRESSION"),
    ],
)
def test_a_wrong_configuration_is_named(collector, monkeypatch, endpoint, variables, cause):
    for name, value in variables.items():
        monkeypatch.setenv(f"OTEL_{name}", value)
    endpoint = endpoint.format(port=collector.grpc_url.rpartition(":")[2])
    with pytest.raises(StartupError, match=f"^otlp_traces_endpoint: .*{cause}") as raised:
        with open_tracer(Settings(otlp_traces_endpoint=endpoint)):
            pass
    assert "PRIVATE" not in str(raised.value)


def test_without_the_extra_the_error_says_how_to_install_it(collector, monkeypatch):
    monkeypatch.delitem(sys.modules, export.__name__)
    monkeypatch.setitem(sys.modules, "opentelemetry.sdk.trace", None)
    with pytest.raises(StartupError, match=r"pip install '\.\[tracing\]'"):
        with open_tracer(Settings(otlp_traces_endpoint=collector.grpc_url)):
            pass
