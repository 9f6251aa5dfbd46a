"""The protocol of the kernels, which are the operations that a model's layers are made of."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor

from engine._ops.operands import (
    Batch,
    Cache,
    DeltaWeights,
    ExpertWeights,
    HeadNorm,
    LayerCache,
    LoraRows,
    LoraTable,
    SigmoidRouter,
    StateCache,
    Weight,
)
from engine._ops.sampling import LogitAdjustments

# A stack of layers maps its inputs, a batch for each type of layer, and the caches to its output.
Layers = Callable[[list[Tensor], list[Batch], list[Cache]], Tensor]


class Kernels(Protocol):
    """The hot operations of a model. `TorchKernels` defines the results that the others must give.

    A `Weight` must come from the packer of the same `DeviceOps`, and a cache from its allocator.
    """

    name: str  # `ModelInfo.kernels` shows this to the user.
    matmul_dtype: torch.dtype  # This is the least precise type that a matmul rounds its inputs to.

    def can_capture(self, op: str) -> bool:
        """Return whether a CUDA graph can hold the method of this name."""

    def checking(self) -> AbstractContextManager[object]:
        """Return a context in which kernels compiled for the device are compared with torch's."""

    def run(
        self, layers: Layers, inputs: list[Tensor], batches: list[Batch], caches: list[Cache]
    ) -> Tensor:
        """Run a stack of layers, and return its output, which is valid until the next run.

        The layers may call nothing but these kernels, and must make the same calls in every step
        of one size, because the calls may be recorded and replayed.
        """

    def all_reduce(self, x: Tensor) -> Tensor:
        """Sum `x` over all ranks, in place."""

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Return the rows of the matrix that `ids` names."""

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        """Return `x @ weight.T + bias`, passed through GELU (tanh) if `gelu` is set.

        With `add_to`, the result is added to that tensor in place.
        """

    def lora(self, x: Tensor, table: LoraTable, rows: LoraRows, add_to: Tensor) -> Tensor:
        """Add to each row of `add_to`, in place, what that row's adapter makes of its row of `x`.

        A row whose adapter is not in the table stays as it is. No other adapter is read.
        """

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """Return the RMSNorm of each row. The weight may be fp32 in any model.

        With `add_to`, that tensor becomes `(add_to + norm) * scale` in place.
        """

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        """Return the LayerNorm of each row."""

    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        """Return `silu(gate) * up`, where each row of `x` holds `gate` and then `up`.

        With `gelu`, GELU (tanh) takes the place of SiLU.
        """

    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        """Multiply `x` in place by `by` or its sigmoid, which has the same shape or one column."""

    def route(self, x: Tensor, router: SigmoidRouter) -> Tensor:
        """Return fp32 scores for `experts`: a chosen expert's log-sigmoid, and -inf for the others.

        Their softmax is each chosen expert's sigmoid, divided by the sum of those.
        """

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        """Pass each row through the experts that its router scores choose, and sum the results.

        Only the experts that some token chooses are read. `scores` may be overwritten.
        """

    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        """Apply RoPE, store the new keys and values, and attend. `qkv` may be overwritten.

        With a borrowed cache, `qkv` has no keys or values. If `gated`, it ends in a gate for each
        output, which is multiplied by the sigmoid of that gate.
        """

    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        """Apply the convolution, the gated delta rule and the gated norm of a recurrent layer.

        A row of `x` has the queries, keys, values and output gates. A row of `gates` has every
        head's write strength, and then every head's decay. A token at position 0 reads no state.
        """

    def gated_convolution(
        self, x: Tensor, cache: StateCache, batch: Batch, taps: Tensor, bias: Tensor
    ) -> Tensor:
        """Return `output_gate * convolution(input_gate * value)`, each channel by itself.

        A row of `x` has the input gates, the output gates and the values. `taps` is [taps,
        channels], oldest first, and like `bias` in fp32. A sequence has one cell, which holds the
        convolution's earlier inputs, oldest first. A token at position 0 reads no state.
        """

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Apply RoPE in place to the queries and keys of a tower's [tokens, 3, heads, head_dim]."""

    def dense_attention(self, qkv: Tensor, items: int, heads: int) -> Tensor:
        """Let each token attend to its whole item, where the rows are `items` of equal length."""

    def chunked_attention(self, qkv: Tensor, chunk_size: int) -> Iterator[Tensor]:
        """Let each token of one item, [tokens, 3, heads, head_dim], attend to all the others.

        The outputs of `chunk_size` tokens are computed at a time, as the caller asks for them.
        """

    def packed_attention(self, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
        """Let each token of [tokens, 3, heads, head_dim] attend to its whole item, of any length.

        `ends` has the items' cumulative lengths in int32. It starts with 0, and may repeat a
        value. No item is longer than `longest`.
        """

    def sample(self, logits: Tensor, param_table: Tensor, tables: LogitAdjustments) -> Tensor:
        """Return an int32 token for each row of logits, or -1 where they are not finite.

        `param_table` has each row's sampling parameters, in the order of `SamplingColumn`.
        """
