"""The multi-token prediction (MTP) head: one more layer, which drafts the token after the next.

The scheduler thread runs it, as does each other rank.
"""

from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import RmsNorm


class DraftHead:
    """The projection that comes before the MTP layer, and the norm that comes after it.

    It shares the decoder's embeddings and LM head.
    """

    def __init__(self, weights: Weights, config: Any, around_zero: bool) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        self._embedding_norm = RmsNorm(weights / "pre_fc_norm_embedding", width, eps, around_zero)
        self._hidden_norm = RmsNorm(weights / "pre_fc_norm_hidden", width, eps, around_zero)
        self.norm = RmsNorm(weights / "norm", width, eps, around_zero)
        self._projection = Linear(weights, {"fc": width}, 2 * width)

    def join(self, next_embeddings: Tensor, hidden_states: Tensor) -> Tensor:
        """Return the MTP layer's input, from each hidden state and the next token's embedding."""
        joined = torch.cat(
            [self._embedding_norm(next_embeddings), self._hidden_norm(hidden_states)], dim=1
        )
        return self._projection(joined)
