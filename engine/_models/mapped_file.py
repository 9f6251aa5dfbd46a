"""Maps a safetensors file read-only, for a weight that is too large to be loaded.

Unlike torch's mapping, this one commits no memory, so the file may be larger than the memory.
The scheduler thread runs it while the model loads, as does each other rank.
"""

import json
import mmap
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_LENGTH_BYTES = 8  # The file starts with the length of its header.


class MappedWeight(NamedTuple):
    """A weight in its file. The mapping lasts as long as `data` does."""

    dtype: str  # This is safetensors' name for it, such as "BF16".
    shape: list[int]
    data: NDArray[np.uint8]


class MappedFile:
    """A file that `weight_names` has checked, and whose weights are read at scattered places."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            header_length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            self._header = json.loads(file.read(header_length))
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        # By default, the system reads a hundred pages or so around each one that is missing.
        mapping.madvise(mmap.MADV_RANDOM)
        self._data = np.frombuffer(mapping, np.uint8, offset=_LENGTH_BYTES + header_length)

    def weight(self, key: str) -> MappedWeight:
        """Return the weight that is stored under this key, without reading it."""
        entry = self._header[key]
        start, end = entry["data_offsets"]
        return MappedWeight(entry["dtype"], entry["shape"], self._data[start:end])
