"""Sparse attention with an indexer. The scheduler thread runs it, as does each other rank."""

from typing import Any

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.attention import Attention, AttentionType
from engine._models.layers.linear import Linear
from engine._models.step import Step
from engine._ops.indexed_attention import Indexer, cache_spec, indexed_attention, plan_runs
from engine._ops.operands import Batch, HeadNorm
from engine._ops.paging import BLOCK_SIZE, KVSpec


class IndexedAttentionType(AttentionType, frozen=True, eq=False):
    """The type of indexed layers, whose work is planned once in a step, on the host."""

    def batch(self, step: Step[Tensor]) -> Batch:
        """Return the attention metadata of a step, with its plan."""
        batch = super().batch(step)
        sequences, positions = step.host_rows or (step.sequences, step.positions)
        plan_runs(batch, sequences.tolist(), positions.tolist())
        return batch


class IndexedAttention(Attention):
    """Gated attention to the keys that an indexer chooses. It computes with torch.

    The ranks share the attention heads. Each has the whole indexer, so all choose the same keys.
    """

    def __init__(
        self,
        weights: Weights,
        config: Any,
        attention_type: IndexedAttentionType,
        norm: HeadNorm,
        index_norm: HeadNorm,
    ) -> None:
        group_size = config.indexer_compress_ratio
        if BLOCK_SIZE % group_size:
            raise StartupError(
                f"model: an indexer_compress_ratio of {group_size} is not supported; "
                f"it must divide {BLOCK_SIZE}"
            )
        if weights.ops.cache_dtype.itemsize == 1:
            raise StartupError("kv_cache_dtype: indexed attention has no FP8 cache; use auto")
        super().__init__(weights, config, attention_type, norm, gated=True)
        self._indexer = Indexer(
            head_dim=config.indexer_head_dim,
            group_size=group_size,
            budget=config.indexer_budget,
            norm=index_norm,
        )
        index_width = (config.indexer_n_heads + 1) * config.indexer_head_dim
        self._index_qk = Linear(
            weights / "indexer", {"index_qk_proj": index_width}, config.hidden_size, quantise=False
        )
        kv_spec = self.cache_spec
        assert isinstance(kv_spec, KVSpec)
        rotary_dim = 2 * len(attention_type.rope.axes)
        self.cache_spec = cache_spec(self._indexer, kv_spec.heads, kv_spec.head_dim, rotary_dim)

    def __call__(self, x: Tensor, batch: Batch, cache: Any, add_to: Tensor | None = None) -> Tensor:
        """Cache the step's keys and values, and return the layer's output plus `add_to`."""
        assert self._head_norm is not None
        attended = indexed_attention(
            self._qkv(x), self._index_qk(x), cache, batch, self._head_norm, self._indexer
        )
        return self._output(attended, add_to)
