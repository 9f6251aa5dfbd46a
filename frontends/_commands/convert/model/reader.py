"""Asks the model for one page, and stops it where it goes astray. It runs on the event loop."""

import re
from typing import NamedTuple, Self

import msgspec

from engine import (
    EngineError,
    RepetitionDetectionParams,
    SamplingParams,
    StartupError,
    UnavailableError,
)
from frontends._commands.convert.model import grounding
from frontends._commands.convert.model.doctags import parse_doctags
from frontends._commands.convert.model.markdown import parse_markdown
from frontends._commands.convert.model.protocol import Model, Question
from frontends._commands.convert.model.watcher import Cut, DocTagsWatcher, MarkdownWatcher
from frontends._commands.convert.page import Block
from frontends._commands.convert.witness.words import Witness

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
# The engine's errors start by naming the request's part and its page, which the user did not write.
_ERROR_LOCATION = re.compile(r"^messages\S*: (page \d+: )?")
_LOOP_TAIL_CHARACTERS = 64  # A loop is recognised by so many of the text's last characters.


class Transcript(NamedTuple):
    """What the model has written about a page. `fault` says why that may not be all of it."""

    text: str
    steps: list[str]
    fault: str | None = None
    is_refused: bool = False  # The request itself has failed.


class PageReader(msgspec.Struct, frozen=True):
    """Reads pages with one model."""

    model: Model
    prompt: str
    params: SamplingParams
    writes_doctags: bool
    writes_boxes: bool = False  # Its Markdown has a tag with a box before each block.

    @classmethod
    async def create(cls, model: Model, prompt: str | None, max_tokens: int | None) -> Self:
        """Return a reader for this model.

        A model that has a token for `<doctag>` is asked for DocTags, and any other for Markdown.
        One that has a token for `<|grounding|>` is asked in the words of its makers.
        """
        context = model.max_model_len
        if max_tokens and context and max_tokens >= context:
            raise StartupError(f"--max-tokens must be less than the context of {context} tokens")
        if not max_tokens and context and context > 2 * _DEFAULT_MAX_TOKENS:
            max_tokens = _DEFAULT_MAX_TOKENS
        params = SamplingParams(
            temperature=0, max_tokens=max_tokens, repetition_detection=_LOOP_DETECTION
        )
        if await _is_one_token(model, "<doctag>"):
            params = msgspec.structs.replace(params, skip_special_tokens=False, stop="</doctag>")
            return cls(model, prompt or _DOCTAGS_PROMPT, params, writes_doctags=True)
        if await _is_one_token(model, grounding.TOKEN):
            recipe = grounding.recipe_for(model.name)
            # The tags of a table's rows and cells are special tokens too.
            params = msgspec.structs.replace(
                params, skip_special_tokens=False, ngram_ban=recipe.ngram_ban
            )
            prompt = prompt or recipe.prompt
            return cls(model, prompt, params, writes_doctags=False, writes_boxes=True)
        return cls(model, prompt or _MARKDOWN_PROMPT, params, writes_doctags=False)

    def parse(self, text: str, size: tuple[int, int]) -> list[Block]:
        """Return the blocks of a transcript, on a page of this size. It blocks."""
        return parse_doctags(text, size) if self.writes_doctags else parse_markdown(text)

    async def read(
        self,
        png: bytes,
        size: tuple[int, int],
        prediction: str,
        witness: Witness | None,
        temperature: float = 0,
    ) -> Transcript:
        """Return the model's reading of a page. Given a witness, it is cut where it goes astray."""
        transcript = await self._transcribe(png, size, prediction, witness, temperature)
        if self.writes_boxes:
            return transcript._replace(text=grounding.without_boxes(transcript.text))
        return transcript

    async def _transcribe(
        self,
        png: bytes,
        size: tuple[int, int],
        prediction: str,
        witness: Witness | None,
        temperature: float,
    ) -> Transcript:
        params = msgspec.structs.replace(
            self.params, prediction=prediction, temperature=temperature, seed=0
        )
        watcher: DocTagsWatcher | MarkdownWatcher | None = None
        if witness is not None:
            watcher = (
                DocTagsWatcher(witness, size) if self.writes_doctags else MarkdownWatcher(witness)
            )
        cuts: list[Cut] = []

        def should_end(text: str) -> bool:
            cut = watcher.look(text) if watcher else None
            if watcher and cut and self.writes_boxes:  # The boxes do not make a reply too long.
                cut = watcher.look(grounding.without_boxes(text))
            if cut:
                cuts.append(cut)
            return cut is not None

        try:
            reply = await self.model.answer(Question(png, self.prompt, params), should_end)
        except UnavailableError:
            raise  # This is no fault of the page's, so it is left for the next run.
        except EngineError as error:
            return Transcript("", [], _ERROR_LOCATION.sub("", str(error)), is_refused=True)
        if cuts:
            return Transcript(cuts[0].text, [cuts[0].step])
        if reply.finish_reason == "stop":
            return Transcript(reply.text, [])
        if reply.finish_reason == "repetition":
            fault = "the model began to repeat itself"
            return Transcript(_trim_loop(reply.text), ["loop stopped"], fault)
        return Transcript(reply.text, [], f"it was cut off after {reply.num_tokens} tokens")


async def _is_one_token(model: Model, text: str) -> bool:
    num_tokens = await model.count_tokens(2 * text) - await model.count_tokens(text)
    return num_tokens <= 1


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
