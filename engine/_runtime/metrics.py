"""Prometheus metrics. Each engine has its own registry."""

from bisect import bisect_left
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from itertools import accumulate

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from engine._api.results import Adjustments, Stats, Usage

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS = tuple(1 << bits for bits in range(2, 21, 2))


class Metrics:
    """Every field of `Stats`, and the histograms that the loop fills."""

    def __init__(self, stats: Callable[[], Stats]) -> None:
        self._stats = stats
        self._gap_counts, self._gap_sum = [0] * (len(_SECONDS) + 1), 0.0
        self._registry = registry = CollectorRegistry()
        registry.register(self)

        def seconds(name: str, about: str, *labels: str) -> Histogram:
            name = f"foveal_{name}_seconds"
            return Histogram(name, about, labels, buckets=_SECONDS, registry=registry)

        def tokens(name: str, about: str) -> Histogram:
            return Histogram(f"foveal_request_{name}", about, buckets=_TOKENS, registry=registry)

        self._prompt = tokens("prompt_tokens", "In the prompt of a finished request")
        self._generated = tokens("generated_tokens", "In the reply of a finished request")
        self._whole = seconds("request", "From admission to the last token")
        self.first_token = seconds("time_to_first_token", "From admission to the first token")
        self.queue = seconds("queue", "From the end of preprocessing to the first step")
        self.media = seconds("media_stage", "In one stage of a media item", "stage")
        self.loop_lag = seconds("event_loop_lag", "How late the event loop runs a timer")
        self.requests = Counter("foveal_requests", "Ended requests", ["outcome"], registry=registry)
        about = "Media parts that were scaled down to fit"
        self._scaled = Counter("foveal_scaled_media", about, registry=registry)
        about = "Frames that videos lost to fit"
        self._dropped_frames = Counter("foveal_dropped_frames", about, registry=registry)

    def observe_scaling(self, adjustments: Adjustments) -> None:
        self._scaled.inc(len(adjustments.scaled_media))
        self._dropped_frames.inc(sum(adjustments.dropped_frames.values()))

    def stage(self, name: str) -> AbstractContextManager[object]:
        return self.media.labels(name).time()

    def observe_finished(self, seconds: float, usage: Usage) -> None:
        self._whole.observe(seconds)
        self._prompt.observe(usage.prompt_tokens)
        self._generated.observe(usage.completion_tokens)

    def observe_token_gaps(self, seconds: float, count: int) -> None:
        """A step's streams share one gap, and a `Histogram` would take a call for each."""
        self._gap_counts[bisect_left(_SECONDS, seconds)] += count
        self._gap_sum += seconds * count

    def collect(self) -> Iterable[Metric]:
        bounds = [*(str(float(bound)) for bound in _SECONDS), "+Inf"]
        buckets = list(zip(bounds, accumulate(self._gap_counts), strict=True))
        about = "Between two tokens of a request"
        yield HistogramMetricFamily("foveal_inter_token_seconds", about, buckets, self._gap_sum)
        for name, value in msgspec.structs.asdict(self._stats()).items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"foveal_{name}", name.replace("_", " ").capitalize(), value)

    def render(self) -> str:
        return generate_latest(self._registry).decode()
