"""The GPU benchmark's quantised weights and FP8 cache: checked, and timed beside 16 bits.

Shrunk, each function tries only its first case, at a toy's size.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.harness.report import Row, row
from bench.suites.gpu.gpu_kernels import attention_step, kernel_ops, noise, replayed_seconds
from engine._ops.narrow import FP8, Narrow, whole_row
from engine._ops.operands import ExpertWeights, Weight
from engine._ops.paging import KVSpec

# The bits and the group of each, or 0 for a whole row.
SCHEMES = {"4 bits by 128": (4, 128), "FP8 by block": (8, 128), "FP8 by row": (8, 0)}
SCHEMES["4 bits by 32"] = (4, 32)


def _weight(ops: Any, scheme: str, *shape: int) -> Weight:
    """[..., outputs, inputs]. All outputs have the same scales, so FP8's are those of blocks."""
    bits, group = SCHEMES[scheme]
    group = group or whole_row(shape[-1])
    scales = torch.rand(-(-shape[-1] // group), device=ops.device).add_(0.5) * shape[-1] ** -0.5
    scales = scales.expand(*shape[:-1], -1)
    if bits == 8:
        matrix = Narrow(noise(ops, *shape).to(FP8).view(torch.uint8), scales, None, group)
    else:
        levels = partial(torch.randint, 16, dtype=torch.uint8, device=ops.device)
        matrix = Narrow(levels(shape), scales / 6, levels(scales.shape), group)
    weight: Weight = ops.pack(matrix)
    return weight


def _measure(ops: Any, op: str, case: str, narrow: list[Any], plain: list[Any]) -> list[Row]:
    """Each list has the arguments of as many calls, which together read more than L2 holds."""

    def calls(arguments: list[Any]) -> Tensor:
        outputs: list[Tensor] = [getattr(ops, op)(*each) for each in arguments]
        return outputs[-1]

    ops.errors.clear()
    with ops.checking():
        calls(narrow)
    if not ops.has_fp8_matmul:
        raise ArithmeticError(f"{op}, {case}: torch's FP8 matmul failed its check")
    (path, _), error = max(ops.errors.items(), key=lambda item: item[1])
    repeats = 10 if ops.device.type == "cuda" else 1
    ours, wide = (replayed_seconds(ops, partial(calls, each), repeats) for each in (narrow, plain))
    limit = 0.04 if path == "fp8_linear" else 0.02
    return [
        row(f"{path}, {case}: relative error", error, at_most=limit),
        row(f"{path}, {case}, us", ours / len(narrow) * 1e6),
        row(f"{path}, {case}: time in 16 bits / ours", wide / ours),
    ]


@torch.inference_mode()
def products(scheme: str, shrunk: bool) -> list[Row]:
    """Qwen3-VL-8B's queries, keys and values, and Qwen3.5-35B-A3B's experts."""
    ops, rows = kernel_ops(), []
    shape, copies = ((16, 32), 1) if shrunk else ((6144, 4096), 9)
    narrow = [_weight(ops, scheme, *shape) for _ in range(copies)]
    plain = [ops.pack(noise(ops, *shape)) for _ in range(copies)]
    for tokens in (1,) if shrunk else (1, 16, 64, 256, 2048):
        x = noise(ops, tokens, shape[1])
        given = ([(x, each) for each in weights] for weights in (narrow, plain))
        rows += _measure(ops, "linear", f"{scheme}, {tokens} tokens", *given)

    count, top, width, inner = (2, 1, 16, 16) if shrunk else (256, 8, 2048, 512)
    shapes = ((count, 2 * inner, width), (count, width, inner))
    pairs = (
        [_weight(ops, scheme, *each) for each in shapes],
        [ops.pack(noise(ops, *each).mul_(each[-1] ** -0.5)) for each in shapes],
    )
    for tokens in (1,) if shrunk else (16, 2048):
        step = (noise(ops, tokens, width), noise(ops, tokens, count))
        calls = ([(*step, ExpertWeights(gate_up, down, top))] for gate_up, down in pairs)
        rows += _measure(ops, "experts", f"{scheme}, {tokens} tokens", *calls)
    return rows


@torch.inference_mode()
def cache(shrunk: bool) -> list[Row]:
    """At Qwen3-VL-8B's shape."""
    ops, rows = kernel_ops(), []
    heads, spec = (1, KVSpec(1, 16)) if shrunk else (32, KVSpec(8, 128))
    steps = {"64 streams at 2,000": [(2000, 1)] * 64, "2,048 tokens of 4,096": [(4096, 2048)]}
    for step, sequences in ({"a prompt": [(5, 3)]} if shrunk else steps).items():
        qkv, wide, *rest = attention_step(ops, sequences, heads, spec, spec.head_dim)
        [narrow] = ops.allocate_cache([spec], len(wide.keys), FP8)
        narrow.keys.copy_(wide.keys), narrow.values.copy_(wide.values)
        given = ([(qkv.clone(), each, *rest)] for each in (narrow, wide))
        rows += _measure(ops, "attention", f"FP8 cache, {step}", *given)
    return rows
