"""Compares a kernel with the reference on one call, which changes what it should only once."""

from collections.abc import Callable, Hashable
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._ops.operands import Batch, DeltaWeights, StateCache

Arguments = dict[str, Any]


def variant(value: Any) -> Hashable:
    """What a kernel may be built or launched differently for: shapes, types and options."""
    if isinstance(value, Tensor):
        return (*value.shape, value.dtype)
    if isinstance(value, dict):
        return tuple(map(variant, value.values()))
    if isinstance(value, msgspec.Struct):
        return tuple(variant(getattr(value, n)) for n in value.__struct_fields__ if n != "tiles")
    return value if isinstance(value, bool) else None


def _written(cache: StateCache, batch: Batch, weights: DeltaWeights) -> tuple[Any, ...]:
    """The index of the states that a step writes. Padding, which shares its cells, is left out."""
    heads, dim, per_block = len(weights.rates), len(weights.norm), cache.cells.shape[1]
    numbers = cache.first + torch.arange(heads, device=cache.cells.device)
    blocks = batch.tables[batch.sequences.unique()][:, numbers // per_block]
    cells, writers = (blocks * per_block + numbers % per_block).unique(return_counts=True)
    size = weights.key_dim * dim + (len(weights.taps) - 1) * (2 * weights.key_dim + dim)
    return cells[writers == 1] // per_block, cells[writers == 1] % per_block, slice(size)


def relative_error(actual: Tensor, expected: Tensor, are_tokens: bool = False) -> Tensor:
    """Return the norm of the difference, divided by that of `expected`.

    It leaves out what a right result may differ in, as a failed check stops the start-up.
    """
    finite = expected.isfinite()  # dummy inputs can overflow fp16
    difference = (actual - expected).where(finite, 0)
    if are_tokens:  # one random number may fall within rounding of the edge between two tokens
        difference = difference.abs().sort().values[:-1]
    error: Tensor = difference.norm() / expected.where(finite, 0).norm().clamp(min=1e-30)
    return error


class Trial:
    """The kernel works on copies of what an op may overwrite: its first tensor, and `add_to`.
    States are put back after it. Keys and values need not be, as they are written before use."""

    def __init__(self, given: Arguments) -> None:
        self._given, self._states = given, None
        if isinstance(cache := given.get("cache"), StateCache):
            self._states = cache.cells, _written(cache, given["batch"], given["weights"])

    def run(self, kernel: Callable[..., Tensor]) -> None:
        given, saved = self._given, self._read_states()
        changing = [name for name in (next(iter(given)), "add_to") if given.get(name) is not None]
        try:
            out = kernel(**given | {name: given[name].clone() for name in changing})
            self._actual = [out.float(), *self._read_states()]
        finally:
            if self._states:
                cells, index = self._states
                cells[index] = saved[0]

    def compare(self, reference: Callable[..., Tensor]) -> tuple[Tensor, float]:
        """The reference's result, and the kernel's relative error in that or in the states."""
        out = reference(**self._given)
        pairs = zip(self._actual, [out.float(), *self._read_states()], strict=True)
        errors = [relative_error(*pair, are_tokens=not out.is_floating_point()) for pair in pairs]
        return out, float(torch.stack(errors).max())

    def _read_states(self) -> list[Tensor]:
        return [self._states[0][self._states[1]]] if self._states else []
