"""Measures a GPU's memory at start-up, on the scheduler thread.

The figures are the driver's, so they include what torch's allocator loses to fragmentation. On CPU
tensors the host's memory stands in, and work takes none of it.
"""

from collections.abc import Callable

import torch

from engine._runner.capacity import host_memory


class GpuMemory:
    """`utilization` is the share of the device that may be in use, by all processes together."""

    def __init__(self, device: torch.device, utilization: float) -> None:
        self._is_gpu = device.type == "cuda"
        self._free_at_start, self.total = (
            torch.cuda.mem_get_info() if self._is_gpu else host_memory()
        )
        self.unused = int(self.total * (1 - utilization))

    def _free(self) -> int:
        return torch.cuda.mem_get_info()[0] if self._is_gpu else self._free_at_start

    def spare(self) -> int:
        """Empty torch's cache, and return the bytes that may still be taken, even if negative."""
        torch.cuda.empty_cache()
        return self._free() - self.unused

    def held_by_torch(self) -> int:
        return torch.cuda.memory_reserved() if self._is_gpu else 0

    def needed_by(self, work: Callable[[], object]) -> int:
        """Run the work, and return the most memory that it had torch reserve."""
        torch.cuda.empty_cache()
        before = self._free()
        work()
        return max(0, before - self._free())
