"""Builds a `transformers` tower from the checkpoint's weights, on our linear layers.

The scheduler thread runs this while the model loads.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers.modeling_utils import AttentionInterface

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.towers.slices import SlicedLinear, sliced_sdpa

ModuleT = TypeVar("ModuleT", bound=nn.Module)
_ATTENTION_IMPLEMENTATION = "foveal"


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    """Run `sliced_sdpa` with the arguments and results of `transformers`' attention interface."""
    scale = options.get("scaling")
    output = sliced_sdpa(module.foveal_ops, query, key, value, attention_mask, scale=scale)
    return output.transpose(1, 2).contiguous(), None


AttentionInterface.register(_ATTENTION_IMPLEMENTATION, _attention)


def load_module(weights: Weights, build: Callable[[Any], ModuleT], config: Any) -> ModuleT:
    """Return `build(config)` with the checkpoint's weights, and with layers that can pause."""
    with torch.device("meta"):  # This allocates and initialises nothing.
        tower: Any = build(config)
    _initialise_derived_buffers(tower, weights.ops.device)
    if hasattr(tower, "set_attn_implementation"):
        tower.set_attn_implementation(_ATTENTION_IMPLEMENTATION)
    for module in tower.modules():
        module.foveal_ops = weights.ops  # `_attention` is given nothing of ours but its module.
    _replace_linear_layers(tower, weights)
    other_weights = {
        name: weights.place(name, *placeholder.shape)
        for name, placeholder in tower.state_dict().items()
    }
    tower.load_state_dict(other_weights, assign=True)
    loaded: ModuleT = tower.eval().requires_grad_(False)
    return loaded


def _initialise_derived_buffers(tower: Any, device: torch.device) -> None:
    """Compute the buffers that follow from the config, which a checkpoint does not store."""
    derived_names = dict(tower.named_buffers()).keys() - tower.state_dict().keys()
    for name in derived_names:
        module_name = name.rpartition(".")[0]
        tower.get_submodule(module_name).to_empty(device=device, recurse=False)
    if derived_names:
        tower.initialize_weights()


def _replace_linear_layers(tower: nn.Module, weights: Weights) -> None:
    for name, module in list(tower.named_modules()):
        if type(module) is nn.Linear:
            has_bias = module.bias is not None
            linear = Linear(weights, {name: module.out_features}, module.in_features, bias=has_bias)
            tower.set_submodule(name, SlicedLinear(linear))
