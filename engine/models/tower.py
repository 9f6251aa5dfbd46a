"""Builds a tower from its `transformers` modules, with its linear layers on our ops."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor, nn

from engine.models.checkpoint import Weights
from engine.ops import Ops, Weight

M = TypeVar("M", bound=nn.Module)


class _Linear(nn.Module):
    def __init__(self, packed: Weight, ops: Ops, pause: Callable[[], None]) -> None:
        super().__init__()
        self._packed, self._ops, self._pause = packed, ops, pause

    def forward(self, x: Tensor) -> Tensor:
        self._pause()
        y = self._ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), self._packed)
        return y.view(*x.shape[:-1], -1)


class TowerBuilder:
    """Packed weights take half the memory of fp32 ones, and change no value.

    `pause` is called before each linear layer. It may run decoder steps, or raise.
    """

    def __init__(self, weights: Weights, ops: Ops, pause: Callable[[], None]) -> None:
        self._weights, self._ops, self._pause = weights, ops, pause

    def build(self, make: Callable[[], M], prefix: str) -> M:
        """The module that `make` returns, with the checkpoint's weights under `prefix`."""
        with torch.device("meta"):  # allocates and initialises nothing
            tower = make()
        take = self._weights.take
        for name, module in list(tower.named_modules()):
            if type(module) is nn.Linear:
                matrix = take(f"{prefix}{name}.weight", *module.weight.shape)
                bias = None if module.bias is None else take(f"{prefix}{name}.bias", len(matrix))
                packed = self._ops.pack(matrix, bias)
                tower.set_submodule(name, _Linear(packed, self._ops, self._pause))
        rest = {
            name: self._weights.take_float(prefix + name, *empty.shape)
            for name, empty in tower.state_dict().items()
        }
        tower.load_state_dict(rest, assign=True)
        return tower.eval().requires_grad_(False)
