"""Launches the Triton kernels that take a row at a time. `Kernels` says what each computes."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from engine._ops.cuda import rowwise_kernels as kernels

_STEP = 1024  # A program of an elementwise kernel takes this many values.


def rms_norm(x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None, scale: float) -> Tensor:
    """Compute `Kernels.rms_norm`."""
    num_rows, width = x.shape
    out = torch.empty_like(x) if add_to is None else add_to
    padded_width = next_power_of_2(width)
    kernels.rms_norm[num_rows,](
        out,
        x,
        weight,
        eps,
        float(scale),
        WIDTH=width,
        PADDED=padded_width,
        ADDS=add_to is not None,
        num_warps=min(8, cdiv(padded_width, 256)),
    )
    return out


def swiglu(x: Tensor, gelu: bool) -> Tensor:
    """Compute `Kernels.swiglu`."""
    width = x.shape[1] // 2
    out = x.new_empty(len(x), width)
    kernels.swiglu[len(x), cdiv(width, _STEP)](out, x, width, _STEP, gelu)
    return out


def multiply(x: Tensor, by: Tensor, sigmoid: bool) -> Tensor:
    """Compute `Kernels.multiply`."""
    num_rows, width = x.shape
    is_column = by.shape[1] == 1
    kernels.multiply[num_rows, cdiv(width, _STEP)](x, by, width, _STEP, is_column, sigmoid)
    return x


def rotate(qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Compute `Kernels.rotate`."""
    num_heads = qkv.shape[2]
    half_dim = cos.shape[1]
    kernels.rotate[len(qkv),](
        qkv,
        cos,
        sin,
        HEADS=num_heads,
        HALF=half_dim,
        PADDED_HEADS=next_power_of_2(2 * num_heads),
        PADDED_HALF=next_power_of_2(half_dim),
    )
    return qkv


def sum_parts(out: Tensor, parts: Tensor, num_parts: int, accumulate: bool) -> None:
    """Sum each row's `num_parts` adjacent rows of `parts` into `out`, or add them to it."""
    num_rows, width = out.shape
    kernels.sum_parts[num_rows, cdiv(width, _STEP)](out, parts, width, num_parts, _STEP, accumulate)
