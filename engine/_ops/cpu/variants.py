"""The builds of the C kernels, one for each instruction set, and the choice among them."""

from typing import NamedTuple

import torch

from engine._ops.cpu import _kernels


class Variant(NamedTuple):
    """One build of the kernels. It multiplies 32-bit words, as `native/word.h` explains."""

    number: int  # `_kernels.start` takes this.
    name: str
    lanes: int  # A SIMD vector has this many words.
    depth: int  # A word has this many values: one in fp32, or two in bf16.

    @property
    def dtype(self) -> torch.dtype:
        """Return the type of a matmul's operands and of the KV cache."""
        return torch.float32 if self.depth == 1 else torch.bfloat16


def supported_variants() -> list[Variant]:
    """Return the variants that this processor runs, fastest first.

    `ATEN_CPU_CAPABILITY=avx2` keeps torch from using AVX-512, and it does the same here.
    """
    variants = [Variant(number, *fields) for number, fields in enumerate(_kernels.variants())]
    if torch.backends.cpu.get_cpu_capability() == "AVX2":
        return [variant for variant in variants if not variant.name.startswith("avx512")]
    return variants


def fastest_variant(allows_bf16: bool) -> Variant:
    """Return the fastest variant of all, or without `allows_bf16`, of those that use fp32."""
    variants = supported_variants()
    return next(each for each in variants if allows_bf16 or each.dtype is torch.float32)
