"""An engine's Prometheus metrics, in a registry of its own.

The event loop records them, except the encoder's time, which the scheduler thread records.
"""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager

import msgspec
from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine._api.results import Adjustments, RequestRecord, Stats, Usage
from engine._runtime.bucket_counts import BucketCounts
from engine._runtime.vllm_metrics import VllmMetrics

# These are the upper bounds of the histograms' buckets.
_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TOKENS = tuple(1 << bits for bits in range(2, 21, 2))


class Metrics:
    """Exports every field of `Stats`, and the histograms and counters of requests.

    `vllm` is given the same observations, and is rendered with them.
    """

    def __init__(self, stats: Callable[[], Stats], vllm: VllmMetrics | None) -> None:
        self._stats = stats
        self._vllm = vllm
        self._token_gaps = BucketCounts(
            "foveal_inter_token_seconds", "Between two tokens of a request", _SECONDS
        )
        registry = CollectorRegistry()
        registry.register(self)
        if vllm:
            registry.register(vllm)
        self._registry = registry

        def seconds(name: str, about: str, *labels: str) -> Histogram:
            name = f"foveal_{name}_seconds"
            return Histogram(name, about, labels, buckets=_SECONDS, registry=registry)

        def tokens(name: str, about: str) -> Histogram:
            return Histogram(f"foveal_request_{name}", about, buckets=_TOKENS, registry=registry)

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"foveal_{name}", about, labels, registry=registry)

        self._prompt_tokens = tokens("prompt_tokens", "In the prompt of a finished request")
        self._generated_tokens = tokens("generated_tokens", "In the reply of a finished request")
        self._request_seconds = seconds("request", "From admission to the last token")
        self._stage_seconds = seconds("request_stage", "In one stage of a request", "stage")
        self._first_token = seconds("time_to_first_token", "From admission to the first token")
        self.queue = seconds("queue", "From the end of preprocessing to the first step")
        self.media = seconds("media_stage", "In one stage of a media item", "stage")
        self.loop_lag = seconds("event_loop_lag", "How late the event loop runs a timer")
        self.requests = counter("requests", "Ended requests", "outcome")
        self._scaled_media = counter("scaled_media", "Media parts that were scaled down to fit")
        self._dropped_frames = counter("dropped_frames", "Frames that videos lost to fit")

    def time_media_stage(self, name: str) -> AbstractContextManager[object]:
        """Return a context manager that times one stage of one media item."""
        return self.media.labels(name).time()

    def observe_scaling(self, adjustments: Adjustments) -> None:
        """Count a request's parts that were scaled down, and the frames that they lost."""
        self._scaled_media.inc(len(adjustments.scaled_media))
        self._dropped_frames.inc(sum(adjustments.dropped_frames.values()))

    def observe_finished(self, seconds: float, usage: Usage) -> None:
        """Record the duration and the tokens of a choice that has finished."""
        self._request_seconds.observe(seconds)
        self._prompt_tokens.observe(usage.prompt_tokens)
        self._generated_tokens.observe(usage.completion_tokens)

    def observe_request(self, records: Sequence[RequestRecord]) -> None:
        """Record a request that was meant for the scheduler, once all its choices have ended."""
        for record in records:
            for stage, seconds in msgspec.structs.asdict(record.timing).items():
                if seconds:
                    self._stage_seconds.labels(stage).observe(seconds)
        if self._vllm:
            self._vllm.observe_request(records)

    def observe_first_token(self, seconds: float) -> None:
        """Record the time from a choice's admission to its first token."""
        self._first_token.observe(seconds)
        if self._vllm:
            self._vllm.first_token.observe(seconds)

    def observe_token_gaps(self, seconds: float, count: int) -> None:
        """Record `count` equal gaps between tokens."""
        self._token_gaps.observe(seconds, count)
        if self._vllm:
            self._vllm.token_gaps.observe(seconds, count)

    def observe_step(self, num_tokens: int) -> None:
        """Record the tokens that a step has generated, with those of the prefills that it ended."""
        if self._vllm and num_tokens:
            self._vllm.step_tokens.observe(num_tokens)

    def collect(self) -> Iterable[Metric]:
        """Yield the metrics that are kept outside the registry, which calls this."""
        yield self._token_gaps.metric(labels={})
        for name, value in msgspec.structs.asdict(self._stats()).items():
            family = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            yield family(f"foveal_{name}", name.replace("_", " ").capitalize(), value)

    def render(self) -> str:
        """Return all metrics in Prometheus's text format."""
        return generate_latest(self._registry).decode()
