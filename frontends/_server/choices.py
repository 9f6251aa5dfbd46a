"""Runs one wire request as one or more engine streams, and finds it again by its caller's id."""

import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio
import msgspec

from engine import (
    Engine,
    InvalidRequestError,
    Output,
    Preprocessed,
    RawPrompt,
    SamplingParams,
    Stream,
    Usage,
)

_MOST_CHOICES = 128


def most_choices(engine: Engine) -> int:
    """More than the engine admits would be told to try again, for ever."""
    return min(_MOST_CHOICES, engine.settings.max_requests)


def check_choices(engine: Engine, count: int, param: str) -> None:
    most = most_choices(engine)
    if not 1 <= count <= most:
        raise InvalidRequestError(f"a request may ask for 1 to {most} choices, not {count}", param)


def for_choice(params: SamplingParams, index: int) -> SamplingParams:
    """Each choice gets a seed of its own, or all would be the same."""
    if params.seed is None:
        return params
    return msgspec.structs.replace(params, seed=params.seed + index)


class Job(msgspec.Struct, frozen=True):
    """What a wire request asks for. `options` are those of `Engine.stream`."""

    name: str
    prompt: Sequence[Mapping[str, Any]] | RawPrompt | Preprocessed
    params: SamplingParams
    sequences: int = 1
    options: Mapping[str, Any] = {}


class Generation:
    """Holds nothing of the prompt, so that a long reply does not keep its media alive."""

    def __init__(self, engine: Engine, job: Job) -> None:
        self._engine = engine
        self._ids = [uuid.uuid4().hex for _ in range(job.sequences)]
        self._streams: list[Stream] = []
        self._aborted = False
        self.name = job.name
        self.sequences = job.sequences

    async def enter(self, job: Job, stack: AsyncExitStack) -> None:
        for index, id_ in enumerate(self._ids):
            if not self._aborted:
                params = for_choice(job.params, index)
                stream = self._engine.stream(job.prompt, params, request_id=id_, **job.options)
                self._streams.append(await stack.enter_async_context(stream))

    def abort(self) -> None:
        self._aborted = True
        for id_ in self._ids:
            self._engine.abort(id_)

    async def read(self, take: Callable[[int, Output], Awaitable[None]], *, whole: bool) -> None:
        """Hand each sequence's index and outputs to `take`: as they come, or with `whole`, once.

        While `take` waits for a slow client, the engine joins what follows into one output.
        """

        async def follow(index: int) -> None:
            if index >= len(self._streams):
                await take(index, Output("", [], Usage(), "abort"))
            elif whole:
                await take(index, await self._streams[index].read_all())
            else:
                async for output in self._streams[index]:
                    await take(index, output)

        try:
            async with anyio.create_task_group() as tasks:
                for index in range(self.sequences):
                    tasks.start_soon(follow, index)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None


class Generations:
    """One protocol's running requests.

    Callers choose ids freely and reuse them, so the engine is given ids of our own.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._running: set[Generation] = set()

    def __contains__(self, name: str) -> bool:
        return any(generation.name == name for generation in self._running)

    async def start(self, job: Job, stack: AsyncExitStack) -> Generation:
        """It runs until `stack` closes, and can be aborted before this first waits."""
        check_choices(self._engine, job.sequences, "n")
        generation = Generation(self._engine, job)
        self._running.add(generation)
        stack.callback(self._running.remove, generation)
        await generation.enter(job, stack)
        return generation

    def abort(self, names: set[str] | None) -> bool:
        """Abort those with these ids, or with None, all. False if there were none."""
        found = [g for g in self._running if names is None or g.name in names]
        for generation in found:
            generation.abort()
        return bool(found)
