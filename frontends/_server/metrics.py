"""The server's own metrics, beside the engine's: its replies, its process, and vLLM's gauges."""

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

_SECONDS = (0.01, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_BYTES = tuple(1 << bits for bits in range(10, 29, 2))


class Traffic:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._registry = into = CollectorRegistry()
        into.register(self)
        ProcessCollector(registry=into)
        by = ["route"]
        self._replies = Counter("foveal_replies", "Ended replies", [*by, "status"], registry=into)
        about = "From a request's arrival to the end of its reply"
        self._seconds = Histogram(
            "foveal_reply_seconds", about, by, buckets=_SECONDS, registry=into
        )
        about = "The body of an HTTP request"
        self._bytes = Histogram("foveal_request_bytes", about, by, buckets=_BYTES, registry=into)

    def count(self, route: str | None, status: object, seconds: float, size: int = 0) -> None:
        """`route` is None for a path that is not ours: each label is kept for ever."""
        route = route or "other"
        self._replies.labels(route, status).inc()
        self._seconds.labels(route).observe(seconds)
        if size:
            self._bytes.labels(route).observe(size)

    def collect(self) -> Iterator[Metric]:
        engine, name = self._engine, served_name(self._engine)
        yield _gauge("foveal_model_info", "What is served", 1, model_name=name, version=VERSION)
        if not engine.settings.vllm_metrics:
            return
        stats, labels = engine.stats(), {"engine": "0", "model_name": name}
        blocks = stats.kv_blocks_capacity
        yield _gauge("vllm:num_requests_running", "Running", stats.requests_running, **labels)
        yield _gauge("vllm:num_requests_waiting", "Waiting", stats.requests_waiting, **labels)
        for cache in ("kv", "gpu"):  # older gateways read the second
            used = stats.kv_blocks_in_use / max(1, blocks)
            yield _gauge(f"vllm:{cache}_cache_usage_perc", "From 0 to 1", used, **labels)
        if engine.info and blocks:
            sizes = {"block_size": engine.info.kv_cache_tokens // blocks, "num_gpu_blocks": blocks}
            yield _gauge("vllm:cache_config_info", "The KV cache", 1, engine="0", **sizes)

    def render(self) -> str:
        return self._engine.metrics() + generate_latest(self._registry).decode()


def _gauge(name: str, about: str, value: float, **labels: object) -> Metric:
    gauge = GaugeMetricFamily(name, about, labels=list(labels))
    gauge.add_metric(list(map(str, labels.values())), value)
    return gauge
