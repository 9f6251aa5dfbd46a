"""Compiles each kernel that the ops launch at published shapes. Needs no GPU."""

import torch
import triton
from msgspec.structs import replace
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from engine._ops.cuda import quantised_kernels, quantised_matmul
from engine._ops.cuda.device import CudaOps
from engine._ops.operands import Batch, DeltaWeights, ExpertWeights, HeadNorm, Weight
from engine._ops.paging import KVSpec, StateSpec
from engine._ops.quantised_matrix import FP8
from engine._ops.sampling import LogitAdjustments, SamplingColumn

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}


def compiling_for(target):
    def run(kernel, *args, grid, warmup, **options):
        if target != 90 and "num_stages" not in options:  # no matmul, and so a few KiB
            return
        by_keyword = [options.pop(p.name) for p in kernel.params[len(args) :]]
        pairs = list(zip(kernel.params, [*args, *by_keyword], strict=True))
        signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(v) for p, v in pairs}
        constants = {p.name: value for p, value in pairs if p.is_constexpr}
        # As at a launch. Only loads that are known to be aligned are staged in shared memory.
        aligned = {
            (p.num,): [["tt.divisibility", 16]]
            for p, value in pairs
            if isinstance(value, torch.Tensor) and not p.do_not_specialize_on_alignment
        }
        source = ASTSource(kernel, signature, constants, aligned)
        compiled = triton.compile(source, GPUTarget("cuda", target, 32), options)
        assert compiled.asm["cubin"]
        assert compiled.metadata.shared <= SHARED_KIB[target] << 10, (kernel, target, constants)
        print(f"{kernel.__name__}:{target}")

    return run


def attend(ops, heads, spec, half, gated=False, dtype=None, after_rope=False, **options):
    zeros, angles = torch.zeros(100, dtype=torch.int32), torch.zeros(100, half)
    batch = replace(Batch(zeros, zeros, zeros[None], angles, angles), **options)
    qkv = ops.place(torch.ones(100, (heads * (1 + gated) + 2 * spec.heads) * spec.head_dim))
    norm = HeadNorm(angles, angles, 1e-6, values=True, after_rope=after_rope)
    ops.kernels.attention(qkv, *ops.allocate_cache([spec], 1, dtype), batch, norm, gated)


def matrix(ops, outputs, inputs, code_type, group=128):
    if not code_type:
        return Weight(ops.place(torch.ones(1)), outputs, inputs, None)
    codes, scales = torch.ones(1, dtype=torch.uint8), torch.ones(-(-inputs // group))
    if code_type == "fp4":  # a whole row is one group
        group, scales = inputs + -inputs % 128, scales[:1]
    return Weight(codes, outputs, inputs, None, code_type, group, scales=scales)


def route(ops, rows, types=(None, None)):
    """Gemma 4 26B-A4B."""
    x = ops.place(torch.ones(rows, 2816))
    matrices = (matrix(ops, 2 * 704, 2816, types[0]), matrix(ops, 2816, 704, types[1], 32))
    weights = ExpertWeights(*matrices, 8, gelu=True, scales=torch.ones(128), softmax_over_all=True)
    ops.kernels.experts(x, x[:, :128], weights, x)


def launch_all(ops, target):
    attend(ops, 32, KVSpec(8, 128), 64, dtype=FP8 if target in (80, 90) else None)  # Qwen3-VL-8B
    # Qwen3.5-9B, with the options of other models too
    bounds = {"first_visible": torch.zeros(100).int(), "query_scale": torch.ones(1)}
    bounds["gaps"] = torch.zeros(100, 2).int()
    attend(ops, 16, KVSpec(4, 256), 32, gated=True, **bounds)
    types = {80: ("fp8", None), 89: (None, "int4"), 90: ("fp4", None), 100: (None, "int8")}
    route(ops, 1000, types[target])
    # The smallest shared memory has the largest tile.
    cases = {80: (1, "fp4"), 89: (256, "fp8"), 90: (16, "int8"), 100: (64, "int4")}
    rows, code_type = cases[target]
    ops.kernels.quantised_linear(
        ops.place(torch.ones(rows, 4096)), matrix(ops, 64, 4096, code_type), None, False
    )
    if target in (89, 100):  # the others have the same tiles
        attend(ops, 32, KVSpec(4, 512), 256)  # Gemma 4 31B
    if target != 90:
        return
    route(ops, 1)
    angles = torch.zeros(100, 64)  # HunyuanOCR
    attend(ops, 16, KVSpec(8, 128), 64, after_rope=True, second_cos=angles, second_sin=angles)
    x, ones, size = ops.place(torch.ones(200, 12288)), torch.ones(4, 8192), 151936
    ops.kernels.rms_norm(x, ones, 1e-6, x, 2)
    for code_type in ("int4", "fp4"):
        quantised_matmul.dequantise(matrix(ops, 4096, 12288, code_type), ops.dtype, target)
    quantised_kernels.quantise[1,](x.byte(), ones, x, 200, 12288, 128, 128, 4, num_warps=1)
    ops.kernels.swiglu(x)
    ops.kernels.multiply(x, x[:, :1], True)
    ops.kernels.rotate(ops.place(torch.ones(1, 3, 16, 72)), torch.ones(1, 36), torch.ones(1, 36))
    zeros = torch.zeros(200, dtype=torch.int32)
    tables = LogitAdjustments(zeros, ones, zeros.byte())
    ops.kernels.sample(ops.place(torch.ones(1, size)), torch.ones(1, len(SamplingColumn)), tables)

    weights = DeltaWeights(ones, ones[0, :32], ones[0, :32], ones[0, :128], 1e-6, 16, 128)
    _, cache = ops.allocate_cache([KVSpec(32, 256), StateSpec(32, 128 * 128 + 3 * 384)], 1)
    ops.kernels.chunked_rule = lambda *mixed, initial_state, **_: (mixed[2], initial_state)
    for sequences in (1, 200):  # Qwen3.5-9B's prompt and streams
        ops.kernels.delta(
            x, x, cache, Batch(zeros, zeros, zeros.view(sequences, -1), x, x), weights
        )


if __name__ == "__main__":
    for target, kib in SHARED_KIB.items():
        JITFunction.run = compiling_for(target)
        ops = CudaOps("cpu", torch.bfloat16)
        ops.kernels.capability, ops.kernels.shared_bytes = target, kib << 10
        launch_all(ops, target)
