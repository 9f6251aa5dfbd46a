"""What LoRA adapters add to one matmul. The scheduler thread runs it, as does each other rank.

Each adapter has its own `down` and `up` matrix, which only that adapter's rows pass:

    y = x @ weight.T + (x @ down.T) @ up.T

A matmul may fuse several modules. Each gets as many channels as the adapter's rank, which are rows
of `down` and columns of `up`. For example, with rank 2:

    channel                     0   1     2   3
    row of `down`               A of      A of
                                gate_proj up_proj
    `up`, gate_proj's outputs   B   B     0   0
    `up`, up_proj's outputs     0   0     B   B
"""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from engine._models.adapters.peft_files import LoraPair
from engine._ops.device import DeviceOps
from engine._ops.operands import LoraRows, LoraTable, LoraWeights


class Selection:
    """The adapters of the forward pass that is running, which all of its matmuls share.

    At most one of its three attributes is set.
    """

    def __init__(self) -> None:
        self.rows: LoraRows | None = None  # In a step, each row has its own adapter.
        self.slot_masks: dict[int, Tensor] = {}  # A CUDA graph has these instead, by their widths.
        self.whole_batch = 0  # In a tower, all rows have the adapter of this number.


class LoraMatmul:
    """The adapters of one `Linear`, whose arguments say what `order` and `columns` are.

    `modules` names the modules that the matmul fuses, each with its number of outputs.
    """

    def __init__(
        self,
        ops: DeviceOps,
        selection: Selection,
        *,
        modules: Mapping[str, int],
        input_shape: tuple[int, ...],
        order: Tensor | None,
        columns: slice | None,
    ) -> None:
        self.modules = modules
        self.input_shape = input_shape
        self.table = LoraTable({})
        self.slots: LoraWeights | None = None  # See `graph_slots.py`.
        self._ops = ops
        self._selection = selection
        self._order = order
        self._columns = columns

    def add(self, number: int, pairs: Mapping[str, LoraPair]) -> None:
        """Pack an adapter's pairs for this matmul's modules, if it has any."""
        lora_ranks = [len(pairs[module][0]) for module in self.modules if module in pairs]
        if not lora_ranks:
            return
        lora_rank = max(lora_ranks)
        down, up = self.zeros(lora_rank)
        up_by_module = up.split(list(self.modules.values()))
        for index, module in enumerate(self.modules):
            if module in pairs:
                lora_a, lora_b = pairs[module]
                channels = slice(index * lora_rank, index * lora_rank + len(lora_a))
                down[channels] = lora_a.flatten(1)
                up_by_module[index][:, channels] = lora_b
        self.table = LoraTable({**self.table.weights, number: self.pack(down, up)})

    def remove(self, number: int) -> None:
        """Let go of an adapter's weights, if this matmul has any."""
        weights = dict(self.table.weights)
        if weights.pop(number, None):
            self.table = LoraTable(weights)

    def zeros(self, lora_rank: int) -> LoraPair:
        """Return a `down` and an `up` of zeros, with this many channels for each module."""
        num_channels = len(self.modules) * lora_rank
        down = torch.zeros(num_channels, math.prod(self.input_shape))
        up = torch.zeros(sum(self.modules.values()), num_channels)
        return down, up

    def pack(self, down: Tensor, up: Tensor) -> LoraWeights:
        """Pack the two matrices, with the same inputs and outputs as this rank's base weight."""
        if self._columns is not None:
            down = down[:, self._columns]
        if self._order is not None:
            up = up[self._order]
        packer = self._ops.packer
        return LoraWeights(packer.pack(down), packer.pack_banded(up))

    @property
    def is_active(self) -> bool:
        """Return whether an adapter may change this matmul in the forward pass that is running."""
        selection = self._selection
        if selection.rows is not None:
            return bool(self.table.weights)
        if selection.slot_masks:
            return self.slots is not None
        return selection.whole_batch in self.table.weights

    def add_outputs(self, x: Tensor, y: Tensor) -> Tensor:
        """Add to `y` what the adapters make of `x`, in place, and return it."""
        kernels = self._ops.kernels
        selection = self._selection
        if selection.rows is not None:
            return kernels.lora(x, self.table, selection.rows, y)
        if selection.slot_masks:
            assert self.slots is not None
            channels = kernels.linear(x, self.slots.down)
            channels.masked_fill_(selection.slot_masks[self.slots.down.outputs], 0)
            return kernels.linear(channels, self.slots.up, y)
        weights = self.table.weights[selection.whole_batch]
        return kernels.linear(kernels.linear(x, weights.down), weights.up, y)
