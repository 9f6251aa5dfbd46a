"""Compares a kernel with the reference on one call, whose side effects must happen only once."""

from collections.abc import Callable, Hashable
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._ops.operands import Batch, DeltaWeights, StateCache

Arguments = dict[str, Any]  # These are a call's arguments by name, in the order of its parameters.


def variant(value: Any) -> Hashable:
    """Return what a kernel may be compiled or launched differently for: shapes, types and flags."""
    if isinstance(value, Tensor):
        return (*value.shape, value.dtype)
    if isinstance(value, dict):
        return tuple(map(variant, value.values()))
    if isinstance(value, msgspec.Struct):
        names = [name for name in value.__struct_fields__ if name != "plans"]
        return tuple(variant(getattr(value, name)) for name in names)
    return value if isinstance(value, bool) else None


def relative_error(actual: Tensor, expected: Tensor, are_tokens: bool = False) -> Tensor:
    """Return the norm of the difference, divided by that of `expected`.

    It leaves out what a right result may differ in, as a failed check stops the start-up.
    """
    is_finite = expected.isfinite()  # Dummy inputs can overflow fp16.
    difference = (actual - expected).where(is_finite, 0)
    if are_tokens:
        # One token may differ, as a random number can fall on the edge between two tokens.
        difference = difference.abs().sort().values[:-1]
    error: Tensor = difference.norm() / expected.where(is_finite, 0).norm().clamp(min=1e-30)
    return error


class Trial:
    """One call, made first with a kernel and then with the reference.

    The kernel works on copies of what a call may overwrite: its first tensor, and `add_to`.
    Recurrent states are put back after it. Keys and values need not be, as a call writes them
    before it reads them.
    """

    def __init__(self, arguments: Arguments) -> None:
        self._arguments = arguments
        self._kernel_results: list[Tensor] = []
        self._cells: Tensor | None = None
        cache = arguments.get("cache")
        if isinstance(cache, StateCache):
            self._cells = cache.cells
            self._written = _written_cells(cache, arguments["batch"], arguments["weights"])

    def run(self, kernel: Callable[..., Tensor]) -> None:
        """Call the kernel and keep its results, leaving the arguments as they were."""
        saved_states = self._read_states()
        try:
            out = kernel(**self._copy_arguments())
            self._kernel_results = [out.float(), *self._read_states()]
        finally:
            if self._cells is not None:
                self._cells[self._written] = saved_states[0]

    def compare(self, reference: Callable[..., Tensor]) -> tuple[Tensor, float]:
        """Return the reference's result, and the kernel's worst relative error in it or a state."""
        out = reference(**self._arguments)
        reference_results = [out.float(), *self._read_states()]
        errors = [
            relative_error(actual, expected, are_tokens=not out.is_floating_point())
            for actual, expected in zip(self._kernel_results, reference_results, strict=True)
        ]
        return out, float(torch.stack(errors).max())

    def _copy_arguments(self) -> Arguments:
        arguments = dict(self._arguments)
        first_name = next(iter(arguments))
        for name in (first_name, "add_to"):
            if arguments.get(name) is not None:
                arguments[name] = arguments[name].clone()
        return arguments

    def _read_states(self) -> list[Tensor]:
        return [] if self._cells is None else [self._cells[self._written]]


def _written_cells(
    cache: StateCache, batch: Batch, weights: DeltaWeights
) -> tuple[Tensor, Tensor, slice]:
    """Return the index of the states that a step writes, but not of those that padding shares."""
    num_heads = len(weights.rates)
    value_dim = len(weights.norm)
    per_block = cache.cells.shape[1]
    cell_numbers = cache.first + torch.arange(num_heads, device=cache.cells.device)
    blocks = batch.tables[batch.sequences.unique()][:, cell_numbers // per_block]
    cells, num_writers = (blocks * per_block + cell_numbers % per_block).unique(return_counts=True)
    cells = cells[num_writers == 1]
    matrix_size = weights.key_dim * value_dim
    history_size = (len(weights.taps) - 1) * (2 * weights.key_dim + value_dim)
    return cells // per_block, cells % per_block, slice(matrix_size + history_size)
