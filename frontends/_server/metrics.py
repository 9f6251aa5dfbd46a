"""Keeps the server's Prometheus metrics, beside the engine's. It runs on the event loop."""

from collections.abc import Iterator

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Histogram,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import GaugeMetricFamily, Metric

from engine import Engine
from frontends._server.status import VERSION, served_name

_SECONDS_BUCKETS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_BYTES_BUCKETS = tuple(1 << bits for bits in range(10, 29, 2))


class ServerMetrics:
    """Measures the server's replies and its process, and reports vLLM's gauges if asked to."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = CollectorRegistry()
        self._registry.register(self)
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
        """Return the engine's and the server's metrics in Prometheus's text format."""
        return self._engine.metrics() + generate_latest(self._registry).decode()

    def collect(self) -> Iterator[Metric]:
        """Yield the gauges that are computed at each scrape. The registry calls this."""
        name = served_name(self._engine)
        yield _gauge("foveal_model_info", "What is served", 1, model_name=name, version=VERSION)
        if self._engine.settings.vllm_metrics:
            yield from self._vllm_gauges(name)

    def _vllm_gauges(self, model_name: str) -> Iterator[Metric]:
        stats = self._engine.stats()
        labels = {"engine": "0", "model_name": model_name}
        yield _gauge("vllm:num_requests_running", "Running", stats.requests_running, **labels)
        yield _gauge("vllm:num_requests_waiting", "Waiting", stats.requests_waiting, **labels)

        num_blocks = stats.kv_blocks_capacity
        usage = stats.kv_blocks_in_use / max(1, num_blocks)
        yield _gauge("vllm:kv_cache_usage_perc", "From 0 to 1", usage, **labels)
        # Older gateways read the usage under this name.
        yield _gauge("vllm:gpu_cache_usage_perc", "From 0 to 1", usage, **labels)

        info = self._engine.info
        if info and num_blocks:
            yield _gauge(
                "vllm:cache_config_info",
                "The KV cache",
                1,
                engine="0",
                block_size=info.kv_cache_tokens // num_blocks,
                num_gpu_blocks=num_blocks,
            )


def _gauge(name: str, description: str, value: float, **labels: object) -> Metric:
    gauge = GaugeMetricFamily(name, description, labels=list(labels))
    gauge.add_metric([str(label) for label in labels.values()], value)
    return gauge
