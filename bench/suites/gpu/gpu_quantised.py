"""Checks the GPU's kernels for quantised weights and the FP8 cache, and times them beside 16 bits.

The GPU benchmark runs each public function in a process of its own. With `shrunk`, a function
tries only one case, at a toy's size.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.harness.report import Row, row
from bench.suites.gpu.gpu_kernels import (
    MAX_RELATIVE_ERROR,
    attention_step,
    kernel_ops,
    noise,
    replayed_seconds,
)
from engine._ops.operands import ExpertWeights, Weight
from engine._ops.paging import KVSpec
from engine._ops.quantised_matrix import (
    CODE_BITS,
    FP8,
    MICRO_GROUP_SIZE,
    CodeType,
    QuantisedMatrix,
    per_channel_group_size,
)


class _WeightFormat(NamedTuple):
    code_type: CodeType
    group_size: int | None  # With None, a whole row shares one scale.


SCHEMES = {
    "4 bits by 128": _WeightFormat("int4", group_size=128),
    "FP8 by block": _WeightFormat("fp8", group_size=128),
    "FP8 by row": _WeightFormat("fp8", group_size=None),
    "4 bits by 32": _WeightFormat("int4", group_size=32),
    "NVFP4": _WeightFormat("fp4", group_size=None),
    "int8 by row": _WeightFormat("int8", group_size=None),
}
_MAX_FP8_MATMUL_ERROR = 0.04

# This has the arguments of each of several calls of one kernel.
_Calls = Sequence[tuple[Any, ...]]


def _quantised_weight(ops: Any, scheme: str, shape: tuple[int, ...]) -> Weight:
    """Return a random packed weight of [..., outputs, inputs].

    All outputs have the same scales, so those of FP8 are also valid as scales of blocks.
    """
    num_inputs = shape[-1]
    group_size = SCHEMES[scheme].group_size or per_channel_group_size(num_inputs)
    num_groups = math.ceil(num_inputs / group_size)
    scales = torch.rand(num_groups, device=ops.device).add_(0.5) * num_inputs**-0.5
    scales = scales.expand(*shape[:-1], -1)
    code_type = SCHEMES[scheme].code_type
    num_codes = 2 ** CODE_BITS[code_type]
    codes = torch.randint(num_codes, shape, dtype=torch.uint8, device=ops.device)
    if code_type == "fp8":
        codes = noise(ops, *shape).to(FP8).view(torch.uint8)
        matrix = QuantisedMatrix(codes=codes, scales=scales, zeros=None, group=group_size)
    elif code_type == "fp4":
        factors = noise(ops, *shape[:-1], num_inputs // MICRO_GROUP_SIZE).abs()
        microscales = factors.to(FP8).view(torch.uint8)
        matrix = QuantisedMatrix(codes, scales / 3, None, group_size, microscales=microscales)
    else:
        zeros = torch.randint(num_codes, scales.shape, dtype=torch.uint8, device=ops.device)
        scales = scales / (0.375 * num_codes)
        matrix = QuantisedMatrix(codes, scales, zeros, group_size, is_int8=code_type == "int8")
    weight: Weight = ops.packer.pack(matrix)
    return weight


def _measure(
    ops: Any, kernel: str, case: str, quantised_calls: _Calls, full_precision_calls: _Calls
) -> list[Row]:
    """Check the quantised calls, and time them beside as many calls in 16 bits.

    Each list of calls must together read more than the L2 cache holds.
    """

    def run(calls: _Calls) -> Tensor:
        outputs: list[Tensor] = [getattr(ops.kernels, kernel)(*arguments) for arguments in calls]
        return outputs[-1]

    ops.kernels.errors.clear()
    with ops.kernels.checking():
        run(quantised_calls)
    if not ops.kernels.has_fp8_matmul:
        raise ArithmeticError(f"{kernel}, {case}: torch's FP8 matmul failed its check")
    (worst_kernel, _), error = max(ops.kernels.errors.items(), key=lambda item: item[1])
    max_error = _MAX_FP8_MATMUL_ERROR if worst_kernel == "fp8_linear" else MAX_RELATIVE_ERROR

    repeats = 10 if ops.device.type == "cuda" else 1
    seconds = replayed_seconds(ops, partial(run, quantised_calls), repeats)
    full_precision_seconds = replayed_seconds(ops, partial(run, full_precision_calls), repeats)
    return [
        row(f"{worst_kernel}, {case}: relative error", error, at_most=max_error),
        row(f"{worst_kernel}, {case}, us", seconds / len(quantised_calls) * 1e6),
        row(f"{worst_kernel}, {case}: time in 16 bits / ours", full_precision_seconds / seconds),
    ]


@torch.inference_mode()
def matmuls(scheme: str, shrunk: bool) -> list[Row]:
    """Measure a dense matmul and a mixture of experts whose weights are in this scheme."""
    ops = kernel_ops()
    return _measure_linear(ops, scheme, shrunk) + _measure_experts(ops, scheme, shrunk)


def _measure_linear(ops: Any, scheme: str, shrunk: bool) -> list[Row]:
    """Measure the projection of Qwen3-VL-8B's queries, keys and values."""
    shape = (16, 32) if shrunk else (6144, 4096)
    num_copies = 1 if shrunk else 9
    step_sizes = [1] if shrunk else [1, 16, 64, 256, 2048]
    quantised = [_quantised_weight(ops, scheme, shape) for _ in range(num_copies)]
    full_precision = [ops.packer.pack(noise(ops, *shape)) for _ in range(num_copies)]
    rows = []
    for num_tokens in step_sizes:
        x = noise(ops, num_tokens, shape[1])
        quantised_calls = [(x, weight) for weight in quantised]
        full_precision_calls = [(x, weight) for weight in full_precision]
        case = f"{scheme}, {num_tokens} tokens"
        rows += _measure(ops, "linear", case, quantised_calls, full_precision_calls)
    return rows


