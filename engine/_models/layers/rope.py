"""The angles of rotary position embeddings (RoPE).

With M-RoPE, each frequency follows one axis of a token's position: time (0), height (1) or
width (2). The scheduler thread computes the angles in each step, as does each other rank.
"""

from collections.abc import Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from engine._api.errors import StartupError
from engine._models.step import NO_LONGROPE

# `dynamic` changes its frequencies only past the model's context, which no sequence reaches.
_SUPPORTED_SCALINGS = ("dynamic", "linear", "llama3", "longrope", "proportional", "yarn")
_NUM_AXES = 3
_TIME_AXIS = 0


class Rope(msgspec.Struct, frozen=True):
    """The frequencies of a rotary embedding, which turn positions into cosines and sines."""

    frequencies: Tensor
    axes: Tensor  # For each frequency, this has the axis of the position that it follows.
    scale: float = 1  # This multiplies the cosines and the sines.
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
        cos = angles.cos()
        sin = angles.sin()
        if self.scale == 1:
            return cos, sin
        return cos * self.scale, sin * self.scale


def sectioned_mrope_axes(sizes: Sequence[int]) -> list[int]:
    """Return each frequency's axis for M-RoPE in sections. [2, 1, 1] gives [0, 0, 1, 2]."""
    axes = []
    for section, size in enumerate(sizes):
        axes += [section % _NUM_AXES] * size
    return axes


def interleaved_mrope_axes(sizes: Sequence[int], num_frequencies: int) -> list[int]:
    """Return each frequency's axis for interleaved M-RoPE.

    The axes take turns, and time takes the turn of an axis that has had all of its frequencies. So
    the sizes [4, 2, 1] give [0, 1, 2, 0, 1, 0, 0] for 7 frequencies.
    """
    axes = []
    for index in range(num_frequencies):
        turn, axis = divmod(index, _NUM_AXES)
        axes.append(axis if turn < sizes[axis] else _TIME_AXIS)
    return axes


def load_rope(
    config: Any,
    rotary_dim: int,
    device: torch.device,
    axes: Sequence[int] = (),
    layer_type: str | None = None,
) -> Rope:
    """Return a config's RoPE, for heads of which `rotary_dim` values rotate.

    Without `axes`, every frequency follows time. `layer_type` picks the parameters, where the
    config has some for each type of layer.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    rope_type = parameters["rope_type"]
    if rope_type == "default":
        exponents = torch.arange(0, rotary_dim, 2, dtype=torch.float32) / rotary_dim
        frequencies = 1.0 / parameters["rope_theta"] ** exponents
        scale = 1.0
    elif rope_type in _SUPPORTED_SCALINGS:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope_type](config, layer_type=layer_type)
    else:
        supported = ", ".join(_SUPPORTED_SCALINGS)
        raise StartupError(f"model: rope scaling {rope_type!r} is not supported; {supported} are")
    if not axes:
        axes = [_TIME_AXIS] * (rotary_dim // 2)
    rope = Rope(frequencies.to(device), torch.tensor(axes, device=device), scale)
    if rope_type != "longrope":
        return rope

    threshold = parameters["original_max_position_embeddings"]
    compute_frequencies = ROPE_INIT_FUNCTIONS[rope_type]
    long_frequencies, _ = compute_frequencies(config, seq_len=threshold + 1, layer_type=layer_type)
    return msgspec.structs.replace(
        rope, longrope_threshold=threshold, long_frequencies=long_frequencies.to(device)
    )
