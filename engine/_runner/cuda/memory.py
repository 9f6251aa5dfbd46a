"""How much of a GPU's memory is left for the caches. On CPU tensors, the host's stands in."""

from collections.abc import Callable

import torch

from engine._runner.capacity import host_memory


def spare_bytes(device: torch.device, share: float) -> int:
    """What torch has reserved counts as taken, so room that a trial needed stays free for it."""
    free, total = torch.cuda.mem_get_info() if device.type == "cuda" else host_memory()
    return max(0, free - int(total * (1 - share)))


def peak_bytes(device: torch.device, work: Callable[[], None]) -> int:
    """The most that `work` took, beyond what it kept."""
    if device.type != "cuda":
        work()
        return 0
    torch.cuda.reset_peak_memory_stats()
    work()
    return torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
