"""The one path from a request to the engine, for every route and for batch files."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, contextmanager
from typing import Protocol, TypeAlias

import anyio
import msgspec

from engine import Engine, InvalidRequestError, Output, RawPrompt, SamplingParams, Stream, Usage
from frontends._openai.fields import Fields, Json

_MOST_CHOICES = 128


class Job(msgspec.Struct, frozen=True):
    """`fields.n` replies to each prompt.

    `names` maps what the engine calls a field to what the caller wrote, where they differ.
    """

    fields: Fields
    prompts: Sequence[list[Json] | RawPrompt]
    params: SamplingParams
    tools: list[Json] | None = None  # for the chat template
    names: Mapping[str, str] = {}

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.fields.n

    async def start(
        self, engine: Engine, stack: AsyncExitStack, request_id: str, deadline: float | None = None
    ) -> list[Stream]:
        """Load and check every choice. Closing `stack` aborts those that still run."""
        streams: list[Stream] = []
        # One after another, so that each finds the media of the first in the cache.
        for index in range(self.choices):
            prompt, number = divmod(index, self.fields.n)
            params = self.params
            if number and params.seed is not None:
                params = msgspec.structs.replace(params, seed=params.seed + number)
            stream = engine.stream(
                self.prompts[prompt],
                params,
                request_id=f"{request_id}-{index}" if index else request_id,
                timeout=deadline and max(deadline - anyio.current_time(), 1e-3),
                tools=self.tools,
                **self.fields.options(),
            )
            with renaming(self.names):
                streams.append(await stack.enter_async_context(stream))
        return streams


class Writer(Protocol):
    """Words one reply, either whole or as server-sent events. It holds none of the media."""

    def whole(self, outputs: Sequence[Output]) -> Json: ...

    def begin(self) -> bytes: ...

    def add(self, index: int, output: Output) -> bytes: ...

    def end(self) -> bytes: ...

    def fail(self, error: Exception) -> bytes: ...

    @property
    def usage(self) -> Usage:
        """Of everything written so far."""


# Takes the body and the request's id. Its time grows with the body, so it runs in a worker.
Reader: TypeAlias = Callable[[Engine, Json, str], tuple[Job, Writer]]


def check_choices(engine: Engine, count: int, param: str) -> None:
    """More than the engine admits would be told to try again, for ever."""
    if count > (most := min(_MOST_CHOICES, engine.settings.max_requests)):
        raise InvalidRequestError(f"a request may ask for {most} choices, not {count}", param)


def event(content: Json, name: str | None = None) -> bytes:
    head = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (head, msgspec.json.encode(content))


@contextmanager
def renaming(names: Mapping[str, str]) -> Iterator[None]:
    """Makes an error name its field as the caller wrote it. The longest start that fits wins."""
    try:
        yield
    except InvalidRequestError as error:
        param = error.param or ""
        if not (known := max(filter(param.startswith, names), key=len, default=None)):
            raise
        message = str(error).removeprefix(f"{param}: ")
        raise type(error)(message, names[known] + param.removeprefix(known)) from None
