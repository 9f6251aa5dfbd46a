"""Multi-token prediction: one more layer, which drafts the token after the next."""

from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import RmsNorm


class DraftHead:
    """What comes before that layer, and after it. The decoder's embeddings and head serve it."""

    def __init__(self, weights: Weights, config: Any, around_zero: bool) -> None:
        width = config.hidden_size
        self._token_norm, self._state_norm, self.norm = (
            RmsNorm(weights / name, width, config.rms_norm_eps, around_zero)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        )
        self._joining = Linear(weights, {"fc": width}, 2 * width)

    def join(self, tokens: Tensor, states: Tensor) -> Tensor:
        """The layer's input, from the decoder's states and the embeddings of what followed them."""
        return self._joining(torch.cat([self._token_norm(tokens), self._state_norm(states)], dim=1))
