"""Hands a tower's bf16 matmuls to torch's oneDNN, on a processor that has AMX.

The C kernels have no AMX. The decoder stays on them all the same, as oneDNN's results can depend on
the batch, and a tape cannot hold its calls. These are the ops that `torch.compile` emits, because
`functional.linear` repacks the matrix in each call, and cannot fuse the GELU.
"""

import torch
from torch import Tensor

from engine._ops.cpu.packing import PanelPacker
from engine._ops.operands import Weight
from engine._ops.quantised_matrix import Matrix

_TYPICAL_ROWS = 256  # oneDNN lays a matrix out for this many rows.


def has_amx() -> bool:
    """Return whether oneDNN can multiply bf16 with AMX here."""
    return bool(
        torch.cpu.get_capabilities().get("amx_bf16") and torch.backends.mkldnn.is_available()
    )


class OneDnnPacker(PanelPacker):
    """Packs a matrix in oneDNN's own layout, unless it is quantised."""

    def pack(self, matrix: Matrix, bias: Tensor | None = None, int8: bool = False) -> Weight:
        if int8 or not isinstance(matrix, Tensor):
            return super().pack(matrix, bias, int8)
        num_outputs, num_inputs = matrix.shape
        if bias is not None:
            bias = self._copy(bias, torch.bfloat16)
        rounded = matrix.bfloat16().contiguous()
        data = torch.ops.mkldnn._reorder_linear_weight(rounded, _TYPICAL_ROWS)
        return Weight(data, num_outputs, num_inputs, bias)


def onednn_linear(x: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool) -> Tensor:
    """Compute `Kernels.linear` on a weight from `OneDnnPacker`. The output is rounded to bf16."""
    num_rows = len(x)
    # The padding rows are not initialised, as they affect only their own outputs.
    rounded = torch.empty(_padded_rows(num_rows), weight.inputs, dtype=torch.bfloat16)
    rounded[:num_rows] = x
    activation = "gelu" if gelu else "none"
    algorithm = "tanh" if gelu else ""
    y: Tensor = torch.ops.mkldnn._linear_pointwise(
        rounded, weight.data, weight.bias, activation, (), algorithm
    )
    y = y[:num_rows]
    return y.float() if add_to is None else add_to.add_(y)


def _padded_rows(num_rows: int) -> int:
    """Round up to one of eight sizes between two powers of two.

    Torch compiles a kernel for each shape, and keeps half a megabyte for it.
    """
    step = max(8, (1 << num_rows.bit_length()) // 16)
    return num_rows + -num_rows % step
