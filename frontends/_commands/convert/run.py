"""Keeps the engine full with the unfinished pages of all files. It runs on the event loop."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from types import MappingProxyType
from typing import Any

import anyio
import anyio.to_thread
import msgspec
from anyio.abc import TaskStatus
from tqdm import tqdm

import media
from engine import Engine, SamplingParams, Settings
from frontends._commands.convert.draft import ConvertedPage, MarkdownDraft, marked_failures
from frontends._commands.convert.files import sources_by_target
from frontends._commands.convert.inspector import PageInspector
from frontends._commands.convert.reader import PageReader
from frontends._commands.convert.summary import ConversionSummary, print_note

# No page comes twice, so caches would only grow. Blank tiles and letterheads do come again.
DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {
        "model": "ibm-granite/granite-docling-258M",
        "enable_prefix_caching": False,
        "mm_processor_cache_gb": 0,
        "encoder_cache_bytes": 32 << 20,
    }
)
# On a CPU the vision tower takes one page at a time, so more than this would only wait in memory.
_MAX_CONCURRENT_CPU_PAGES = 16
# These settings change what is read from a page. Drafts hold a hash of their values, in this order.
_HASHED_SETTINGS = ("model", "revision", "quantization", "chat_template", "mm_processor_kwargs")


class ConvertOptions(msgspec.Struct, frozen=True):
    """Holds the arguments of `foveal convert` that are not settings of the engine."""

    output: Path | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    force: bool = False
    flags: frozenset[str] = frozenset()  # These are the command's flags, for errors to name.


class _File(msgspec.Struct, frozen=True):
    """Describes a file that is to be converted."""

    source: Path
    target: Path
    source_hash: str
    num_bytes: int
    num_pages: int
    num_resumed_pages: int  # An earlier run has finished these.


async def convert(engine: Engine, paths: Sequence[Path], options: ConvertOptions) -> int:
    """Convert these files and folders, and return the exit code.

    The model is loaded only if there is a page to read.
    """
    # This checks `max_tokens` now, as a long download may follow.
    SamplingParams(max_tokens=options.max_tokens)
    summary = ConversionSummary(options.flags)
    async with media.Pool("foveal-convert", 4) as pool:
        with closing(_Conversion(engine.settings, options, pool, summary)) as conversion:
            sources = sources_by_target(
                paths, options.output, print_note, summary.report_unreadable_folder
            )
            files = await conversion.survey(sources)
            if any(file.num_resumed_pages < file.num_pages for file in files):
                async with engine:
                    reader = await PageReader.create(engine, options.prompt, options.max_tokens)
                    await conversion.convert_files(files, reader)
            else:
                await conversion.convert_files(files, reader=None)
    conversion.discard_finished_drafts()
    summary.print_totals()
    return summary.exit_code


class _Conversion:
    """Is one run of the command, which first surveys all files and then converts them."""

    def __init__(
        self,
        settings: Settings,
        options: ConvertOptions,
        pool: media.Pool,
        summary: ConversionSummary,
    ) -> None:
        self._settings = settings
        self._options = options
        self._pool = pool
        self._summary = summary
        policy_fields = {name: getattr(settings, name) for name in media.Policy.__struct_fields__}
        policy = media.Policy(**policy_fields)
        self._loader = media.Loader(policy, pool, pool)
        self._inspector = PageInspector(policy, settings.media_memory_bytes, pool)
        # This bounds the source files that are in memory at once. The largest allowed one fits.
        max_open_bytes = max(settings.max_media_bytes, settings.media_memory_bytes // 4)
        self._open_files_budget = media.ByteBudget(max_open_bytes)
        self._finished_drafts: list[MarkdownDraft] = []

    def close(self) -> None:
        self._inspector.close()

    async def survey(self, sources: Mapping[Path, Path]) -> list[_File]:
        """Return the files that can be converted and should be, with their pages counted."""
        files = []
        bar = tqdm(sources.items(), "Counting", unit="file", disable=None, delay=1, leave=False)
        for target, source in bar:
            try:
                if self._options.force or not os.path.lexists(target):
                    files.append(await self._inspect(source, target))
                else:
                    self._report_existing(source, target)
            except (media.MediaError, OSError) as error:
                self._summary.report_failure(source, error, "file")
        return files

    async def convert_files(self, files: Sequence[_File], reader: PageReader | None) -> None:
        """Read the files' missing pages, and write their Markdown.

        `reader` may be None only if no page is missing.
        """
        slots = anyio.Semaphore(self._max_concurrent_pages(reader))
        bar = tqdm(
            total=sum(file.num_pages for file in files),
            initial=sum(file.num_resumed_pages for file in files),
            unit="page",
            disable=None if files else True,  # None shows the bar only on a terminal.
        )
        try:
            with bar:
                async with anyio.create_task_group() as tasks:
                    for file in files:
                        await tasks.start(self._convert_file, file, reader, slots, bar.update)
        except ExceptionGroup as group:
            raise _first_error(group) from None

    def discard_finished_drafts(self) -> None:
        """Delete the drafts that had to stay until the end of the run."""
        for draft in self._finished_drafts:
            draft.discard()

    def _report_existing(self, source: Path, target: Path) -> None:
        for failure in marked_failures(target):
            self._summary.report_failure(source, f"{failure} (in an earlier run)", "page")
        self._summary.num_existing_files += 1

    async def _inspect(self, source: Path, target: Path) -> _File:
        data, source_hash = await self._read_source(source)
        num_pages = await self._inspector.count_pages(data)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() or not os.access(target.parent, os.W_OK):
            raise OSError(f"cannot write {target}; choose another --output")
        draft = MarkdownDraft(target, source_hash)
        draft.load()
        return _File(
            source=source,
            target=target,
            source_hash=source_hash,
            num_bytes=len(data),
            num_pages=num_pages,
            num_resumed_pages=len(draft.pages),
        )

    async def _read_source(self, source: Path) -> tuple[bytes, str]:
        """Return the file's bytes, and a hash of them and of all else that affects its pages."""
        data = await self._loader.read(source)
        settings = msgspec.json.encode([getattr(self._settings, name) for name in _HASHED_SETTINGS])
        hashed = (data, settings, self._options.prompt)
        source_hash = await self._pool.run(media.content_hash, hashed)
        return data, source_hash

    def _max_concurrent_pages(self, reader: PageReader | None) -> int:
        max_pages = min(self._settings.max_num_seqs, self._settings.max_requests)
        info = reader.engine.info if reader else None
        if info is not None and info.device == "cpu":
            return min(max_pages, _MAX_CONCURRENT_CPU_PAGES)
        return max_pages

    async def _convert_file(
        self,
        file: _File,
        reader: PageReader | None,
        slots: anyio.Semaphore,
        advance_progress: Callable[[], object],
        task_status: TaskStatus[None],
    ) -> None:
        """Convert one file. The task counts as started once its last page has a slot.

        So the next file's pages fill the engine while this one's last pages are still being read.
        """

        async def add_page(reader: PageReader, number: int) -> None:
            page = await self._read_page(reader, data, number)
            slots.release()
            draft.add(page)
            if page.failure:
                reason = f"page {number} failed: {page.failure}"
                self._summary.report_failure(file.source, reason, "page")
            advance_progress()

        with ExitStack() as stack:
            try:
                data, draft = await self._open(file, stack)
            except (media.MediaError, OSError) as error:
                self._summary.report_failure(file.source, error, "file")
                task_status.started()
                return
            all_numbers = range(1, file.num_pages + 1)
            missing_numbers = [number for number in all_numbers if number not in draft.pages]
            async with anyio.create_task_group() as tasks:
                for number in missing_numbers:
                    assert reader is not None
                    await slots.acquire()
                    tasks.start_soon(add_page, reader, number)
                task_status.started()
            await self._publish(file, draft)

    async def _open(self, file: _File, stack: ExitStack) -> tuple[bytes, MarkdownDraft]:
        """Return the file's bytes and its locked draft, which `stack` releases.

        Raise `OSError` if either is no longer what the survey found.
        """
        reservation = await self._open_files_budget.reserve(file.num_bytes)
        stack.callback(reservation.release)
        data, source_hash = await self._read_source(file.source)
        if source_hash != file.source_hash:
            raise OSError("it has changed since the run began")
        draft = stack.enter_context(MarkdownDraft(file.target, source_hash))
        if len(draft.pages) < file.num_resumed_pages:
            raise OSError(f"another run has written {file.target}")
        return data, draft

    async def _read_page(self, reader: PageReader, data: bytes, number: int) -> ConvertedPage:
        try:
            if await self._inspector.is_blank(data, number):
                return ConvertedPage(number, "<!-- blank -->")
        except media.MediaError as error:
            return ConvertedPage(number, "", failure=str(error))
        text_layer = await self._inspector.text_layer(data, number)
        return await reader.read(data, number, text_layer)

    async def _publish(self, file: _File, draft: MarkdownDraft) -> None:
        """Write the file's Markdown and print its path. Drop the draft unless it is needed."""
        try:
            await anyio.to_thread.run_sync(draft.publish, self._options.force)
        except OSError as error:
            self._summary.report_failure(file.source, error, "file")
            return
        num_converted = len([page for page in draft.pages.values() if not page.failure])
        self._summary.num_written_files += 1
        self._summary.num_converted_pages += num_converted
        self._summary.num_resumed_pages += file.num_resumed_pages
        tqdm.write(os.fsencode(file.target).decode(errors="replace"))

        if 0 < num_converted < file.num_pages:
            return  # The draft stays, so that --force reads only the pages that failed.
        draft.pages.clear()
        if self._options.force:
            # After a kill, only its draft would tell the next forced run that this file is done.
            self._finished_drafts.append(draft)
        else:
            draft.discard()


def _first_error(error: BaseException) -> BaseException:
    """Return the first exception within any nesting of exception groups."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error
