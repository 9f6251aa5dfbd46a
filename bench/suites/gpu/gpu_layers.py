"""The GPU benchmark's kernels for Qwen3.5, Gemma 4 and Llama 4, checked and timed at their shapes.

Shrunk, each function tries only its first case, at a toy's size.
"""

import time
from functools import partial
from typing import Any

import torch
from msgspec.structs import replace

from bench.harness.report import Row, row
from bench.suites.gpu.gpu_kernels import attention_step, kernel_ops, noise, replayed_seconds
from engine._ops.device import DeviceOps
from engine._ops.operands import Batch, DeltaWeights, ExpertWeights
from engine._ops.paging import KVSpec, StateSpec
from engine._runner.cuda.streams import CudaStream

# Each sequence is its length, and its tokens in the step.
_PROMPT, _STREAMS = "2,048 tokens of 4,096", "64 streams at 2,000"
_STEPS = {"a stream at 2,000": [(2000, 1)], _STREAMS: [(2000, 1)] * 64, _PROMPT: [(4096, 2048)]}
_STEPS["6 prompts beside 64 streams"] = [(2000, 1)] * 64 + [(n, n) for n in range(60, 600, 100)]
_SHRUNK_STEPS = {"a prompt and a stream": [(20, 3), (20, 1)]}

# Query heads, their cache, the values that rope rotates, and whether there is a gate.
_ATTENTION = {
    "Qwen3.5-9B": (16, KVSpec(4, 256), 64, True),
    "Gemma 4 31B's window": (32, KVSpec(16, 256, 1024), 256, False),
    "Gemma 4 31B's full layer": (32, KVSpec(4, 512), 512, False),
}
# Experts, those that a token takes, the width outside and inside, and the options.
_EXPERTS: dict[str, tuple[int, int, int, int, dict[str, Any]]] = {
    "Qwen3.5-35B-A3B": (256, 8, 2048, 512, {}),
    "Gemma 4 26B-A4B": (128, 8, 2816, 704, {"gelu": True}),
    "Llama 4 Scout": (16, 1, 5120, 8192, {"weighs_inputs": True}),
}


def _measure(ops: Any, op: str, case: str, *given: Any) -> list[Row]:
    """The reference is timed eagerly, as it reads back."""
    ops.kernels.errors.clear()
    with ops.kernels.checking():
        getattr(ops.kernels, op)(*given)
    ours = replayed_seconds(
        ops, partial(getattr(ops.kernels, op), *given), 20 if given[0].is_cuda else 1
    )
    stream, start = CudaStream(ops.device), time.perf_counter()
    with stream.current():
        getattr(DeviceOps(ops.device.type, ops.dtype).kernels, op)(*given)
        stream.record_event().synchronize()
    theirs = time.perf_counter() - start
    return [
        row(f"{op}, {case}: relative error", max(ops.kernels.errors.values()), at_most=0.02),
        row(f"{op}, {case}, us", ours * 1e6),
        row(f"{op}, {case}: torch's time / ours", theirs / ours),
    ]


@torch.inference_mode()
def attention(shrunk: bool) -> list[Row]:
    ops, rows = kernel_ops(), []
    models = {"shrunk": (2, KVSpec(1, 16, 8), 4, True)} if shrunk else _ATTENTION
    steps = _SHRUNK_STEPS if shrunk else {name: _STEPS[name] for name in (_STREAMS, _PROMPT)}
    for model, (heads, spec, rotated, gated) in models.items():
        for step, sequences in steps.items():
            qkv, cache, batch, norm = attention_step(ops, sequences, heads, spec, rotated)
            if gated:
                qkv = torch.cat([qkv, noise(ops, len(qkv), heads * spec.head_dim)], 1)
            if spec.window:
                first = (batch.positions - spec.window + 1).clamp(min=0)
                batch = replace(batch, first_visible=first)
            given = (qkv, cache, batch, replace(norm, values=not gated), gated)
            rows += _measure(ops, "attention", f"{model}, {step}", *given)
    return rows


