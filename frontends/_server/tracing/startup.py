"""Starts tracing if `otlp_traces_endpoint` is set. The `tracing` extra is imported only then.

It runs on the event loop, before the server takes requests and after it has stopped.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from engine import Settings, StartupError
from frontends._server.reports import Tracer


def check_tracing(settings: Settings) -> None:
    """Raise `StartupError` if traces are asked for and could not start. This sends nothing."""
    with open_tracer(settings):
        pass


@contextmanager
def open_tracer(settings: Settings) -> Iterator[Tracer | None]:
    """Yield the tracer, or None if there is no collector. Raise `StartupError` if it cannot start.

    A collector that does not answer is no error. Leaving the block sends the spans still queued.
    """
    endpoint = settings.otlp_traces_endpoint
    if endpoint is None:
        yield None
        return
    try:
        from frontends._server.tracing.export import exporting_to
        from frontends._server.tracing.spans import SpanWriter
    except ImportError as error:
        raise StartupError(
            "otlp_traces_endpoint: traces need the tracing extra: "
            f"pip install '.[tracing]' in the clone ({error})"
        ) from None
    with exporting_to(endpoint) as provider:
        yield SpanWriter(provider, settings.served_model_names[0])
