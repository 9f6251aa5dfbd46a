"""Rotary position angles. With M-RoPE, each frequency follows time, the row or the column."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine._api.errors import StartupError

# The others change their frequencies as a sequence grows, which would outdate cached keys.
_STATIC_SCALINGS = ("linear", "llama3", "proportional", "yarn")


class Rope(msgspec.Struct, frozen=True):
    frequencies: Tensor
    axes: Tensor  # for each frequency, the position that it follows
    scale: float = 1

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """From [3, tokens] to cosines and sines in fp32, [tokens, frequencies]."""
        angles = positions.T.index_select(1, self.axes) * self.frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.scale == 1 else (cos * self.scale, sin * self.scale)


def load_rope(
    config: Any,
    dim: int,
    device: torch.device,
    axes: Sequence[int] = (),
    layer_type: str | None = None,
) -> Rope:
    """For the `dim` values of a head that turn. Without `axes`, every frequency follows time.

    `layer_type` picks the parameters, where the config has some for each.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        steps = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        frequencies, scale = 1.0 / parameters["rope_theta"] ** steps, 1.0
    elif kind in _STATIC_SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    else:
        supported = ", ".join(_STATIC_SCALINGS)
        raise StartupError(f"model: rope scaling {kind!r} is not supported; {supported} are")
    return Rope(
        frequencies.to(device), torch.tensor(axes or [0] * (dim // 2), device=device), scale
    )
