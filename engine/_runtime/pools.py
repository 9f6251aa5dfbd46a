"""The worker pools, sized by the cores that this process can really use.

The event loop submits their jobs.
"""

import math
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from engine._api.settings import Settings, media_policy
from engine._runtime.siblings import current_siblings
from media import PdfRenderer, Pool

# There is one PDF process for this much of the memory budget, so slow pages leave most to images.
_BUDGET_BYTES_PER_PDF_PROCESS = 512 << 20
# These files hold a CPU quota and its period, in cgroups version 2 and version 1.
_CGROUP_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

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
        """Run the function in a worker, once the calling input's siblings leave it a share."""
        siblings = current_siblings.get()
        try:
            if siblings is None:
                return await super().run(fn, *args)
            async with siblings.pool_share(self, self._share):
                return await super().run(fn, *args)
        finally:
            del fn, args  # A traceback through this frame must not keep them alive.


class Pools:
    """The five pools. Each has its own limit, so that no kind of work can starve another."""

    def __init__(self, settings: Settings) -> None:
        self.num_compute_threads = settings.threads or usable_cores()
        self.num_media_workers = settings.cpu_workers or self.num_compute_threads
        num_text_workers = max(2, self.num_media_workers)
        affordable_processes = settings.media_memory_bytes // _BUDGET_BYTES_PER_PDF_PROCESS
        # There are at least two, so that one slow page does not stop all others.
        self.num_pdf_workers = max(2, min(self.num_media_workers, affordable_processes))

        self.io = Pool("foveal-io", settings.io_workers)
        self.cpu = FairPool(
            "foveal-media",
            self.num_media_workers,
            share=self.num_media_workers,
            initializer=self._use_one_torch_thread,
        )
        self.text = FairPool("foveal-text", num_text_workers, share=num_text_workers // 2)
        self.grammar = Pool("foveal-grammar", self.num_media_workers)
        self.pdf = Pool("foveal-pdf", self.num_pdf_workers, self._use_one_torch_thread)
        self.all = (self.io, self.cpu, self.text, self.grammar, self.pdf)
        # It has a process for each thread of the PDF pool.
        self.renderer = PdfRenderer(media_policy(settings))

    def _use_one_torch_thread(self) -> None:
        from engine._runner.startup import use_torch_threads

        use_torch_threads(1, default=self.num_compute_threads)


def usable_cores(root: Path = Path("/sys")) -> int:
    """Return the physical cores in our affinity mask, or the container's quota if that is less."""
    if not hasattr(os, "sched_getaffinity"):
        return os.cpu_count() or 1
    cpus = os.sched_getaffinity(0)
    num_cores = len(cpus)
    with suppress(OSError):  # Two hyperthreads count as one, as they share their vector units.
        siblings_file = "devices/system/cpu/cpu{}/topology/thread_siblings_list"
        num_cores = len({(root / siblings_file.format(cpu)).read_text() for cpu in cpus})
    for files in _CGROUP_QUOTA_FILES:
        with suppress(OSError, ValueError):  # That version is not in use, or the quota is "max".
            text = " ".join((root / "fs/cgroup" / name).read_text() for name in files)
            quota, period = map(int, text.split())
            if quota > 0:
                num_cores = min(num_cores, math.ceil(quota / period))
    return num_cores
