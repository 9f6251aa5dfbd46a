"""A recording of a step's kernel calls, which C replays without Python."""

import weakref
from collections import defaultdict
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine._ops.operands import Batch

# What the ops do to describe a tensor to a kernel, and to make room for its output.
_HARMLESS = {"__get__", "__len__", "data_ptr", "is_contiguous", "numel", "stride"}
_HARMLESS |= {"empty", "detach"}
_BY_ROW = ("positions", "sequences", "cos", "sin", "query_scale", "first_visible", "last_visible")


class Tape(TorchFunctionMode):
    """The calls of a step of one size, and the memory that they point to.

    While it is entered, torch may compute nothing, as a replay would leave that out.
    """

    def __init__(self, inputs: list[Tensor], batches: list[Batch], width: int) -> None:
        self.calls = bytearray()
        self.sums: list[tuple[int, Tensor]] = []  # over all ranks, after so many bytes of calls
        self.inputs = list(map(torch.empty_like, inputs))
        self.output = self.inputs[0]
        tables = partial(torch.empty, len(self.output), width, dtype=torch.int32)
        self.batches = [replace(deepcopy(batch), tables=tables()) for batch in batches]
        self._free: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _HARMLESS:
            raise RuntimeError(f"a layer may call only ops, and not torch's {func.__name__}")
        return func(*args, **kwargs or {})

    def load(self, inputs: list[Tensor], batches: list[Batch]) -> None:
        for kept, tensor in zip(self.inputs, inputs, strict=True):
            kept.copy_(tensor)
        for ours, given in zip(self.batches, batches, strict=True):
            ours.tables[: len(given.tables), : given.tables.shape[1]] = given.tables
            for name in _BY_ROW:
                if (tensor := getattr(given, name)) is not None:
                    getattr(ours, name).copy_(tensor)

    def empty(self, rows: int, columns: int) -> Tensor:
        """Its memory is used again once the recorded code has let go of it."""
        free = self._free[rows, columns]
        memory = free.pop() if free else torch.empty(rows, columns, dtype=torch.float32)
        lent = memory.detach()
        weakref.finalize(lent, free.append, memory)
        return lent