def _measure_experts(ops: Any, scheme: str, shrunk: bool) -> list[Row]:
    """Measure Qwen3.5-35B-A3B's experts."""
    num_experts = 2 if shrunk else 256
    top = 1 if shrunk else 8
    width = 16 if shrunk else 2048
    inner_width = 16 if shrunk else 512
    step_sizes = [1] if shrunk else [16, 2048]
    gate_up_shape = (num_experts, 2 * inner_width, width)
    down_shape = (num_experts, width, inner_width)
    quantised = ExpertWeights(
        gate_up=_quantised_weight(ops, scheme, gate_up_shape),
        down=_quantised_weight(ops, scheme, down_shape),
        top=top,
    )
    full_precision = ExpertWeights(
        gate_up=ops.packer.pack(noise(ops, *gate_up_shape).mul_(width**-0.5)),
        down=ops.packer.pack(noise(ops, *down_shape).mul_(inner_width**-0.5)),
        top=top,
    )
    rows = []
    for num_tokens in step_sizes:
        x = noise(ops, num_tokens, width)
        scores = noise(ops, num_tokens, num_experts)
        quantised_calls = [(x, scores, quantised)]
        full_precision_calls = [(x, scores, full_precision)]
        case = f"{scheme}, {num_tokens} tokens"
        rows += _measure(ops, "experts", case, quantised_calls, full_precision_calls)
    return rows


@torch.inference_mode()
def cache(shrunk: bool) -> list[Row]:
    """Measure attention over an FP8 KV cache, at Qwen3-VL-8B's shape."""
    ops = kernel_ops()
    if shrunk:
        num_heads = 1
        spec = KVSpec(1, 16)
        steps = {"a prompt": [(5, 3)]}
    else:
        num_heads = 32
        spec = KVSpec(8, 128)
        steps = {"64 streams at 2,000": [(2000, 1)] * 64, "2,048 tokens of 4,096": [(4096, 2048)]}
    rows = []
    for step, sequences in steps.items():
        qkv, kv_cache, batch, norm = attention_step(ops, sequences, num_heads, spec, spec.head_dim)
        [fp8_cache] = ops.allocate_cache([spec], len(kv_cache.keys), FP8)
        fp8_cache.keys.copy_(kv_cache.keys)
        fp8_cache.values.copy_(kv_cache.values)
        fp8_calls = [(qkv.clone(), fp8_cache, batch, norm)]
        full_precision_calls = [(qkv.clone(), kv_cache, batch, norm)]
        rows += _measure(ops, "attention", f"FP8 cache, {step}", fp8_calls, full_precision_calls)
    return rows
