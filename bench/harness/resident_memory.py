"""Reads a process's resident memory, and its peak, from Linux's /proc."""

import re
from pathlib import Path
from typing import Literal


class ProcessMemory:
    """The resident memory of one process. The peak is the kernel's own high-water mark."""

    def __init__(self, pid: int | Literal["self"]) -> None:
        self._folder = Path(f"/proc/{pid}")

    def current_bytes(self) -> int:
        """Return the resident memory at this moment."""
        return self._read_status("VmRSS")

    def peak_bytes(self) -> int:
        """Return the highest resident memory since `reset_peak`."""
        return self._read_status("VmHWM")

    def reset_peak(self) -> None:
        """Restart the high-water mark from the current level."""
        (self._folder / "clear_refs").write_text("5")

    def _read_status(self, field: str) -> int:
        status = (self._folder / "status").read_text()
        [kib] = re.findall(rf"{field}:\s*(\d+)", status)
        return int(kib) * 1024
