"""The hot operations in plain torch: the definition that faster ones are tested against."""

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine._blocks import BLOCK


class Weight(msgspec.Struct, frozen=True):
    """A matrix of `outputs` x `inputs`, laid out by the ops that packed it."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None


class LayerCache(msgspec.Struct, frozen=True):
    """One layer's paged keys and values. Keys are transposed, so a block's scores are a vector."""

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK]
    values: Tensor  # [blocks, kv_heads, BLOCK, head_dim]


class Batch(msgspec.Struct, frozen=True):
    """Where the tokens of a flat batch belong. A sequence's tokens are adjacent and in order."""

    positions: Tensor  # int32 [tokens]: the index in its sequence
    sequences: Tensor  # int32 [tokens]: its row of `tables`
    tables: Tensor  # int32 [sequences, blocks]
    cos: Tensor  # [tokens, head_dim / 2]
    sin: Tensor


class HeadNorm(msgspec.Struct, frozen=True):
    """RMSNorm on each query and key head, before rope."""

    query: Tensor
    key: Tensor
    eps: float


class Ops:
    """Runs anywhere, in fp32. Subclasses replace these methods with kernels."""

    name = "torch"

    def use_threads(self, count: int) -> None:
        """Work on at most this many threads from now on."""

    def close(self) -> None:
        """End any threads of these ops."""

    def pack(self, matrix: Tensor, bias: Tensor | None = None) -> Weight:
        outputs, inputs = matrix.shape
        data = matrix.to(torch.float32, copy=True)
        return Weight(data, outputs, inputs, None if bias is None else bias.float().clone())

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Rows of the matrix."""
        return weight.data[ids]

    def linear(self, x: Tensor, weight: Weight, add_to: Tensor | None = None) -> Tensor:
        """`x @ weight.T + bias`, added in place to `add_to` if that is given."""
        y = functional.linear(x, weight.data, weight.bias)
        return y if add_to is None else add_to.add_(y)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * weight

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
        if norm is not None:
            q, k = self.rms_norm(q, norm.query, norm.eps), self.rms_norm(k, norm.key, norm.eps)
        q, k = _rotate(q, batch), _rotate(k, batch)
        blocks = batch.tables[batch.sequences, batch.positions // BLOCK]
        cache.keys[blocks, :, :, batch.positions % BLOCK] = k
        cache.values[blocks, :, batch.positions % BLOCK] = v

        outputs = []
        counts = torch.bincount(batch.sequences).tolist()
        for table, queries, positions in zip(
            batch.tables, q.split(counts), batch.positions.split(counts), strict=True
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


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    a, b = x.chunk(2, dim=-1)
    cos, sin = batch.cos[:, None], batch.sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1)
