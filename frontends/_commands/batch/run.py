"""Keeps the engine full with the lines that have no result yet. It runs on the event loop."""

import math
import sys
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import anyio
import anyio.to_thread
from anyio.abc import TaskGroup
from tqdm import tqdm

from engine import (
    Engine,
    EngineError,
    InvalidRequestError,
    OverloadedError,
    StartupError,
    UnavailableError,
)
from frontends._commands.batch.lines import BatchLine, read_lines
from frontends._commands.batch.results import BatchResponse, BatchResult, ResultsFile
from frontends._commands.batch.stamps import ModelFiles, Stamps
from frontends._openai import POOLING_READERS, READERS
from frontends._openai.fields import Json, request_id_in_body
from frontends._openai.retrieval import PoolingJob
from frontends._openai.writer import Writer
from frontends._server.choices import Job
from frontends._server.errors import describe
from frontends._server.notices import Notices, collecting
from media import ByteBudget, Reservation


async def run_batch(engine: Engine, source: Path, output: Path, retry: bool = False) -> int:
    """Answer the lines of `source` that have no result in `output`, or with `retry` a failed one.

    Return the number of lines whose result is a failure, from this run or an earlier one. The model
    is loaded only if there is a line to answer, or if its files are not on the disk.
    """
    if not source.is_file():
        raise StartupError(f"{source} is not a file")  # A pipe could not be read twice.
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise StartupError(f"the results need a file of their own, not {output}")
    settings = engine.settings
    models_by_id = {line.id: line.body.get("model") for line in read_lines(source, settings)}
    num_lines = len(models_by_id)
    model_files = ModelFiles(settings)

    with output.open("a+b") as file, closing(read_lines(source, settings)) as lines:
        results = ResultsFile(file, output)
        _warn_of_unstamped_answers(results)
        settled_ids: set[str] = set()
        stamps = await anyio.to_thread.run_sync(
            model_files.read_stamps_if_present, abandon_on_cancel=True
        )
        if stamps is not None:
            settled_ids = _find_settled_ids(results, models_by_id, stamps, retry)
        if len(settled_ids) < num_lines:
            async with engine:
                # The engine may have downloaded the model, or a newer revision of it.
                stamps = await anyio.to_thread.run_sync(
                    model_files.read_stamps, abandon_on_cancel=True
                )
                settled_ids = _find_settled_ids(results, models_by_id, stamps, retry)
                pending_lines = (line for line in lines if line.id not in settled_ids)
                bar = tqdm(total=num_lines, initial=len(settled_ids), unit="request", disable=None)
                with bar:
                    batch_run = _BatchRun(engine, results, stamps, advance_progress=bar.update)
                    await batch_run.answer_lines(pending_lines)

    num_failed = len([line_id for line_id in models_by_id if results.has_failed(line_id)])
    if num_failed and not retry:
        print("To run the failed lines again, add --retry-failed.", file=sys.stderr)
    totals = f"{num_lines - num_failed} answered, {num_failed} failed"
    if settled_ids:
        totals += f" ({len(settled_ids)} from an earlier run)"
    print(f"{totals}: {output}", file=sys.stderr)
    return num_failed


def _warn_of_unstamped_answers(results: ResultsFile) -> None:
    for name in results.unstamped_models():
        print(
            f"The answers of {name!r} from an earlier release are kept, but do not record their "
            "checkpoint. If it was another one, choose another --output.",
            file=sys.stderr,
        )


def _find_settled_ids(
    results: ResultsFile, models_by_id: Mapping[str, object], stamps: Stamps, retry: bool
) -> set[str]:
    """Return the ids of the lines that need no answer, given each line's `model` field.

    Raise `StartupError` if the results are another model's.
    """
    results.check_models(stamps)
    return {
        line_id
        for line_id, model in models_by_id.items()
        if results.is_settled(line_id, stamps.for_model(model), retry)
    }


class _Work(NamedTuple):
    """Holds a line's request, which has been validated but has not reached the engine."""

    prompts: Sequence[Any]
    num_sequences: int
    answer: Callable[[], Awaitable[Json]]  # This runs the request, and returns the response's body.


