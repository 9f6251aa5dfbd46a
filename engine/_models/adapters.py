"""LoRA adapters in PEFT's format. The scheduler thread alone loads and uses them.

For each matmul, all adapters lie side by side in one `down` matrix and one `up` matrix. A mask
between the two keeps only each token's adapter, so a step mixes adapters with no special kernel:

    y = x @ weight.T + ((x @ down.T) * mask) @ up.T

For example, adapter 1 has rank 2 and adapter 2 has rank 1. The matmul fuses `gate_proj` and
`up_proj`, and adapter 2 changes only the first. Each module gets 2 + 1 channels, which are rows of
`down` and columns of `up`:

    channel                     0   1   2     3   4   5
    module                      gate_proj     up_proj
    adapter                     1   1   2     1   1   2

    row of `down`               A1  A1  A2    A1  A1  0
    `up`, gate_proj's outputs   B1  B1  B2    0   0   0
    `up`, up_proj's outputs     0   0   0     B1  B1  0

    mask for adapter 1          1   1   0     1   1   0
    mask for adapter 2          0   0   1     0   0   1
    mask for no adapter         0   0   0     0   0   0

A mask depends only on the number of channels, so the matmuls of a step share a few masks.
"""

import math
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor

from engine._api.errors import StartupError, summarise
from engine._models.files import read_json
from media import content_hash

_KEY_PREFIX = "base_model.model."
_LORA_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_ADAPTABLE_MODULE = re.compile(r"layers\.\d+\..*|per_layer_model_projection")
_EXPERTS_MODULE = re.compile(r"\bexperts\b")
_TOWER_MODULE = re.compile(r"[^.]*(visual|vision|audio|image|projector|connector)")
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

# This is A, of [rank, inputs], and B times its scale, of [outputs, rank].
LoraPair = tuple[Tensor, Tensor]


