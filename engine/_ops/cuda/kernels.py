"""The hot operations on the Triton kernels. Plain products are cuBLAS's, through the reference."""

import inspect
import logging
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial, wraps
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention.varlen import varlen_attn
from triton import cdiv, next_power_of_2

from engine._api.errors import summarise
from engine._ops.cuda import attention, delta, experts, kernels, products, sampling
from engine._ops.cuda.refusal import cannot_run
from engine._ops.cuda.trial import Trial, variant
from engine._ops.narrow import Matrix
from engine._ops.operands import (
    Batch,
    DeltaWeights,
    ExpertWeights,
    HeadNorm,
    LayerCache,
    StateCache,
    Weight,
)
from engine._ops.reference import Ops
from engine._ops.sampling import Adjustments

log = logging.getLogger("foveal")

Op = TypeVar("Op", bound=Callable[..., Tensor])
_TOLERANCE = 0.03  # of the norm; rounding to bf16 makes a tenth of that
_FP8_TOLERANCE = 0.06  # rounding the activations to FP8 makes 0.026
_LEAST_CAPABILITY, _LEAST_SHARED_BYTES = 80, 99 << 10
_MOST_COMPARED_ROWS = 8192  # the reference may take memory by the square
_STEP = 1024  # values in a program of a kernel that takes each by itself


def _checked(kernel: Op) -> Op:
    """Within `CudaOps.checking`, compare each new variant of a call with the reference."""
    name, (_, *names) = kernel.__name__, inspect.signature(kernel).parameters
    reference = Ops.linear if name.endswith("_linear") else getattr(Ops, name)
    tolerance = _FP8_TOLERANCE if name == "fp8_linear" else _TOLERANCE

    @wraps(kernel)
    def op(ops: "CudaOps", *args: Any, **options: Any) -> Tensor:
        if not ops.on_trial:
            return kernel(ops, *args, **options)
        given, rows = dict(zip(names, args, strict=False)) | options, len(args[0])
        key = variant(given)
        if name == "delta":  # its reference takes a token at a time, too long for every size
            key = (variant(given["weights"]), rows.bit_length(), rows > len(given["batch"].tables))
        if (name, key) in ops.errors:
            return kernel(ops, **given)
        trial = Trial(given)
        try:
            trial.run(partial(kernel, ops))
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # it does not compile, or is too large for the device
            ops.reject(name, summarise(error))
            # `reject` returns only if a kernel of ours takes over from a library's.
            if name == "fp8_linear":
                return ops.narrow_linear(*args, **options)
            return op(ops, *args, **options)
        if rows > _MOST_COMPARED_ROWS:
            return kernel(ops, **given)
        out, difference = trial.compare(partial(reference, Ops(ops.device.type, ops.dtype)))
        ops.errors[name, key] = difference
        if not difference <= tolerance:
            ops.reject(name, f"it differs from torch's by {difference:.2g}")
        return out

    return cast(Op, op)


