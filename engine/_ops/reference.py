"""The hot operations in plain torch: the definition that faster ones are tested against."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import msgspec
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine._ops import sampling
from engine._ops.paging import BLOCK, KVSpec

GROUP = 32  # inputs whose int8 weights share a scale


class Weight(msgspec.Struct, frozen=True):
    """A matrix of `outputs` x `inputs`, laid out by the ops that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None


class LayerCache(msgspec.Struct, frozen=True):
    """One layer's paged keys and values. The ops that allocate it choose its strides."""

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK]
    values: Tensor  # [blocks, kv_heads, BLOCK, head_dim]


class Batch(msgspec.Struct, frozen=True):
    """Where the tokens of a flat batch belong. A sequence's tokens are adjacent and in order.

    With no more tokens than `tables`, each token is of another sequence.
    """

    positions: Tensor  # int32 [tokens]: the index in its sequence
    sequences: Tensor  # int32 [tokens], ascending: its row of `tables`
    tables: Tensor  # int32 [sequences, blocks]
    cos: Tensor  # [tokens, head_dim / 2]
    sin: Tensor
    query_scale: Tensor | None = None  # [tokens, 1]; the layer applies it, not the ops
    tiles: dict[int, Any] = msgspec.field(default_factory=dict)  # the ops' own, for all layers


class HeadNorm(msgspec.Struct, frozen=True):
    """RMSNorm on each query and key head, before rope."""

    query: Tensor
    key: Tensor
    eps: float


Layers = Callable[[Tensor, list[Batch], list[LayerCache]], Tensor]


