"""Fills a static buffer on the device with one call of torch's.

Each such call gives up the GIL, and a busy event loop is slow to give it back. So a step makes
as few as it can: its arrays are written with numpy, through views that are made once.
"""

import math
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


class Mirror:
    """Its `twins` in pinned memory take turns. Each must have been copied when its turn returns."""

    def __init__(self, buffer: Tensor, twins: int = 1) -> None:
        self.buffer = buffer
        self._twins = torch.zeros(
            twins, buffer.numel(), dtype=buffer.dtype, pin_memory=buffer.is_cuda
        )
        self._views: dict[tuple[int, ...], tuple[NDArray[Any], Tensor, Tensor]] = {}
        self._turn, self._count = 0, twins

    def array(self, *shape: int) -> NDArray[Any]:
        """For the buffer's first corner of that shape. It holds old values."""
        self._turn = (self._turn + 1) % self._count
        if (key := (self._turn, *shape)) not in self._views:
            twin = self._twins[self._turn, : math.prod(shape)].view(shape)
            self._views[key] = twin.numpy(), twin, self.buffer[tuple(map(slice, shape))]
        array, self._twin, self._corner = self._views[key]
        return array

    def send(self) -> None:
        self._corner.copy_(self._twin, non_blocking=True)

    def fetch(self) -> None:
        self._twin.copy_(self._corner, non_blocking=True)
