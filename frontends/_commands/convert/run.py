"""Keeps the engine full with the unfinished pages of all files."""

import os
import sys
from collections import Counter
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
from frontends._commands.convert.draft import Draft, Page, marked_failures
from frontends._commands.convert.files import sources_by_target
from frontends._commands.convert.inspector import Inspector
from frontends._commands.convert.reader import Reader
from frontends._commands.flags.advice import advice

# No page comes twice, so caches would only grow. Blank tiles and letterheads do come again.
DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {
        "model": "ibm-granite/granite-docling-258M",
        "enable_prefix_caching": False,
        "mm_processor_cache_gb": 0,
        "encoder_cache_bytes": 32 << 20,
    }
)
SOME_FAILED = 3  # the exit code
_FAILING = ("pages", "files", "folders")
_CPU_PAGES = 16  # at once. The tower takes one at a time, so more would only wait, in memory
_AFFECT_PAGES = ("model", "revision", "quantization", "chat_template", "mm_processor_kwargs")


class Options(msgspec.Struct, frozen=True):
    output: Path | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    force: bool = False
    flags: frozenset[str] = frozenset()  # that the command has, for errors to name


class _File(msgspec.Struct, frozen=True):
    source: Path
    target: Path
    key: str
    size: int
    pages: int
    earlier: int  # pages that an earlier run finished


async def convert(engine: Engine, given: Sequence[Path], options: Options) -> int:
    """Returns the exit code. The model is loaded only if there is a page to read."""
    SamplingParams(max_tokens=options.max_tokens)  # checked now, as a long download may follow
    async with media.Pool("foveal-convert", 4) as pool:
        with closing(_Run(engine.settings, options, pool)) as run:
            sources = sources_by_target(given, options.output, _say, run.unreadable)
            files = await run.survey(sources)
            if any(file.earlier < file.pages for file in files):
                async with engine:
                    reader = await Reader.of(engine, options.prompt, options.max_tokens)
                    await run.convert(files, reader)
            else:
                await run.convert(files, None)
    return run.finish()


def _say(line: str) -> None:
    tqdm.write(line, sys.stderr)