@torch.inference_mode()
def long_context(shrunk: bool) -> list[Row]:
    """Time steps that have one 32k context among 63 short ones, at Qwen3-VL-8B's shape.

    Such a step should take no longer than its long context and its short ones take apart.
    """
    ops = kernel_ops()
    heads, spec = (2, KVSpec(1, 16)) if shrunk else (32, KVSpec(8, 128))
    long, short = (200, [(20, 1)]) if shrunk else (32768, [(300, 1)] * 63)
    prompt = (5, 5) if shrunk else (512, 512)

    def measure(case: str, sequences: list[tuple[int, int]]) -> list[Row]:
        given = attention_step(ops, sequences, heads, spec, spec.head_dim)
        return _measure(ops, "attention", case, *given)

    together = measure("one 32k context among 63 short ones", [(long, 1), *short])
    apart = [measure("one 32k context", [(long, 1)]), measure("63 short contexts", short)]
    ratio = together[1].value / sum(microseconds.value for _, microseconds, _ in apart)
    name = "attention, one 32k context among 63 short ones / the two apart"
    return [
        *together,
        row(name, ratio, at_most=None if shrunk else 1.2),
        *measure("that step with a prompt of 512", [(long, 1), *short, prompt]),
        *measure("16 tokens after 32k among 63 short contexts", [(long, 16), *short]),
    ]


@torch.inference_mode()
def experts(shrunk: bool) -> list[Row]:
    ops, rows = kernel_ops(), []
    models = {"shrunk": (3, 2, 16, 16, {})} if shrunk else _EXPERTS
    for model, (count, top, width, inner, options) in models.items():
        gate_up = ops.packer.pack(noise(ops, count, 2 * inner, width).mul_(width**-0.5))
        down = ops.packer.pack(noise(ops, count, width, inner).mul_(inner**-0.5))
        weights = ExpertWeights(gate_up, down, top, **options)
        for tokens in (2,) if shrunk else (1, 64, 2048):
            given = (noise(ops, tokens, width), noise(ops, tokens, count), weights)
            rows += _measure(ops, "experts", f"{model}, {tokens} tokens", *given)
    return rows


@torch.inference_mode()
def delta(shrunk: bool, chunked: bool = False) -> list[Row]:
    """At Qwen3.5-9B's shape: by our kernels alone, or the steps that have prompts with fla-core."""
    ops, rows = kernel_ops(), []
    key_heads, heads, dim = (1, 1, 16) if shrunk else (16, 32, 128)
    if not chunked:
        ops.kernels.disable_chunked_rule()
    elif ops.kernels.chunked_rule is None:
        return [row("fla-core is installed", 0, at_least=1)]
    channels, randn = (2 * key_heads + heads) * dim, partial(torch.randn, device=ops.device)
    learned = (randn(4, channels), -randn(heads).exp() / 20, randn(heads), randn(dim))
    weights = DeltaWeights(*learned, 1e-6, key_heads, dim)
    # The keys only give the blocks their size.
    specs = [KVSpec(heads, 2 * dim), StateSpec(heads, dim * dim + 9 * dim)]
    for step, sequences in (_SHRUNK_STEPS if shrunk else _STEPS).items():
        if chunked and all(count == 1 for _, count in sequences):
            continue
        _, cache = ops.allocate_cache(specs, 5 * len(sequences))
        cache.cells.normal_(0, 0.1)
        places = attention_step(ops, sequences, 1, KVSpec(1, 16), 0)[2]
        tables = torch.randperm(len(sequences) * cache.blocks, device=ops.device).int()
        batch: Batch = replace(places, tables=tables.view(len(sequences), -1).repeat(1, 2))
        tokens = len(batch.positions)
        given = (noise(ops, tokens, channels + heads * dim), noise(ops, tokens, 2 * heads))
        case = f"{step}{' with fla-core' * chunked}"
        rows += _measure(ops, "delta", case, *given, cache, batch, weights)
        if chunked and ops.kernels.chunked_rule is None:
            raise ArithmeticError(f"delta, {case}: fla-core failed its check")
    return rows
