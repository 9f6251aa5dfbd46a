"""Reads the files in a model's folder. An error names the file, and how to get a good one."""

import codecs
import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open

from engine._api.errors import StartupError

T = TypeVar("T")

INDEX = "model.safetensors.index.json"
_WHOLE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
# The files that say what the weights compute, and how pixels are normalised for them.
MODEL_CONFIGS = (
    "config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# What `transformers` reads. Any other JSON, such as a trainer's state, is no cause of a failure.
_CONFIGS = (
    *MODEL_CONFIGS,
    "chat_template.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)


def _fault(path: Path, what: str, cure: str = "download or copy it again") -> StartupError:
    if name := _hub_name(path.parent):  # a plain download would trust the cache
        cure = f"run `hf download {name} {path.name} --force-download`"
    return StartupError(f"model: {path} {what}; {cure}")


def _start(path: Path, size: int = -1) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except FileNotFoundError:
        raise _fault(path, "is missing") from None
    except OSError as error:
        message = f"model: {path} cannot be read ({error.strerror}); check it and its permissions"
        raise StartupError(message) from None
    if data.startswith(_LFS_POINTER):
        raise _fault(path, "is only a Git LFS pointer", "run `git lfs pull` in its folder")
    return data


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, or an empty one if there is no such file."""
    return _read(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    return _read(path, list, "array")


def _read(path: Path, kind: type[T], name: str) -> T:
    if not path.exists():
        return kind()
    data, cure = _start(path), "correct it, or download it again"
    try:
        content = json.loads(data)
    except ValueError as error:
        raise _fault(path, f"is not valid JSON ({error})", cure) from None
    if not isinstance(content, kind):
        raise _fault(path, f"is not a JSON {name}", cure)
    return content


@contextmanager
def naming_bad_json(folder: Path) -> Iterator[None]:
    """For calls into `transformers`, whose errors seldom say which file it was reading."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        for path in filter(Path.exists, (folder / name for name in _CONFIGS)):
            read_json(path)
            if _start(path, 3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):
                raise _fault(path, "has a byte order mark", "save it as plain UTF-8") from None
        for stem in ("preprocessor_config", "tokenizer"):
            if stem in str(error) and not (path := folder / f"{stem}.json").exists():
                raise _fault(path, "is missing") from error
        raise


def name_in_cache(cached: Path) -> str | None:
    """Return the name of the model that a folder of the hub's cache holds."""
    kind, *name = cached.name.split("--")
    return "/".join(name) if kind == "models" else None


def _hub_name(folder: Path) -> str | None:
    """Return the model that `folder` is a snapshot of, if it lies in the hub's cache."""
    return name_in_cache(folder.parent.parent) if folder.parent.name == "snapshots" else None


def weight_files(folder: Path) -> list[Path]:
    """Return the files that `transformers` would load the weights from.

    A save over an earlier one can leave that one's index or its single file behind. The single
    file wins, unless config.json names another.
    """
    named = read_json(folder / "config.json").get("transformers_weights")
    if isinstance(named, str):
        return _shards(folder / named) if named.endswith(".json") else [folder / named]
    whole = folder / _WHOLE
    if whole.exists():
        return [whole]
    if (folder / INDEX).exists() or any(folder.glob("model-*.safetensors")):
        return _shards(folder / INDEX)
    if any(folder.glob("pytorch_model*.bin*")):
        raise StartupError(
            f"model: the weights in {folder} are pickled, as pytorch_model.bin; load them with "
            "transformers and save them again, which writes safetensors"
        )
    raise StartupError(
        f"model: {whole} is missing; download it, or convert the weights to safetensors"
    )


def _shards(index: Path) -> list[Path]:
    shards = read_json(index).get("weight_map")
    if not shards:
        raise _fault(index, "lists no weights" if index.exists() else "is missing")
    if not (isinstance(shards, dict) and all(isinstance(n, str) for n in shards.values())):
        raise _fault(index, "does not map weights to files")
    return [index.parent / name for name in sorted(set(shards.values()))]


def warn_of_two_saves(folder: Path) -> None:
    """Warn if the single file of weights that is loaded has shards of another save beside it."""
    has_shards = any(folder.glob("model-*-of-*.safetensors"))
    if has_shards and weight_files(folder) == [folder / _WHOLE]:
        logging.getLogger("foveal").warning(
            "%s has both %s and shards. As in transformers, the shards are not loaded. If they "
            "are the later save, delete the single file.",
            folder,
            _WHOLE,
        )


def weight_names(path: Path) -> list[str]:
    _start(path, len(_LFS_POINTER))
    try:
        with safe_open(path, "pt") as file:
            return list(file.keys())
    except SafetensorError as error:
        what = f"is cut short or damaged, at {path.stat().st_size:,} bytes"
        raise _fault(path, what) from error
