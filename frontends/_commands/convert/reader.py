"""Asks the model for one page as Markdown. It runs on the event loop."""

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
from frontends._commands.convert.draft import ConvertedPage

_DOCTAGS_PROMPT = "Convert this page to docling."
_MARKDOWN_PROMPT = (
    "Convert this page to Markdown. Keep all of its text, in reading order, and write tables as "
    "Markdown tables. Reply with the Markdown only."
)
# A loop must be 1,000 tokens or more, as dotted lines and empty grids repeat themselves too. A
# shorter pattern is found by a multiple of its size.
_LOOP_DETECTION = RepetitionDetectionParams(
    min_pattern_size=200, max_pattern_size=1024, min_count=5
)
# This limits a page where the context would let a stray reply run for hours.
_DEFAULT_MAX_TOKENS = 8192
_MARKDOWN_FENCE = re.compile(r"```(?:markdown|md)\s*\n(.*?)(?:\n```)?", re.DOTALL)
# The engine's errors start by naming the request's part and its page, which the user did not write.
_ERROR_LOCATION = re.compile(r"^messages\S*: (page \d+: )?")
_LOOP_TAIL_CHARACTERS = 64  # A loop is recognised by so many of the text's last characters.


class PageReader(msgspec.Struct, frozen=True):
    """Reads pages with one model. `to_markdown` turns the model's reply into Markdown."""

    engine: Engine
    prompt: str
    params: SamplingParams
    to_markdown: Callable[[str], str]

    @classmethod
    async def create(cls, engine: Engine, prompt: str | None, max_tokens: int | None) -> Self:
        """Return a reader for a running engine.

        A model that has a token for `<doctag>` is asked for DocTags, and any other for Markdown.
        """
        assert engine.info is not None
        if "image" not in engine.info.placeholder_token_ids:
            raise StartupError(f"model: {engine.settings.model!r} takes no images")
        context = engine.info.max_model_len
        if max_tokens and max_tokens >= context:
            raise StartupError(f"--max-tokens must be less than the context of {context} tokens")
        if not max_tokens and context > 2 * _DEFAULT_MAX_TOKENS:
            max_tokens = _DEFAULT_MAX_TOKENS
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, repetition_detection=_LOOP_DETECTION
        )
        if not await _has_doctag_token(engine):
            return cls(engine, prompt or _MARKDOWN_PROMPT, params, to_markdown=_strip_fence)

        # This import takes a second, so only a model that needs it pays for it.
        from frontends._commands.convert.doctags import to_markdown

        params = msgspec.structs.replace(params, skip_special_tokens=False, stop="</doctag>")
        return cls(engine, prompt or _DOCTAGS_PROMPT, params, to_markdown=to_markdown)

    async def read(self, file: bytes, number: int, text_layer: str) -> ConvertedPage:
        """Return the page, with the reason if it has failed.

        The model sees only the page's image. The text layer is a prediction of what it will write.
        """
        params = msgspec.structs.replace(self.params, prediction=text_layer)
        page_part = {"type": "file", "file": file, "pages": number}
        chat = [{"role": "user", "content": [page_part, {"type": "text", "text": self.prompt}]}]
        try:
            output = await self.engine.generate(chat, params, reasoning_effort="none")
        except UnavailableError:
            raise  # This is no fault of the page's, so it is left for the next run.
        except EngineError as error:
            return ConvertedPage(number, "", failure=_ERROR_LOCATION.sub("", str(error)))

        text = output.text
        failure = None
        if output.finish_reason == "repetition":
            text = _trim_loop(text)
            failure = "the model began to repeat itself"
        elif output.finish_reason != "stop":
            failure = f"it was cut off after {output.usage.completion_tokens} tokens"
        try:
            markdown = await anyio.to_thread.run_sync(self.to_markdown, text)
        except Exception as error:  # A model can write anything.
            markdown = ""
            failure = failure or f"its tags are malformed ({error!r:.100})"
        if not markdown and not failure:
            failure = "the model wrote nothing"
        return ConvertedPage(number, markdown, failure)


async def _has_doctag_token(engine: Engine) -> bool:
    """Return whether `<doctag>` is one token, whatever the tokenizer adds around a text."""
    once = await engine.tokenize(RawPrompt("<doctag>"))
    twice = await engine.tokenize(RawPrompt("<doctag><doctag>"))
    return len(twice.token_ids) <= len(once.token_ids) + 1


def _strip_fence(reply: str) -> str:
    """Return the reply without a Markdown code fence around the whole of it."""
    reply = reply.strip()
    fenced = _MARKDOWN_FENCE.fullmatch(reply)
    return fenced[1] if fenced else reply


def _trim_loop(text: str) -> str:
    """Return the text with only one round of the loop that ends it.

    Each earlier occurrence of the text's tail, the nearest first, suggests a pattern: all that
    follows that occurrence. The loop's pattern is the first that ends the text three times over.
    """
    if not text:  # The loop was of special tokens, which have no text.
        return text
    tail = text[-_LOOP_TAIL_CHARACTERS:]
    occurrence_end = len(text)
    while True:
        occurrence_start = text.rfind(tail, 0, occurrence_end - 1)
        if occurrence_start < 0:
            return text
        occurrence_end = occurrence_start + _LOOP_TAIL_CHARACTERS
        pattern = text[occurrence_end:]
        if text.endswith(3 * pattern):
            break
    while text.endswith(2 * pattern):
        text = text.removesuffix(pattern)
    return text
