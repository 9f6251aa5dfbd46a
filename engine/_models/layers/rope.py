"""Rotary position angles. With M-RoPE, each frequency follows time, the row or the column."""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine._api.errors import StartupError
from engine._models.step import NO_LONGROPE

# `dynamic` changes its frequencies only past the model's context, which no sequence reaches.
SCALINGS = ("dynamic", "linear", "llama3", "longrope", "proportional", "yarn")


class Rope(msgspec.Struct, frozen=True):
    frequencies: Tensor
    axes: Tensor  # for each frequency, the position that it follows
    scale: float = 1
    # LongRoPE has other frequencies for every token of a sequence that is past its threshold.
    longrope_threshold: int = NO_LONGROPE
    long_frequencies: Tensor | None = None

    def __call__(
        self, positions: Tensor, uses_long_rope: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return fp32 cosines and sines, [tokens, frequencies], for positions [3, tokens]."""
        frequencies = self.frequencies
        if self.long_frequencies is not None:
            assert uses_long_rope is not None
            is_long = uses_long_rope[:, None] > 0
            frequencies = torch.where(is_long, self.long_frequencies, frequencies)
        angles = positions.T.index_select(1, self.axes) * frequencies
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.scale == 1 else (cos * self.scale, sin * self.scale)


def axes_in_runs(sizes: Sequence[int]) -> list[int]:
    return [axis % 3 for axis, size in enumerate(sizes) for _ in range(size)]


def axes_in_turn(sizes: Sequence[int], frequencies: int) -> list[int]:
    return [n % 3 if n < 3 * sizes[n % 3] else 0 for n in range(frequencies)]


def load_rope(
    config: Any,
    dim: int,
    device: torch.device,
    axes: Sequence[int] = (),
    layer_type: str | None = None,
) -> Rope:
    """For the `dim` values of a head that rotate. Without `axes`, every frequency follows time.

    `layer_type` picks the parameters, where the config has some for each.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters["rope_type"]
    if kind == "default":
        steps = torch.arange(0, dim, 2, dtype=torch.float32) / dim
        frequencies, scale = 1.0 / parameters["rope_theta"] ** steps, 1.0
    elif kind in SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    else:
        supported = ", ".join(SCALINGS)
        raise StartupError(f"model: rope scaling {kind!r} is not supported; {supported} are")
    followed = torch.tensor(axes or [0] * (dim // 2), device=device)
    if kind != "longrope":
        return Rope(frequencies.to(device), followed, scale)
    short = parameters["original_max_position_embeddings"]
    long, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=short + 1, layer_type=layer_type)
    return Rope(frequencies.to(device), followed, scale, short, long.to(device))
