"""Adds up the metrics of the replicas and their parent, on the parent's event loop."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from statistics import fmean

import anyio
import anyio.to_thread
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.parser import text_string_to_metric_families

from frontends._replicas.call import NotListeningError, ReplicaLostError
from frontends._replicas.replica import Replica
from frontends._server.reply_metrics import ReplyMetrics

_SCRAPE_SECONDS = 2
_CACHE_CONFIG_METRIC = "vllm:cache_config_info"
_ADAPTERS_METRIC = "vllm:lora_requests_info"
# The parent sees every HTTP reply, also those that it has refused or has sent a second time.
_REPLY_METRICS = ("foveal_replies", "foveal_reply_seconds", "foveal_request_bytes")


class FleetMetrics(ReplyMetrics):
    """Reports the whole server under the names that a single server has.

    A counter never goes backwards, as what a replica's earlier processes have reported is kept.
    """

    def __init__(self) -> None:
        super().__init__()
        # Each replica has the number of its process's start, and what that process reported last.
        self._latest: dict[Replica, tuple[int, list[Metric]]] = {}
        self._retired: list[Metric] = []
        self._lock = anyio.Lock()

    async def render_all(self, replicas: Sequence[Replica]) -> bytes:
        """Return the metrics as Prometheus's text. A silent replica counts as it last was."""
        async with self._lock:
            async with anyio.create_task_group() as tasks:
                for replica in replicas:
                    tasks.start_soon(self._scrape, replica)
            families = [*self._retired, *self._registry.collect(), *_replica_families(replicas)]
            for _, latest in self._latest.values():
                families += latest
        families = _with_one_cache_config(families)
        return await anyio.to_thread.run_sync(lambda: generate_latest(_Merged(families)))

    async def take_last_counts(self, replica: Replica) -> None:
        """Scrape a replica that is about to end, so that none of its work goes uncounted."""
        async with self._lock:
            await self._scrape(replica)

    async def _scrape(self, replica: Replica) -> None:
        num_starts = replica.num_starts
        if replica in self._latest:
            scraped_start, latest = self._latest[replica]
            if scraped_start != num_starts or replica.pid is None:
                counters = [family for family in latest if family.type != "gauge"]
                self._retired = _Merged([*self._retired, *counters]).collect()
                del self._latest[replica]

        status = None
        with anyio.move_on_after(_SCRAPE_SECONDS), suppress(NotListeningError, ReplicaLostError):
            status, text = await replica.get("/metrics")
        if status == 200 and replica.num_starts == num_starts:
            self._latest[replica] = (num_starts, await anyio.to_thread.run_sync(_parse, text))


def _parse(text: bytes) -> list[Metric]:
    """Return a replica's metrics, without its HTTP replies. gRPC's do not pass the parent."""
    families = list(text_string_to_metric_families(text.decode()))
    for family in families:
        if family.name.startswith(_REPLY_METRICS):
            family.samples = [sample for sample in family.samples if _is_grpc(sample.labels)]
    return families


def _is_grpc(labels: dict[str, str]) -> bool:
    """Return whether the route is a gRPC method, which starts with its package: `/a.B/C`."""
    return "." in labels.get("route", "")


def _replica_families(replicas: Sequence[Replica]) -> Iterator[Metric]:
    ready = GaugeMetricFamily("foveal_replica_ready", "1 if it takes requests", labels=["replica"])
    requests = GaugeMetricFamily("foveal_replica_requests", "In flight", labels=["replica"])
    restarts = CounterMetricFamily("foveal_replica_restarts", "New processes", labels=["replica"])
    for replica in replicas:
        labels = [str(replica.index)]
        ready.add_metric(labels, 1 if replica.state == "ready" else 0)
        requests.add_metric(labels, len(replica.requests))
        restarts.add_metric(labels, max(0, replica.num_starts - 1))
    yield from (ready, requests, restarts)


class _Merged:
    """A collector that has one sample for each name and set of labels among its families."""

    def __init__(self, families: Iterable[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        merged: dict[str, Metric] = {}
        values = defaultdict(list)
        for family in self._families:
            if family.name not in merged:
                merged[family.name] = Metric(family.name, family.documentation, family.type)
            for sample in family.samples:
                # These times of creation would mean nothing once they were merged.
                if not sample.name.endswith("_created"):
                    labels = tuple(sorted(sample.labels.items()))
                    values[family.name, sample.name, labels].append(sample.value)
        for (family_name, name, labels), samples in values.items():
            merged[family_name].add_sample(name, dict(labels), _combine(name, samples))
        if _ADAPTERS_METRIC in merged:
            _join_adapter_lists(merged[_ADAPTERS_METRIC])
        return [family for family in merged.values() if family.samples]


def _with_one_cache_config(families: list[Metric]) -> list[Metric]:
    """Replace the replicas' descriptions of their KV caches, whose sizes are labels, with one."""
    configs = [family for family in families if family.name == _CACHE_CONFIG_METRIC]
    if not configs:
        return families
    num_blocks = sum(int(config.samples[0].labels["num_gpu_blocks"]) for config in configs)
    whole = Metric(_CACHE_CONFIG_METRIC, configs[0].documentation, "gauge")
    labels = configs[0].samples[0].labels | {"num_gpu_blocks": str(num_blocks)}
    whole.add_sample(_CACHE_CONFIG_METRIC, labels, 1)
    return [whole, *(family for family in families if family.name != _CACHE_CONFIG_METRIC)]


def _join_adapter_lists(family: Metric) -> None:
    """Leave one series that lists every replica's adapters, as gateways read only the newest."""
    newest = max(family.samples, key=lambda sample: sample.value)
    labels = dict(newest.labels)
    for label in ("running_lora_adapters", "waiting_lora_adapters"):
        names = {name for sample in family.samples for name in sample.labels[label].split(",")}
        labels[label] = ",".join(sorted(names - {""}))
    family.samples = [newest._replace(labels=labels)]


def _combine(name: str, values: list[float]) -> float:
    if name.endswith("_perc"):
        return fmean(values)
    if name.endswith(("_info", "_state")):
        return max(values)
    if name == "process_start_time_seconds":
        return min(values)
    return sum(values)
