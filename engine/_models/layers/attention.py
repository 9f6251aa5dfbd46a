"""Attention over the paged KV cache. The scheduler thread runs it, as does each other rank."""

from collections.abc import Callable
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear, shard_indices
from engine._models.layers.rope import Rope
from engine._models.step import Step
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.paging import CacheSpec, KVSpec
from engine._ops.ranks import Ranks


class AttentionType(msgspec.Struct, frozen=True, eq=False):
    """How a layer's attention depends on positions.

    Layers that share one of these objects also share the `Batch` that it builds for each step.
    """

    rope: Rope
    chunk: int | None = None  # A token attends only within its own chunk of this many tokens.
    query_scale: Callable[[Tensor], Tensor] | None = None  # This maps positions to factors.
    window: int = 0  # A token attends to this many tokens, itself included. Older ones are freed.
    bidirectional: bool = False  # An image's tokens attend to its later tokens too.
    cap: float = 0  # Unless it is 0, the scores are soft-capped to it with tanh.

    def angles(self, step: Step[Tensor], rope: Rope) -> tuple[Tensor, Tensor]:
        """Return the cosines and the sines that `rope` gives a step's tokens."""
        return rope(step.rope_positions, step.uses_long_rope)

    def batch(self, step: Step[Tensor]) -> Batch:
        """Return the attention metadata of a step for the layers of this type."""
        positions = step.positions
        tables = step.block_tables
        first_visible = None
        last_visible = step.last_visible if self.bidirectional else None
        query_scale = self.query_scale(positions) if self.query_scale else None
        if self.window:
            # A window's table lacks the blocks that were freed, so positions count from its start.
            table_starts = step.window_starts[step.sequences]
            tables = step.window_tables
            positions = positions - table_starts
            if last_visible is not None:
                last_visible = last_visible - table_starts
            first_visible = (positions - (self.window - 1)).clamp(min=0)
        elif self.chunk:
            first_visible = positions - positions % self.chunk
        cos, sin = self.angles(step, self.rope)
        return Batch(
            positions=positions,
            sequences=step.sequences,
            tables=tables,
            cos=cos,
            sin=sin,
            query_scale=query_scale,
            first_visible=first_visible,
            last_visible=last_visible,
            cap=self.cap,
        )


