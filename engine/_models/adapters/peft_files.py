"""Reads a LoRA adapter in PEFT's format, and refuses one that is more than plain LoRA.

The scheduler thread runs this at start-up, and a worker thread for an adapter that comes later.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from engine._api.errors import StartupError, summarise
from engine._models.files import read_json

_KEY_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_FIXED_MODULE = re.compile(r"\b(experts|lm_head)\b")
_TOWER_KEY = re.compile(r"^tower\.|visual|vision|audio|image|projector|connector")
_LARGEST_VALUE = 1e4  # No training gives more, and fp16 holds this.
# These options change the sum, or the weights that it is added to.
_UNSUPPORTED_OPTIONS = (
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "arrow_config",
    "alora_invocation_tokens",
    "layer_replication",
    "lora_bias",
    "trainable_token_indices",
    "kasa_config",
)
# Other initialisations, such as PiSSA, take the adapter's first value out of the base weights.
_SUPPORTED_INITS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

# This is A, of [rank, inputs], and B times its scale, of [outputs, rank]. A convolution's A has its
# kernel's axes too.
LoraPair = tuple[Tensor, Tensor]


def refusal(name: str, problem: str) -> StartupError:
    """Return the error for an adapter that cannot be served."""
    return StartupError(f"lora_modules: {name!r} {problem}")


def looks_like_tower(key: str) -> bool:
    """Return whether a weight's name is that of a tower or a projector, where none is loaded."""
    return bool(_TOWER_KEY.search(key))


def read_adapter(name: str, folder: Path, without_towers: bool) -> dict[str, LoraPair]:
    """Return an adapter's fp32 pairs by their stored modules, or raise `StartupError`."""
    config = _read_config(name, folder)
    tensors = _read_tensors(name, folder)
    pairs = {}
    for key in tensors:
        match = _LORA_KEY.fullmatch(key)
        if not match and without_towers and looks_like_tower(key):
            continue
        if not match:
            raise refusal(name, f"has {key}, which is no LoRA matrix; merge it, and serve that")
        module, matrix_letter = match.groups()
        lora_a = tensors.get(f"{_KEY_PREFIX}{module}.lora_A.weight")
        lora_b = tensors.get(f"{_KEY_PREFIX}{module}.lora_B.weight")
        if lora_a is None or lora_b is None or not _is_pair(lora_a, lora_b):
            raise refusal(name, f"lacks the matrix that goes with {key}")
        if matrix_letter == "A":  # The pair is read once, at its B.
            continue
        if not lora_b.any():  # B starts at zero, and stays so in a frozen tower.
            continue
        if _FIXED_MODULE.search(module):
            rule = "only the model's linear layers may, without its experts and its head"
            raise refusal(name, f"changes {module}, and {rule}; merge it, and serve that")
        scale = _lora_scale(config, module, lora_rank=len(lora_a))
        lora_a = lora_a.to(torch.float32, copy=True)  # The file may be overwritten later.
        lora_b = lora_b.flatten(1).float() * scale
        # On a GPU, the rows of other adapters multiply these by zero, which must give zero.
        if not (lora_a.abs().max() <= _LARGEST_VALUE and lora_b.abs().max() <= _LARGEST_VALUE):
            problem = f"has values in {module} that are not finite, or over {_LARGEST_VALUE:g}"
            raise refusal(name, problem)
        pairs[module] = (lora_a, lora_b)
    return pairs


def _is_pair(lora_a: Tensor, lora_b: Tensor) -> bool:
    """Return whether B takes A's outputs. A convolution's B has a kernel of one position."""
    if min(lora_a.ndim, lora_b.ndim) < 2:
        return False
    return lora_b.shape[1] == len(lora_a) and math.prod(lora_b.shape[2:]) == 1


def _read_config(name: str, folder: Path) -> Mapping[str, Any]:
    """Return an adapter's config, or raise `StartupError` unless it describes plain LoRA."""
    config = read_json(folder / "adapter_config.json")
    if not config:
        raise refusal(name, f"has no adapter_config.json in {folder}")
    peft_type = str(config.get("peft_type", "LORA"))
    if peft_type.upper() != "LORA":
        raise refusal(name, f"is of the type {peft_type}, and only LoRA is supported")

    remedy = "merge it into the model, and serve that"
    for option in _UNSUPPORTED_OPTIONS:
        if config.get(option):
            raise refusal(name, f"needs {option}; {remedy}")
    initialisation = str(config.get("init_lora_weights"))
    if initialisation.lower() not in _SUPPORTED_INITS:
        raise refusal(name, f"needs init_lora_weights={initialisation}; {remedy}")
    target_parameters = config.get("target_parameters")
    if target_parameters:
        evidence = f"target_parameters has {min(target_parameters)}"
        raise refusal(name, f"changes routed experts or their router ({evidence}); {remedy}")
    return config


def _read_tensors(name: str, folder: Path) -> dict[str, Tensor]:
    path = folder / "adapter_model.safetensors"
    if path.with_suffix(".bin").exists() and not path.exists():
        raise refusal(name, "is pickled, as adapter_model.bin; save it again as safetensors")
    try:
        tensors = load_file(path)
    except Exception as error:
        problem = f"has no readable adapter_model.safetensors: {summarise(error)}"
        raise refusal(name, problem) from None
    if not tensors:
        raise refusal(name, "has no weights in its adapter_model.safetensors")
    return tensors


def _lora_scale(config: Mapping[str, Any], module: str, lora_rank: int) -> float:
    """Return the factor of a module's B. The first pattern that matches it overrides the alpha."""
    alpha_patterns = config.get("alpha_pattern") or {}
    matching_alphas = [
        alpha
        for pattern, alpha in alpha_patterns.items()
        if re.fullmatch(rf"(.*\.)?({pattern})", module)
    ]
    alpha: float = matching_alphas[0] if matching_alphas else config.get("lora_alpha", 8)
    if config.get("use_rslora"):
        return alpha / math.sqrt(lora_rank)
    return alpha / lora_rank
