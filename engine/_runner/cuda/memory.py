"""Measures a GPU's memory at start-up, on the scheduler thread or a follower's main thread.

The figures are the driver's, so they include what torch's allocator loses to fragmentation. On CPU
tensors the host's memory stands in, and work takes none of it.
"""

from collections.abc import Callable

import torch

from engine._runner.capacity import host_memory

_CONTEXT_BYTES = 640 << 20  # The driver does not say what one process's CUDA context takes.


class GpuMemory:
    """The memory of one GPU, of which all processes together may use the share `utilization`.

    Where `num_engines` divide that share, this one keeps to its part however much is free. The
    others may be yet to start, or may not yet have allocated what they have planned for.
    """

    def __init__(self, device: torch.device, utilization: float, num_engines: int = 1) -> None:
        self._is_gpu = device.type == "cuda"
        if self._is_gpu:
            self._free_bytes_at_start, self.total_bytes = torch.cuda.mem_get_info()
        else:
            self._free_bytes_at_start, self.total_bytes = host_memory()
        self.unused_bytes = int(self.total_bytes * (1 - utilization))
        if num_engines > 1:
            part_bytes = (self.total_bytes - self.unused_bytes) // num_engines
            taken_bytes = self.reserved_by_torch() + _CONTEXT_BYTES
            beyond_part_bytes = self._free_bytes_at_start - (part_bytes - taken_bytes)
            self.unused_bytes = max(self.unused_bytes, beyond_part_bytes)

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