def head_dim(config: Any) -> int:
    """Return the size of an attention head, which a config may leave unstated."""
    stated_dim = getattr(config, "head_dim", None)
    return int(stated_dim or config.hidden_size // config.num_attention_heads)


def _can_shard_heads(num_heads: int, num_kv_heads: int, num_ranks: int) -> bool:
    if num_heads % num_ranks != 0:
        return False
    return num_kv_heads % num_ranks == 0 or num_ranks % num_kv_heads == 0


def _shard_heads(ranks: Ranks, num_heads: int, num_kv_heads: int, dim: int) -> tuple[slice, slice]:
    """Return this rank's slice of the query projection's outputs, and of the key projection's.

    If there are more ranks than KV heads, several ranks get the same KV head.
    """
    valid_sizes = [
        size for size in range(1, num_heads + 1) if _can_shard_heads(num_heads, num_kv_heads, size)
    ]
    if ranks.size not in valid_sizes:
        raise StartupError(
            f"tensor_parallel_size: this model's {num_heads} heads and {num_kv_heads} KV heads "
            f"can be shared by {', '.join(map(str, valid_sizes))} ranks"
        )
    query_width = num_heads // ranks.size * dim
    query_start = ranks.rank * query_width
    kv_width = max(1, num_kv_heads // ranks.size) * dim
    kv_start = ranks.rank * num_kv_heads // ranks.size * dim
    return slice(query_start, query_start + query_width), slice(kv_start, kv_start + kv_width)


def _deinterleave_rope(rows: Tensor, kv_width: int, dim: int, rotary_dim: int) -> Tensor:
    """Reorder each query and key head for a RoPE that pairs halves instead of neighbours.

    With a `rotary_dim` of 4, the head 0 1 2 3 4 5 becomes 0 2 1 3 4 5. Reordering queries and keys
    alike changes no score.
    """
    heads = rows[:-kv_width].view(-1, dim)
    value_rows = rows[-kv_width:]
    evens = heads[:, :rotary_dim:2]
    odds = heads[:, 1:rotary_dim:2]
    reordered_heads = torch.cat([evens, odds, heads[:, rotary_dim:]], dim=1)
    return torch.cat([reordered_heads.flatten(), value_rows])


def _move_gates_last(rows: Tensor, query_width: int, dim: int) -> Tensor:
    """Reorder the heads `q0 gate0 q1 gate1 k v` as `q0 q1 k v gate0 gate1`."""
    heads_with_gates = rows[: 2 * query_width].view(-1, 2, dim)
    query_rows, gate_rows = heads_with_gates.transpose(0, 1).flatten(1)
    return torch.cat([query_rows, rows[2 * query_width :], gate_rows])


class Attention:
    """An attention layer with its projections.

    The options say how the checkpoint's layer differs from Llama's:

    - `interleaved`: RoPE pairs neighbouring values, and not the two halves of a head.
    - `fused`: the checkpoint has one module for the queries, keys and values.
    - `gated`: each query head is followed by a gate for its output.
    - `keys_as_values`: the key projection gives the values too.
    - `kv_source_layer`: the layer has no KV, and reads that of the layer with this index.
    - `output_name`: the output projection has this name.
    """

    def __init__(
        self,
        weights: Weights,
        config: Any,
        attention_type: AttentionType,
        norm: HeadNorm | None = None,
        *,
        interleaved: bool = False,
        fused: bool = False,
        gated: bool = False,
        keys_as_values: bool = False,
        kv_source_layer: int | None = None,
        output_name: str = "o_proj",
    ) -> None:
        width = config.hidden_size
        dim = head_dim(config)
        num_heads = config.num_attention_heads
        num_kv_heads = config.num_key_value_heads
        query_width = num_heads * dim
        kv_width = num_kv_heads * dim
        has_kv = kv_source_layer is None

        projections = {"q_proj": 2 * query_width if gated else query_width}
        if has_kv:
            projections["k_proj"] = kv_width
            if not keys_as_values:
                projections["v_proj"] = kv_width

        # Put the checkpoint's rows in the kernel's order: queries, keys, values, gates.
        rows = torch.arange(sum(projections.values()))
        if interleaved:
            rotary_dim = 2 * len(attention_type.rope.axes)
            rows = _deinterleave_rope(rows, kv_width, dim, rotary_dim)
        elif gated:
            rows = _move_gates_last(rows, query_width, dim)
        elif keys_as_values and has_kv:
            key_rows = rows[query_width:]
            rows = torch.cat([rows, key_rows])

        # Keep this rank's shard of each of those sections.
        query_shard, kv_shard = _shard_heads(weights.ops.ranks, num_heads, num_kv_heads, dim)
        sections = [(query_width, query_shard)]
        if has_kv:
            sections += [(kv_width, kv_shard), (kv_width, kv_shard)]
        if gated:
            sections.append((query_width, query_shard))
        rows = rows[shard_indices(sections)]

        self.type = attention_type
        self.cache_spec: CacheSpec
        if kv_source_layer is None:
            num_local_kv_heads = (kv_shard.stop - kv_shard.start) // dim
            self.cache_spec = KVSpec(num_local_kv_heads, dim, attention_type.window)
        else:
            self.cache_spec = kv_source_layer
        self._kernels = weights.ops.kernels
        self._head_norm = norm
        self._gated = gated
        fused_module = "qkv_proj" if fused else None
        self._qkv = Linear(weights, projections, width, order=rows, stored_as=fused_module)
        self._output = Linear(weights, {output_name: width}, query_width, columns=query_shard)

    def __call__(
        self, x: Tensor, batch: Batch, cache: LayerCache, add_to: Tensor | None = None
    ) -> Tensor:
        """Cache the step's keys and values, and return the layer's output plus `add_to`."""
        attended = self._kernels.attention(self._qkv(x), cache, batch, self._head_norm, self._gated)
        return self._output(attended, add_to)
