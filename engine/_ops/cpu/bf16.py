"""The CPU's ops for `dtype=bfloat16`: products of many rows go to torch.

Their inputs, weights and outputs are rounded to bf16, and their sums are fp32. All else is fp32.
These are the oneDNN ops that `torch.compile` emits. `functional.linear` repacks the matrix in each
call, and cannot fuse the GELU.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from engine._ops.cpu.ops import MAX_TAPED, CpuOps
from engine._ops.operands import Weight

_USUAL_ROWS = 256  # for which oneDNN lays a matrix out
_LEAST_PROMPT = 2 * (MAX_TAPED + 8)  # as the first of several prompts gets half of a step


def has_bf16() -> bool:
    """Without these instructions torch would emulate bf16, which is slower than fp32."""
    found = torch.cpu.get_capabilities()
    native = found.get("avx512_bf16") or found.get("amx_bf16")
    return bool(native and torch.backends.mkldnn.is_available())


def _is_wide(weight: Weight) -> bool:
    """A quantised one stays as it is, as it is meant to save memory."""
    return not weight.bits and weight.data.is_floating_point()


def _padded(rows: int) -> int:
    """Eight sizes to an octave, as torch compiles each shape, and keeps half a megabyte of it."""
    return rows + -rows % max(8, 1 << rows.bit_length() >> 4)


class Bf16Ops(CpuOps):
    """Torch has a layout of its own, which a tower keeps in place of our panels. The decoder needs
    both, as repacking for each step would cost the gain."""

    def __init__(self, threads: int) -> None:
        super().__init__(threads)
        self.products = torch.bfloat16
        self._expected: dict[int, Weight] = {}  # by id, which holding them keeps their own
        self._copies: dict[int, Weight] = {}
        self._long_rows = 0  # of this step, if it is one for bf16

    def close(self) -> None:
        super().close()
        self._expected, self._copies = {}, {}

    def for_tower(self, weight: Weight) -> Weight:
        self._expected.pop(id(weight), None)
        return self._for_torch(weight) if _is_wide(weight) else weight

    def expect_prompts(self, weight: Weight) -> None:
        if _is_wide(weight):
            self._expected[id(weight)] = weight

    def prompt_bytes(self) -> int:
        return sum(2 * each.outputs * each.inputs for each in self._expected.values())

    def prepare_prompts(self) -> None:
        self._copies = {key: self._for_torch(each) for key, each in self._expected.items()}
        self.least_prompt = _LEAST_PROMPT if self._copies else 0

    def begin_step(self, rows: int, prompt_rows: int) -> None:
        """No number of replies changes the arithmetic: their drafts are outputs, and a recurrent
        one catches up by a block at most. A step that may be taped, which torch cannot be, is too
        short to gain much."""
        self._long_rows = rows if prompt_rows > MAX_TAPED else 0

    def _for_torch(self, weight: Weight) -> Weight:
        bias = None if weight.bias is None else weight.bias.bfloat16()
        matrix = self._unpacked(weight).bfloat16()
        data = torch.ops.mkldnn._reorder_linear_weight(matrix, _USUAL_ROWS)
        return replace(weight, data=data, bias=bias)

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        if len(x) == self._long_rows:  # and not the output rows alone, which some layers take
            weight = self._copies.get(id(weight), weight)
        if weight.data.ndim > 2:  # in panels
            return super().linear(x, weight, add_to, gelu)
        rounded = torch.empty(_padded(len(x)), weight.inputs, dtype=torch.bfloat16)
        rounded[: len(x)] = x  # whatever the other rows hold stays in rows of their own
        then = ("gelu", (), "tanh") if gelu else ("none", (), "")
        y = torch.ops.mkldnn._linear_pointwise(rounded, weight.data, weight.bias, *then)[: len(x)]
        return y.float() if add_to is None else add_to.add_(y)
