"""Identifies a model by the contents of its files, without loading it.

Names and paths are not enough: a checkpoint may be replaced in place, or moved unchanged.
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
_DIGITS = 16


class Stamp(msgspec.Struct, frozen=True):
    """The hash of a checkpoint, and that of the adapter on top of it, if any."""

    checkpoint: str
    adapter: str | None = None

    def request_id(self, line_hash: str) -> str:
        """Return a `request_id` that holds the stamp, as OpenAI's format has no field for it."""
        return "-".join(filter(None, [line_hash, self.checkpoint, self.adapter]))

    @classmethod
    def from_request_id(cls, request_id: str) -> Self | None:
        """Return None for a result of an earlier release, which recorded no stamp."""
        hashes = request_id.split("-")[1:]
        if len(hashes) not in (1, 2):
            return None
        return cls(*hashes)


class Stamps(msgspec.Struct, frozen=True):
    """The stamps of an engine's models. `by_name` has each name that a request may use."""

    base: Stamp
    by_name: dict[str, Stamp]

    def of(self, name: object) -> Stamp:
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
        self._hashes: dict[tuple[Path, int, int], str] = {}

    def stamps_at_hand(self) -> Stamps | None:
        """Return None if a file is not on the disk. The engine then downloads it, or says why."""
        with suppress(OSError, ValueError):
            return self.read_stamps()
        return None

    def read_stamps(self) -> Stamps:
        """Return the stamps, or raise `OSError` or `ValueError` for a missing or damaged file."""
        settings = self._settings
        folder = self._find(settings.model, settings.revision, "config.json")
        others = [folder / name for name in _MODEL_FILES if (folder / name).exists()]
        base = Stamp(self._hash_all([*weight_files(folder), *others], settings.quantization))
        by_name = dict.fromkeys(settings.served_model_names, base)
        for name, place in settings.lora_modules.items():
            folder = self._find(place, None, "adapter_config.json")
            adapter = self._hash_all([folder / each for each in _ADAPTER_FILES])
            by_name[name] = Stamp(base.checkpoint, adapter)
        return Stamps(base, by_name)

    def _find(self, place: str, revision: str | None, config: str) -> Path:
        """Return the folder `place`, or the snapshot of that name in the hub's cache."""
        folder = Path(place).expanduser()
        if folder.is_dir():
            return folder
        cache = None
        if self._settings.download_dir:
            cache = Path(self._settings.download_dir).expanduser()
        found = try_to_load_from_cache(place, config, cache, revision)
        if not isinstance(found, str):
            raise FileNotFoundError(f"{place} is not in the hub's cache")
        return Path(found).parent

    def _hash_all(self, paths: list[Path], quantization: str | None = None) -> str:
        return content_hash([quantization, *map(self._hash_file, paths)])[:_DIGITS]

    def _hash_file(self, path: Path) -> str:
        status = path.stat()
        key = (path, status.st_size, status.st_mtime_ns)
        if key not in self._hashes:
            self._hashes[key] = blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest()
        return self._hashes[key]
