"""The `Kernels` in plain torch, which define the results that faster ones must give."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.kernels import Kernels, Layers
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
from engine._ops.packing import unpack
from engine._ops.ranks import Ranks
from engine._ops.reference import attention, convolution, delta, sampling
from engine._ops.reference.router import choose_experts
from engine._ops.sampling import LogitAdjustments


class TorchKernels(Kernels):
    """The reference kernels. The C and Triton ones inherit those that they have no version of.

    `Kernels` documents each method.
    """

    name = "torch"

    def __init__(
        self, device: str = "cpu", dtype: torch.dtype = torch.float32, ranks: Ranks | None = None
    ) -> None:
        self.device = torch.device(device)
        self.dtype = dtype
        self.matmul_dtype = dtype
        self._ranks = ranks or Ranks()

    def can_capture(self, op: str) -> bool:
        # On a GPU, torch's attention, `delta` and `experts` read values back to the host.
        return self.device.type != "cuda"

    def checking(self) -> AbstractContextManager[object]:
        return nullcontext()

    def run(
        self, layers: Layers, inputs: list[Tensor], batches: list[Batch], caches: list[Cache]
    ) -> Tensor:
        return layers(inputs, batches, caches)

    def all_reduce(self, x: Tensor) -> Tensor:
        return self._ranks.all_reduce(x)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return weight.data[ids]

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        if add_to is not None and weight.bias is None and not gelu:
            return add_to.addmm_(x, unpack(weight, self.dtype).T)
        y = functional.linear(x, unpack(weight, self.dtype), weight.bias)
        if gelu:
            y = functional.gelu(y, approximate="tanh")
        return y if add_to is None else add_to.add_(y)

    def lora(self, x: Tensor, table: LoraTable, rows: LoraRows, add_to: Tensor) -> Tensor:
        for number in rows.numbers:
            weights = table.weights.get(number)
            if weights is not None:
                channels = self.linear(x, weights.down)
                channels.masked_fill_(rows.adapters[:, None] != number, 0)
                add_to = self.linear(channels, weights.up, add_to)
        return add_to

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        y = functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
        if add_to is None:
            return y.to(x.dtype)
        return add_to.copy_((add_to + y) * scale)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        return _swiglu(x, gelu)

    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        return x.mul_(by.sigmoid() if sigmoid else by)

    def route(self, x: Tensor, router: SigmoidRouter) -> Tensor:
        # Experts' merits lie so close together that logits in 16 bits would choose others.
        logits = functional.linear(x.float(), router.weight.data.float())
        return choose_experts(logits, router)

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        # The sort is stable because ties are common in bf16.
        ranked = scores.float().sort(descending=True, stable=True)
        top_scores = ranked.values[:, : weights.top]
        top_experts = ranked.indices[:, : weights.top]
        factors = top_scores.sigmoid() if weights.weighs_inputs else top_scores.softmax(1)
        if weights.softmax_over_all:
            factors = ranked.values.softmax(1)[:, : weights.top]
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in top_experts.unique().tolist():
            rows, places = (top_experts == expert).nonzero(as_tuple=True)
            factor = factors[rows, places, None]
            input_factor = factor if weights.weighs_inputs else 1
            output_factor = 1 if weights.weighs_inputs else factor
            gate_up = unpack(weights.gate_up, self.dtype, expert)
            down = unpack(weights.down, self.dtype, expert)
            inner = functional.linear((x[rows] * input_factor).to(x.dtype), gate_up)
            y = functional.linear(_swiglu(inner, weights.gelu), down)
            expert_scale = 1 if weights.scales is None else weights.scales[expert]
            total[rows] += y * output_factor * expert_scale
        return total.to(x.dtype) if add_to is None else add_to.add_(total)

    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        return attention.paged_attention(qkv, cache, batch, norm, gated)

    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        return delta.delta(x, gates, cache, batch, weights)

    def gated_convolution(
        self, x: Tensor, cache: StateCache, batch: Batch, taps: Tensor, bias: Tensor
    ) -> Tensor:
        return convolution.gated_convolution(x, cache, batch, taps, bias)

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        qkv[:, :2] = attention.apply_rope(qkv[:, :2], cos[:, None], sin[:, None])
        return qkv

    def dense_attention(self, qkv: Tensor, items: int, heads: int) -> Tensor:
        return attention.dense_attention(qkv, items, heads)

    def chunked_attention(self, qkv: Tensor, chunk_size: int) -> Iterator[Tensor]:
        queries, keys, values = qkv.permute(1, 2, 0, 3)[:, None]  # [1, heads, tokens, head_dim]
        for chunk in queries.split(chunk_size, dim=2):
            output = functional.scaled_dot_product_attention(chunk, keys, values)
            yield output[0].transpose(0, 1).flatten(1)

    def packed_attention(self, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
        num_heads = qkv.shape[2]
        items = [item for item in qkv.split(ends.diff().tolist()) if len(item)]
        return torch.cat([attention.dense_attention(item, 1, num_heads) for item in items])

    def sample(self, logits: Tensor, param_table: Tensor, tables: LogitAdjustments) -> Tensor:
        return sampling.sample(logits, param_table, tables)


def _swiglu(x: Tensor, gelu: bool) -> Tensor:
    gate, up = x.chunk(2, dim=-1)
    if gelu:
        return functional.gelu(gate, approximate="tanh") * up
    return functional.silu(gate) * up
