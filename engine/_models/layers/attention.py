"""Causal attention over the paged KV cache."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.rope import Rope
from engine._models.step import Step
from engine._ops.paging import BLOCK, KVSpec
from engine._ops.reference import Batch, HeadNorm, LayerCache


class AttentionType(msgspec.Struct, frozen=True, eq=False):
    """How positions bear on a layer. Layers of one type share that work, once in each step."""

    rope: Rope
    chunk: int | None = None  # a token sees only its own chunk of this many
    query_scale: Callable[[Tensor], Tensor] | None = None  # from positions

    def __post_init__(self) -> None:
        if (self.chunk or 0) % BLOCK:
            raise StartupError(f"model: attention_chunk_size must be a multiple of {BLOCK}")

    def batch(self, step: Step[Tensor]) -> Batch:
        places = (step.positions, step.sequences, step.block_tables)
        if self.chunk:
            places = _in_chunks(step, self.chunk)
        scale = self.query_scale(step.positions[:, None]) if self.query_scale else None
        return Batch(*places, *self.rope(step.rope_positions), scale)


def _in_chunks(step: Step[Tensor], chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk as a sequence of its own, so that the kernels need no mask."""
    pairs = torch.stack([step.sequences, step.positions // chunk])
    (owners, numbers), sequences = pairs.unique_consecutive(dim=1, return_inverse=True)
    width, blocks = step.block_tables.shape[1], chunk // BLOCK
    columns = numbers[:, None] * blocks + torch.arange(min(blocks, width), device=pairs.device)
    tables = step.block_tables[owners].gather(1, columns.clamp(max=width - 1))
    return step.positions % chunk, sequences.int(), tables


def head_dim(config: Any) -> int:
    return int(
        getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    )


class Attention:
    """With `interleaved`, the checkpoint's rope turns neighbours, not the two halves of a head."""

    def __init__(
        self,
        weights: Weights,
        config: Any,
        kind: AttentionType,
        norm: HeadNorm | None = None,
        interleaved: bool = False,
    ) -> None:
        width, dim = config.hidden_size, head_dim(config)
        queries, keys = config.num_attention_heads * dim, config.num_key_value_heads * dim
        order = None
        if interleaved:  # reordering queries and keys alike changes no score
            turned = torch.arange(queries + keys).view(-1, dim // 2, 2).transpose(1, 2)
            order = torch.cat([turned.flatten(), queries + keys + torch.arange(keys)])
        self.type = kind
        self.cache_spec = KVSpec(config.num_key_value_heads, dim)
        self.static = not (kind.chunk or kind.query_scale)
        self._ops, self._norm, self._queries = weights.ops, norm, queries
        parts = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self._qkv = Linear(weights, parts, width, order=order)
        self._output = Linear(weights, {"o_proj": width}, queries)

    def __call__(self, x: Tensor, batch: Batch, cache: LayerCache, add_to: Tensor) -> Tensor:
        qkv = self._qkv(x)
        if batch.query_scale is not None:
            qkv[:, : self._queries] *= batch.query_scale
        return self._output(self._ops.attention(qkv, cache, batch, self._norm), add_to)
