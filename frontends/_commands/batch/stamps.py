"""Identifies a model by the contents of its files, without loading it.

Names and paths are not enough: a checkpoint may be replaced in place, or moved unchanged. The files
are hashed in a worker thread.
"""

from contextlib import suppress
from pathlib import Path
from typing import Self

import msgspec
from blake3 import blake3
from huggingface_hub import try_to_load_from_cache

from engine import Settings, weight_files
from media import content_hash

# Results files hold hashes of these files, so a change here would keep them from resuming.
_MODEL_FILES = ("config.json", "tokenizer.json", "vision-lora/adapter_model.safetensors")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors")
_HASH_DIGITS = 16


class Stamp(msgspec.Struct, frozen=True):
    """Holds the hash of a checkpoint, and that of the adapter on top of it, if any."""

    checkpoint: str
    adapter: str | None = None

    def request_id(self, line_hash: str) -> str:
        """Return a `request_id` that holds the stamp, as OpenAI's format has no field for it."""
        hashes = [line_hash, self.checkpoint]
        if self.adapter:
            hashes.append(self.adapter)
        return "-".join(hashes)

    @classmethod
    def from_request_id(cls, request_id: str) -> Self | None:
        """Return the stamp in a `request_id`, or None if an earlier release recorded none."""
        match request_id.split("-"):
            case [_, checkpoint]:
                return cls(checkpoint)
            case [_, checkpoint, adapter]:
                return cls(checkpoint, adapter)
        return None


class Stamps(msgspec.Struct, frozen=True):
    """Holds the stamps of an engine's models. `by_name` has each name that a request may use."""

    base: Stamp
    by_name: dict[str, Stamp]

    def for_model(self, name: object) -> Stamp:
        """Return the stamp for a request's `model` field, which may hold anything."""
        if isinstance(name, str):
            return self.by_name.get(name, self.base)
        return self.base

    def agree_with(self, name: str, stamp: Stamp) -> bool:
        """Return whether an earlier answer, given under that name, may stand beside new ones."""
        if name in self.by_name:
            return stamp == self.by_name[name]
        return stamp.checkpoint == self.base.checkpoint


class ModelFiles:
    """Hashes the files that the settings name. A file is read again only if it has changed."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._hashes: dict[tuple[Path, int, int], str] = {}  # The key is a path, size and mtime.

    def read_stamps_if_present(self) -> Stamps | None:
        """Return the stamps, or None if a file is missing or damaged.

        The engine then downloads the file, or says what is wrong with it.
        """
        with suppress(OSError, ValueError):
            return self.read_stamps()
        return None

    def read_stamps(self) -> Stamps:
        """Return the stamps, or raise `OSError` or `ValueError` for a missing or damaged file."""
        settings = self._settings
        folder = self._find_folder(settings.model, settings.revision, "config.json")
        other_files = [folder / name for name in _MODEL_FILES if (folder / name).exists()]
        checkpoint_files = [*weight_files(folder), *other_files]
        base = Stamp(self._hash_all(checkpoint_files, settings.quantization))
        by_name = dict.fromkeys(settings.served_model_names, base)
        for name, path_or_name in settings.lora_modules.items():
            folder = self._find_folder(path_or_name, None, "adapter_config.json")
            adapter = self._hash_all([folder / file_name for file_name in _ADAPTER_FILES])
            by_name[name] = Stamp(base.checkpoint, adapter)
        return Stamps(base, by_name)

    def _find_folder(self, path_or_name: str, revision: str | None, config_name: str) -> Path:
        """Return the folder at that path, or the snapshot of that name in the hub's cache."""
        folder = Path(path_or_name).expanduser()
        if folder.is_dir():
            return folder
        cache = None
        if self._settings.download_dir:
            cache = Path(self._settings.download_dir).expanduser()
        config_path = try_to_load_from_cache(
            path_or_name, config_name, cache_dir=cache, revision=revision
        )
        if not isinstance(config_path, str):
            raise FileNotFoundError(f"{path_or_name} is not in the hub's cache")
        return Path(config_path).parent

    def _hash_all(self, paths: list[Path], quantization: str | None = None) -> str:
        file_hashes = [self._hash_file(path) for path in paths]
        return content_hash([quantization, *file_hashes])[:_HASH_DIGITS]

    def _hash_file(self, path: Path) -> str:
        status = path.stat()
        key = (path, status.st_size, status.st_mtime_ns)
        if key not in self._hashes:
            self._hashes[key] = blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest()
        return self._hashes[key]
