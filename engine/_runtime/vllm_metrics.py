"""The engine's metrics under vLLM's names, labels and buckets, for its dashboards and gateways.

They are kept only with the setting `vllm_metrics`. Everything here runs on the event loop.
"""

import time
from collections.abc import Callable, Iterator, Sequence

import msgspec
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from engine._api.results import ModelInfo, RequestRecord, Stats
from engine._api.settings import Settings
from engine._runtime.bucket_counts import BucketCounts

# These are the upper bounds of vLLM's buckets. A dashboard's thresholds rely on them.
# fmt: off
_REQUEST_SECONDS = (
    0.3, 0.5, 0.8, 1, 1.5, 2, 2.5, 5, 10, 15, 20, 30, 40, 50, 60, 120, 240, 480, 960, 1920, 7680,
)
_FIRST_TOKEN_SECONDS = (
    0.001, 0.005, 0.01, 0.02, 0.04, 0.06, 0.08, 0.1, 0.25, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40,
    80, 160, 640, 2560,
)
_TOKEN_GAP_SECONDS = (
    0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1, 2.5, 5, 7.5, 10, 20, 40, 80,
)
# fmt: on
_STEP_TOKENS = (1, *(1 << bits for bits in range(3, 15)))
_CHOICES = (1, 2, 5, 10, 20)
_PREEMPTIONS = (1, 2, 3, 4, 5, 10, 20)
# A scrape shows those of these that fit the model's context.
_TOKENS = tuple(digit * 10**power for power in range(9) for digit in (1, 2, 5))

_FINISHED = ("stop", "length", "repetition")


class AdaptersInUse(msgspec.Struct, frozen=True):
    """The adapters that have a running sequence, and those that have a waiting one."""

    running: Sequence[str] = ()
    waiting: Sequence[str] = ()
    num_loaded: int = 0


