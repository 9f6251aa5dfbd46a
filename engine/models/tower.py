"""Builds a tower from the checkpoint's weights, with its linear layers on our ops."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from engine.models.checkpoint import Weights
from engine.ops import Ops, Weight
from media import content_hash

M = TypeVar("M", bound=nn.Module)


class Linear(nn.Module):
    def __init__(self, packed: Weight, ops: Ops, pause: Callable[[], None]) -> None:
        super().__init__()
        self._packed, self._ops, self._pause = packed, ops, pause

    def forward(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        self._pause()
        y = self._ops.linear(x.reshape(-1, x.shape[-1]).contiguous(), self._packed, add_to, gelu)
        return y.view(*x.shape[:-1], -1)


class TowerBuilder:
    """Packed weights take half the memory of fp32 ones, and change no value.

    `pause` is called before each linear layer. It may run decoder steps, or raise.
    """

    def __init__(self, weights: Weights, ops: Ops, pause: Callable[[], None]) -> None:
        self._weights, self.ops, self.pause = weights, ops, pause
        self._samples: dict[str, Tensor] = {}

    @property
    def fingerprint(self) -> str:
        """From a sample of every weight. It tells towers apart, wherever their files lie."""
        return content_hash(self._samples)

    def take(self, name: str, *shape: int) -> Tensor:
        weight = self._weights.take(name, *shape)
        self._samples[name] = weight.flatten()[:64].to(torch.float32, copy=True)
        return weight

    def linear(self, matrix: Tensor, bias: Tensor | None) -> Linear:
        return Linear(self.ops.pack(matrix, bias), self.ops, self.pause)

    def build(self, make: Callable[[], M], prefix: str) -> M:
        """The `transformers` module that `make` returns, with the weights under `prefix`."""
        with torch.device("meta"):  # allocates and initialises nothing
            tower: Any = make()
        # Buffers that are not stored follow from the config, and so do need initialising.
        derived = dict(tower.named_buffers()).keys() - tower.state_dict().keys()
        for name in derived:
            owner = tower.get_submodule(name.rpartition(".")[0])
            owner.to_empty(device=self.ops.device, recurse=False)
        if derived:
            tower.initialize_weights()
        for name, module in list(tower.named_modules()):
            if type(module) is nn.Linear:
                matrix = self.take(f"{prefix}{name}.weight", *module.weight.shape)
                bias = (
                    None if module.bias is None else self.take(f"{prefix}{name}.bias", len(matrix))
                )
                tower.set_submodule(name, self.linear(matrix, bias))
        rest = {
            name: self.ops.place(self.take(prefix + name, *empty.shape))
            for name, empty in tower.state_dict().items()
        }
        tower.load_state_dict(rest, assign=True)
        built: M = tower.eval().requires_grad_(False)
        return built


def stacked(pieces: Sequence[Mapping[str, Tensor]], name: str) -> Tensor:
    return torch.stack([piece[name] for piece in pieces])
