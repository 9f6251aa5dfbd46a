"""The `Kernels` on Triton. A matmul that is not quantised goes to cuBLAS, through torch."""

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
from triton import next_power_of_2

from engine._api.errors import summarise
from engine._ops.cuda import attention, delta, experts, quantised_matmul, rowwise, sampling
from engine._ops.cuda.refusal import cannot_run
from engine._ops.cuda.trial import Arguments, Trial, variant
from engine._ops.operands import (
    Batch,
    DeltaWeights,
    ExpertWeights,
    HeadNorm,
    LayerCache,
    StateCache,
    Weight,
)
from engine._ops.ranks import Ranks
from engine._ops.reference.kernels import TorchKernels
from engine._ops.sampling import LogitAdjustments

log = logging.getLogger("foveal")

Method = TypeVar("Method", bound=Callable[..., Tensor])

_TOLERANCE = 0.03  # This is a relative error. Rounding to bf16 causes a tenth of it.
_FP8_TOLERANCE = 0.06  # Rounding the activations to FP8 causes an error of 0.026.
_MAX_COMPARED_ROWS = 8192  # The reference's memory may grow with the square of the rows.
# In the interpreter, the kernels assume the weakest GPU that they support.
_MIN_CAPABILITY = 80
_MIN_SHARED_BYTES = 99 << 10


def _checked(method: Method) -> Method:
    """Make a method compare each new variant of its call with torch's, within `checking()`."""
    _, *parameter_names = inspect.signature(method).parameters

    @wraps(method)
    def checked_method(self: "TritonKernels", *args: Any, **options: Any) -> Tensor:
        if not self._is_checking:
            return method(self, *args, **options)
        arguments = dict(zip(parameter_names, args, strict=False)) | options
        return self._check(method, arguments)

    return cast(Method, checked_method)


def reference_of(name: str) -> Callable[..., Tensor]:
    """Return the method of `TorchKernels` that defines the result of the method of this name."""
    if name in ("fp8_linear", "quantised_linear"):
        return TorchKernels.linear
    reference: Callable[..., Tensor] = getattr(TorchKernels, name)
    return reference