class VllmMetrics:
    """Keeps vLLM's histograms, and derives its gauges and counters at each scrape."""

    def __init__(
        self,
        settings: Settings,
        stats: Callable[[], Stats],
        info: Callable[[], ModelInfo | None],
        adapters_in_use: Callable[[], AdaptersInUse],
    ) -> None:
        self._may_have_adapters = bool(settings.lora_modules) or settings.allow_runtime_lora
        self._stats = stats
        self._info = info
        self._adapters_in_use = adapters_in_use
        self._labels = {"engine": "0", "model_name": settings.served_model_names[0]}
        self._num_ended = dict.fromkeys((*_FINISHED, "abort", "error"), 0)
        self._histograms: list[BucketCounts] = []
        self._token_histograms: list[BucketCounts] = []

        def histogram(name: str, about: str, bounds: Sequence[float]) -> BucketCounts:
            self._histograms.append(BucketCounts(f"vllm:{name}", about, bounds))
            return self._histograms[-1]

        def seconds(name: str, about: str) -> BucketCounts:
            return histogram(f"{name}_seconds", about, _REQUEST_SECONDS)

        def tokens(name: str, about: str) -> BucketCounts:
            self._token_histograms.append(BucketCounts(f"vllm:request_{name}", about, _TOKENS))
            return self._token_histograms[-1]

        self.first_token = histogram(
            "time_to_first_token_seconds", "From admission to the first token", _FIRST_TOKEN_SECONDS
        )
        self.token_gaps = histogram(
            "inter_token_latency_seconds", "Between two outputs of a request", _TOKEN_GAP_SECONDS
        )
        self.step_tokens = histogram(
            "iteration_tokens_total", "Tokens behind the outputs of one step", _STEP_TOKENS
        )
        self._mean_token_gap = histogram(
            "request_time_per_output_token_seconds", "A reply's mean gap", _TOKEN_GAP_SECONDS
        )
        self._choices = histogram("request_params_n", "Choices of a request", _CHOICES)
        self._preemptions = histogram("request_num_preemptions", "Of a request", _PREEMPTIONS)
        self._total = seconds("e2e_request_latency", "From admission to the last token")
        self._queue = seconds("request_queue_time", "In the stage queue")
        self._prefill = seconds("request_prefill_time", "In the stages encode and prefill")
        self._decode = seconds("request_decode_time", "In the stage decode")
        self._inference = seconds("request_inference_time", "In encode, prefill and decode")
        self._prompt_tokens = tokens("prompt_tokens", "In a prompt")
        self._computed_tokens = tokens("prefill_kv_computed_tokens", "In a prompt, and not cached")
        self._generated_tokens = tokens("generation_tokens", "In a reply")
        self._longest_reply = tokens("max_num_generation_tokens", "In a request's longest reply")
        self._max_tokens = tokens("params_max_tokens", "A request's max_tokens")

    def observe_request(self, records: Sequence[RequestRecord]) -> None:
        """Record an ended request from the records of its choices. A refusal is not counted."""
        for record in records:
            if record.outcome in self._num_ended:
                self._num_ended[record.outcome] += 1
        finished = [record for record in records if record.outcome in _FINISHED]
        for record in finished:
            self._observe_finished(record)
        if finished:
            self._choices.observe(len(records))
            self._longest_reply.observe(max(record.usage.completion_tokens for record in finished))

    def _observe_finished(self, record: RequestRecord) -> None:
        timing = record.timing
        self._total.observe(timing.total)
        self._queue.observe(timing.queue)
        # vLLM runs the encoder within the steps of a prefill.
        self._prefill.observe(timing.encode + timing.prefill)
        self._decode.observe(timing.decode)
        self._inference.observe(timing.encode + timing.prefill + timing.decode)
        self._preemptions.observe(record.num_preemptions)

        usage = record.usage
        self._prompt_tokens.observe(usage.prompt_tokens)
        self._computed_tokens.observe(usage.prompt_tokens - usage.cached_tokens)
        self._generated_tokens.observe(usage.completion_tokens)
        if record.max_tokens:
            self._max_tokens.observe(record.max_tokens)
        if record.first_token_at is not None:
            seconds = record.timeline[-1].end - record.first_token_at
            num_gaps = usage.completion_tokens - 1
            self._mean_token_gap.observe(seconds / num_gaps if num_gaps else 0)

    def collect(self) -> Iterator[Metric]:
        """Yield every metric. The registry calls this."""
        stats = self._stats()
        yield from self._gauges(stats)
        yield from self._counters(stats)
        for histogram in self._histograms:
            yield histogram.metric(self._labels)
        if self._may_have_adapters:
            yield self._adapter_gauge()

        info = self._info()
        if info is None:
            return
        for histogram in self._token_histograms:
            yield histogram.metric(self._labels, max_bound=info.max_model_len)
        num_blocks = stats.kv_blocks_capacity
        if num_blocks:
            labels = {
                "engine": "0",
                "block_size": str(info.kv_cache_tokens // num_blocks),
                "num_gpu_blocks": str(num_blocks),
            }
            yield _gauge("cache_config_info", "The KV cache", 1, labels)

    def _gauges(self, stats: Stats) -> Iterator[Metric]:
        labels = self._labels
        yield _gauge("num_requests_running", "Running", stats.requests_running, labels)
        yield _gauge("num_requests_waiting", "Waiting", stats.requests_waiting, labels)
        by_reason = labels | {"reason": "capacity"}
        yield _gauge("num_requests_waiting_by_reason", "Waiting", stats.requests_waiting, by_reason)
        usage = stats.kv_blocks_in_use / max(1, stats.kv_blocks_capacity)
        yield _gauge("kv_cache_usage_perc", "From 0 to 1", usage, labels)
        # Older gateways read the usage under this name.
        yield _gauge("gpu_cache_usage_perc", "From 0 to 1", usage, labels)
        # A dashboard shows a model as down without this.
        yield _gauge("engine_sleep_state", "Always awake", 1, labels | {"sleep_state": "awake"})

    def _counters(self, stats: Stats) -> Iterator[Metric]:
        num_media_items = stats.media_cache_hits_total + stats.media_decodes_total
        totals = {
            "prompt_tokens": stats.prompt_tokens_total,
            "prompt_tokens_cached": stats.cached_tokens_total,
            "generation_tokens": stats.generated_tokens_total,
            "num_preemptions": stats.preemptions_total,
            "prefix_cache_queries": stats.prompt_tokens_total,
            "prefix_cache_hits": stats.cached_tokens_total,
            "mm_cache_queries": num_media_items,
            "mm_cache_hits": stats.media_cache_hits_total,
            "spec_decode_num_drafts": stats.drafts_total,
            "spec_decode_num_draft_tokens": stats.draft_tokens_total,
            "spec_decode_num_accepted_tokens": stats.accepted_tokens_total,
        }
        for name, total in totals.items():
            about = name.replace("_", " ").capitalize()
            counter = CounterMetricFamily(f"vllm:{name}", about, labels=list(self._labels))
            counter.add_metric(list(self._labels.values()), total)
            yield counter

        yield self._counter_by("request_success", "finished_reason", self._num_ended)
        prompt_tokens = {
            "local_compute": stats.prompt_tokens_total - stats.cached_tokens_total,
            "local_cache_hit": stats.cached_tokens_total,
        }
        yield self._counter_by("prompt_tokens_by_source", "source", prompt_tokens)

    def _counter_by(self, name: str, label: str, totals: dict[str, int]) -> Metric:
        """Return a counter with a further label, which has a value for each of `totals`."""
        counter = CounterMetricFamily(f"vllm:{name}", f"By {label}", labels=[*self._labels, label])
        for value, total in totals.items():
            counter.add_metric([*self._labels.values(), value], total)
        return counter

    def _adapter_gauge(self) -> Metric:
        """Return the LoRA gauge. Its value is the time, as a gateway reads the newest series."""
        adapters = self._adapters_in_use()
        labels = {
            "max_lora": str(adapters.num_loaded),
            "running_lora_adapters": ",".join(adapters.running),
            "waiting_lora_adapters": ",".join(adapters.waiting),
        }
        return _gauge("lora_requests_info", "The adapters in use", time.time(), labels)


def _gauge(name: str, about: str, value: float, labels: dict[str, str]) -> Metric:
    gauge = GaugeMetricFamily(f"vllm:{name}", about, labels=list(labels))
    gauge.add_metric(list(labels.values()), value)
    return gauge
