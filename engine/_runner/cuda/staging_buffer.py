"""Fills a static buffer on the device with one call of torch's.

Each such call gives up the GIL, and a busy event loop is slow to give it back. So a step makes
as few as it can: its arrays are written with numpy, through views that are made once.
"""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class StagingBuffer:
    """A ring of pinned host slots for one device buffer.

    A slot's copy must have finished before the slot is reused.
    """

    def __init__(self, buffer: Tensor, num_slots: int = 1) -> None:
        self.buffer = buffer
        self._slots = torch.zeros(
            num_slots, buffer.numel(), dtype=buffer.dtype, pin_memory=buffer.is_cuda
        )
        self._views: dict[tuple[int, ...], tuple[NDArray[Any], Tensor, Tensor]] = {}
        self._num_slots = num_slots
        self._slot_index = 0

    def array(self, *shape: int) -> NDArray[Any]:
        """Take the next slot, for the buffer's first corner of this shape. It holds old values."""
        self._slot_index = (self._slot_index + 1) % self._num_slots
        key = (self._slot_index, *shape)
        if key not in self._views:
            slot = self._slots[self._slot_index, : math.prod(shape)].view(shape)
            self._views[key] = slot.numpy(), slot, self.buffer[tuple(map(slice, shape))]
        array, self._slot, self._corner = self._views[key]
        return array

    def send(self) -> None:
        """Copy the current slot to the device, without waiting."""
        self._corner.copy_(self._slot, non_blocking=True)

    def fetch(self) -> None:
        """Copy the device's values to the current slot, without waiting."""
        self._slot.copy_(self._corner, non_blocking=True)
