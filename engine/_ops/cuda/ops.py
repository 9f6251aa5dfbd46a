"""The hot operations on the Triton kernels. Products are cuBLAS's, through the reference."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from triton import cdiv, next_power_of_2

from engine._api.errors import summarise
from engine._ops.cuda import attention, kernels, sampling
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.reference import Ops
from engine._ops.sampling import Adjustments

Op = TypeVar("Op", bound=Callable[..., Tensor])
_TOLERANCE = 0.03  # of the norm; rounding to bf16 makes a tenth of that
_LEAST_SHARED_BYTES = 99 << 10
_MOST_CHECKED_ROWS = 8192  # the reference may take memory by the square


def _checked(kernel: Op) -> Op:
    """Gives way to the reference once it has failed a check. It may overwrite its first tensor."""
    name = kernel.__name__
    reference = getattr(Ops, name)

    @wraps(kernel)
    def op(ops: "CudaOps", x: Tensor, *rest: Any) -> Tensor:
        if name in ops.failed:
            return cast(Tensor, reference(ops, x, *rest))
        if not ops.on_trial or len(x) > _MOST_CHECKED_ROWS:
            return kernel(ops, x, *rest)
        shape = (*x.shape, *(len(each.tables) for each in rest if isinstance(each, Batch)))
        if (name, shape) in ops.errors:
            return kernel(ops, x, *rest)
        try:
            actual = kernel(ops, x.clone(), *rest).float()
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # it does not compile, or is too large for the device
            ops.give_up(name, summarise(error))
            return op(ops, x, *rest)
        expected: Tensor = reference(Ops(ops.device.type, ops.dtype), x, *rest)
        difference = (actual - expected).norm() / expected.float().norm().clamp(min=1e-30)
        ops.errors[name, shape] = float(difference)
        if not difference <= _TOLERANCE:
            ops.give_up(name, f"it differs from torch's by {difference:.2g}")
        return expected

    return cast(Op, op)


class CudaOps(Ops):
    """No kernel waits for the device or reads a value from it, so a step can be captured."""

    name = "triton"

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        super().__init__(device, dtype)
        self.on_trial = False
        self.failed: set[str] = set()
        self.errors: dict[tuple[str, tuple[int, ...]], float] = {}  # of each check, relative
        self.shared_bytes = _LEAST_SHARED_BYTES
        if self.device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
            self.shared_bytes = gpu.shared_memory_per_block_optin

    def can_capture(self, op: str) -> bool:
        fast = op not in self.failed and (op != "packed_attention" or self.dtype.itemsize == 2)
        fast &= op not in ("experts", "delta")
        return fast or super().can_capture(op)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Once for each shape, and so on the model's own sizes and weights."""
        self.on_trial = True
        try:
            yield
        finally:
            self.on_trial = False

    def give_up(self, name: str, cause: str) -> None:
        self.failed.add(name)
        message = "The kernel for %s is off, so torch's slower op is in use: %s"
        logging.getLogger("foveal").warning(message, name, cause)

    @_checked
    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        if add_to is not None:
            return super().rms_norm(x, weight, eps, add_to, scale)
        (rows, width), out = x.shape, torch.empty_like(x)
        padded = next_power_of_2(width)
        kernels.rms_norm[rows,](out, x, weight, eps, width, padded, num_warps=8)
        return out

    @_checked
    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        if gelu:
            return super().swiglu(x, gelu)
        out = x.new_empty(len(x), x.shape[1] // 2)
        kernels.swiglu[len(x), cdiv(out.shape[1], 1024)](out, x, out.shape[1], 1024)
        return out

    @_checked
    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        special = (batch.query_scale, batch.first_visible, batch.last_visible)
        if gated or cache.borrowed or any(each is not None for each in special):
            return super().attention(qkv, cache, batch, norm, gated)
        dim = next_power_of_2(cache.values.shape[-1])
        shapes = attention.tile_shapes(dim, qkv.itemsize, self.shared_bytes)
        return attention.attention(qkv, cache, batch, norm, shapes)

    @_checked
    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        heads, half = qkv.shape[2], cos.shape[1]
        padded = (next_power_of_2(2 * heads), next_power_of_2(half))
        kernels.rotate[len(qkv),](qkv, cos, sin, heads, half, *padded)
        return qkv

    @_checked
    def packed_attention(self, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
        if not qkv.is_cuda or qkv.itemsize > 2:
            return super().packed_attention(qkv, ends, longest)
        # A window that hides nothing rules out cuDNN, which takes a second to plan each new size.
        (q, k, v), window = qkv.unbind(1), (longest, longest)
        out = varlen_attn(q, k, v, ends, ends, longest, longest, window_size=window)
        return cast(Tensor, out).flatten(1)

    @_checked
    def sample(self, logits: Tensor, knobs: Tensor, tables: Adjustments) -> Tensor:
        return sampling.sample(logits, knobs, tables)
