"""Starts a request's choices and relays their outputs, for every protocol and for batch files.

Jobs may be built in a worker thread. They are started and read on the event loop.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Any

import anyio
import msgspec

from engine import Engine, EngineError, InvalidRequestError, Output, SamplingParams, Stream
from frontends._server.errors import callers_name, renaming
from frontends._server.notices import current_notices

_MAX_CHOICES = 128
_MIN_TIMEOUT_SECONDS = 1e-3

# This receives a choice's index and one of its outputs.
_OutputHandler = Callable[[int, Output], Awaitable[None]]


def max_choices(engine: Engine) -> int:
    """Return how many choices one request may ask for.

    A request for more choices than the engine admits would be told to retry, for ever.
    """
    return min(_MAX_CHOICES, engine.settings.max_requests)


def check_choices(engine: Engine, count: int, param: str) -> None:
    """Refuse a number of choices that is out of range, in an error that names `param`."""
    limit = max_choices(engine)
    if not 1 <= count <= limit:
        raise InvalidRequestError(f"a request may ask for 1 to {limit} choices, not {count}", param)


def check_repeated_bytes(engine: Engine, n: int, size: int) -> None:
    """Refuse a request if repeating `size` bytes about its prompt in `n` choices is too much."""
    limit = engine.settings.max_body_bytes
    if (n - 1) * size > limit:
        message = f"the choices would repeat over {limit:,} bytes of the prompt (max_body_bytes)"
        raise InvalidRequestError(message, "n")


class Job(msgspec.Struct, frozen=True):
    """A job is a request in the engine's terms. It asks for `n` choices for each prompt."""

    # A prompt may have any form that the engine takes, and the engine validates it.
    prompts: Sequence[Any]
    params: SamplingParams
    n: int = 1
    streamed: bool = False
    # These are further keywords for `Engine.streams`.
    options: Mapping[str, Any] = {}
    # This maps the engine's name for a field to the caller's.
    names: Mapping[str, str] = {}
    # Once the job runs, this gets the caller's paths of what the chat has lost, and the stack.
    on_start: Callable[[Sequence[str], AsyncExitStack], None] | None = None

    async def start(
        self, engine: Engine, stack: AsyncExitStack, request_id: str, deadline: float | None = None
    ) -> "Choices":
        """Load, validate and submit every prompt. Closing `stack` aborts the unfinished choices."""
        streams: list[Stream] = []
        with renaming(self.names):
            check_choices(engine, len(self.prompts) * self.n, "n")
            for index, prompt in enumerate(self.prompts):
                options = dict(self.options)
                options["request_id"] = request_id if index == 0 else f"{request_id}-{index}"
                options["timeout"] = _seconds_until(deadline)
                submission = engine.streams(prompt, self.params, n=self.n, **options)
                streams += await stack.enter_async_context(submission)
        current_notices().add_result(streams[0], self.names)
        if self.on_start:
            self.on_start(
                [callers_name(path, self.names) for path in streams[0].dropped_input], stack
            )
        return Choices(streams, self.streamed)


def _seconds_until(deadline: float | None) -> float | None:
    """Return the timeout for a deadline. It is positive even if the deadline has passed."""
    if deadline is None:
        return None
    return max(deadline - anyio.current_time(), _MIN_TIMEOUT_SECONDS)


class Choices(msgspec.Struct, frozen=True):
    """Holds the output streams of a started job, one for each choice.

    It has no reference to the prompts, so that a long reply does not keep their media alive.
    """

    streams: list[Stream]
    streamed: bool

    async def relay(self, on_output: _OutputHandler) -> None:
        """Call `on_output` with each choice's index and outputs, one call at a time.

        A streamed job's outputs are passed on as they come. Otherwise each choice gives one whole
        output. While `on_output` waits for a slow client, the engine merges what follows into one
        output. The first error is raised, but it never interrupts a call of `on_output`.
        """
        if self.streamed and len(self.streams) == 1:
            # This is the usual case, and it needs neither a task nor a lock.
            async for output in self.streams[0]:
                await on_output(0, output)
        else:
            await self._relay_concurrently(on_output)

    async def _relay_concurrently(self, on_output: _OutputHandler) -> None:
        output_lock = anyio.Lock(fast_acquire=True)
        errors: list[EngineError] = []

        async def relay_choice(index: int, stream: Stream) -> None:
            try:
                while True:
                    if self.streamed:
                        output = await anext(stream)
                    else:
                        output = await stream.read_all()
                    async with output_lock:
                        await on_output(index, output)
                    if output.finish_reason:
                        return
            except EngineError as error:
                errors.append(error)
                # With the lock taken, no other choice is in the middle of `on_output`.
                async with output_lock:
                    tasks.cancel_scope.cancel()

        async with anyio.create_task_group() as tasks:
            for index, stream in enumerate(self.streams):
                tasks.start_soon(relay_choice, index, stream)
        if errors:
            raise errors[0]

    async def read_all(self) -> list[Output]:
        """Wait for every choice to finish, and return the whole output of each."""
        return [await stream.read_all() for stream in self.streams]
