"""Builds a `transformers` tower from the checkpoint's weights, on our linear layers."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from transformers.modeling_utils import AttentionInterface

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.towers.slices import SlicedLinear, sliced_attention

M = TypeVar("M", bound=nn.Module)
_ATTENTION = "foveal"

AttentionInterface.register(_ATTENTION, sliced_attention)


def load_module(weights: Weights, kind: Callable[[Any], M], config: Any) -> M:
    """Its packed weights take half the memory of fp32 ones, and change no value."""
    with torch.device("meta"):  # allocates and initialises nothing
        tower: Any = kind(config)
    # Buffers that are not stored follow from the config, and so do need initialising.
    derived = dict(tower.named_buffers()).keys() - tower.state_dict().keys()
    for name in derived:
        owner = tower.get_submodule(name.rpartition(".")[0])
        owner.to_empty(device=weights.ops.device, recurse=False)
    if derived:
        tower.initialize_weights()
    if hasattr(tower, "set_attn_implementation"):
        tower.set_attn_implementation(_ATTENTION)
    for name, module in list(tower.named_modules()):
        if type(module) is nn.Linear:
            outputs, bias = {name: module.out_features}, module.bias is not None
            linear = Linear(weights, outputs, module.in_features, bias=bias)
            tower.set_submodule(name, SlicedLinear(linear))
    rest = {name: weights.place(name, *empty.shape) for name, empty in tower.state_dict().items()}
    tower.load_state_dict(rest, assign=True)
    built: M = tower.eval().requires_grad_(False)
    return built
