"""Keeps the engine full with the lines that have no result yet."""

import math
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
from tqdm import tqdm

from engine import (
    Engine,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    UnavailableError,
)
from frontends._commands.batch.lines import Line, read_lines
from frontends._commands.batch.results import Reply, Result, Results
from frontends._commands.batch.stamps import ModelFiles, Stamps
from frontends._openai import LOOKUPS, READERS
from frontends._openai.fields import Json, own_id
from frontends._openai.retrieval import Lookup
from frontends._openai.writer import Writer
from frontends._server.choices import Job
from frontends._server.errors import describe
from frontends._server.notices import Notices, collecting
from media import ByteBudget, Reservation


async def run_batch(engine: Engine, source: Path, output: Path, retry: bool = False) -> int:
    """Return the number of lines whose result is a failure, from this run or an earlier one."""
    if not source.is_file():
        raise StartupError(f"{source} is not a file")  # a pipe could not be read twice
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise StartupError(f"the results need a file of their own, not {output}")
    models = {line.id: line.body.get("model") for line in read_lines(source, engine.settings)}
    files = ModelFiles(engine.settings)
    with output.open("a+b") as file, closing(read_lines(source, engine.settings)) as lines:
        results = Results(file, output)
        _note_unstamped(results)
        settled: set[str] = set()
        stamps = await anyio.to_thread.run_sync(files.stamps_at_hand, abandon_on_cancel=True)
        if stamps is not None:
            settled = _settled(results, models, stamps, retry)
        if len(settled) < len(models):
            async with engine:
                # The engine may have downloaded the model, or a newer revision of it.
                stamps = await anyio.to_thread.run_sync(files.read_stamps, abandon_on_cancel=True)
                settled = _settled(results, models, stamps, retry)
                pending = (line for line in lines if line.id not in settled)
                bar = tqdm(total=len(models), initial=len(settled), unit="request", disable=None)
                with bar:
                    await _Run(engine, results, stamps, bar.update).answer(pending)
    failed = sum(map(results.has_failed, models))
    earlier = f" ({len(settled)} from an earlier run)" if settled else ""
    if failed and not retry:
        print("To run the failed lines again, add --retry-failed.", file=sys.stderr)
    print(f"{len(models) - failed} answered, {failed} failed{earlier}: {output}", file=sys.stderr)
    return failed


def _note_unstamped(results: Results) -> None:
    for name in results.unstamped_models():
        print(
            f"The answers of {name!r} from an earlier release are kept, but do not record their "
            "checkpoint. If it was another one, choose another --output.",
            file=sys.stderr,
        )


def _settled(
    results: Results, models: Mapping[str, object], stamps: Stamps, retry: bool
) -> set[str]:
    """Return the ids of the lines that need no answer. `models` has each line's `model` field."""
    results.check_models(stamps)
    return {id_ for id_, name in models.items() if results.is_settled(id_, stamps.of(name), retry)}


class _Work(NamedTuple):
    prompts: Sequence[Any]
    choices: int
    answer: Callable[[], Awaitable[Json]]


