"""Attention over the paged KV cache."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, positions
from engine._models.layers.rope import Rope
from engine._models.step import Step
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.paging import CacheSpec, KVSpec
from engine._ops.ranks import Ranks


class AttentionType(msgspec.Struct, frozen=True, eq=False):
    """How positions bear on a layer. Layers of one type share that work, once in each step."""

    rope: Rope
    chunk: int | None = None  # a token sees only its own chunk of this many
    query_scale: Callable[[Tensor], Tensor] | None = None  # from positions
    window: int = 0  # a token sees only this many, itself included, and older ones are freed
    bidirectional: bool = False  # an image's tokens see its later ones too
    cap: float = 0  # which the scores approach, by tanh

    def batch(self, step: Step[Tensor]) -> Batch:
        positions, tables, first = step.positions, step.block_tables, None
        last = step.last_visible if self.bidirectional else None
        scale = self.query_scale(positions) if self.query_scale else None
        if self.window:
            starts, tables = step.window_starts[step.sequences], step.window_tables
            positions, last = positions - starts, None if last is None else last - starts
            first = (positions - (self.window - 1)).clamp(min=0)
        elif self.chunk:
            first = positions - positions % self.chunk
        cos, sin = self.rope(step.rope_positions, step.uses_long_rope)
        return Batch(positions, step.sequences, tables, cos, sin, scale, first, last, self.cap)


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


def _heads(ranks: Ranks, heads: int, kv_heads: int, dim: int) -> tuple[slice, slice]:
    """A rank's share of the queries, and of the keys. Several ranks may need the same KV head."""
    sizes = [n for n in range(1, heads + 1) if not (heads % n or (kv_heads % n and n % kv_heads))]
    if ranks.size not in sizes:
        raise StartupError(
            f"tensor_parallel_size: this model's {heads} heads and {kv_heads} KV heads can be "
            f"shared by {', '.join(map(str, sizes))} ranks"
        )
    own, first = heads // ranks.size * dim, ranks.rank * kv_heads // ranks.size * dim
    keys = slice(first, first + max(1, kv_heads // ranks.size) * dim)
    return slice(ranks.rank * own, (ranks.rank + 1) * own), keys


class Attention:
    """The options say how the checkpoint's layer differs from Llama's:

    - `interleaved`: rope rotates neighbours, not the two halves of a head.
    - `fused`: the checkpoint has one module for the queries, keys and values.
    - `gated`: each query head is followed by a gate for its output.
    - `keys_as_values`: the keys' projection gives the values too.
    - `borrows`: the index of the layer whose keys and values it reads, having none of its own.
    """

    def __init__(
        self,
        weights: Weights,
        config: Any,
        kind: AttentionType,
        norm: HeadNorm | None = None,
        *,
        interleaved: bool = False,
        fused: bool = False,
        gated: bool = False,
        keys_as_values: bool = False,
        borrows: int | None = None,
    ) -> None:
        kv_heads, dim = config.num_key_value_heads, head_dim(config)
        width, queries, keys = config.hidden_size, config.num_attention_heads * dim, kv_heads * dim
        parts, order = {"q_proj": queries * (1 + gated)}, None
        if borrows is None:
            parts |= {"k_proj": keys} if keys_as_values else {"k_proj": keys, "v_proj": keys}
        rows = torch.arange(sum(parts.values()))
        if interleaved:  # reordering queries and keys alike changes no score
            heads, end = rows[:-keys].view(-1, dim), 2 * len(kind.rope.axes)
            rotated = torch.cat([heads[:, :end:2], heads[:, 1:end:2], heads[:, end:]], dim=1)
            order = torch.cat([rotated.flatten(), rows[-keys:]])
        elif gated:
            own, gates = rows[: 2 * queries].view(-1, 2, dim).transpose(0, 1).flatten(1)
            order = torch.cat([own, rows[2 * queries :], gates])
        elif keys_as_values and borrows is None:
            order = torch.cat([rows, rows[queries:]])
        mine, shared = _heads(weights.ops.ranks, queries // dim, kv_heads, dim)
        sections = [(queries, mine), *[(keys, shared)] * 2 * (borrows is None)]
        kept = positions(*sections, *[(queries, mine)] * gated)
        order = kept if order is None else order[kept]
        self.type = kind
        self.cache_spec: CacheSpec = KVSpec((shared.stop - shared.start) // dim, dim, kind.window)
        if borrows is not None:
            self.cache_spec = borrows
        self._kernels = weights.ops.kernels
        self._norm = norm
        self._gated = gated
        name = "qkv_proj" if fused else None
        self._qkv = Linear(weights, parts, width, order=order, stored_as=name)
        self._output = Linear(weights, {"o_proj": width}, queries, columns=mine)

    def __call__(
        self, x: Tensor, batch: Batch, cache: LayerCache, add_to: Tensor | None = None
    ) -> Tensor:
        attended = self._kernels.attention(self._qkv(x), cache, batch, self._norm, self._gated)
        return self._output(attended, add_to)
