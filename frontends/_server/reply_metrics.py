"""Keeps the Prometheus metrics of a server's replies and process. It runs on the event loop."""

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)

_SECONDS_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_BYTES_BUCKETS = tuple(1 << bits for bits in range(10, 29, 2))


class ReplyMetrics:
    """Measures a server's replies and its process. A subclass may register more collectors."""

    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        ProcessCollector(registry=self._registry)
        self._replies = Counter(
            "foveal_replies",
            "Ended replies",
            labelnames=["route", "status"],
            registry=self._registry,
        )
        self._reply_seconds = Histogram(
            "foveal_reply_seconds",
            "From a request's arrival to the end of its reply",
            labelnames=["route"],
            buckets=_SECONDS_BUCKETS,
            registry=self._registry,
        )
        self._request_bytes = Histogram(
            "foveal_request_bytes",
            "The body of an HTTP request",
            labelnames=["route"],
            buckets=_BYTES_BUCKETS,
            registry=self._registry,
        )

    def record_reply(
        self, route: str | None, status: object, seconds: float, num_body_bytes: int = 0
    ) -> None:
        """Count a finished request.

        `route` is None for a path that we do not serve. All such paths share one label, because
        each label is kept for ever.
        """
        route = route or "other"
        self._replies.labels(route, status).inc()
        self._reply_seconds.labels(route).observe(seconds)
        if num_body_bytes:
            self._request_bytes.labels(route).observe(num_body_bytes)

    def render(self) -> str:
        """Return the metrics in Prometheus's text format."""
        return generate_latest(self._registry).decode()
