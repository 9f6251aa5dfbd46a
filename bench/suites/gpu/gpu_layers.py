"""Checks and times the GPU kernels at the shapes of Qwen3.5, Gemma 4 and Llama 4.

The GPU benchmark runs each public function in a process of its own. With `shrunk`, a function
tries only one case, at a toy's size.
"""

import time
from functools import partial
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace

from bench.harness.report import Row, row
from bench.suites.gpu.gpu_kernels import (
    MAX_RELATIVE_ERROR,
    StepShape,
    attention_step,
    kernel_ops,
    noise,
    qwen3_vl_step,
    reference_kernels,
    replayed_seconds,
)
from engine._ops.operands import DeltaWeights, ExpertWeights
from engine._ops.paging import KVSpec, StateSpec
from engine._runner.cuda.streams import CudaStream


class _AttentionShape(NamedTuple):
    num_heads: int
    spec: KVSpec
    rotary_dim: int
    gated: bool = False


class _ExpertsShape(NamedTuple):
    num_experts: int
    top: int
    width: int
    inner_width: int
    gelu: bool = False
    weighs_inputs: bool = False


class _Measurement(NamedTuple):
    """The rows that report one call of a kernel."""

    error: Row
    microseconds: Row
    speedup: Row


_PREFILL = "2,048 tokens of 4,096"
_DECODES = "64 streams at 2,000"
_SIX_PREFILLS = [(length, length) for length in range(60, 600, 100)]
_STEPS: dict[str, StepShape] = {
    "a stream at 2,000": [(2000, 1)],
    _DECODES: [(2000, 1)] * 64,
    _PREFILL: [(4096, 2048)],
    "6 prompts beside 64 streams": [(2000, 1)] * 64 + _SIX_PREFILLS,
}
_SHRUNK_STEPS = {"a prompt and a stream": [(20, 3), (20, 1)]}

_ATTENTION_SHAPES = {
    "Qwen3.5-9B": _AttentionShape(16, KVSpec(4, 256), rotary_dim=64, gated=True),
    "Gemma 4 31B's window": _AttentionShape(32, KVSpec(16, 256, window=1024), rotary_dim=256),
    "Gemma 4 31B's full layer": _AttentionShape(32, KVSpec(4, 512), rotary_dim=512),
}
_SHRUNK_ATTENTION = _AttentionShape(2, KVSpec(1, 16, window=8), rotary_dim=4, gated=True)
_EXPERTS_SHAPES = {
    "Qwen3.5-35B-A3B": _ExpertsShape(256, top=8, width=2048, inner_width=512),
    "Gemma 4 26B-A4B": _ExpertsShape(128, top=8, width=2816, inner_width=704, gelu=True),
    "Llama 4 Scout": _ExpertsShape(16, top=1, width=5120, inner_width=8192, weighs_inputs=True),
}
_SHRUNK_EXPERTS = _ExpertsShape(3, top=2, width=16, inner_width=16)


def _measure(ops: Any, kernel: str, case: str, *arguments: Any) -> _Measurement:
    """Check and time one call of a kernel. The reference is timed eagerly, as it reads back."""
    ops.kernels.errors.clear()
    with ops.kernels.checking():
        getattr(ops.kernels, kernel)(*arguments)
    repeats = 20 if arguments[0].is_cuda else 1
    seconds = replayed_seconds(ops, partial(getattr(ops.kernels, kernel), *arguments), repeats)

    stream = CudaStream(ops.device)
    start = time.perf_counter()
    with stream.current():
        getattr(reference_kernels(ops), kernel)(*arguments)
        stream.record_event().synchronize()
    reference_seconds = time.perf_counter() - start

    error = max(ops.kernels.errors.values())
    return _Measurement(
        error=row(f"{kernel}, {case}: relative error", error, at_most=MAX_RELATIVE_ERROR),
        microseconds=row(f"{kernel}, {case}, us", seconds * 1e6),
        speedup=row(f"{kernel}, {case}: torch's time / ours", reference_seconds / seconds),
    )


@torch.inference_mode()
def attention(shrunk: bool) -> list[Row]:
    """Measure attention for a batch of decodes and for a prefill, at each model's shape."""
    ops = kernel_ops()
    if shrunk:
        shapes = {"shrunk": _SHRUNK_ATTENTION}
        steps = _SHRUNK_STEPS
    else:
        shapes = _ATTENTION_SHAPES
        steps = {name: _STEPS[name] for name in (_DECODES, _PREFILL)}
    rows: list[Row] = []
    for model, (num_heads, spec, rotary_dim, gated) in shapes.items():
        for step, sequences in steps.items():
            qkv, cache, batch, norm = attention_step(ops, sequences, num_heads, spec, rotary_dim)
            if gated:
                gates = noise(ops, len(qkv), num_heads * spec.head_dim)
                qkv = torch.cat([qkv, gates], dim=1)
            if spec.window:
                first_visible = (batch.positions - spec.window + 1).clamp(min=0)
                batch = replace(batch, first_visible=first_visible)
            norm = replace(norm, values=not gated)  # Gemma 4 normalises its values too.
            rows += _measure(ops, "attention", f"{model}, {step}", qkv, cache, batch, norm, gated)
    return rows


