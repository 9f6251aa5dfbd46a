"""Hands a CPU's matmuls of many rows to torch, for `dtype=bfloat16`.

Their inputs, weights and outputs are rounded to bf16, and their sums are fp32. All else stays fp32.
They use the oneDNN ops that `torch.compile` emits, because `functional.linear` repacks the matrix
in each call, and cannot fuse the GELU.
"""

import torch
from msgspec.structs import replace
from torch import Tensor

from engine._ops.cpu.kernels import MAX_TAPED_ROWS, CKernels
from engine._ops.cpu.packing import unpack_panels
from engine._ops.operands import Weight
from engine._ops.prefill_weights import PrefillWeights
from engine._ops.ranks import Ranks

_TYPICAL_ROWS = 256  # oneDNN lays a matrix out for this many rows.
# This is twice a prefill that is too long to tape, as the first of several gets half of a step.
_MIN_PREFILL_TOKENS = 2 * (MAX_TAPED_ROWS + 8)


def has_bf16() -> bool:
    """Return whether the processor computes in bf16. Torch's emulation is slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    is_native = capabilities.get("avx512_bf16") or capabilities.get("amx_bf16")
    return bool(is_native and torch.backends.mkldnn.is_available())


class Bf16Weights(PrefillWeights):
    """The weights in oneDNN's own layout.

    A tower keeps that layout in place of our panels. The decoder needs both, as repacking in each
    step would cost the gain. A quantised weight stays as it is, since it is meant to save memory.
    """

    def __init__(self) -> None:
        # Both are keyed by the packed weight's id. Holding that weight keeps its id unique.
        self._registered: dict[int, Weight] = {}
        self.copies: dict[int, Weight] = {}
        self.num_bf16_rows = 0  # These are the rows of the current step, or 0 if it stays in fp32.

    def for_tower(self, weight: Weight) -> Weight:
        self._registered.pop(id(weight), None)
        return weight if _is_quantised(weight) else _to_onednn(weight)

    def register(self, weight: Weight) -> None:
        if not _is_quantised(weight):
            self._registered[id(weight)] = weight

    def bytes_needed(self) -> int:
        return sum(2 * weight.outputs * weight.inputs for weight in self._registered.values())

    def make_copies(self) -> None:
        self.copies = {key: _to_onednn(weight) for key, weight in self._registered.items()}
        self.min_prefill_tokens = _MIN_PREFILL_TOKENS if self.copies else 0

    def begin_step(self, num_rows: int, max_prefill_rows: int) -> None:
        """Use bf16 only in a step that has a long prefill.

        So no number of decodes changes the arithmetic: their draft tokens are output rows, and a
        recurrent sequence catches up by a block at most. A step that may be taped, which torch's
        ops cannot be, is too short to gain much.
        """
        self.num_bf16_rows = num_rows if max_prefill_rows > MAX_TAPED_ROWS else 0

    def clear(self) -> None:
        """Let go of all the weights."""
        self._registered = {}
        self.copies = {}


class Bf16Kernels(CKernels):
    """The C kernels, except that `linear` uses oneDNN wherever `weights` has its layout."""

    def __init__(self, threads: int, variant: int, ranks: Ranks) -> None:
        super().__init__(threads, variant, ranks)
        self.matmul_dtype = torch.bfloat16
        self.weights = Bf16Weights()

    def close(self) -> None:
        super().close()
        self.weights.clear()

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        num_rows = len(x)
        # Some layers take only a step's output rows, and those stay in fp32.
        if num_rows == self.weights.num_bf16_rows:
            weight = self.weights.copies.get(id(weight), weight)
        is_in_panels = weight.data.ndim > 2
        if is_in_panels:
            return super().linear(x, weight, add_to, gelu)

        # The padding rows are not initialised, as they affect only their own outputs.
        rounded = torch.empty(_padded_rows(num_rows), weight.inputs, dtype=torch.bfloat16)
        rounded[:num_rows] = x
        activation = "gelu" if gelu else "none"
        algorithm = "tanh" if gelu else ""
        y = torch.ops.mkldnn._linear_pointwise(
            rounded, weight.data, weight.bias, activation, (), algorithm
        )
        y = y[:num_rows]
        return y.float() if add_to is None else add_to.add_(y)


def _is_quantised(weight: Weight) -> bool:
    return weight.bits > 0 or not weight.data.is_floating_point()


def _to_onednn(weight: Weight) -> Weight:
    bias = None if weight.bias is None else weight.bias.bfloat16()
    matrix = unpack_panels(weight).bfloat16()
    data = torch.ops.mkldnn._reorder_linear_weight(matrix, _TYPICAL_ROWS)
    return replace(weight, data=data, bias=bias)


def _padded_rows(num_rows: int) -> int:
    """Round up to one of eight sizes between two powers of two.

    Torch compiles a kernel for each shape, and keeps half a megabyte for it.
    """
    step = max(8, (1 << num_rows.bit_length()) // 16)
    return num_rows + -num_rows % step