class TritonKernels(TorchKernels):
    """Kernels that never wait for the device or read from it, so that a step can be captured."""

    name = "triton"

    def __init__(
        self, device: str = "cpu", dtype: torch.dtype = torch.float32, ranks: Ranks | None = None
    ) -> None:
        super().__init__(device, dtype, ranks)
        self.has_fp8_matmul = True  # This holds until torch's FP8 matmul fails its check.
        # This has the relative error of each check, by the method's name and the call's variant.
        self.errors: dict[tuple[str, Hashable], float] = {}
        self.capability = _MIN_CAPABILITY
        self.shared_bytes = _MIN_SHARED_BYTES
        if self.device.type == "cuda":
            gpu: Any = torch.cuda.get_device_properties(torch.cuda.current_device())
            self.shared_bytes = gpu.shared_memory_per_block_optin
            self.capability = 10 * gpu.major + gpu.minor
        self._is_checking = False
        self._last_delta_used_fla = False

    def can_capture(self, op: str) -> bool:
        if op == "packed_attention" and self.dtype.itemsize != 2:
            return super().can_capture(op)  # FlashAttention takes only 16 bits.
        return True

    @contextmanager
    def checking(self) -> Iterator[None]:
        """Check each kernel once for each shape, and so on the model's own sizes and weights."""
        self._is_checking = True
        try:
            yield
        finally:
            self._is_checking = False

    def _check(self, method: Callable[..., Tensor], arguments: Arguments) -> Tensor:
        """Make one call, and if its variant is new, compare the kernel with the reference."""
        name = method.__name__
        num_rows = len(next(iter(arguments.values())))
        key = variant(arguments)
        if name == "delta":
            # Its reference takes a token at a time, which is too slow to run for every size.
            has_prefill = num_rows > len(arguments["batch"].tables)
            key = (variant(arguments["weights"]), num_rows.bit_length(), has_prefill)
        if (name, key) in self.errors:
            return method(self, **arguments)

        trial = Trial(arguments)
        try:
            trial.run(partial(method, self))
        except (torch.AcceleratorError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # The kernel does not compile, or is too large for the device.
            self._reject(name, summarise(error))
            # `_reject` returns only if a kernel of ours takes over from a library's.
            if name == "fp8_linear":
                return self.quantised_linear(**arguments)
            return self._check(method, arguments)
        if num_rows > _MAX_COMPARED_ROWS:
            return method(self, **arguments)

        reference = partial(reference_of(name), TorchKernels(self.device.type, self.dtype))
        out, difference = trial.compare(reference)
        self.errors[name, key] = difference
        tolerance = _FP8_TOLERANCE if name == "fp8_linear" else _TOLERANCE
        if not difference <= tolerance:  # Written this way, NaN fails too.
            self._reject(name, f"it differs from torch's by {difference:.2g}")
        return out

    def _reject(self, name: str, cause: str) -> None:
        """Stop the start-up for a kernel that has failed its check.

        If that was a library's kernel and one of ours does the same job, ours takes over instead.
        """
        if name == "delta" and self._last_delta_used_fla:
            self.disable_chunked_rule()
            self.errors = {key: error for key, error in self.errors.items() if key[0] != name}
            log.warning("fla-core is off, so long prompts are slower: %s", cause)
        elif name == "fp8_linear":
            self.has_fp8_matmul = False
            log.warning("Torch's FP8 matmul is off, so weights are dequantised: %s", cause)
        else:
            raise cannot_run(f"the kernel for {name} has failed its check on this GPU ({cause})")

    @cached_property
    def chunked_rule(self) -> delta.ChunkedRule | None:
        """Return fla-core's chunked delta rule, which is imported only for a model that needs it.

        It is not used in fp32, where it would round the inputs of its matmuls.
        """
        if self.device.type != "cuda" or self.dtype.itemsize > 2:
            return None
        try:
            return delta.load_chunked_rule()
        except Exception as error:  # Importing it examines the device, which can raise anything.
            message = "Long prompts are slower without fla-core; install foveal[gpu] (%s)"
            log.warning(message, summarise(error))
            return None

    def disable_chunked_rule(self) -> None:
        """Compute the delta rule with our own kernels alone from now on."""
        self.chunked_rule = None
        self._last_delta_used_fla = False

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        if not weight.bits or not len(x):
            return super().linear(x, weight, add_to, gelu)
        if self.has_fp8_matmul and quantised_matmul.suits_fp8_matmul(x, weight, self.capability):
            return self.fp8_linear(x, weight, add_to, gelu)
        return self.quantised_linear(x, weight, add_to, gelu)

    @_checked
    def fp8_linear(self, x: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool) -> Tensor:
        """Compute `linear` with torch's FP8 matmul, which quantises the activations too."""
        return _epilogue(quantised_matmul.fp8_matmul(x.contiguous(), weight), weight, add_to, gelu)

    @_checked
    def quantised_linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool
    ) -> Tensor:
        """Compute `linear` on a quantised weight, with the activations in their own type."""
        x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
        if len(x) > quantised_matmul.MAX_FUSED_ROWS:
            dequantised = quantised_matmul.dequantise(weight, x.dtype, self.capability)
            return super().linear(x, dequantised, add_to, gelu)
        if add_to is not None and add_to.is_contiguous() and weight.bias is None and not gelu:
            return quantised_matmul.fused_matmul(x, weight, self.capability, add_to)
        return _epilogue(
            quantised_matmul.fused_matmul(x, weight, self.capability, None), weight, add_to, gelu
        )

    @_checked
    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        return rowwise.rms_norm(x, weight, eps, add_to, scale)

    @_checked
    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        return rowwise.swiglu(x, gelu)

    @_checked
    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        return rowwise.multiply(x, by, sigmoid)

    @_checked
    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        return experts.experts(x, scores, weights, add_to, self.capability)

    @_checked
    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        padded_dim = next_power_of_2(cache.values.shape[-1])
        shapes = attention.tile_shapes(padded_dim, qkv.itemsize, self.shared_bytes)
        return attention.attention(
            qkv, cache, batch, norm, gated, shapes, self.capability, checking=self._is_checking
        )

    @_checked
    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        has_prefill = len(x) > len(batch.tables)
        is_worth_chunking = has_prefill and len(x) >= 2 * delta.MIN_CHUNKED_TOKENS
        rule = self.chunked_rule if is_worth_chunking else None
        self._last_delta_used_fla = rule is not None
        return delta.delta(x, gates, cache, batch, weights, rule)

    @_checked
    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return rowwise.rotate(qkv, cos, sin)

    @_checked
    def packed_attention(self, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
        if not qkv.is_cuda or qkv.itemsize > 2:
            return super().packed_attention(qkv, ends, longest)
        q, k, v = qkv.unbind(1)
        # A window that hides nothing rules out cuDNN, which takes a second to plan each new size.
        out = varlen_attn(q, k, v, ends, ends, longest, longest, window_size=(longest, longest))
        return cast(Tensor, out).flatten(1)

    @_checked
    def sample(self, logits: Tensor, param_table: Tensor, tables: LogitAdjustments) -> Tensor:
        return sampling.sample(logits, param_table, tables)


def _epilogue(y: Tensor, weight: Weight, add_to: Tensor | None, gelu: bool) -> Tensor:
    """Apply the bias, the GELU and the residual of `linear` to the result of a bare matmul."""
    if weight.bias is not None:
        y = y.add_(weight.bias)
    if gelu:
        y = functional.gelu(y, approximate="tanh")
    return y if add_to is None else add_to.add_(y)