class _Run:
    def __init__(
        self, engine: Engine, results: Results, stamps: Stamps, progress: Callable[[], object]
    ) -> None:
        self._engine = engine
        self._results = results
        self._stamps = stamps
        self._progress = progress
        self._slots = min(engine.settings.max_num_seqs, engine.settings.max_requests)
        self._budget = ByteBudget(self._slots)  # counts slots here

    async def answer(self, lines: Iterator[Line]) -> None:
        try:
            async with anyio.create_task_group() as tasks:
                while line := await anyio.to_thread.run_sync(next, lines, None):
                    if line.problem:
                        error = {"code": "invalid_line", "message": line.problem}
                        self._record(line, None, {**error, "line": line.number})
                        continue
                    notices = Notices()
                    notices.add_ignored(line.ignored)
                    try:
                        with collecting(notices):
                            work = await anyio.to_thread.run_sync(self._read, line)
                    except Exception as refusal:  # or this line would end every later run too
                        self._reply(line, *describe(refusal))
                    else:
                        held = await self._budget.reserve(self._share(line, work))
                        tasks.start_soon(self._settle, line, work, notices, held)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _read(self, line: Line) -> _Work:
        id_ = own_id(line.body) or _request_id(line)
        if line.url in LOOKUPS:
            lookup = LOOKUPS[line.url](self._engine, line.body, id_)
            return _Work(lookup.chats, len(lookup.chats), partial(_look_up, lookup))
        job, writer = READERS[line.url](self._engine, line.body, id_)
        if job.streamed:
            raise InvalidRequestError("a batch cannot stream", "stream")
        choices = len(job.prompts) * job.n
        return _Work(job.prompts, choices, partial(self._generate, line, job, writer))

    def _share(self, line: Line, work: _Work) -> int:
        """So that the engine is never overloaded, and huge lines do not pile up in memory."""
        settings = self._engine.settings
        # Lines and the files in them get half of the memory, as the engine would allow.
        by_size = math.ceil(self._slots * 4 * line.size / settings.media_memory_bytes)
        # A download that waited for its turn would spend its timeout on that.
        by_urls = math.ceil(self._slots * _downloads(work.prompts) / settings.max_downloads)
        return min(self._slots, max(work.choices, by_size, by_urls))

    async def _settle(self, line: Line, work: _Work, notices: Notices, held: Reservation) -> None:
        try:
            try:
                body = await self._answer(line, work, notices)
            except OverloadedError:  # the other lines' files were large. Alone, it cannot recur
                held.release()
                held = await self._budget.reserve(self._slots)
                body = await self._answer(line, work, notices)
        except UnavailableError:
            raise  # no fault of this line's, so it is left for the next run
        except EngineError as error:
            self._reply(line, *describe(error))
        else:
            self._reply(line, 200, body, notices)
        held.release()

    async def _answer(self, line: Line, work: _Work, notices: Notices) -> Json:
        with self._engine.hold_memory() as hold, collecting(notices):
            hold(line.size)
            return await work.answer()

    async def _generate(self, line: Line, job: Job, writer: Writer) -> Json:
        async with AsyncExitStack() as stack:
            choices = await job.start(self._engine, stack, _request_id(line))
            outputs = await choices.read_all()
        return await anyio.to_thread.run_sync(writer.whole, outputs)

    def _reply(self, line: Line, status: int, body: Json, notices: Notices | None = None) -> None:
        stamp = self._stamps.of(line.body.get("model"))
        entries = notices.entries() if notices else {}
        self._record(line, Reply(status, stamp.request_id(_request_id(line)), body, entries), None)

    def _record(self, line: Line, reply: Reply | None, error: Json | None) -> None:
        result = Result(line.id, line.custom_id, reply, error)
        self._results.add(result)
        if failure := result.failure():
            tqdm.write(f"line {line.number}: {failure}", sys.stderr)
        self._progress()


async def _look_up(lookup: Lookup) -> Json:
    return (await lookup.answer())[0]


def _downloads(prompts: Sequence[Any]) -> int:
    """The URLs among their content parts, which the engine has not checked yet."""
    contents = [m.get("content") for chat in prompts if isinstance(chat, list) for m in chat]
    parts = [p for c in contents if isinstance(c, list) for p in c if isinstance(p, dict)]
    values = [part.get(str(part.get("type"))) for part in parts if part.get("type") != "text"]
    urls = [value.get("url") if isinstance(value, dict) else value for value in values]
    urls = [each for url in urls for each in (url if isinstance(url, list) else [url])]  # frames
    return sum(isinstance(url, str) and url[:4].lower() == "http" for url in urls)


def _request_id(line: Line) -> str:
    return line.id.removeprefix("batch_req_")
