"""Configures OpenTelemetry's SDK, which reads most of the `OTEL_*` variables by itself.

The event loop only appends spans to a bounded queue. The SDK's own thread sends them, and the
oldest are dropped if the collector does not keep up.
"""

import logging
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from urllib.parse import SplitResult, urlsplit

from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter as GrpcExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter as HttpExporter
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter

from engine import StartupError
from frontends._server.status import VERSION
from frontends._server.throttle import ThrottledWarning

# At shutdown, the collector has this long to take the last spans. The SDK would wait for 30 s.
_FLUSH_SECONDS = 2


@contextmanager
def exporting_to(endpoint: str) -> Iterator[TracerProvider]:
    """Yield a provider whose spans go to this collector. It is not made the process's global."""
    with _throttling_sdk_log():
        try:
            processor = BatchSpanProcessor(_exporter(endpoint))
            provider = TracerProvider(resource=_resource(), shutdown_on_exit=False)
        except StartupError:
            raise
        except Exception as error:  # The SDK's errors have no common class.
            raise StartupError(
                f"otlp_traces_endpoint: an OTEL_ variable is wrong: {error}"
            ) from None
        provider.add_span_processor(processor)
        try:
            yield provider
        finally:
            flush = threading.Thread(target=provider.shutdown, name="foveal-spans", daemon=True)
            flush.start()
            flush.join(_FLUSH_SECONDS)


def _exporter(endpoint: str) -> SpanExporter:
    """Return the exporter for the protocol that the environment chooses, which is gRPC in vLLM."""
    url = _parse_endpoint(endpoint)
    protocol = _variable("PROTOCOL") or "grpc"
    if protocol == "grpc":
        # As in vLLM, only a scheme such as https turns TLS on, unless the variable decides.
        return GrpcExporter(endpoint, insecure=None if _variable("INSECURE") else True)
    if protocol != "http/protobuf":
        raise StartupError(
            "otlp_traces_endpoint: OTEL_EXPORTER_OTLP_TRACES_PROTOCOL must be grpc or "
            f"http/protobuf, not {protocol!r}"
        )
    if url.scheme not in ("http", "https"):
        raise StartupError("otlp_traces_endpoint: http/protobuf needs an http:// or https:// URL")
    if not url.path.strip("/"):
        url = url._replace(path="/v1/traces")
    return HttpExporter(url.geturl())


def _parse_endpoint(endpoint: str) -> SplitResult:
    """Return the parts of a URL or of `host:port`. No error quotes it, as it may hold a key."""
    try:
        url = urlsplit(endpoint if "://" in endpoint else f"//{endpoint}")
        is_valid = bool(url.hostname) and url.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise StartupError("otlp_traces_endpoint: it must be like grpc://collector:4317")
    if "@" in url.netloc:
        raise StartupError(
            "otlp_traces_endpoint: a password in it would reach the log; "
            "use OTEL_EXPORTER_OTLP_TRACES_HEADERS"
        )
    return url


def _variable(name: str) -> str | None:
    """Return an exporter's variable for traces, or else the one for all signals."""
    for_traces = os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}")
    return for_traces or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}")


def _resource() -> Resource:
    """Describe this process. Its service is `foveal`, unless the environment names another."""
    resource = Resource.create({"service.version": VERSION, "process.pid": os.getpid()})
    if str(resource.attributes["service.name"]).startswith("unknown_service"):
        return resource.merge(Resource({"service.name": "foveal"}))
    return resource


class _SdkLogHandler(logging.Handler):
    """Passes the SDK's warnings on to our log, where a dead collector must not flood it."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._warning = ThrottledWarning()  # The handler's lock makes it safe for any thread.

    def emit(self, record: logging.LogRecord) -> None:
        if record.name.startswith("opentelemetry.trace"):
            return  # These quote a caller's malformed `tracestate`.
        if record.name == "opentelemetry.util.re":  # This quotes a header, which may be a key.
            self._warning.log(
                "Tracing: a header in an OTEL_ variable is not of the form name=value"
            )
        else:
            self._warning.log(f"Tracing: {record.getMessage()[:300]}")


@contextmanager
def _throttling_sdk_log() -> Iterator[None]:
    sdk_log = logging.getLogger("opentelemetry")
    handler = _SdkLogHandler()
    propagated = sdk_log.propagate
    sdk_log.addHandler(handler)
    sdk_log.propagate = False
    try:
        yield
    finally:
        sdk_log.propagate = propagated
        sdk_log.removeHandler(handler)
