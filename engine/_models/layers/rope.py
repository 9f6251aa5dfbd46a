"""Rotary position angles. With M-RoPE, each frequency follows time, the row or the column."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine._api.errors import StartupError

# The others change their frequencies as a sequence grows, which would outdate cached keys.
_STATIC_SCALINGS = ("linear", "llama3", "yarn")


class Rope:
    def __init__(self, config: Any, head_dim: int, device: torch.device) -> None:
        kind = config.rope_parameters["rope_type"]
        if kind == "default":
            steps = torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim
            frequencies, self._scale = 1.0 / config.rope_parameters["rope_theta"] ** steps, 1.0
        elif kind in _STATIC_SCALINGS:
            frequencies, self._scale = ROPE_INIT_FUNCTIONS[kind](config)
        else:
            supported = ", ".join(_STATIC_SCALINGS)
            raise StartupError(f"model: rope scaling {kind!r} is not supported; {supported} are")
        self._frequencies: Tensor = frequencies.to(device)
        self._axes = _axes(config, head_dim // 2).to(device)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From [3, tokens] to cosines and sines in fp32, [tokens, head_dim / 2]."""
        angles = positions.T.index_select(1, self._axes) * self._frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self._scale == 1 else (cos * self._scale, sin * self._scale)


def _axes(config: Any, count: int) -> Tensor:
    axes = torch.zeros(count, dtype=torch.int64)
    if config.model_type == "qwen3_vl_text":
        sections = config.rope_parameters.get("mrope_section", [24, 20, 20])
        for axis in (1, 2):
            axes[axis : 3 * sections[axis] : 3] = axis
    elif config.model_type.endswith("_vl_text"):
        sections = config.rope_parameters.get("mrope_section", [16, 24, 24])
        axes = torch.arange(3).repeat_interleave(torch.tensor(sections))
    return axes
