"""A process's place among those that share a model's weights."""

from typing import Any

import torch
from torch import Tensor

from engine._ops.narrow import LEAST_GROUP


class Ranks:
    """Every rank makes the same calls in the same order. Alone, each call does nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size = rank, size
        # Of `torch.distributed`, once all have loaded: for the device's tensors, and the host's.
        self.device_group: Any = None
        self.host_group: Any = None

    def share(self, count: int) -> slice:
        """This rank's, of that many. Where it can, it cuts through no group of quantised inputs."""
        unit = LEAST_GROUP if count % LEAST_GROUP == 0 and count >= LEAST_GROUP * self.size else 1
        start, end = (count // unit * n // self.size * unit for n in (self.rank, self.rank + 1))
        return slice(start, end)

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place: the sum, in the same bits on all."""
        if self.size > 1:
            self.device_group.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """In place: that of rank 0."""
        if self.size > 1:
            self.device_group.broadcast([x]).wait()
        return x

    def least(self, number: int) -> int:
        if self.size == 1:
            return number
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        self.host_group.allreduce([numbers]).wait()
        return int(numbers.min())
