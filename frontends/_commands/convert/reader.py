"""Asks the model for one page as Markdown."""

import re
from collections.abc import Callable
from typing import Self

import anyio.to_thread
import msgspec

from engine import (
    Engine,
    EngineError,
    RawPrompt,
    RepetitionDetectionParams,
    SamplingParams,
    StartupError,
    UnavailableError,
)
from frontends._commands.convert.draft import Page

_DOCTAGS = "Convert this page to docling."
_MARKDOWN = (
    "Convert this page to Markdown. Keep all of its text, in reading order, and write tables as "
    "Markdown tables. Reply with the Markdown only."
)
# 1,000 tokens or more, as dotted lines and empty grids repeat themselves too. A shorter pattern
# is found by a multiple of its size.
_LOOP = RepetitionDetectionParams(min_pattern_size=200, max_pattern_size=1024, min_count=5)
_LONGEST = 8192  # tokens of a page, where the context would let a stray reply run for hours
_FENCED = re.compile(r"```(?:markdown|md)\s*\n(.*?)(?:\n```)?", re.DOTALL)
_TAIL = 64  # characters by which a loop is recognised


class Reader(msgspec.Struct, frozen=True):
    engine: Engine
    prompt: str
    params: SamplingParams
    to_markdown: Callable[[str], str]

    @classmethod
    async def of(cls, engine: Engine, prompt: str | None, max_tokens: int | None) -> Self:
        """A model that has a token for `<doctag>` is asked for docling's tags."""
        assert engine.info is not None
        if "image" not in engine.info.placeholder_token_ids:
            raise StartupError(f"model: {engine.settings.model!r} takes no images")
        if max_tokens and max_tokens >= (context := engine.info.max_model_len):
            raise StartupError(f"--max-tokens must be less than the context of {context} tokens")
        if engine.info.max_model_len > 2 * _LONGEST:
            max_tokens = max_tokens or _LONGEST
        params = SamplingParams(temperature=0, max_tokens=max_tokens, repetition_detection=_LOOP)
        once, twice = [await engine.tokenize(RawPrompt("<doctag>" * n)) for n in (1, 2)]
        if len(twice.token_ids) > len(once.token_ids) + 1:
            return cls(engine, prompt or _MARKDOWN, params, _unfenced)
        from frontends._commands.convert.doctags import to_markdown  # which takes a second

        params = msgspec.structs.replace(params, skip_special_tokens=False, stop="</doctag>")
        return cls(engine, prompt or _DOCTAGS, params, to_markdown)

    async def read(self, file: bytes, number: int, text_layer: str) -> Page:
        """The model sees only the picture. The text layer is a guess of what it will write."""
        params = msgspec.structs.replace(self.params, prediction=text_layer)
        parts = [{"type": "file", "file": file, "pages": number}]
        chat = [{"role": "user", "content": [*parts, {"type": "text", "text": self.prompt}]}]
        try:
            output = await self.engine.generate(chat, params, reasoning_effort="none")
        except UnavailableError:
            raise  # no fault of this page's, so it is left for the next run
        except EngineError as error:
            return Page(number, "", re.sub(r"^messages\S*: (page \d+: )?", "", str(error)))
        text, failure = output.text, None
        if output.finish_reason == "repetition":
            text, failure = _before_loop(text), "the model began to repeat itself"
        elif output.finish_reason != "stop":
            failure = f"it was cut off after {output.usage.completion_tokens} tokens"
        try:
            markdown = await anyio.to_thread.run_sync(self.to_markdown, text)
        except Exception as error:  # a model can write anything
            return Page(number, "", failure or f"its tags are malformed ({error!r:.100})")
        return Page(number, markdown, failure or (None if markdown else "the model wrote nothing"))


def _unfenced(reply: str) -> str:
    fenced = _FENCED.fullmatch(reply := reply.strip())
    return fenced[1] if fenced else reply


def _before_loop(text: str) -> str:
    """With one round of the loop that ends it."""
    start = len(text) - _TAIL
    while (start := text.rfind(text[-_TAIL:], 0, start + _TAIL - 1)) >= 0:
        if text.endswith(3 * (pattern := text[start + _TAIL :])):
            while text.endswith(2 * pattern):
                text = text.removesuffix(pattern)
            break
    return text
