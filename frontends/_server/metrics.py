"""Keeps the server's Prometheus metrics, beside the engine's. It runs on the event loop."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from engine import Engine
from frontends._server.reply_metrics import ReplyMetrics
from frontends._server.status import VERSION, served_name


class ServerMetrics(ReplyMetrics):
    """Measures the server's replies and its process, and reports vLLM's gauges if asked to."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._registry.register(self)

    def render(self) -> str:
        """Return the engine's and the server's metrics in Prometheus's text format."""
        return self._engine.metrics() + super().render()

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