def _swiglu(x: Tensor, gelu: bool) -> Tensor:
    out = x.new_empty(len(x), x.shape[1] // 2)
    kernels.swiglu[len(x), cdiv(out.shape[1], _STEP)](out, x, out.shape[1], _STEP, gelu)
    return out


def _finish(y: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool) -> Tensor:
    y = y if weight.bias is None else y.add_(weight.bias)
    y = functional.gelu(y, approximate="tanh") if gelu else y
    return y if add_to is None else add_to.add_(y)


class CudaOps(Ops):
    """No kernel waits for the device or reads a value from it, so a step can be captured."""

    name = "triton"

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        super().__init__(device, dtype)
        self.on_trial = False
        self.has_fp8_matmul = True  # until torch's has failed its check
        self.errors: dict[tuple[str, Hashable], float] = {}  # of each check, relative
        self.capability, self.shared_bytes = _LEAST_CAPABILITY, _LEAST_SHARED_BYTES
        self._has_chunked = False  # whether the latest `delta` called fla-core
        if self.device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
            self.shared_bytes = gpu.shared_memory_per_block_optin
            self.capability = 10 * gpu.major + gpu.minor

    def pack(self, matrix: Matrix, bias: Tensor | None = None, int8: bool = False) -> Weight:
        weight = super().pack(matrix, bias, int8)
        return products.arrange(weight) if weight.bits else weight

    def can_capture(self, op: str) -> bool:
        fast = op != "packed_attention" or self.dtype.itemsize == 2
        return fast or super().can_capture(op)

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Once for each shape, and so on the model's own sizes and weights."""
        self.on_trial = True
        try:
            yield
        finally:
            self.on_trial = False

    def reject(self, name: str, cause: str) -> None:
        """Stop the start-up for an op that has failed its check.

        Where that was a library's kernel and one of ours does the same job, ours takes over.
        """
        if name == "delta" and self._has_chunked:
            self.chunked_rule = None
            self._has_chunked = False
            self.errors = {key: error for key, error in self.errors.items() if key[0] != name}
            log.warning("fla-core is off, so long prompts are slower: %s", cause)
        elif name == "fp8_linear":
            self.has_fp8_matmul = False
            log.warning("Torch's FP8 product is off, so weights are widened: %s", cause)
        else:
            raise cannot_run(f"the kernel for {name} has failed its check on this GPU ({cause})")

    @cached_property
    def chunked_rule(self) -> delta.ChunkedRule | None:
        """Imported only for a model that needs it. In fp32, it would round its products."""
        if self.device.type != "cuda" or self.dtype.itemsize > 2:
            return None
        try:
            return delta.load_chunked_rule()
        except Exception as error:  # importing it examines the device
            message = "Long prompts are slower without fla-core; install foveal[gpu] (%s)"
            log.warning(message, summarise(error))
            return None

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        if not weight.bits or not len(x):
            return super().linear(x, weight, add_to, gelu)
        in_fp8 = self.has_fp8_matmul and products.suits_torch(x, weight, self.capability)
        return (self.fp8_linear if in_fp8 else self.narrow_linear)(x, weight, add_to, gelu)

    @_checked
    def fp8_linear(self, x: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool) -> Tensor:
        return _finish(products.in_fp8(x.contiguous(), weight), weight, add_to, gelu)

    @_checked
    def narrow_linear(self, x: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool) -> Tensor:
        x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
        if len(x) > products.MOST_KERNEL_ROWS:
            wide = products.widened(weight, x.dtype, self.capability)
            return super().linear(x, wide, add_to, gelu)
        if add_to is not None and add_to.is_contiguous() and weight.bias is None and not gelu:
            return products.in_kernel(x, weight, self.capability, add_to)
        return _finish(products.in_kernel(x, weight, self.capability, None), weight, add_to, gelu)

    @_checked
    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        (rows, width), out = x.shape, torch.empty_like(x) if add_to is None else add_to
        padded = next_power_of_2(width)
        given = (out, x, weight, eps, float(scale), width, padded, add_to is not None)
        kernels.rms_norm[rows,](*given, num_warps=min(8, cdiv(padded, 256)))
        return out

    @_checked
    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        return _swiglu(x, gelu)

    @_checked
    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        rows, width = x.shape
        kernels.multiply[rows, cdiv(width, _STEP)](x, by, width, _STEP, by.shape[1] == 1, sigmoid)
        return x

    @_checked
    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        return experts.experts(x, scores, weights, add_to, _swiglu, self.capability)

    @_checked
    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        long = len(x) > len(batch.tables) and len(x) >= 2 * delta.LEAST_CHUNKED
        rule = self.chunked_rule if long else None
        self._has_chunked = rule is not None
        return delta.delta(x, gates, cache, batch, weights, rule)

    @_checked
    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        dim = next_power_of_2(cache.values.shape[-1])
        shapes = attention.tile_shapes(dim, qkv.itemsize, self.shared_bytes)
        return attention.attention(
            qkv, cache, batch, norm, gated, shapes, self.capability, checking=self.on_trial
        )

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
