"""Fills a static buffer on the device from pinned host memory, with one call of torch.

The scheduler thread, or a follower's main thread, runs this in every step. Each call of torch gives
up the GIL, and a busy event loop is slow to give it back. So a step makes as few calls as it can:
its arrays are written with numpy, through views that are made once.
"""

import math
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor


class _SlotViews(NamedTuple):
    """One shape's views of a slot, and of the part of the device buffer that it is copied to."""

    array: NDArray[Any]  # It shares its memory with `host`.
    host: Tensor
    device: Tensor


class StagingBuffer:
    """A ring of pinned host slots for one device buffer.

    A copy reads its slot only when the stream reaches it, which may be long after `send` returns.
    So the caller must know that a slot's copy has finished before the ring comes back to that slot.
    For example, the inputs of steps go through a ring of three:

        The host writes    into slot    which last held    while the device may have queued
        step 1             1            nothing            nothing
        step 2             2            nothing            step 1
        step 3             0            nothing            steps 1 and 2
        step 4             1            step 1             steps 2 and 3

    Writing step 4 is safe, because `CudaRunner.execute` never lets the host get further ahead. With
    a single slot, step 2 could overwrite the inputs of step 1 before they were copied. The device
    needs only one buffer, as its stream runs each copy after the step that read the old values.
    """

    _current: _SlotViews

    def __init__(self, buffer: Tensor, num_slots: int = 1) -> None:
        self.buffer = buffer
        self._slots = torch.zeros(
            num_slots, buffer.numel(), dtype=buffer.dtype, pin_memory=buffer.is_cuda
        )
        self._num_slots = num_slots
        self._slot_index = 0
        self._views: dict[tuple[int, tuple[int, ...]], _SlotViews] = {}

    def next_slot(self, *shape: int) -> NDArray[Any]:
        """Advance the ring, and return the slot as an array of this shape. It holds old values.

        The shape (2, 3) stands for `buffer[:2, :3]`, and only that part is sent or fetched.
        """
        self._slot_index = (self._slot_index + 1) % self._num_slots
        slot_and_shape = (self._slot_index, shape)
        if slot_and_shape not in self._views:
            self._views[slot_and_shape] = self._make_views(shape)
        self._current = self._views[slot_and_shape]
        return self._current.array

    def _make_views(self, shape: tuple[int, ...]) -> _SlotViews:
        host = self._slots[self._slot_index, : math.prod(shape)].view(shape)
        corner = tuple(slice(length) for length in shape)
        return _SlotViews(array=host.numpy(), host=host, device=self.buffer[corner])

    def send(self) -> None:
        """Copy the current slot to the device, without waiting."""
        self._current.device.copy_(self._current.host, non_blocking=True)

    def fetch(self) -> None:
        """Copy the device's values to the current slot, without waiting."""
        self._current.host.copy_(self._current.device, non_blocking=True)
