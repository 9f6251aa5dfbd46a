"""Builds a tower from the checkpoint's weights, with its linear layers on our ops."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from transformers.modeling_utils import AttentionInterface

from engine._models.checkpoint import Weights
from engine._ops.reference import Ops, Weight
from media import content_hash

M = TypeVar("M", bound=nn.Module)
_BETWEEN_PAUSES = 5_000_000_000  # operations: some 30 ms on two cores
_LEAST_ROWS = 48
_ATTENTION = "foveal"


def _rows_at_once(x: Tensor, operations_each: int) -> int:
    """A large picture is one long piece, so on a CPU its layers are cut up between pauses."""
    return max(_LEAST_ROWS, _BETWEEN_PAUSES // operations_each) if x.is_cpu else sys.maxsize


class Linear(nn.Module):
    def __init__(self, packed: Weight, ops: Ops, pause: Callable[[], None]) -> None:
        super().__init__()
        self._packed, self._ops, self._pause = packed, ops, pause

    def forward(self, x: Tensor, add_to: Tensor | None = None, gelu: bool = False) -> Tensor:
        rows, packed, parts = x.reshape(-1, x.shape[-1]).contiguous(), self._packed, []
        step = _rows_at_once(x, 2 * packed.inputs * packed.outputs)
        for at in range(0, len(rows), step):
            self._pause()
            residual = None if add_to is None else add_to[at : at + step]
            parts.append(self._ops.linear(rows[at : at + step], packed, residual, gelu))
        if add_to is not None:
            return add_to
        return (parts[0] if len(parts) == 1 else torch.cat(parts)).view(*x.shape[:-1], -1)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Unmasked, or with one mask for all queries."""
    parts = []
    for some in query.split(min(_rows_at_once(query, 4 * key.numel()), query.shape[2]), dim=2):
        module.pause()
        scale = options.get("scaling")
        parts.append(scaled_dot_product_attention(some, key, value, attention_mask, scale=scale))
    return torch.cat([part.transpose(1, 2) for part in parts], dim=1), None


AttentionInterface.register(_ATTENTION, _attend)


class TowerBuilder:
    """Packed weights take half the memory of fp32 ones, and change no value.

    `pause` is called before each product. It may run decoder steps, or raise.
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
        if hasattr(tower, "set_attn_implementation"):
            tower.set_attn_implementation(_ATTENTION)
        for name, module in list(tower.named_modules()):
            module.pause = self.pause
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
