"""Keeps the server's Prometheus metrics, beside the engine's. It runs on the event loop."""

from collections.abc import Iterator

from prometheus_client.core import GaugeMetricFamily, Metric

from engine import Engine
from frontends._server.reply_metrics import ReplyMetrics
from frontends._server.status import VERSION, served_name


class ServerMetrics(ReplyMetrics):
    """Measures the server's replies and its process, and says which model it serves."""

    def __init__(self, engine: Engine) -> None:
        super().__init__()
        self._engine = engine
        self._registry.register(self)

    def render(self) -> str:
        """Return the engine's and the server's metrics in Prometheus's text format."""
        return self._engine.metrics() + super().render()

    def collect(self) -> Iterator[Metric]:
        """Yield the gauge that names the model. The registry calls this."""
        labels = ["model_name", "version"]
        gauge = GaugeMetricFamily("foveal_model_info", "What is served", labels=labels)
        gauge.add_metric([served_name(self._engine), VERSION], 1)
        yield gauge
