"""Keeps the adapters that are in use in static buffers, where a CUDA graph finds them.

The scheduler thread runs this, as does each follower.

A graph cannot follow an adapter's own matrices. So each matmul has one more `down` and `up`, with
a fixed number of channels for each of its modules. An adapter is copied into as many of those as
its rank, and a mask on the device clears, in each row, the channels of all other adapters:

    channel              0   1   2   3
    adapter              7   7   2   free
    mask for adapter 7   0   0   1   1
    mask for adapter 2   1   1   0   1
    mask for no adapter  1   1   1   1
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from engine._models.adapters.matmul import LoraMatmul
from engine._ops.operands import LoraWeights

SLOTS = -1  # This takes the place of an adapter's number, and selects whatever the slots hold.
_FREE = -1  # No row has this adapter.


class GraphSlots:
    """The static buffers of these matmuls, with `num_channels` for each of their modules."""

    def __init__(self, matmuls: list[LoraMatmul], num_channels: int, device: torch.device) -> None:
        self._matmuls = matmuls
        self._channel_adapters = torch.full([num_channels], _FREE, dtype=torch.int32, device=device)
        self._placed: set[int] = set()
        self._num_used_channels = 0
        for matmul in matmuls:
            matmul.slots = matmul.pack(*matmul.zeros(num_channels))
        self.mask_widths = sorted({len(matmul.modules) * num_channels for matmul in matmuls})

    def place(self, lora_ranks: Mapping[int, int]) -> bool:
        """Make sure that the slots hold these adapters, or return False if they do not fit.

        The copies are on the steps' stream, so they come after any step that is still running.
        """
        num_channels = len(self._channel_adapters)
        if sum(lora_ranks.values()) > num_channels:
            return False
        missing = [number for number in lora_ranks if number not in self._placed]
        num_needed = sum(lora_ranks[number] for number in missing)
        if self._num_used_channels + num_needed > num_channels:
            self._channel_adapters.fill_(_FREE)
            self._placed.clear()
            self._num_used_channels = 0
            missing = list(lora_ranks)
        for number in missing:
            self._append(number, lora_ranks[number])
        return True

    def _append(self, number: int, lora_rank: int) -> None:
        """Copy an adapter into the first free channels."""
        channels = slice(self._num_used_channels, self._num_used_channels + lora_rank)
        for matmul in self._matmuls:
            assert matmul.slots is not None
            down, up = _by_module(matmul.slots, len(matmul.modules))
            down = down[:, channels].zero_()
            up = up[:, :, channels].zero_()
            if number in matmul.table.weights:
                own_down, own_up = _by_module(matmul.table.weights[number], len(matmul.modules))
                own_rank = own_down.shape[1]  # An adapter's rank may differ between matmuls.
                down[:, :own_rank].copy_(own_down)
                up[:, :, :own_rank].copy_(own_up)
        self._channel_adapters[channels].fill_(number)
        self._placed.add(number)
        self._num_used_channels += lora_rank

    def make_masks(self, row_adapters: Tensor) -> list[Tensor]:
        """Return the mask for each of `mask_widths`, from each row's adapter."""
        module_mask = row_adapters[:, None] != self._channel_adapters
        num_channels = len(self._channel_adapters)
        return [module_mask.repeat(1, width // num_channels) for width in self.mask_widths]


def _by_module(lora: LoraWeights, num_modules: int) -> tuple[Tensor, Tensor]:
    """Return views of `down` as [modules, rank, inputs], and `up` as [outputs, modules, rank]."""
    shape = (num_modules, -1)
    return lora.down.data.unflatten(0, shape), lora.up.data.unflatten(1, shape)
