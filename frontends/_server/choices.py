"""The one path from a wire request to its choices, for every protocol and for batch files."""

import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio
import msgspec

from engine import Engine, EngineError, InvalidRequestError, Output, SamplingParams, Stream
from frontends._server.auth import current_tenant
from frontends._server.errors import renaming
from frontends._server.notices import current_notices

_MOST_CHOICES = 128


def most_choices(engine: Engine) -> int:
    """More than the engine admits would be told to try again, for ever."""
    return min(_MOST_CHOICES, engine.settings.max_requests)


def check_choices(engine: Engine, count: int, param: str) -> None:
    most = most_choices(engine)
    if not 1 <= count <= most:
        raise InvalidRequestError(f"a request may ask for 1 to {most} choices, not {count}", param)


def check_repeated(engine: Engine, n: int, size: int) -> None:
    """Refuse a request whose `n` choices would each repeat `size` bytes about its prompt."""
    most = engine.settings.max_body_bytes
    if (n - 1) * size > most:
        message = f"the choices would repeat over {most:,} bytes of the prompt (max_body_bytes)"
        raise InvalidRequestError(message, "n")


class Job(msgspec.Struct, frozen=True):
    """What a wire request asks for: `n` choices for each prompt."""

    prompts: Sequence[Any]  # in any form that the engine takes, which checks them
    params: SamplingParams
    n: int = 1
    streamed: bool = False
    options: Mapping[str, Any] = {}  # of `Engine.streams`
    names: Mapping[str, str] = {}  # from the engine's name for a field to the caller's

    async def start(
        self, engine: Engine, stack: AsyncExitStack, request_id: str, deadline: float | None = None
    ) -> "Choices":
        """Load and check every prompt. Closing `stack` aborts the choices that still run."""
        streams: list[Stream] = []
        with renaming(self.names):
            check_choices(engine, len(self.prompts) * self.n, "n")
            for index, prompt in enumerate(self.prompts):
                id_ = f"{request_id}-{index}" if index else request_id
                timeout = deadline and max(deadline - anyio.current_time(), 1e-3)
                options = {**self.options, "request_id": id_, "timeout": timeout}
                starting = engine.streams(prompt, self.params, n=self.n, **options)
                streams += await stack.enter_async_context(starting)
        current_notices().add_result(streams[0], self.names)
        return Choices(streams, self.streamed)


class Choices(msgspec.Struct, frozen=True):
    """Holds nothing of the prompt, so that a long reply does not keep its media alive."""

    streams: list[Stream]
    streamed: bool

    async def relay(self, take: Callable[[int, Output], Awaitable[None]]) -> None:
        """Hand `take` each choice's index and outputs: as they come, or unless streamed, once.

        While `take` waits for a slow client, the engine joins what follows into one output. The
        first error is raised, and never in the middle of a `take`.
        """
        if self.streamed and len(self.streams) == 1:  # as most are, which spares a task and a lock
            async for output in self.streams[0]:
                await take(0, output)
            return
        turn, errors = anyio.Lock(fast_acquire=True), []

        async def follow(index: int, stream: Stream) -> None:
            try:
                while True:
                    output = await (anext(stream) if self.streamed else stream.read_all())
                    async with turn:
                        await take(index, output)
                    if output.finish_reason:
                        return
            except EngineError as error:
                errors.append(error)
                async with turn:
                    tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for index, stream in enumerate(self.streams):
                tasks.start_soon(follow, index, stream)
        if errors:
            raise errors[0]

    async def read_all(self) -> list[Output]:
        return [await stream.read_all() for stream in self.streams]


class NamedJobs:
    """One protocol's running jobs of one prompt each, by their callers' ids.

    Callers choose ids freely and reuse them, so the engine is given ids of our own. A caller sees
    only the jobs that were started with its own API key.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._names: dict[str, tuple[str, str]] = {}  # for each of our ids, its tenant and name

    def __contains__(self, name: str) -> bool:
        return (current_tenant.get(), name) in self._names.values()

    async def start(self, name: str, job: Job, stack: AsyncExitStack) -> Choices:
        """It runs until `stack` closes, and can be aborted before this first waits."""
        id_ = uuid.uuid4().hex
        self._names[id_] = current_tenant.get(), name
        stack.callback(self._names.pop, id_)
        return await job.start(self._engine, stack, id_)

    def abort(self, names: set[str] | None) -> bool:
        """Abort those with these ids, or with None, all. False if none was still running."""
        found = [
            id_
            for id_, (tenant, name) in self._names.items()
            if tenant == current_tenant.get() and (names is None or name in names)
        ]
        return sum(map(self._engine.abort, found)) > 0
