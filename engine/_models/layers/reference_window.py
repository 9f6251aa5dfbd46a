"""Reference sliding window attention, in which a token sees the prompt and the latest tokens.

The scheduler thread runs it, as does each other rank. `ReferenceWindowManager` keeps its blocks.
"""

from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.attention import Attention, AttentionType
from engine._models.step import Step
from engine._ops.operands import Batch
from engine._ops.paging import KVSpec


class ReferenceWindowType(AttentionType, frozen=True, eq=False, kw_only=True):
    """A token attends to the prompt, and to `reference_window` tokens that end with itself."""

    reference_window: int

    def batch(self, step: Step[Tensor]) -> Batch:
        """Return a step's attention metadata, with a gap between each prompt and each window.

        The table lacks the reply's dropped blocks, so a token lies that much earlier in it. A gap
        then covers only what is left of the blocks at its two ends, and the step's own tokens.
        """
        positions = step.positions - step.window_starts[step.sequences]
        first_in_window = positions - (self.reference_window - 1)
        gaps = torch.stack([step.prompt_lengths, first_in_window], dim=1)
        return replace(super().batch(step), positions=positions, gaps=gaps)


class ReferenceWindowAttention(Attention):
    """An attention layer that caches only the prompt and the window."""

    def __init__(self, weights: Weights, config: Any, attention_type: ReferenceWindowType) -> None:
        super().__init__(weights, config, attention_type)
        assert isinstance(self.cache_spec, KVSpec)
        self.cache_spec = self.cache_spec._replace(reference_window=attention_type.reference_window)
