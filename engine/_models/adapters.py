"""LoRA adapters in PEFT's format. All of them lie side by side in two matrices for each matmul,
and a mask between those keeps each token's own. So one step mixes them, with no op of its own."""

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

_KEY = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_SERVED = re.compile(r"layers\.\d+\..*|per_layer_model_projection")
_EXPERTS = re.compile(r"\bexperts\b")
_TOWER = re.compile(r"[^.]*(visual|vision|audio|image|projector|connector)")
# Options that change the sum, or the weights that it is added to.
_REFUSED = (
    *("use_dora", "use_qalora", "use_bdlora", "arrow_config", "alora_invocation_tokens"),
    *("layer_replication", "lora_bias", "trainable_token_indices"),
    "kasa_config",
)
# The others, such as PiSSA, take the adapter's first value out of the base weights.
_PLAIN_STARTS = ("none", "true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")

Pair = tuple[Tensor, Tensor]  # A, [rank, inputs], and B with its scale, [outputs, rank]


class Adapters:
    """Adapter n of a step is `folders`' nth, from 1. Used by the scheduler thread alone."""

    def __init__(
        self,
        folders: Mapping[str, Path],
        device: torch.device,
        bare: Callable[[str], str],
        without_towers: bool = False,
    ) -> None:
        self._left = {
            name: _read(name, folder, bare, without_towers) for name, folder in folders.items()
        }
        self.keys = {name: content_hash(pairs) for name, pairs in self._left.items()}
        self._ranks = [max((len(a) for a, _ in e.values()), default=1) for e in self._left.values()]
        owners = [n for n, rank in enumerate(self._ranks, 1) for _ in range(rank)]
        self._owners = torch.tensor(owners, dtype=torch.int32, device=device)
        self._widths: list[int] = []
        self.masks: dict[int, Tensor] = {}  # of the step that is running, by their width

    def take(self, modules: Mapping[str, int], inputs: int) -> Pair | None:
        """For one matmul of those modules, each with that many outputs."""
        touched = [m for m in modules if any(m in pairs for pairs in self._left.values())]
        if not touched:
            return None
        width = len(touched) * sum(self._ranks)
        down, up = torch.zeros(width, inputs), torch.zeros(sum(modules.values()), width)
        ups, at = dict(zip(modules, up.split([*modules.values()]), strict=True)), 0
        for module in touched:
            for (name, pairs), rank in zip(self._left.items(), self._ranks, strict=True):
                a, b = pairs.pop(module, (down[:0], ups[module][:, :0]))
                if (found := (len(b), a.shape[1])) != (expected := (modules[module], inputs)):
                    raise _fault(name, f"is for another model: {module} is {found}, not {expected}")
                down[at : at + len(a)], ups[module][:, at : at + len(a)] = a, b
                at += rank
        self._widths += [width] * (width not in self._widths)
        return down, up

    def skip(self, prefix: str) -> None:
        for name, pairs in self._left.items():
            self._left[name] = {m: pair for m, pair in pairs.items() if not m.startswith(prefix)}

    def expect_all_taken(self) -> None:
        for name, pairs in self._left.items():
            if pairs:
                raise _fault(name, f"changes {min(pairs)}, which none of Foveal's layers has here")

    def make_masks(self, adapters: Tensor, dtype: torch.dtype) -> list[Tensor]:
        """From each row's adapter."""
        if not self._widths:
            return []
        own = (adapters[:, None] == self._owners).to(dtype)
        return [own.repeat(1, width // len(self._owners)) for width in self._widths]

    def use_masks(self, tensors: list[Tensor]) -> list[Tensor]:
        """Takes them from the end of the list, and returns the rest."""
        rest = len(tensors) - len(self._widths)
        self.masks = dict(zip(self._widths, tensors[rest:], strict=True))
        return tensors[:rest]


def _fault(name: str, what: str) -> StartupError:
    return StartupError(f"lora_modules: {name!r} {what}")


def _read(
    name: str, folder: Path, bare: Callable[[str], str], without_towers: bool
) -> dict[str, Pair]:
    if not (config := read_json(folder / "adapter_config.json")):
        raise _fault(name, f"has no adapter_config.json in {folder}")
    if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise _fault(name, f"is of the type {kind}, and only LoRA is supported")
    start = str(config.get("init_lora_weights"))
    changed = [f"init_lora_weights={start}"] * (start.lower() not in _PLAIN_STARTS)
    if unsupported := [option for option in _REFUSED if config.get(option)] + changed:
        raise _fault(name, f"needs {unsupported[0]}; merge it into the model, and serve that")
    if parameters := config.get("target_parameters"):
        what = f"changes routed experts or their router (target_parameters has {min(parameters)})"
        raise _fault(name, f"{what}; merge it into the model, and serve that")
    file = folder / "adapter_model.safetensors"
    if file.with_suffix(".bin").exists() and not file.exists():
        raise _fault(name, "is pickled, as adapter_model.bin; save it again as safetensors")
    try:
        tensors = load_file(file)
    except Exception as error:
        raise _fault(
            name, f"has no readable adapter_model.safetensors: {summarise(error)}"
        ) from None

    pairs = {}
    for key in tensors:
        if without_towers and _TOWER.match(bare(key.removeprefix("base_model.model."))):
            continue
        if not (found := _KEY.fullmatch(key)):
            raise _fault(name, f"has {key}, which is no LoRA matrix; merge it, and serve that")
        a, b = (tensors.get(f"base_model.model.{found[1]}.lora_{side}.weight") for side in "AB")
        if a is None or b is None or b.shape[1] != len(a):
            raise _fault(name, f"lacks the matrix that goes with {key}")
        if found[2] == "A" or not b.any():  # B starts at zero, and stays so in a frozen tower
            continue
        module = bare(found[1])
        if _TOWER.match(module):
            cure = "merge it and serve that, or set language_model_only"
            raise _fault(name, f"changes {module}, which is in a tower or its projector; {cure}")
        if _EXPERTS.search(module) or not _SERVED.fullmatch(module):
            what = "only the linear layers of the text model may, without its experts and its head"
            raise _fault(name, f"changes {module}, and {what}; merge it, and serve that")
        if not (a.isfinite().all() and b.isfinite().all()):  # a mask would not keep NaN out
            raise _fault(name, f"has values in {module} that are not finite")
        pairs[module] = a.float(), b.float() * _scale(config, found[1], len(a))
    return pairs


def _scale(config: Mapping[str, Any], module: str, rank: int) -> float:
    own = (config.get("alpha_pattern") or {}).items()
    alphas = [alpha for pattern, alpha in own if re.fullmatch(rf"(.*\.)?({pattern})", module)]
    alpha: float = [*alphas, config.get("lora_alpha", 8)][0]
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
