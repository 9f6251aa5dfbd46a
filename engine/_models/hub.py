"""Finds a model's folder, on the disk or on the hub."""

import json
import logging
import os
from collections.abc import Iterable
from difflib import get_close_matches
from functools import partial
from glob import escape, glob
from pathlib import Path
from typing import Any

from huggingface_hub import constants, snapshot_download, try_to_load_from_cache
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils.tqdm import tqdm
from msgspec.structs import replace

from engine._api.errors import StartupError, summarise
from engine._api.settings import Settings
from engine._models.files import INDEX, name_in_cache

_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors")
# These say which family serves a model, or why none does.
_FIRST_FILES = ("config.json", "adapter_config.json", "hf_quant_config.json")
_TEMPLATES = "additional_chat_templates/*.jinja"
# Beside its weights, a trainer saves the template and the end tokens that an adapter has learnt.
_ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.*",
    "generation_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    _TEMPLATES,
)


class Progress(tqdm):
    """Shows only work that takes a while, and starts no thread that would outlive us."""

    monitor_interval = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"delay": 1, "leave": False})  # type: ignore[no-untyped-call]


def locate_adapters(settings: Settings) -> dict[str, Path]:
    folders = {}
    for name, place in settings.lora_modules.items():
        try:
            own = replace(settings, model=place, revision=None)
            folders[name] = locate(own, files=_ADAPTER_FILES)
        except StartupError as error:
            raise StartupError(f"lora_modules:{str(error).removeprefix('model:')}") from error
    return folders


def locate(
    settings: Settings,
    only_config: bool = False,
    subfolder: str = "",
    files: Iterable[str] = _FILES,
) -> Path:
    """The model's folder, downloaded if it is a hub name. Of its own folders, only `subfolder`."""
    model, revision = settings.model, settings.revision
    cache = _cache(settings)
    if os.path.isdir(folder := os.path.expanduser(model)):
        if revision and not only_config:
            logging.getLogger("foveal").warning("revision is ignored: the model is a folder")
        return Path(folder)
    if os.path.exists(folder):
        raise StartupError(f"model: {model!r} is a file; give the folder that has its config.json")
    try:
        download = partial(_download, model, revision, cache)
        patterns = list(_FIRST_FILES if only_config else files)
        snapshot = download(patterns, at_top=_TEMPLATES not in patterns)
        if "*.json" in patterns:
            # With config.json, something matches. The hub's client warns if nothing does.
            further = ["config.json", _TEMPLATES, *_missing_weights(snapshot)]
            if (snapshot / "modules.json").exists():  # It is sentence-transformers'.
                further += ["*Pooling/config.json", "*LogitScore/config.json"]
            if subfolder:
                further.append(f"{subfolder}/adapter_*")
            download(further)
    except RevisionNotFoundError as error:
        raise StartupError(f"revision: {model!r} has none named {revision!r}") from error
    except GatedRepoError as error:
        raise StartupError(
            f"model: {model!r} is gated; ask for access on its page, and run `hf auth login`"
        ) from error
    except Exception as error:
        message = f"model: {model!r} is not a folder, {_why_not(error)}"
        if close := get_close_matches(model, _known_models(model, cache), n=1, cutoff=0.8):
            message += f". Did you mean {close[0]!r}?"
        raise StartupError(message) from error
    return snapshot


def _download(
    model: str, revision: str | None, cache: str, patterns: list[str], at_top: bool = False
) -> Path:
    """Return the model's snapshot, with the files that match. `at_top` leaves out subfolders.

    Without the hub, a snapshot that lacks some of them will do. `transformers` caches only the
    files that it reads, and the load names any file that it cannot do without.
    """
    try:
        folder = snapshot_download(
            model,
            revision=revision,
            cache_dir=cache,
            tqdm_class=Progress,
            allow_patterns=patterns,
            ignore_patterns=["*/*"] if at_top else None,
        )
    except LocalEntryNotFoundError as error:
        cached = getattr(error, "snapshot_path", None)  # Only an incomplete snapshot has one.
        if cached is None:
            raise
        logging.getLogger("foveal").warning("The cached files are used as they are. %s", error)
        return Path(cached)
    return Path(folder)


def at_hand(settings: Settings) -> Path | None:
    """The model's folder as far as the disk knows it. The hub may have a newer one."""
    if os.path.isdir(folder := os.path.expanduser(settings.model)):
        return Path(folder)
    try:
        found = try_to_load_from_cache(
            settings.model, "config.json", _cache(settings), settings.revision
        )
    except ValueError:  # it is no hub name
        return None
    return Path(found).parent if isinstance(found, str) else None


def _cache(settings: Settings) -> str:
    return os.path.expanduser(settings.download_dir or constants.HF_HUB_CACHE)


def _missing_weights(folder: Path) -> list[str]:
    """Return the weights' files that are yet to be downloaded, such as `layers-0.safetensors`."""
    try:
        config = folder / "config.json"
        named = INDEX
        if config.exists():
            named = json.loads(config.read_bytes()).get("transformers_weights") or INDEX
        names = [named]
        if named.endswith(".json"):
            names = json.loads((folder / named).read_bytes())["weight_map"].values()
        return sorted(name for name in set(names) if not (folder / name).exists())
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return []  # The load says what is wrong with the index.


def _why_not(error: Exception) -> str:
    if isinstance(error, HFValidationError):
        return "nor a hub name such as OWNER/NAME; check the path"
    if isinstance(error, RepositoryNotFoundError):
        return "nor on the hub; check the spelling, or run `hf auth login` if it is private"
    if isinstance(error, LocalEntryNotFoundError):
        cause = summarise(error.__cause__ or error)
        return f"and the hub did not give it ({cause}); check the spelling and the network"
    return f"and its download failed ({summarise(error)}); check the network and the free disk"


def _known_models(besides: str, cache: str) -> Iterable[str]:
    """The default, those downloaded before, and those in folders beside the given path."""
    cached = map(name_in_cache, Path(cache).glob("models--*"))
    parent = os.path.dirname(os.path.expanduser(besides).rstrip("/"))
    beside = map(os.path.dirname, glob(os.path.join(escape(parent), "*", "config.json")))
    return {Settings().model, *filter(None, cached), *beside} - {besides}