class _Run:
    def __init__(self, settings: Settings, options: Options, pool: media.Pool) -> None:
        self._settings, self._options, self._pool = settings, options, pool
        names = media.Policy.__struct_fields__
        policy = media.Policy(**{name: getattr(settings, name) for name in names})
        self._loader = media.Loader(policy, pool, pool)
        self._inspector = Inspector(policy, settings.media_memory_bytes, pool)
        self._bytes = media.ByteBudget(
            max(settings.max_media_bytes, settings.media_memory_bytes // 4)
        )
        self._counts: Counter[str] = Counter()
        self._spent: list[Draft] = []

    def close(self) -> None:
        self._inspector.close()

    def unreadable(self, error: OSError) -> None:
        self._fail(Path(error.filename), f"cannot read the folder: {error.strerror}", "folders")

    async def survey(self, sources: Mapping[Path, Path]) -> list[_File]:
        """The files that can be converted and should be, with their pages counted."""
        files = []
        bar = tqdm(sources.items(), "Counting", unit="file", disable=None, delay=1, leave=False)
        for target, source in bar:
            try:
                if self._options.force or not os.path.lexists(target):
                    files.append(await self._inspect(source, target))
                    continue
                for failure in marked_failures(target):
                    self._fail(source, f"{failure} (in an earlier run)", "pages")
                self._counts["existing"] += 1
            except (media.MediaError, OSError) as error:
                self._fail(source, error)
        return files

    async def _inspect(self, source: Path, target: Path) -> _File:
        data, key = await self._read(source)
        pages = await self._inspector.count(data)
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir() or not os.access(target.parent, os.W_OK):
            raise OSError(f"cannot write {target}; choose another --output")
        return _File(source, target, key, len(data), pages, len(Draft(target, key).load().pages))

    async def _read(self, source: Path) -> tuple[bytes, str]:
        data = await self._loader.read(source)
        how = msgspec.json.encode([getattr(self._settings, name) for name in _AFFECT_PAGES])
        return data, await self._pool.run(media.content_hash, (data, how, self._options.prompt))

    async def convert(self, files: Sequence[_File], reader: Reader | None) -> None:
        most = min(self._settings.max_num_seqs, self._settings.max_requests)
        on_cpu = reader and reader.engine.info and reader.engine.info.device == "cpu"
        slots = anyio.Semaphore(min(most, _CPU_PAGES) if on_cpu else most)
        total, earlier = sum(f.pages for f in files), sum(f.earlier for f in files)
        try:
            with tqdm(
                total=total, initial=earlier, unit="page", disable=None if files else True
            ) as bar:
                async with anyio.create_task_group() as tasks:
                    for file in files:
                        await tasks.start(self._convert, file, reader, slots, bar.update)
        except ExceptionGroup as group:
            raise _first(group) from None

    async def _convert(
        self,
        file: _File,
        reader: Reader | None,
        slots: anyio.Semaphore,
        progress: Callable[[], object],
        task_status: TaskStatus[None],
    ) -> None:
        """The next file starts once the last page of this one has."""

        async def read(reader: Reader, number: int) -> None:
            page = await self._page(reader, data, number)
            slots.release()
            draft.add(page)
            if page.failure:
                self._fail(file.source, f"page {number} failed: {page.failure}", "pages")
            progress()

        with ExitStack() as held:
            try:
                held.callback((await self._bytes.reserve(file.size)).release)
                data, key = await self._read(file.source)
                if key != file.key:
                    raise OSError("it has changed since the run began")
                draft = held.enter_context(Draft(file.target, key))
                if len(draft.pages) < file.earlier:
                    raise OSError(f"another run has written {file.target}")
            except (media.MediaError, OSError) as error:
                self._fail(file.source, error)
                task_status.started()
                return
            async with anyio.create_task_group() as tasks:
                for number in sorted({*range(1, file.pages + 1)} - draft.pages.keys()):
                    assert reader is not None
                    await slots.acquire()
                    tasks.start_soon(read, reader, number)
                task_status.started()
            await self._publish(file, draft)

    async def _page(self, reader: Reader, data: bytes, number: int) -> Page:
        try:
            if await self._inspector.is_blank(data, number):
                return Page(number, "<!-- blank -->")
        except media.MediaError as error:
            return Page(number, "", str(error))
        return await reader.read(data, number, await self._inspector.text_layer(data, number))

    async def _publish(self, file: _File, draft: Draft) -> None:
        try:
            await anyio.to_thread.run_sync(draft.publish, self._options.force)
        except OSError as error:
            self._fail(file.source, error)
            return
        good = sum(not page.failure for page in draft.pages.values())
        self._counts.update(written=1, converted=good, earlier=file.earlier)
        tqdm.write(os.fsencode(file.target).decode(errors="replace"))
        if 0 < good < file.pages:
            return  # the draft stays, so that --force reads only the pages that failed
        draft.pages.clear()
        if self._options.force:  # after a kill, only its draft would tell that this file is done
            self._spent.append(draft)
        else:
            draft.discard()

    def _fail(self, source: Path, why: object, unit: str = "files") -> None:
        self._counts[unit] += 1
        cause = str(why) if isinstance(why, OSError) else advice(why, self._options.flags)
        _say(f"{source}: {cause.replace('expected an image', 'expected a PDF or an image')}")

    def finish(self) -> int:
        for draft in self._spent:
            draft.discard()
        counts = self._counts
        line = (
            f"{_some(counts['converted'], 'page')} converted in {_some(counts['written'], 'file')}"
        )
        if counts["earlier"]:
            line += f" ({counts['earlier']} by an earlier run)"
        for unit in filter(counts.get, _FAILING):
            line += f", {_some(counts[unit], unit[:-1])} failed"
        if counts["existing"]:
            line += (
                f". {_some(counts['existing'], 'file')} had Markdown already; --force replaces it"
            )
        _say(f"{line}.")
        return SOME_FAILED if any(map(counts.get, _FAILING)) else 0


def _some(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _first(error: BaseException) -> BaseException:
    return _first(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error
