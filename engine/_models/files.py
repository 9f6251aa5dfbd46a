"""Reads the files in a model's folder at start-up.

An error names the file, and says how to get a good one.
"""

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
_SINGLE_FILE = "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"
# These files say what the weights compute, and how pixels are normalised for them.
MODEL_CONFIGS = (
    "config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
)
# `transformers` reads these. Any other JSON, such as a trainer's state, cannot make a load fail.
_CONFIGS = (
    *MODEL_CONFIGS,
    "chat_template.json",
    "tokenizer_config.json",
    "tokenizer.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
)


def _file_error(
    path: Path, problem: str, remedy: str = "download or copy it again"
) -> StartupError:
    """Return the error for a bad file."""
    hub_name = _hub_name(path.parent)
    if hub_name:  # A plain download would trust the cache.
        remedy = f"run `hf download {hub_name} {path.name} --force-download`"
    return StartupError(f"model: {path} {problem}; {remedy}")


def _read_bytes(path: Path, size: int = -1) -> bytes:
    """Return the file's first `size` bytes, or by default all. Refuse a Git LFS pointer."""
    try:
        with path.open("rb") as file:
            data = file.read(size)
    except FileNotFoundError:
        raise _file_error(path, "is missing") from None
    except OSError as error:
        message = f"model: {path} cannot be read ({error.strerror}); check it and its permissions"
        raise StartupError(message) from None
    if data.startswith(_LFS_POINTER):
        raise _file_error(path, "is only a Git LFS pointer", "run `git lfs pull` in its folder")
    return data


def read_json(path: Path) -> dict[str, Any]:
    """Return the file's JSON object, or an empty one if there is no such file."""
    return _parse_json(path, dict, "object")


def read_json_list(path: Path) -> list[Any]:
    """Return the file's JSON array, or an empty one if there is no such file."""
    return _parse_json(path, list, "array")


def _parse_json(path: Path, expected_type: type[T], json_type: str) -> T:
    if not path.exists():
        return expected_type()
    data = _read_bytes(path)
    remedy = "correct it, or download it again"
    try:
        content = json.loads(data)
    except ValueError as error:
        raise _file_error(path, f"is not valid JSON ({error})", remedy) from None
    if not isinstance(content, expected_type):
        raise _file_error(path, f"is not a JSON {json_type}", remedy)
    return content


@contextmanager
def naming_bad_json(folder: Path) -> Iterator[None]:
    """Name the bad file if a call into `transformers` fails, as its errors seldom do."""
    try:
        yield
    except StartupError:
        raise
    except Exception as error:
        for name in _CONFIGS:
            path = folder / name
            if not path.exists():
                continue
            read_json(path)  # This raises for a file that is not valid.
            if _read_bytes(path, 3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE)):
                raise _file_error(path, "has a byte order mark", "save it as plain UTF-8") from None
        for stem in ("preprocessor_config", "tokenizer"):
            path = folder / f"{stem}.json"
            if stem in str(error) and not path.exists():
                raise _file_error(path, "is missing") from error
        raise


def name_in_cache(cache_folder: Path) -> str | None:
    """Return the name of the model that a folder of the hub's cache holds."""
    repo_type, *name_parts = cache_folder.name.split("--")
    return "/".join(name_parts) if repo_type == "models" else None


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
    single_file = folder / _SINGLE_FILE
    if single_file.exists():
        return [single_file]
    if (folder / INDEX).exists() or any(folder.glob("model-*.safetensors")):
        return _shards(folder / INDEX)
    if any(folder.glob("pytorch_model*.bin*")):
        raise StartupError(
            f"model: the weights in {folder} are pickled, as pytorch_model.bin; load them with "
            "transformers and save them again, which writes safetensors"
        )
    raise StartupError(
        f"model: {single_file} is missing; download it, or convert the weights to safetensors"
    )


def _shards(index: Path) -> list[Path]:
    """Return the files that an index of weights lists."""
    weight_map = read_json(index).get("weight_map")
    if not weight_map:
        raise _file_error(index, "lists no weights" if index.exists() else "is missing")
    is_dict = isinstance(weight_map, dict)
    if not (is_dict and all(isinstance(name, str) for name in weight_map.values())):
        raise _file_error(index, "does not map weights to files")
    return [index.parent / name for name in sorted(set(weight_map.values()))]


def warn_of_two_saves(folder: Path) -> None:
    """Warn if the single file of weights that is loaded has shards of another save beside it."""
    has_shards = any(folder.glob("model-*-of-*.safetensors"))
    if has_shards and weight_files(folder) == [folder / _SINGLE_FILE]:
        logging.getLogger("foveal").warning(
            "%s has both %s and shards. As in transformers, the shards are not loaded. If they "
            "are the later save, delete the single file.",
            folder,
            _SINGLE_FILE,
        )


def open_weights(path: Path) -> Any:
    """Open a safetensors file, whose tensors are then mapped if possible, and otherwise read.

    torch maps a file copy-on-write, which Linux refuses if the file is larger than the memory.
    """
    try:
        return safe_open(path, "pt")
    except RuntimeError:
        return safe_open(path, "pt", backend="pread")


def weight_names(path: Path) -> list[str]:
    """Return the names of the weights in a safetensors file, or refuse a damaged one."""
    _read_bytes(path, len(_LFS_POINTER))
    try:
        with open_weights(path) as file:
            return list(file.keys())
    except SafetensorError as error:
        problem = f"is cut short or damaged, at {path.stat().st_size:,} bytes"
        raise _file_error(path, problem) from error
