"""The GPU benchmark's quantised weights and FP8 cache: checked, and timed beside 16 bits.

Shrunk, each function tries only its first case, at a toy's size.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.harness.report import Row, row
from bench.suites.gpu.gpu_kernels import attention_step, kernel_ops, noise, replayed_seconds
from engine._ops.operands import ExpertWeights, Weight
from engine._ops.paging import KVSpec
from engine._ops.quantised_matrix import FP8, QuantisedMatrix, per_channel_group_size

# The bits and the group of each, or 0 for a whole row.
SCHEMES = {"4 bits by 128": (4, 128), "FP8 by block": (8, 128), "FP8 by row": (8, 0)}
SCHEMES["4 bits by 32"] = (4, 32)


def _weight(ops: Any, scheme: str, *shape: int) -> Weight:
    """[..., outputs, inputs]. All outputs have the same scales, so FP8's are those of blocks."""
    bits, group = SCHEMES[scheme]
    group = group or per_channel_group_size(shape[-1])
    scales = torch.rand(-(-shape[-1] // group), device=ops.device).add_(0.5) * shape[-1] ** -0.5
    scales = scales.expand(*shape[:-1], -1)
    if bits == 8:
        matrix = QuantisedMatrix(noise(ops, *shape).to(FP8).view(torch.uint8), scales, None, group)
    else:
        codes = partial(torch.randint, 16, dtype=torch.uint8, device=ops.device)
        matrix = QuantisedMatrix(codes(shape), scales / 6, codes(scales.shape), group)
    weight: Weight = ops.packer.pack(matrix)
    return weight


def _measure(ops: Any, op: str, case: str, quantised: list[Any], plain: list[Any]) -> list[Row]:
    """Each list has the arguments of as many calls, which together read more than L2 holds."""

    def calls(arguments: list[Any]) -> Tensor:
        outputs: list[Tensor] = [getattr(ops.kernels, op)(*each) for each in arguments]
        return outputs[-1]

    ops.kernels.errors.clear()
    with ops.kernels.checking():
        calls(quantised)
    if not ops.kernels.has_fp8_matmul:
        raise ArithmeticError(f"{op}, {case}: torch's FP8 matmul failed its check")
    (path, _), error = max(ops.kernels.errors.items(), key=lambda item: item[1])
    repeats = 10 if ops.device.type == "cuda" else 1
    ours, theirs = (
        replayed_seconds(ops, partial(calls, each), repeats) for each in (quantised, plain)
    )
    limit = 0.04 if path == "fp8_linear" else 0.02
    return [
        row(f"{path}, {case}: relative error", error, at_most=limit),
        row(f"{path}, {case}, us", ours / len(quantised) * 1e6),
        row(f"{path}, {case}: time in 16 bits / ours", theirs / ours),
    ]


@torch.inference_mode()
def matmuls(scheme: str, shrunk: bool) -> list[Row]:
    """Qwen3-VL-8B's queries, keys and values, and Qwen3.5-35B-A3B's experts."""
    ops, rows = kernel_ops(), []
    shape, copies = ((16, 32), 1) if shrunk else ((6144, 4096), 9)
    quantised = [_weight(ops, scheme, *shape) for _ in range(copies)]
    plain = [ops.packer.pack(noise(ops, *shape)) for _ in range(copies)]
    for tokens in (1,) if shrunk else (1, 16, 64, 256, 2048):
        x = noise(ops, tokens, shape[1])
        given = ([(x, each) for each in weights] for weights in (quantised, plain))
        rows += _measure(ops, "linear", f"{scheme}, {tokens} tokens", *given)

    count, top, width, inner = (2, 1, 16, 16) if shrunk else (256, 8, 2048, 512)
    shapes = ((count, 2 * inner, width), (count, width, inner))
    pairs = (
        [_weight(ops, scheme, *each) for each in shapes],
        [ops.packer.pack(noise(ops, *each).mul_(each[-1] ** -0.5)) for each in shapes],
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
        qkv, plain, *rest = attention_step(ops, sequences, heads, spec, spec.head_dim)
        [quantised] = ops.allocate_cache([spec], len(plain.keys), FP8)
        quantised.keys.copy_(plain.keys), quantised.values.copy_(plain.values)
        given = ([(qkv.clone(), each, *rest)] for each in (quantised, plain))
        rows += _measure(ops, "attention", f"FP8 cache, {step}", *given)
    return rows
