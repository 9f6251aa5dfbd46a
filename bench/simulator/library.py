"""Lists how torch's CUDA operators differ from its CPU ones in what they take, return and wait for.

The dispatcher consults this on the thread that calls an operator.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.attention.varlen  # registers its operator
from torch import Tensor

from bench.simulator.device import Allocation, Device
from bench.simulator.tensors import tensors_in

aten = torch.ops.aten

_ATTENTION = {"scaled_dot_product_attention", "_varlen_attn"}
_CONVOLUTIONS = {"conv1d", "conv2d", "conv3d", "conv_transpose2d", "convolution"}
_MATMULS = {"linear", "mm", "addmm", "addmm_", "bmm", "baddbmm", "_scaled_mm_v2", "_grouped_mm"}
# These pick a backend by the device, so they are run whole. Each is one kernel on a GPU.
FUSED = {"linear", "rms_norm", "layer_norm", "batch_norm", *_ATTENTION, *_CONVOLUTIONS}
# A wait behind one of these lasts milliseconds.
LONG = _ATTENTION | _CONVOLUTIONS | _MATMULS


def reads_back(operator: Any, args: Any, kwargs: Any, is_tagged: bool) -> bool:
    """Return whether this call makes the host wait for a value or a count from the device."""
    if operator is aten.index.Tensor:
        return _has_mask(args[1])
    if operator in (aten.index_put_.default, aten.index_put.default):
        is_masked_fill = len(args[1]) == 1 and args[2].is_cpu and args[2].numel() == 1
        return _has_mask(args[1]) and not is_masked_fill
    return is_tagged and not kwargs.get("output_size")


def _has_mask(indices: list[Tensor | None]) -> bool:
    return any(tensor.dtype is torch.bool for tensor in tensors_in(indices))


def reserve_workspace(gpu: Device, operator: Any, args: Any, kwargs: Any) -> None:
    """Take the memory of attention's scores for a moment, where no fused kernel takes the call.

    That is so for grouped KV heads with a mask, or in fp32, on the oldest torch that is supported.
    """
    if operator is not aten.scaled_dot_product_attention.default or not kwargs.get("enable_gqa"):
        return
    query, key = args[:2]
    has_mask = len(args) > 3 and args[3] is not None
    if query.shape[-3] != key.shape[-3] and (has_mask or query.itemsize > 2):
        scores = query.shape[:-1].numel() * key.shape[-2]
        Allocation(gpu, 2 * scores * torch.float32.itemsize)


def _upcasting(softmax: Any) -> Callable[..., Tensor]:
    """Wrap a softmax that turns 16-bit inputs into fp32 outputs only on a GPU."""

    def run(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
        result: Tensor = softmax(x.float() if half_to_float else x, dim, False)
        return result

    return run


def _in_fp32(operator: Any) -> Callable[..., Tensor]:
    """Wrap an operator that takes 16-bit floats or integers only on a GPU."""

    def run(x: Tensor, *args: Any, **options: Any) -> Tensor:
        result: Tensor = operator(x.float(), *args, **options)
        return result.to(x.dtype)

    return run


def _flash_attention(q: Tensor, k: Tensor, v: Tensor, ends: Tensor, *_: Any, **__: Any) -> Any:
    """Check FlashAttention's operands, and return empty results of its shapes."""
    if q.itemsize != 2 or q.shape[-1] % 8 or q.shape[-1] > 256 or ends.dtype is not torch.int32:
        raise RuntimeError(f"FlashAttention does not take heads of {q.shape[-1]} in {q.dtype}")
    log_sums = q.new_empty(q.shape[1], len(q), dtype=torch.float32)
    return q.new_empty(q.shape), log_sums, q.new_empty(2)


def _fp8_matmul(a: Tensor, b: Tensor, *_: Any, **__: Any) -> Tensor:
    """Check the operands of cuBLAS's FP8 matmul, and return an empty result of its shape."""
    if a.stride(1) != 1 or b.stride(0) != 1 or any(size % 16 for size in b.shape):
        raise RuntimeError("cuBLAS takes FP8 by rows times FP8 by columns, in multiples of 16")
    return a.new_empty(len(a), b.shape[1], dtype=torch.bfloat16)


_IMPLEMENTATIONS: dict[Any, Callable[..., Any]] = {
    aten._softmax.default: _upcasting(aten._softmax.default),
    aten._log_softmax.default: _upcasting(aten._log_softmax.default),
    aten.histc.default: _in_fp32(aten.histc.default),
    aten._upsample_bilinear2d_aa.default: _in_fp32(aten._upsample_bilinear2d_aa.default),
    aten._upsample_bicubic2d_aa.default: _in_fp32(aten._upsample_bicubic2d_aa.default),
}
# The engine calls these only within its kernels' ops, whose values come from the reference.
_SHAPES: dict[Any, Callable[..., Any]] = {
    torch.ops.torch_attn._varlen_attn.default: _flash_attention,
    aten._scaled_mm_v2.default: _fp8_matmul,
}


def implementation(operator: Any) -> Any:
    """Return the function that gives this operator's values on host tensors."""
    return _IMPLEMENTATIONS.get(operator, operator)


def inference(operator: Any) -> Any:
    """Return the function that gives the shapes of this operator's results on meta tensors."""
    return _SHAPES.get(operator) or implementation(operator)