class Adapters:
    """Holds all adapters until the layers have taken them, and then makes each step's masks.

    A step numbers the adapters from 1, in the order of `folders`.
    """

    def __init__(
        self,
        folders: Mapping[str, Path],
        device: torch.device,
        bare_name: Callable[[str], str],
        without_towers: bool = False,
    ) -> None:
        # For each adapter, this has the pairs that no layer has taken yet, by module.
        self._untaken = {
            name: _read_adapter(name, folder, bare_name, without_towers)
            for name, folder in folders.items()
        }
        self.keys = {name: content_hash(pairs) for name, pairs in self._untaken.items()}
        self._lora_ranks = [_largest_rank(pairs) for pairs in self._untaken.values()]
        channel_adapters = []
        for adapter, lora_rank in enumerate(self._lora_ranks, start=1):
            channel_adapters += [adapter] * lora_rank
        self._channel_adapters = torch.tensor(channel_adapters, dtype=torch.int32, device=device)
        self._mask_widths: list[int] = []
        self.masks: dict[int, Tensor] = {}  # These are the running step's masks, by their width.

    def take(self, modules: Mapping[str, int], num_inputs: int) -> LoraPair | None:
        """Return `down` and `up` for a matmul, or None if no adapter changes it.

        `modules` names the modules that the matmul fuses, each with its number of outputs.
        """
        adapted_modules = [module for module in modules if self._is_adapted(module)]
        if not adapted_modules:
            return None
        num_channels = len(adapted_modules) * sum(self._lora_ranks)
        down = torch.zeros(num_channels, num_inputs)
        up = torch.zeros(sum(modules.values()), num_channels)
        up_by_module = dict(zip(modules, up.split(list(modules.values())), strict=True))

        first_channel = 0
        for module in adapted_modules:
            for name, lora_rank in zip(self._untaken, self._lora_ranks, strict=True):
                if module in self._untaken[name]:
                    lora_a, lora_b = self._take_pair(name, module, (modules[module], num_inputs))
                    channels = slice(first_channel, first_channel + len(lora_a))
                    down[channels] = lora_a
                    up_by_module[module][:, channels] = lora_b
                first_channel += lora_rank
        assert first_channel == num_channels
        if num_channels not in self._mask_widths:
            self._mask_widths.append(num_channels)
        return down, up

    def _is_adapted(self, module: str) -> bool:
        return any(module in pairs for pairs in self._untaken.values())

    def _take_pair(self, name: str, module: str, expected_shape: tuple[int, int]) -> LoraPair:
        """Remove one adapter's pair for a module, and check it against the module's shape."""
        lora_a, lora_b = self._untaken[name].pop(module)
        shape = (len(lora_b), lora_a.shape[1])
        if shape != expected_shape:
            raise _refusal(name, f"is for another model: {module} is {shape}, not {expected_shape}")
        return lora_a, lora_b

    def skip(self, prefix: str) -> None:
        """Drop the pairs of every module whose name has this prefix."""
        for pairs in self._untaken.values():
            for module in list(pairs):
                if module.startswith(prefix):
                    del pairs[module]

    def expect_all_taken(self) -> None:
        """Raise `StartupError` if an adapter changes a module that no layer has loaded."""
        for name, pairs in self._untaken.items():
            if pairs:
                problem = f"changes {min(pairs)}, which none of Foveal's layers has here"
                raise _refusal(name, problem)

    def make_masks(self, row_adapters: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """Return a mask of [rows, width] for each width in use, from each row's adapter."""
        if not self._mask_widths:
            return []
        module_mask = (row_adapters[:, None] == self._channel_adapters).to(dtype)
        return [
            module_mask.repeat(1, width // len(self._channel_adapters))
            for width in self._mask_widths
        ]

    def use_masks(self, tensors: list[Tensor]) -> list[Tensor]:
        """Set `masks` from the end of the list, and return the tensors that come before them."""
        first_mask = len(tensors) - len(self._mask_widths)
        self.masks = dict(zip(self._mask_widths, tensors[first_mask:], strict=True))
        return tensors[:first_mask]


def _largest_rank(pairs: Mapping[str, LoraPair]) -> int:
    return max((len(lora_a) for lora_a, _ in pairs.values()), default=1)


def _refusal(name: str, problem: str) -> StartupError:
    return StartupError(f"lora_modules: {name!r} {problem}")


def _read_adapter(
    name: str, folder: Path, bare_name: Callable[[str], str], without_towers: bool
) -> dict[str, LoraPair]:
    """Return an adapter's fp32 pairs by module, or raise `StartupError` if it cannot be served."""
    config = _read_config(name, folder)
    tensors = _read_tensors(name, folder)
    pairs = {}
    for key in tensors:
        if without_towers and _TOWER_MODULE.match(bare_name(key.removeprefix(_KEY_PREFIX))):
            continue
        match = _LORA_KEY.fullmatch(key)
        if not match:
            raise _refusal(name, f"has {key}, which is no LoRA matrix; merge it, and serve that")
        stored_module, matrix_letter = match.groups()
        lora_a = tensors.get(f"{_KEY_PREFIX}{stored_module}.lora_A.weight")
        lora_b = tensors.get(f"{_KEY_PREFIX}{stored_module}.lora_B.weight")
        if lora_a is None or lora_b is None or lora_b.shape[1] != len(lora_a):
            raise _refusal(name, f"lacks the matrix that goes with {key}")
        if matrix_letter == "A":  # The pair is read once, at its B.
            continue
        if not lora_b.any():  # B starts at zero, and stays so in a frozen tower.
            continue
        module = bare_name(stored_module)
        _check_adaptable(name, module)
        # A mask would not keep NaN out of the rows of other adapters.
        if not (lora_a.isfinite().all() and lora_b.isfinite().all()):
            raise _refusal(name, f"has values in {module} that are not finite")
        scale = _lora_scale(config, stored_module, lora_rank=len(lora_a))
        pairs[module] = (lora_a.float(), lora_b.float() * scale)
    return pairs


def _read_config(name: str, folder: Path) -> Mapping[str, Any]:
    """Return an adapter's config, or raise `StartupError` unless it describes plain LoRA."""
    config = read_json(folder / "adapter_config.json")
    if not config:
        raise _refusal(name, f"has no adapter_config.json in {folder}")
    peft_type = str(config.get("peft_type", "LORA"))
    if peft_type.upper() != "LORA":
        raise _refusal(name, f"is of the type {peft_type}, and only LoRA is supported")

    remedy = "merge it into the model, and serve that"
    for option in _UNSUPPORTED_OPTIONS:
        if config.get(option):
            raise _refusal(name, f"needs {option}; {remedy}")
    initialisation = str(config.get("init_lora_weights"))
    if initialisation.lower() not in _SUPPORTED_INITS:
        raise _refusal(name, f"needs init_lora_weights={initialisation}; {remedy}")
    target_parameters = config.get("target_parameters")
    if target_parameters:
        evidence = f"target_parameters has {min(target_parameters)}"
        raise _refusal(name, f"changes routed experts or their router ({evidence}); {remedy}")
    return config


def _read_tensors(name: str, folder: Path) -> dict[str, Tensor]:
    path = folder / "adapter_model.safetensors"
    if path.with_suffix(".bin").exists() and not path.exists():
        raise _refusal(name, "is pickled, as adapter_model.bin; save it again as safetensors")
    try:
        return load_file(path)
    except Exception as error:
        problem = f"has no readable adapter_model.safetensors: {summarise(error)}"
        raise _refusal(name, problem) from None


def _check_adaptable(name: str, module: str) -> None:
    """Raise `StartupError` unless the module is one that an adapter may change."""
    if _TOWER_MODULE.match(module):
        remedy = "merge it and serve that, or set language_model_only"
        raise _refusal(name, f"changes {module}, which is in a tower or its projector; {remedy}")
    if _EXPERTS_MODULE.search(module) or not _ADAPTABLE_MODULE.fullmatch(module):
        rule = "only the linear layers of the text model may, without its experts and its head"
        raise _refusal(name, f"changes {module}, and {rule}; merge it, and serve that")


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
