"""Gives each replica its devices and its share of the cores. The parent runs this at start-up."""

import sys
from collections import Counter

import anyio
from msgspec.structs import replace

from engine import Settings, StartupError, usable_cores

_COUNT_GPUS = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


async def count_gpus(settings: Settings) -> int:
    """Return how many GPUs the replicas may see. Only torch knows, so another process asks it."""
    if settings.device == "cpu":
        return 0
    result = await anyio.run_process([sys.executable, "-P", "-c", _COUNT_GPUS], check=False)
    if result.returncode:
        cause = result.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise StartupError(f"device: torch cannot count the GPUs: {cause}")
    return int(result.stdout.split()[-1])


def place_replicas(settings: Settings, num_replicas: int, num_gpus: int) -> list[Settings]:
    """Return the settings of each replica.

    Replicas take groups of `tensor_parallel_size` consecutive GPUs in turn, starting at `device`.
    For example, three replicas of two ranks on four GPUs get GPUs 0-1, 2-3 and 0-1, and the first
    and the last each take half of those GPUs' memory.
    """
    devices = _devices(settings, num_replicas, num_gpus)
    num_replicas_by_device = Counter(devices)
    num_threads = settings.threads or usable_cores()
    if settings.grpc_port is not None and settings.grpc_port + num_replicas > 1 << 16:
        raise StartupError("grpc_port: each replica takes the next port, and there are too few")

    placed = []
    for index, device in enumerate(devices):
        own = replace(
            settings,
            device=device,
            engines_per_device=settings.engines_per_device * num_replicas_by_device[device],
            threads=max(1, (num_threads + num_replicas - 1 - index) // num_replicas),
            master_addr=None,  # A replica's ranks then meet on a free port of the loopback.
        )
        if settings.grpc_port is not None:
            own = replace(own, grpc_port=settings.grpc_port + index)
        if settings.seed is not None:  # With one seed, all replicas would draw the same samples.
            own = replace(own, seed=settings.seed + index)
        placed.append(own)
    return placed


def _devices(settings: Settings, num_replicas: int, num_gpus: int) -> list[str]:
    """Return the device of each replica's first rank."""
    if settings.device == "cpu" or (settings.device == "auto" and not num_gpus):
        return ["cpu"] * num_replicas
    first_gpu = int(settings.device.partition(":")[2] or 0)
    num_ranks = settings.tensor_parallel_size
    num_groups = (num_gpus - first_gpu) // num_ranks
    if num_groups < 1:
        raise StartupError(
            f"device: a replica needs {num_ranks} GPU(s) from cuda:{first_gpu} on, "
            f"and torch sees {num_gpus} in all"
        )
    return [f"cuda:{first_gpu + index % num_groups * num_ranks}" for index in range(num_replicas)]
