"""Compiles for sm_90 each kernel that the ops launch at Qwen3-VL-8B's shape. Needs no GPU."""

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.jit import JITFunction, mangle_type

from engine._ops.cuda.ops import CudaOps
from engine._ops.paging import KVSpec
from engine._ops.reference import Batch, HeadNorm

SHARED_MEMORY = 227 * 1024


def compile_only(kernel, *args, grid, warmup, **options):
    pairs = list(zip(kernel.params, args, strict=True))
    signature = {p.name: "constexpr" if p.is_constexpr else mangle_type(v) for p, v in pairs}
    constants = {p.name: value for p, value in pairs if p.is_constexpr}
    source = ASTSource(kernel, signature, constants)
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32), options)
    assert compiled.asm["cubin"]
    assert compiled.metadata.shared <= SHARED_MEMORY
    print(kernel.__name__)


if __name__ == "__main__":
    JITFunction.run = compile_only
    ops = CudaOps("cpu", torch.bfloat16)
    ones = ops.place(torch.ones(4096))
    ops.rms_norm(ones[None], ones, 1e-6)
    ops.swiglu(ops.place(torch.ones(1, 2 * 12288)))
    for rows in (1, 100):
        zeros, angles = torch.zeros(rows, dtype=torch.int32), torch.zeros(rows, 64)
        batch = Batch(zeros, zeros, zeros[None], angles, angles)
        qkv, norm = ops.place(torch.ones(rows, 48 * 128)), HeadNorm(ones, ones, 1e-6)
        ops.attention(qkv, *ops.allocate_cache([KVSpec(8, 128)], 1), batch, norm)