class _BatchRun:
    """Answers lines concurrently, and records each result as it comes.

    The engine has a number of slots, and each line reserves some of them before it starts.
    """

    def __init__(
        self,
        engine: Engine,
        results: ResultsFile,
        stamps: Stamps,
        advance_progress: Callable[[], object],
    ) -> None:
        self._engine = engine
        self._results = results
        self._stamps = stamps
        self._advance_progress = advance_progress
        self._num_slots = min(engine.settings.max_num_seqs, engine.settings.max_requests)
        self._slots = ByteBudget(self._num_slots)  # Here the budget counts slots, and not bytes.

    async def answer_lines(self, lines: Iterator[BatchLine]) -> None:
        """Give each line a result, unless the engine becomes unavailable, which raises."""
        try:
            async with anyio.create_task_group() as tasks:
                while line := await anyio.to_thread.run_sync(next, lines, None):
                    await self._start_line(line, tasks)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _start_line(self, line: BatchLine, tasks: TaskGroup) -> None:
        """Start a task for the line once it has its slots, or record why it is refused."""
        if line.problem:
            line_error = {"code": "invalid_line", "message": line.problem, "line": line.number}
            self._record(line, response=None, error=line_error)
            return
        notices = Notices()
        notices.add_ignored(line.ignored)
        try:
            with collecting(notices):
                work = await anyio.to_thread.run_sync(self._prepare, line)
        except Exception as error:  # If any error got out, this line would end every later run too.
            self._record_error(line, error)
            return
        reservation = await self._slots.reserve(self._count_slots(line, work))
        tasks.start_soon(self._answer_and_record, line, work, notices, reservation)

    def _prepare(self, line: BatchLine) -> _Work:
        """Validate the line's request as its route would. This runs in a worker thread."""
        request_id = request_id_in_body(line.body) or line.request_id
        if line.url in POOLING_READERS:
            lookup = POOLING_READERS[line.url](self._engine, line.body, request_id)
            return _Work(lookup.chats, len(lookup.chats), answer=partial(_look_up, lookup))
        job, writer = READERS[line.url](self._engine, line.body, request_id)
        if job.streamed:
            raise InvalidRequestError("a batch cannot stream", "stream")
        num_sequences = len(job.prompts) * job.n
        return _Work(job.prompts, num_sequences, answer=partial(self._generate, line, job, writer))

    def _count_slots(self, line: BatchLine, work: _Work) -> int:
        """Return how many slots the line needs, by its sequences, its size and its downloads.

        So the engine is never overloaded, and huge lines do not pile up in memory.
        """
        settings = self._engine.settings
        # Lines and the files in them get half of the memory, as the engine would allow.
        by_size = math.ceil(self._num_slots * 4 * line.memory_bytes / settings.media_memory_bytes)
        # A download that waited for its turn would spend its timeout on that.
        num_downloads = _count_downloads(work.prompts)
        by_downloads = math.ceil(self._num_slots * num_downloads / settings.max_downloads)
        return min(self._num_slots, max(work.num_sequences, by_size, by_downloads))

    async def _answer_and_record(
        self, line: BatchLine, work: _Work, notices: Notices, reservation: Reservation
    ) -> None:
        try:
            try:
                body = await self._answer(line, work, notices)
            except OverloadedError:
                # The other lines' files were large. That cannot recur if this line runs alone.
                reservation.release()
                reservation = await self._slots.reserve(self._num_slots)
                body = await self._answer(line, work, notices)
        except UnavailableError:
            raise  # This is no fault of the line's, so it is left for the next run.
        except EngineError as error:
            self._record_error(line, error)
        else:
            self._record_response(line, 200, body, notices.entries())
        reservation.release()

    async def _answer(self, line: BatchLine, work: _Work, notices: Notices) -> Json:
        with self._engine.hold_memory() as hold, collecting(notices):
            hold(line.memory_bytes)
            return await work.answer()

    async def _generate(self, line: BatchLine, job: Job, writer: Writer) -> Json:
        async with AsyncExitStack() as stack:
            choices = await job.start(self._engine, stack, line.request_id)
            outputs = await choices.read_all()
        return await anyio.to_thread.run_sync(writer.whole, outputs)

    def _record_error(self, line: BatchLine, error: Exception) -> None:
        status_code, body = describe(error)
        self._record_response(line, status_code, body, notices={})

    def _record_response(
        self, line: BatchLine, status_code: int, body: Json, notices: dict[str, list[str]]
    ) -> None:
        stamp = self._stamps.for_model(line.body.get("model"))
        response = BatchResponse(
            status_code=status_code,
            request_id=stamp.request_id(line.request_id),
            body=body,
            notices=notices,
        )
        self._record(line, response=response, error=None)

    def _record(self, line: BatchLine, response: BatchResponse | None, error: Json | None) -> None:
        result = BatchResult(id=line.id, custom_id=line.custom_id, response=response, error=error)
        self._results.add(result)
        failure = result.failure()
        if failure:
            tqdm.write(f"line {line.number}: {failure}", sys.stderr)
        self._advance_progress()


async def _look_up(lookup: PoolingJob) -> Json:
    body, _ = await lookup.answer()
    return body


def _count_downloads(prompts: Sequence[Any]) -> int:
    """Return the number of HTTP URLs in the prompts' media parts."""
    num_downloads = 0
    for part in _media_parts(prompts):
        source = part.get(str(part.get("type")))
        if isinstance(source, dict):
            source = source.get("url")
        urls = source if isinstance(source, list) else [source]  # A video may be a list of frames.
        for url in urls:
            if isinstance(url, str) and url[:4].lower() == "http":
                num_downloads += 1
    return num_downloads


def _media_parts(prompts: Sequence[Any]) -> Iterator[dict[str, Any]]:
    """Yield the content parts that are not text. The engine has not checked their shapes yet."""
    chats = [prompt for prompt in prompts if isinstance(prompt, list)]
    for chat in chats:
        for message in chat:
            content = message.get("content")
            if not isinstance(content, list):
                continue
            for part in content:
                if isinstance(part, dict) and part.get("type") != "text":
                    yield part
