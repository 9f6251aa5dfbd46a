"""Finds a model's files, and hands out its weights one at a time."""

import json
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import msgspec
import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from huggingface_hub.utils.tqdm import tqdm
from safetensors import safe_open
from torch import Tensor

from engine._api.errors import StartupError, summarise
from engine._ops.reference import Ops
from media import content_hash

_INDEX = "model.safetensors.index.json"
_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors")
_WRAPPERS = re.compile(r"^((model|language_model|text_model)\.)*|(?<=vision_tower\.)vision_model\.")
_DECODER = ("embed_tokens.", "layers.", "norm.", "lm_head.")
_DERIVED = (".inv_freq", ".position_ids")  # older checkpoints store these; the config gives them


class _Progress(tqdm):
    """Shows only work that takes a while, and starts no thread that would outlive us."""

    monitor_interval = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False})  # type: ignore[no-untyped-call]


def locate(model: str, only_config: bool = False) -> Path:
    """The folder of `model`, downloaded if it is a hub name."""
    if os.path.isdir(folder := os.path.expanduser(model)):
        return Path(folder)
    try:
        patterns = ["config.json"] if only_config else list(_FILES)
        folder = snapshot_download(
            model, allow_patterns=patterns, ignore_patterns=["*/*"], tqdm_class=_Progress
        )
    except GatedRepoError as error:
        raise StartupError(f"model: {model!r} is gated; log in with `hf auth login`") from error
    except Exception as error:
        cause = "not found" if isinstance(error, RepositoryNotFoundError) else summarise(error)
        raise StartupError(
            f"model: {model!r} is not a folder, and the hub did not give it: {cause}"
        ) from error
    return Path(folder)


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    return dict(json.loads(path.read_bytes())) if path.exists() else {}


class Checkpoint:
    """Each weight is taken once, by its name without the wrappers that vary between versions.

    `tick` is called before each, and may raise to stop the load.
    """

    def __init__(self, folder: Path, tick: Callable[[], None], towers_only: bool) -> None:
        shards = set(read_json(folder / _INDEX).get("weight_map", {}).values())
        self._tick = tick
        self._tower_samples: dict[str, Tensor] = {}
        self._left: dict[str, tuple[Path, str]] = {}
        for path in (folder / name for name in sorted(shards) or ["model.safetensors"]):
            if not path.exists():
                raise StartupError(f"model: {path.name} is missing; weights must be safetensors")
            with safe_open(path, "pt") as file:
                keys = file.keys()
            for key in keys:
                name = _WRAPPERS.sub("", key)
                if name in self._left:
                    raise StartupError(f"model: the checkpoint has the weight {name} twice")
                if not (key.endswith(_DERIVED) or (towers_only and name.startswith(_DECODER))):
                    self._left[name] = (path, key)
        self._progress = _Progress(desc="Loading weights", total=len(self._left), disable=None)

    def close(self) -> None:
        self._progress.close()

    def __contains__(self, name: str) -> bool:
        return name in self._left

    def take(self, name: str, *shape: int) -> Tensor:
        """The weight, still mapped from its file: copy it, and its pages are given back."""
        self._tick()
        if name not in self._left:
            raise StartupError(f"model: the checkpoint lacks the weight {name}")
        path, key = self._left.pop(name)
        with safe_open(path, "pt") as file:
            tensor: Tensor = file.get_tensor(key)
        if tensor.shape != shape:
            raise StartupError(f"model: {key} has shape {tuple(tensor.shape)}, not {shape}")
        if not name.startswith(_DECODER):
            self._tower_samples[name] = tensor.flatten()[:64].to(torch.float32, copy=True)
        self._progress.update()
        return tensor

    def tower_fingerprint(self) -> str:
        """Tells towers apart, wherever their files lie. Saved encodings hold it, so it is fixed."""
        return content_hash(self._tower_samples)

    def expect_all_taken(self) -> None:
        if left := [key for _, key in self._left.values()]:
            raise StartupError(f"model: the checkpoint has an unexpected weight, {min(left)}")


class Weights(msgspec.Struct, frozen=True):
    """The weights of one module, as its layer loads them. `weights / name` is a submodule's."""

    checkpoint: Checkpoint
    ops: Ops
    int8: bool = False  # whether to quantise matrices
    prefix: str = ""

    def __truediv__(self, name: str) -> "Weights":
        return msgspec.structs.replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def take(self, name: str, *shape: int) -> Tensor:
        return self.checkpoint.take(self.prefix + name, *shape)

    def place(self, name: str, *shape: int) -> Tensor:
        """On the device, in the type of the arithmetic."""
        return self.ops.place(self.take(name, *shape))
