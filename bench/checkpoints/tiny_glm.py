"""Builds a tiny GLM-4.5V or GLM-4.6V, with its weights laid out as Z.ai publishes them."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from bench.checkpoints.any_type.checkpoints import build
from bench.checkpoints.quantised_copies import Tensors, read

_NUM_LAYERS = 3
_LAYERS = "model.language_model.layers"
# The published models have one group of experts, one shared expert and a factor of 1, with which
# a mistake in any of those would not show. The sizes are whole groups of quantised weights.
_TEXT = {
    "model_type": "glm4v_moe_text",
    "head_dim": 32,
    "intermediate_size": 96,
    "moe_intermediate_size": 64,
    "n_routed_experts": 12,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "mrope_section": [2, 3, 3],
        "partial_rotary_factor": 0.5,
    },
}


def glm_moe(folder: Path, model_type: str = "glm4v_moe", **text_changes: Any) -> Path:
    """Write a `glm4v_moe`, or a `glm46v` over the same text model."""
    build(folder, model_type, text_config=_TEXT | text_changes)
    tensors = read(folder)
    generator = torch.Generator().manual_seed(0)
    for name in sorted(tensors):
        if name.endswith("e_score_correction_bias"):  # It is a buffer, and so has been left at 0.
            tensors[name] = torch.randn(len(tensors[name]), generator=generator) * 0.2
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def with_mtp_layer(tensors: Tensors) -> Tensors:
    """Return the weights with a multi-token prediction layer after the last layer."""
    last = f"{_LAYERS}.{_NUM_LAYERS - 1}."
    mtp = f"{_LAYERS}.{_NUM_LAYERS}."
    added = {name.replace(last, mtp): tensors[name] for name in tensors if name.startswith(last)}
    norm = tensors[f"{last}input_layernorm.weight"]
    for name in ("enorm", "hnorm", "shared_head.norm"):
        added[f"{mtp}{name}.weight"] = norm
    added[f"{mtp}eh_proj.weight"] = norm.new_ones(len(norm), 2 * len(norm))
    return tensors | added
