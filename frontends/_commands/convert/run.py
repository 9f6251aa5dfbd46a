"""Keeps the model busy with the unfinished pages of all files. It runs on the event loop."""

from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, closing, suppress
from pathlib import Path

import anyio
import msgspec
from anyio.abc import TaskStatus
from tqdm import tqdm

import media
from engine import Engine, SamplingParams, Settings, page_numbers, usable_cores
from frontends._commands.convert.draft import Draft
from frontends._commands.convert.files import sources_by_target
from frontends._commands.convert.inspector import Document, PageInspector
from frontends._commands.convert.model import served
from frontends._commands.convert.model.local import LocalModel
from frontends._commands.convert.model.protocol import Model
from frontends._commands.convert.model.reader import PageReader
from frontends._commands.convert.options import ConvertOptions
from frontends._commands.convert.output.publisher import Destination, Publisher, printable
from frontends._commands.convert.pipeline import PageConverter
from frontends._commands.convert.summary import ConversionSummary, print_note
from frontends._commands.convert.survey import File, Survey

_MIN_POOL_THREADS = 4
_WAITING_PAGE_BYTES = 8 << 20  # A page that waits for the model holds up to this much.


async def convert(engine: Engine, paths: Sequence[Path], options: ConvertOptions) -> int:
    """Convert these files and folders, and return the exit code.

    The engine is started only if there is a page to read, and no server to send it to.
    """
    # These check the flags now, as a long download may follow.
    SamplingParams(max_tokens=options.max_tokens)
    with suppress(media.MediaError):
        page_numbers(options.pages, num_pages=1)

    summary = ConversionSummary(
        options.flags, "Markdown" if options.format == "markdown" else "JSON"
    )
    sources = sources_by_target(
        paths, options.output, options.suffix, print_note, summary.report_unreadable_folder
    )
    settings = engine.settings
    num_cores = settings.threads or usable_cores()
    async with AsyncExitStack() as stack:
        model: Model | None = None
        if options.server:
            model = served_model = await stack.enter_async_context(
                served.connect(options.server, settings)
            )
            settings = msgspec.structs.replace(settings, model=served_model.name)
        pool = await stack.enter_async_context(
            media.Pool("foveal-convert", max(_MIN_POOL_THREADS, num_cores))
        )
        conversion = stack.enter_context(
            closing(_Conversion(settings, options, pool, num_cores, summary))
        )
        files = await conversion.survey.files_to_convert(sources, summary)

        reader = None
        if any(file.num_resumed_pages < len(file.page_numbers) for file in files):
            model = model or LocalModel(await stack.enter_async_context(engine))
            reader = await PageReader.create(model, options.prompt, options.max_tokens)
        await conversion.convert_files(files, reader)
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
        num_cores: int,
        summary: ConversionSummary,
    ) -> None:
        self._options = options
        self._pool = pool
        self._summary = summary
        policy_fields = {name: getattr(settings, name) for name in media.Policy.__struct_fields__}
        policy = media.Policy(**policy_fields)
        self._inspector = PageInspector(policy, settings.media_memory_bytes, pool, num_cores)
        self._publisher = Publisher(options, self._inspector, pool)
        self.survey = Survey(
            settings, options, media.Loader(policy, pool, pool), self._inspector, pool
        )
        self._max_waiting_pages = max(1, settings.media_memory_bytes // _WAITING_PAGE_BYTES)
        # This bounds the source files that are in memory at once. The largest allowed one fits.
        max_open_bytes = max(settings.max_media_bytes, settings.media_memory_bytes // 4)
        self._open_files_budget = media.ByteBudget(max_open_bytes)
        self._finished_drafts: list[Draft] = []

    def close(self) -> None:
        self._inspector.close()

    async def convert_files(self, files: Sequence[File], reader: PageReader | None) -> None:
        """Read the files' missing pages, and write them.

        `reader` may be None only if no page is missing.
        """
        converter = None
        slots = anyio.Semaphore(1)
        if reader is not None:
            converter = PageConverter(
                self._inspector, reader, self._pool, not self._options.no_check
            )
            slots = anyio.Semaphore(min(reader.model.max_concurrent_pages, self._max_waiting_pages))
        bar = tqdm(
            total=sum(len(file.page_numbers) for file in files),
            initial=sum(file.num_resumed_pages for file in files),
            unit="page",
            disable=None if files else True,  # None shows the bar only on a terminal.
        )
        try:
            with bar:
                async with anyio.create_task_group() as tasks:
                    for file in files:
                        await tasks.start(self._convert_file, file, converter, slots, bar.update)
        except ExceptionGroup as group:
            raise _first_error(group) from None

    def discard_finished_drafts(self) -> None:
        """Delete the drafts that had to stay until the end of the run."""
        for draft in self._finished_drafts:
            draft.discard()

    async def _convert_file(
        self,
        file: File,
        converter: PageConverter | None,
        slots: anyio.Semaphore,
        advance_progress: Callable[[], object],
        task_status: TaskStatus[None],
    ) -> None:
        """Convert one file. The task counts as started once its last page has a slot.

        So the next file's pages fill the engine while this one's last pages are still being read.
        """

        async def add_page(converter: PageConverter, number: int) -> None:
            page = await converter.convert(document, number, draft.markdown_by_page.get(number))
            slots.release()
            draft.add(page)
            if page.failure:
                reason = f"page {number} failed: {page.failure}"
                self._summary.report_failure(file.source, reason, "page")
            advance_progress()

        with ExitStack() as stack:
            try:
                document, draft = await self._open(file, stack)
            except (media.MediaError, OSError) as error:
                self._summary.report_failure(file.source, error, "file")
                task_status.started()
                return
            missing_numbers = [number for number in file.page_numbers if number not in draft.pages]
            async with anyio.create_task_group() as tasks:
                for number in missing_numbers:
                    assert converter is not None
                    await slots.acquire()
                    tasks.start_soon(add_page, converter, number)
                task_status.started()
            await self._publish(file, document, draft)

    async def _open(self, file: File, stack: ExitStack) -> tuple[Document, Draft]:
        """Return the file's contents and its locked draft, which `stack` releases.

        Raise `OSError` if either is no longer what the survey found.
        """
        reservation = await self._open_files_budget.reserve(file.num_bytes)
        stack.callback(reservation.release)
        data, draft_key = await self.survey.read_source(file.source)
        if draft_key != file.draft_key:
            raise OSError("it has changed since the run began")
        document = await self._inspector.open(data)
        draft = stack.enter_context(Draft(file.target, draft_key, not self._options.no_check))
        if len(draft.pages.keys() & file.page_numbers) < file.num_resumed_pages:
            raise OSError(f"another run has written {file.target}")
        return document, draft

    async def _publish(self, file: File, document: Document, draft: Draft) -> None:
        """Write the file and print its path. Drop the draft unless it is needed."""
        pages = [draft.pages[number] for number in file.page_numbers]
        destination = Destination(
            file.source, file.target, draft.temporary_path, file.origin, file.replaces
        )
        try:
            await self._publisher.publish(destination, document, pages)
        except (media.MediaError, OSError) as error:
            self._summary.report_failure(file.source, error, "file")
            return
        num_converted = len([page for page in pages if not page.failure])
        self._summary.num_written_files += 1
        self._summary.num_converted_pages += num_converted
        self._summary.num_resumed_pages += file.num_resumed_pages
        tqdm.write(printable(file.target))

        has_other_pages = bool(
            (draft.pages.keys() | draft.markdown_by_page) - set(file.page_numbers)
        )
        if 0 < num_converted < len(pages) or has_other_pages:
            return  # The draft stays, so that a later run reads only the pages that are missing.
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
