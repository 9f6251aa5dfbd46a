"""How many cores this process can really use."""

import math
import os
from contextlib import suppress
from pathlib import Path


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