class Ops:
    """Runs anywhere. Subclasses replace these methods with kernels."""

    name = "torch"
    graphs = True  # whether a runner may record them in CUDA graphs

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = torch.device(device), dtype

    def use_threads(self, count: int | None) -> None:
        """Work on at most this many threads from now on, or with None, on all."""

    def close(self) -> None:
        """End any threads of these ops, and give back the device's memory that is not in use."""
        if self.device.type == "cuda":
            with suppress(RuntimeError):  # the device has failed
                torch.cuda.empty_cache()

    def can_capture(self, op: str) -> bool:
        """Whether a graph can hold `attention` or `packed_attention`. These read values back."""
        return self.device.type != "cuda"

    def checking(self) -> AbstractContextManager[object]:
        """Within it, kernels that are built for the device are compared with these methods."""
        return nullcontext()

    def run(
        self, layers: Layers, x: Tensor, batches: list[Batch], caches: list[LayerCache]
    ) -> Tensor:
        """Call `layers`, which uses nothing but these ops, and the same ones for each size."""
        return layers(x, batches, caches)

    def place(self, tensor: Tensor) -> Tensor:
        """A copy on the device, in the type of the arithmetic."""
        return tensor.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def send(self, data: Tensor | NDArray[Any], into: Tensor | None = None) -> Tensor:
        """To the device without waiting, through pinned memory that torch keeps until then."""
        tensor = torch.as_tensor(data)
        if tensor.device.type != self.device.type:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        if into is None:
            return tensor.to(self.device, non_blocking=True)
        return into.copy_(tensor, non_blocking=True)

    def pack(self, matrix: Tensor, bias: Tensor | None = None, int8: bool = False) -> Weight:
        outputs, inputs = matrix.shape
        if int8:
            levels, scales = quantise(matrix)
            matrix = (levels * scales.float()).flatten(1)[:, :inputs]
        return Weight(
            self.place(matrix), outputs, inputs, None if bias is None else self.place(bias)
        )

    def allocate_cache(self, specs: Sequence[KVSpec], blocks: int) -> list[LayerCache]:
        """Uninitialised, so a page costs memory only once a block on it has been used.

        Keys lie as values do, so that a token's head is one contiguous read.
        """
        shapes = [(2, blocks, heads, BLOCK, dim) for heads, dim in specs]
        memory = [torch.empty(shape, dtype=self.dtype, device=self.device) for shape in shapes]
        return [LayerCache(keys.transpose(2, 3), values) for keys, values in memory]

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Rows of the matrix."""
        return weight.data[ids]

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        """`x @ weight.T + bias`, through GELU (tanh) if asked, added in place to `add_to`."""
        if add_to is not None and weight.bias is None and not gelu:
            return add_to.addmm_(x, weight.data.T)
        y = functional.linear(x, weight.data, weight.bias)
        y = functional.gelu(y, approximate="tanh") if gelu else y
        return y if add_to is None else add_to.add_(y)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def dense_attention(self, qkv: Tensor, items: int, heads: int) -> Tensor:
        """Each token attends to all of its item. The items are of one length."""
        q, k, v = qkv.view(items, len(qkv) // items, 3, heads, -1).permute(2, 0, 3, 1, 4)
        return (
            functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(qkv), -1)
        )

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rope on the queries and keys of [tokens, 3, heads, head_dim], in place."""
        qkv[:, :2] = _rotate(qkv[:, :2], cos[:, None], sin[:, None])
        return qkv

    def packed_attention(self, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
        """Each token of [tokens, 3, heads, head_dim] attends to all of its item.

        `ends` is int32, starts with 0, and may repeat. No item is longer than `longest`.
        """
        items = [item for item in qkv.split(ends.diff().tolist()) if len(item)]
        return torch.cat([Ops.dense_attention(self, item, 1, qkv.shape[2]) for item in items])

    def sample(self, logits: Tensor, knobs: Tensor, tables: sampling.Adjustments) -> Tensor:
        return sampling.sample(logits, knobs, tables)

    def swiglu(self, x: Tensor) -> Tensor:
        """Each row holds the gate, then the values."""
        gate, up = x.chunk(2, dim=-1)
        return functional.silu(gate) * up

    def attention(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, norm: HeadNorm | None = None
    ) -> Tensor:
        """Apply rope, store the new keys and values, and attend causally. May overwrite `qkv`."""
        _, kv_heads, _, dim = cache.values.shape
        heads = qkv.unflatten(1, (-1, dim))
        q, k, v = heads.split([heads.shape[1] - 2 * kv_heads, kv_heads, kv_heads], dim=1)
        if norm is not None:  # in fp32, so that they are rounded once, as in the kernels
            q = functional.rms_norm(q.float(), [dim], norm.query.float(), norm.eps)
            k = functional.rms_norm(k.float(), [dim], norm.key.float(), norm.eps)
        q, k = (_rotate(each, batch.cos, batch.sin).to(qkv.dtype) for each in (q, k))
        blocks = batch.tables[batch.sequences, batch.positions // BLOCK]
        cache.keys[blocks, :, :, batch.positions % BLOCK] = k
        cache.values[blocks, :, batch.positions % BLOCK] = v

        outputs = []
        present, sizes = batch.sequences.unique_consecutive(return_counts=True)
        counts = sizes.tolist()
        for table, queries, positions in zip(
            batch.tables[present], q.split(counts), batch.positions.split(counts), strict=True
        ):
            length = int(positions[-1]) + 1
            used = table[: -(-length // BLOCK)]
            keys = cache.keys[used].permute(1, 0, 3, 2).flatten(1, 2)[None, :, :length]
            values = cache.values[used].transpose(0, 1).flatten(1, 2)[None, :, :length]
            visible = torch.arange(length, device=qkv.device) <= positions[:, None]
            output = functional.scaled_dot_product_attention(
                queries.transpose(0, 1)[None], keys, values, visible, enable_gqa=True
            )
            outputs.append(output[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(x.dtype)


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [outputs, groups, GROUP], and for each group a scale in bf16."""
    groups = functional.pad(matrix.float(), (0, -matrix.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    # Widened by one step of bf16, so that rounding the scale cannot push a level past 127.
    scales = (groups.abs().amax(-1, keepdim=True) * (1.004 / 127)).clamp(min=1e-30).bfloat16()
    return (groups / scales).round().to(torch.int8), scales
