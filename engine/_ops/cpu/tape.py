"""A recording of a step's kernel calls, which C replays without Python, as a CUDA graph would."""

import weakref
from collections import defaultdict
from copy import deepcopy
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.overrides import TorchFunctionMode

from engine._ops.operands import Batch

# These torch calls compute nothing. They describe a tensor to a kernel, or allocate its output.
_ALLOWED_CALLS = {
    "__get__",
    "__len__",
    "data_ptr",
    "is_contiguous",
    "numel",
    "stride",
    "empty",
    "detach",
}
# These fields of a `Batch` have an entry for each row.
_ROW_FIELDS = (
    "positions",
    "sequences",
    "cos",
    "sin",
    "second_cos",
    "second_sin",
    "query_scale",
    "first_visible",
    "last_visible",
    "gaps",
)


class Tape(TorchFunctionMode):
    """The kernel calls of a step of one size, and the static buffers that they point to.

    While it is entered, torch may compute nothing, as a replay would leave that out.
    """

    def __init__(self, inputs: list[Tensor], batches: list[Batch], table_width: int) -> None:
        self.calls = bytearray()
        # Each of these tensors is summed over the ranks after that many bytes of `calls`.
        self.all_reduces: list[tuple[int, Tensor]] = []
        self.inputs = [torch.empty_like(tensor) for tensor in inputs]
        self.output = self.inputs[0]
        self.batches: list[Batch] = []
        for batch in batches:
            tables = torch.empty(len(self.output), table_width, dtype=torch.int32)
            self.batches.append(replace(deepcopy(batch), tables=tables))
        self._free_buffers: defaultdict[tuple[int, int], list[Tensor]] = defaultdict(list)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.__name__ not in _ALLOWED_CALLS:
            raise RuntimeError(f"a layer may call only ops, and not torch's {func.__name__}")
        return func(*args, **(kwargs or {}))

    def load(self, inputs: list[Tensor], batches: list[Batch]) -> None:
        """Copy a step's inputs into the static buffers, ready for a replay."""
        for buffer, tensor in zip(self.inputs, inputs, strict=True):
            buffer.copy_(tensor)
        for static_batch, batch in zip(self.batches, batches, strict=True):
            num_sequences, table_width = batch.tables.shape
            static_batch.tables[:num_sequences, :table_width] = batch.tables
            for name in _ROW_FIELDS:
                tensor = getattr(batch, name)
                if tensor is not None:
                    getattr(static_batch, name).copy_(tensor)

    def empty(self, rows: int, columns: int) -> Tensor:
        """Return an fp32 buffer, whose memory is reused once the recorded code has let go of it."""
        free_buffers = self._free_buffers[rows, columns]
        if free_buffers:
            buffer = free_buffers.pop()
        else:
            buffer = torch.empty(rows, columns, dtype=torch.float32)
        alias = buffer.detach()
        weakref.finalize(alias, free_buffers.append, buffer)
        return alias