@torch.inference_mode()
def long_context(shrunk: bool) -> list[Row]:
    """Time steps that have one 32k context among 63 short ones, at Qwen3-VL-8B's shape.

    Such a step should take no longer than its long context and its short ones take apart.
    """
    ops = kernel_ops()
    long_length = 200 if shrunk else 32768
    long_decode = (long_length, 1)
    short_decodes = [(20, 1)] if shrunk else [(300, 1)] * 63
    prefill = (5, 5) if shrunk else (512, 512)

    def measure(case: str, sequences: StepShape) -> _Measurement:
        return _measure(ops, "attention", case, *qwen3_vl_step(ops, sequences, shrunk))

    together = measure("one 32k context among 63 short ones", [long_decode, *short_decodes])
    long_alone = measure("one 32k context", [long_decode])
    short_alone = measure("63 short contexts", short_decodes)
    microseconds_apart = long_alone.microseconds.value + short_alone.microseconds.value
    ratio = together.microseconds.value / microseconds_apart
    ratio_name = "attention, one 32k context among 63 short ones / the two apart"
    rows = [*together, row(ratio_name, ratio, at_most=None if shrunk else 1.2)]
    rows += measure("that step with a prompt of 512", [long_decode, *short_decodes, prefill])
    long_chunk = (long_length, 16)
    rows += measure("16 tokens after 32k among 63 short contexts", [long_chunk, *short_decodes])
    return rows


@torch.inference_mode()
def experts(shrunk: bool) -> list[Row]:
    """Measure each model's mixture of experts for a few sizes of step."""
    ops = kernel_ops()
    shapes = {"shrunk": _SHRUNK_EXPERTS} if shrunk else _EXPERTS_SHAPES
    step_sizes = [2] if shrunk else [1, 64, 2048]
    rows: list[Row] = []
    for model, shape in shapes.items():
        num_experts = shape.num_experts
        width = shape.width
        inner_width = shape.inner_width
        gate_up = ops.packer.pack(noise(ops, num_experts, 2 * inner_width, width).mul_(width**-0.5))
        down = ops.packer.pack(noise(ops, num_experts, width, inner_width).mul_(inner_width**-0.5))
        weights = ExpertWeights(
            gate_up, down, shape.top, gelu=shape.gelu, weighs_inputs=shape.weighs_inputs
        )
        for num_tokens in step_sizes:
            x = noise(ops, num_tokens, width)
            scores = noise(ops, num_tokens, num_experts)
            rows += _measure(ops, "experts", f"{model}, {num_tokens} tokens", x, scores, weights)
    return rows


@torch.inference_mode()
def delta(shrunk: bool, chunked: bool = False) -> list[Row]:
    """Measure the gated delta rule at Qwen3.5-9B's shape, by our kernels alone.

    With `chunked`, measure instead the steps that have prefills, with fla-core's chunked rule.
    """
    ops = kernel_ops()
    if not chunked:
        ops.kernels.disable_chunked_rule()
    elif ops.kernels.chunked_rule is None:
        return [row("fla-core is installed", 0, at_least=1)]

    num_key_heads = 1 if shrunk else 16
    num_heads = 1 if shrunk else 32
    head_dim = 16 if shrunk else 128
    qkv_width = (2 * num_key_heads + num_heads) * head_dim
    randn = partial(torch.randn, device=ops.device)
    weights = DeltaWeights(
        taps=randn(4, qkv_width),
        rates=-randn(num_heads).exp() / 20,
        biases=randn(num_heads),
        norm=randn(head_dim),
        eps=1e-6,
        key_heads=num_key_heads,
        key_dim=head_dim,
    )
    # The attention layer is there only to give the blocks their size.
    state_spec = StateSpec(num_heads, head_dim * head_dim + 9 * head_dim)
    specs = [KVSpec(num_heads, 2 * head_dim), state_spec]

    steps = _SHRUNK_STEPS if shrunk else _STEPS
    rows: list[Row] = []
    for step, sequences in steps.items():
        has_prefill = any(count > 1 for _, count in sequences)
        if chunked and not has_prefill:
            continue
        _, cache = ops.allocate_cache(specs, 5 * len(sequences))
        cache.cells.normal_(0, 0.1)
        batch = attention_step(ops, sequences, num_heads=1, spec=KVSpec(1, 16), rotary_dim=0).batch
        block_ids = torch.randperm(len(sequences) * cache.blocks, device=ops.device).int()
        # Each sequence writes the blocks that it reads.
        batch = replace(batch, tables=block_ids.view(len(sequences), -1).repeat(1, 2))
        num_tokens = len(batch.positions)
        inputs = noise(ops, num_tokens, qkv_width + num_heads * head_dim)
        gates = noise(ops, num_tokens, 2 * num_heads)
        case = f"{step} with fla-core" if chunked else step
        rows += _measure(ops, "delta", case, inputs, gates, cache, batch, weights)
        if chunked and ops.kernels.chunked_rule is None:
            raise ArithmeticError(f"delta, {case}: fla-core failed its check")
    return rows
