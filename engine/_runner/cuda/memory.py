"""Measures a GPU's memory at start-up, on the scheduler thread or a follower's main thread.

The figures are the driver's, so they include what torch's allocator loses to fragmentation. On CPU
tensors the host's memory stands in, and work takes none of it.
"""

from collections.abc import Callable

import torch

from engine._runner.capacity import host_memory


class GpuMemory:
    """The memory of one GPU, of which all processes together may use the share `utilization`."""

    def __init__(self, device: torch.device, utilization: float) -> None:
        self._is_gpu = device.type == "cuda"
        if self._is_gpu:
            self._free_bytes_at_start, self.total_bytes = torch.cuda.mem_get_info()
        else:
            self._free_bytes_at_start, self.total_bytes = host_memory()
        self.unused_bytes = int(self.total_bytes * (1 - utilization))

    def _free_bytes(self) -> int:
        if not self._is_gpu:
            return self._free_bytes_at_start
        free_bytes, _ = torch.cuda.mem_get_info()
        return free_bytes

    def spare_bytes(self) -> int:
        """Empty torch's cache, and return the bytes that may still be taken, even if negative."""
        torch.cuda.empty_cache()
        return self._free_bytes() - self.unused_bytes

    def reserved_by_torch(self) -> int:
        """Return the bytes that torch's allocator has taken from the driver."""
        return torch.cuda.memory_reserved() if self._is_gpu else 0

    def needed_by(self, work: Callable[[], object]) -> int:
        """Run the work, and return the peak number of bytes that it had torch reserve."""
        torch.cuda.empty_cache()
        free_bytes_before = self._free_bytes()
        work()
        return max(0, free_bytes_before - self._free_bytes())
