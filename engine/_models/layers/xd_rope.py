"""XD-RoPE, the rotary embedding of Hunyuan's vision models.

Its four axes are a token's index, and the three of a step's `rope_positions`: the column, the row
and the image's index. M-RoPE deals the frequencies out to its axes, so the two values that rotate
together have one angle. XD-RoPE deals out a head's values, so they have two. With four frequencies:

    value      0     1     2       3       4    5    6      7
    frequency  0     1     2       3       0    1    2      3
    axis       index index column  column  row  row  image  image

The scheduler thread computes the angles in each step, as does each other rank.
"""

from copy import deepcopy
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.layers.attention import AttentionType, head_dim
from engine._models.layers.rope import Rope, load_rope
from engine._models.step import NO_LONGROPE, Step
from engine._ops.operands import Batch

_NUM_AXES = 4


class XdAttentionType(AttentionType, frozen=True, eq=False, kw_only=True):
    """Causal attention with XD-RoPE. `rope` is that of a head's first half."""

    second_rope: Rope

    def angles(self, step: Step[Tensor], rope: Rope) -> tuple[Tensor, Tensor]:
        return rope(torch.cat([step.positions[None], step.rope_positions]))

    def batch(self, step: Step[Tensor]) -> Batch:
        cos, sin = self.angles(step, self.second_rope)
        return replace(super().batch(step), second_cos=cos, second_sin=sin)


def _with_alpha_in_theta(config: Any) -> Any:
    """Return the config with plain RoPE in place of its NTK scaling, if `alpha` fixes that."""
    parameters = config.rope_parameters
    if parameters["rope_type"] != "dynamic" or not parameters.get("alpha"):
        return config
    dim = head_dim(config)
    theta = parameters["rope_theta"] * parameters["alpha"] ** (dim / (dim - 2))
    config = deepcopy(config)
    config.rope_parameters = {"rope_type": "default", "rope_theta": theta}
    return config


def load_xd_attention_type(config: Any, device: torch.device) -> XdAttentionType:
    """Return the type of a text model's attention. With three sections, the index has none."""
    sections = config.rope_parameters.get("mrope_section") or ()
    if len(sections) not in (_NUM_AXES - 1, _NUM_AXES):
        raise StartupError(f"model: XD-RoPE needs three or four sections, not {len(sections)}")
    axes = []
    for axis, num_pairs in enumerate(sections, start=_NUM_AXES - len(sections)):
        axes += [axis] * 2 * num_pairs

    dim = head_dim(config)
    config = _with_alpha_in_theta(config)
    rope = load_rope(config, dim, device, axes[: dim // 2])
    if rope.longrope_threshold != NO_LONGROPE:
        raise StartupError("model: XD-RoPE with LongRoPE is not supported")
    return XdAttentionType(rope, second_rope=load_rope(config, dim, device, axes[dim // 2 :]))
