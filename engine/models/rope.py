"""Rotary position angles."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine._errors import StartupError

# The others change their frequencies as a sequence grows, which would outdate cached keys.
_STATIC_SCALINGS = ("linear", "llama3", "yarn")


class Rope:
    def __init__(self, config: Any, head_dim: int) -> None:
        kind = config.rope_parameters["rope_type"]
        if kind == "default":
            steps = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            self._frequencies = 1.0 / config.rope_parameters["rope_theta"] ** steps
            self._scale = 1.0
        elif kind in _STATIC_SCALINGS:
            self._frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            supported = ", ".join(_STATIC_SCALINGS)
            raise StartupError(f"model: rope scaling {kind!r} is not supported; {supported} are")

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines, [tokens, head_dim / 2]."""
        angles = positions[:, None].float() * self._frequencies
        return angles.cos() * self._scale, angles.sin() * self._scale
