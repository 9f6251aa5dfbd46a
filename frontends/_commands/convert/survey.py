"""Decides which files need converting, and counts their pages. It runs on the event loop."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
from tqdm import tqdm

import media
from engine import Settings, page_numbers
from frontends._commands.convert.draft import Draft
from frontends._commands.convert.inspector import PageInspector
from frontends._commands.convert.options import ConvertOptions
from frontends._commands.convert.output import stamp
from frontends._commands.convert.summary import ConversionSummary, print_note

# These settings change what is read from a page. Drafts hold a hash of their values, in this order.
_HASHED_SETTINGS = ("model", "revision", "quantization", "chat_template", "mm_processor_kwargs")


class File(NamedTuple):
    """Describes a file that is to be converted."""

    source: Path
    target: Path
    draft_key: str
    origin: stamp.Origin
    replaces: str | None  # This is the hash of an outdated file at `target`.
    num_bytes: int
    page_numbers: list[int]
    num_resumed_pages: int  # An earlier run has finished these.


class Survey:
    """Reads sources, and compares them with what earlier runs have written."""

    def __init__(
        self,
        settings: Settings,
        options: ConvertOptions,
        loader: media.Loader,
        inspector: PageInspector,
        pool: media.Pool,
    ) -> None:
        self._hashed_settings = msgspec.json.encode(
            [getattr(settings, name) for name in _HASHED_SETTINGS]
        )
        self._options = options
        self._loader = loader
        self._inspector = inspector
        self._pool = pool

    async def files_to_convert(
        self, sources: Mapping[Path, Path], summary: ConversionSummary
    ) -> list[File]:
        """Return the files that can be converted and should be. `summary` is told of the others."""
        files = []
        bar = tqdm(sources.items(), "Counting", unit="file", disable=None, delay=1, leave=False)
        for target, source in bar:
            try:
                replaces = None
                if os.path.lexists(target) and not self._options.force:
                    replaces = await self._outdated_hash(source, target, summary)
                    if replaces is None:
                        continue
                files.append(await self._inspect(source, target, replaces))
            except (media.MediaError, OSError) as error:
                summary.report_failure(source, error, "file")
        return files

    async def read_source(self, source: Path) -> tuple[bytes, str]:
        """Return the file's bytes, and a hash of them and of all else that affects its pages."""
        data = await self._loader.read(source)
        hashed = (data, self._hashed_settings, self._options.prompt)
        return data, await self._pool.run(media.content_hash, hashed)

    async def _outdated_hash(
        self, source: Path, target: Path, summary: ConversionSummary
    ) -> str | None:
        """Return the hash of an existing target that may be replaced, or None if it stays."""
        existing = await self._pool.run(stamp.read_existing, target)
        if existing.origin is None:
            if source.stat().st_mtime > target.stat().st_mtime:
                print_note(f"{source}: it is newer than {target}, which is kept")
        else:
            data = await self._loader.read(source)
            origin = await self._pool.run(stamp.origin_of, data, self._options.pages)
            has_changed = existing.origin.source != origin.source
            lacks_pages = existing.origin.pages not in (stamp.ALL_PAGES, origin.pages)
            if has_changed or lacks_pages:
                if not existing.is_edited:
                    return existing.content_hash
                cause = "it has changed" if has_changed else "other pages of it were converted"
                raise OSError(f"{cause}, but {target} was edited and is kept; --force replaces it")
        for failure in existing.failures:
            summary.report_failure(source, f"{failure} (in an earlier run)", "page")
        summary.num_existing_files += 1
        return None

    async def _inspect(self, source: Path, target: Path, replaces: str | None) -> File:
        data, draft_key = await self.read_source(source)
        document = await self._inspector.open(data)
        numbers = page_numbers(self._options.pages, document.num_pages)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() or not os.access(target.parent, os.W_OK):
            raise OSError(f"cannot write {target}; choose another --output")
        draft = Draft(target, draft_key, is_checking=not self._options.no_check)
        draft.load()
        return File(
            source=source,
            target=target,
            draft_key=draft_key,
            origin=await self._pool.run(stamp.origin_of, data, self._options.pages),
            replaces=replaces,
            num_bytes=len(data),
            page_numbers=numbers,
            num_resumed_pages=len(draft.pages.keys() & numbers),
        )
