"""Finds a model's folder at start-up, on the disk or on the hub."""

import json
import logging
import os
from collections.abc import Callable, Iterable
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

_MODEL_FILES = ("*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors")
# These say which family serves a model, or why none does.
_CONFIG_FILES = ("config.json", "adapter_config.json", "hf_quant_config.json")
_NAMED_TEMPLATES = "additional_chat_templates/*.jinja"
# Beside its weights, a trainer saves the template and the end tokens that an adapter has learnt.
_ADAPTER_FILES = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "chat_template.*",
    "generation_config.json",
    "processor_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    _NAMED_TEMPLATES,
)


class Progress(tqdm):
    """A progress bar that shows only for slow work, and starts no thread that would outlive us."""

    monitor_interval = 0

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.update(delay=1, leave=False)
        super().__init__(*args, **kwargs)  # type: ignore[no-untyped-call]


def locate_adapters(settings: Settings) -> dict[str, Path]:
    """Return the folder of each adapter by its name, and download those that are on the hub."""
    return {name: locate_adapter(settings, path) for name, path in settings.lora_modules.items()}


def locate_adapter(settings: Settings, source: str) -> Path:
    """Return the folder of one adapter, and download it if `source` is a name on the hub."""
    try:
        return _locate(replace(settings, model=source, revision=None), _download_adapter)
    except StartupError as error:
        raise StartupError(f"lora_modules:{str(error).removeprefix('model:')}") from error


def locate(settings: Settings, only_config: bool = False, subfolder: str = "") -> Path:
    """Return the model's folder, and download it if the model is named on the hub.

    With `only_config`, only the files that choose its family are downloaded. `subfolder` names a
    folder of the model's whose adapter is downloaded too.
    """
    if only_config:
        return _locate(settings, _download_config)
    if settings.revision and os.path.isdir(os.path.expanduser(settings.model)):
        logging.getLogger("foveal").warning("revision is ignored: the model is a folder")
    return _locate(settings, partial(_download_model, subfolder=subfolder))


def _locate(settings: Settings, download: Callable[[Settings], Path]) -> Path:
    """Return the folder that `settings.model` names, or else the one that `download` gives."""
    model = settings.model
    local_path = os.path.expanduser(model)
    if os.path.isdir(local_path):
        return Path(local_path)
    if os.path.exists(local_path):
        raise StartupError(f"model: {model!r} is a file; give the folder that has its config.json")
    try:
        return download(settings)
    except RevisionNotFoundError as error:
        raise StartupError(f"revision: {model!r} has none named {settings.revision!r}") from error
    except GatedRepoError as error:
        raise StartupError(
            f"model: {model!r} is gated; ask for access on its page, and run `hf auth login`"
        ) from error
    except Exception as error:
        message = f"model: {model!r} is not a folder, {_explain_failure(error)}"
        known_models = _known_models(model, _cache_folder(settings))
        close_matches = get_close_matches(model, known_models, n=1, cutoff=0.8)
        if close_matches:
            message += f". Did you mean {close_matches[0]!r}?"
        raise StartupError(message) from error


def _download_config(settings: Settings) -> Path:
    return _download(settings, _CONFIG_FILES, top_level_only=True)


def _download_adapter(settings: Settings) -> Path:
    return _download(settings, _ADAPTER_FILES)


def _download_model(settings: Settings, subfolder: str) -> Path:
    """Download the usual files, and then any others that those show to be needed."""
    snapshot = _download(settings, _MODEL_FILES, top_level_only=True)
    # With config.json, something matches. The hub's client warns if nothing does.
    patterns = ["config.json", _NAMED_TEMPLATES, *_missing_weights(snapshot)]
    if (snapshot / "modules.json").exists():  # The model is sentence-transformers'.
        patterns += ["*Pooling/config.json", "*LogitScore/config.json"]
    if subfolder:
        patterns.append(f"{subfolder}/adapter_*")
    _download(settings, patterns)
    return snapshot


def _download(settings: Settings, patterns: Iterable[str], top_level_only: bool = False) -> Path:
    """Return the model's snapshot, with the files that match.

    Without the hub, a snapshot that lacks some of them will do. `transformers` caches only the
    files that it reads, and the load names any file that it cannot do without.
    """
    try:
        folder = snapshot_download(
            settings.model,
            revision=settings.revision,
            cache_dir=_cache_folder(settings),
            tqdm_class=Progress,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*"] if top_level_only else None,
        )
    except LocalEntryNotFoundError as error:
        cached = getattr(error, "snapshot_path", None)  # Only an incomplete snapshot has one.
        if cached is None:
            raise
        logging.getLogger("foveal").warning("The cached files are used as they are. %s", error)
        return Path(cached)
    return Path(folder)


def at_hand(settings: Settings) -> Path | None:
    """Return the model's folder if it is on the disk already. The hub may have a newer one."""
    folder = os.path.expanduser(settings.model)
    if os.path.isdir(folder):
        return Path(folder)
    try:
        config_path = try_to_load_from_cache(
            settings.model, "config.json", _cache_folder(settings), settings.revision
        )
    except ValueError:  # It is not a hub name.
        return None
    return Path(config_path).parent if isinstance(config_path, str) else None


def _cache_folder(settings: Settings) -> str:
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


def _explain_failure(error: Exception) -> str:
    """Return why a download failed, as the end of a sentence that starts "It is not a folder"."""
    if isinstance(error, HFValidationError):
        return "nor a hub name such as OWNER/NAME; check the path"
    if isinstance(error, RepositoryNotFoundError):
        return "nor on the hub; check the spelling, or run `hf auth login` if it is private"
    if isinstance(error, LocalEntryNotFoundError):
        cause = summarise(error.__cause__ or error)
        return f"and the hub did not give it ({cause}); check the spelling and the network"
    return f"and its download failed ({summarise(error)}); check the network and the free disk"


def _known_models(unknown_model: str, cache: str) -> set[str]:
    """Return the default model, those in the cache, and those in folders beside the given path."""
    models = {Settings().model}
    for cache_folder in Path(cache).glob("models--*"):
        name = name_in_cache(cache_folder)
        if name:
            models.add(name)
    parent = os.path.dirname(os.path.expanduser(unknown_model).rstrip("/"))
    for config_path in glob(os.path.join(escape(parent), "*", "config.json")):
        models.add(os.path.dirname(config_path))
    return models - {unknown_model}
