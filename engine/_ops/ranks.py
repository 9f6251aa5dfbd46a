"""A process's rank among those that share a model by tensor parallelism, and their collectives."""

from typing import Any

import torch
from torch import Tensor

from engine._ops.quantised_matrix import MIN_GROUP_SIZE


class Ranks:
    """The tensor-parallel group, as one of its ranks sees it.

    Every rank must call the same collectives in the same order. With one rank they do nothing.
    """

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank = rank
        self.size = size
        self._host_group: Any = None
        self._device_group: Any = None

    def connect(self, host_group: Any, device_group: Any) -> None:
        """Take the process groups for host and device tensors, once all ranks have loaded."""
        self._host_group = host_group
        self._device_group = device_group

    def shard(self, count: int) -> slice:
        """Return this rank's part of `count` items. If possible, it splits no quantised group."""
        has_whole_groups = count % MIN_GROUP_SIZE == 0 and count >= MIN_GROUP_SIZE * self.size
        unit = MIN_GROUP_SIZE if has_whole_groups else 1
        num_units = count // unit
        first_unit = num_units * self.rank // self.size
        end_unit = num_units * (self.rank + 1) // self.size
        return slice(first_unit * unit, end_unit * unit)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over all ranks, in place. Every rank gets the same bits."""
        if self.size > 1:
            self._device_group.allreduce([x]).wait()
        return x

    def broadcast(self, x: Tensor) -> Tensor:
        """Overwrite `x` with that of rank 0."""
        if self.size > 1:
            self._device_group.broadcast([x]).wait()
        return x

    def all_min(self, number: int) -> int:
        """Return the smallest of the numbers that the ranks give."""
        if self.size == 1:
            return number
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        self._host_group.allreduce([numbers]).wait()
        return int(numbers.min())
