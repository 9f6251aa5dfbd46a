"""Compiles each kernel that the ops launch at Qwen3-VL-8B's shape, for four GPUs. Needs none."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from engine._ops.cuda.ops import CudaOps
from engine._ops.operands import Batch, HeadNorm
from engine._ops.paging import KVSpec
from engine._ops.sampling import Adjustments, Knob

SHARED_KIB = {80: 163, 89: 99, 90: 227, 100: 227}


def compiling_for(target):
    def run(kernel, *args, grid, warmup, **options):
        pairs = list(zip(kernel.params, args, strict=True))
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


def launch_all(ops):
    ones, size = ops.place(torch.ones(4096)), 151936
    ops.rms_norm(ones[None], ones, 1e-6)
    ops.swiglu(ops.place(torch.ones(1, 2 * 12288)))
    ops.rotate(ops.place(torch.ones(1, 3, 16, 72)), torch.ones(1, 36), torch.ones(1, 36))
    zeros, angles = torch.zeros(100, dtype=torch.int32), torch.zeros(100, 64)
    batch = Batch(zeros, zeros, zeros[None], angles, angles)
    qkv, norm = ops.place(torch.ones(100, 48 * 128)), HeadNorm(ones, ones, 1e-6)
    ops.attention(qkv, *ops.allocate_cache([KVSpec(8, 128)], 1), batch, norm)
    tables = Adjustments(zeros, angles, zeros.byte())
    ops.sample(ops.place(torch.ones(1, size)), torch.ones(1, len(Knob)), tables)


if __name__ == "__main__":
    for target, kib in SHARED_KIB.items():
        JITFunction.run = compiling_for(target)
        ops = CudaOps("cpu", torch.bfloat16)
        ops.shared_bytes = kib << 10
        launch_all(ops)
