"""The one path from a request to the engine, for every route and for batch files."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AsyncExitStack
from typing import Protocol, TypeAlias

import anyio
import msgspec

from engine import Engine, Output, Preprocessed, RawPrompt, SamplingParams, Stream, Usage
from frontends._openai.fields import Fields, Json
from frontends._server.choices import for_choice
from frontends._server.errors import renaming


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

    @property
    def downloads(self) -> int:
        values = [part.get(str(part.get("type"))) for part in _parts(self.prompts[0])]
        urls = [value.get("url") if isinstance(value, dict) else value for value in values]
        return sum(isinstance(url, str) and url[:4].lower() == "http" for url in urls)

    async def start(
        self, engine: Engine, stack: AsyncExitStack, request_id: str, deadline: float | None = None
    ) -> list[Stream]:
        """Load and check every choice. Closing `stack` aborts those that still run."""
        streams: list[Stream] = []
        prompts: Sequence[list[Json] | RawPrompt | Preprocessed] = self.prompts
        tools, options = self.tools, self.fields.options()
        # So that it downloads once, not for each choice. Embeddings cannot be preprocessed.
        shares = self.choices > 1 and self.downloads
        if shares and not any("image_embeds" in part for part in _parts(self.prompts[0])):
            with renaming(self.names):
                prompts = [await engine.preprocess(self.prompts[0], tools=tools, **options)]
            tools = None
        # One after another, so that each finds the media of the first in the cache.
        for index in range(self.choices):
            prompt, number = divmod(index, self.fields.n)
            stream = engine.stream(
                prompts[prompt],
                for_choice(self.params, number),
                request_id=f"{request_id}-{index}" if index else request_id,
                timeout=deadline and max(deadline - anyio.current_time(), 1e-3),
                tools=tools,
                **options,
            )
            with renaming(self.names):
                streams.append(await stack.enter_async_context(stream))
        return streams


def _parts(prompt: list[Json] | RawPrompt) -> list[Json]:
    """Its media parts, which the engine has not checked yet."""
    contents = [message.get("content") for message in prompt] if isinstance(prompt, list) else []
    parts = [p for c in contents if isinstance(c, list) for p in c if isinstance(p, dict)]
    return [part for part in parts if part.get("type") != "text"]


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


def event(content: Json, name: str | None = None) -> bytes:
    head = b"event: %b\n" % name.encode() if name else b""
    return b"%bdata: %b\n\n" % (head, msgspec.json.encode(content))
