"""The worker pools, sized by the cores that this process can really use."""

import math
import os
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from engine._api.settings import Settings, media_policy
from engine._runtime.siblings import current_siblings
from media import PdfRenderer, Pool

_BYTES_FOR_A_RENDERER = 512 << 20  # of the budget: slow pages then leave most of it to pictures

T = TypeVar("T")
Args = TypeVarTuple("Args")


class FairPool(Pool):
    """A pool in which all inputs of one call together have at most `share` jobs."""

    def __init__(
        self, name: str, capacity: int, share: int, initializer: Callable[[], None] | None = None
    ) -> None:
        super().__init__(name, capacity, initializer)
        self._share = share

    async def run(self, fn: Callable[[*Args], T], *args: *Args) -> T:
        siblings = current_siblings.get()
        try:
            async with siblings.pool_share(self, self._share) if siblings else nullcontext():
                return await super().run(fn, *args)
        finally:
            del fn, args  # A traceback through this frame must not keep them alive.


class Pools:
    """Each has its own limit, so that no kind of work can starve another."""

    def __init__(self, settings: Settings) -> None:
        self.threads = settings.threads or usable_cores()
        self.workers = settings.cpu_workers or self.threads
        self.io = Pool("foveal-io", settings.io_workers)
        self.cpu = FairPool("foveal-media", self.workers, self.workers, self._one_torch_thread)
        text_workers = max(2, self.workers)
        self.text = FairPool("foveal-text", text_workers, share=text_workers // 2)
        self.grammar = Pool("foveal-grammar", self.workers)
        affordable = settings.media_memory_bytes // _BYTES_FOR_A_RENDERER
        self.pdf_workers = max(2, min(self.workers, affordable))  # one slow page stops no others
        self.pdf = Pool("foveal-pdf", self.pdf_workers, self._one_torch_thread)
        self.renderer = PdfRenderer(media_policy(settings))  # a process for each thread of `pdf`
        self.all = (self.io, self.cpu, self.text, self.grammar, self.pdf)

    def _one_torch_thread(self) -> None:
        from engine._runner.startup import use_torch_threads

        use_torch_threads(1, default=self.threads)


def usable_cores(root: Path = Path("/sys")) -> int:
    """The physical cores in our affinity mask, or the container's quota if that is less."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    cores = len(cpus)
    with suppress(OSError):  # two hyperthreads share one set of vector units
        topology = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
        cores = len({(root / topology.format(cpu)).read_text() for cpu in cpus})
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):  # no such cgroup version, or the quota is "max"
            words = " ".join((root / "fs/cgroup" / name).read_text() for name in files).split()
            quota, period = map(int, words)
            if quota > 0:
                cores = min(cores, math.ceil(quota / period))
    return cores
