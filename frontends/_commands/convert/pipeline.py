"""Takes one page from its file to checked blocks. It runs on the event loop, and uses a pool."""

import math
import time
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace
from PIL import Image

import media
from frontends._commands.convert import tokens
from frontends._commands.convert.boxes import Box
from frontends._commands.convert.checks import lines
from frontends._commands.convert.checks.lists import with_lists
from frontends._commands.convert.checks.order import with_blocks_placed
from frontends._commands.convert.checks.page_check import CheckedPage, check_page
from frontends._commands.convert.checks.text import check_text
from frontends._commands.convert.inspector import Document, PageInspector, Sheet, from_png, to_png
from frontends._commands.convert.model.markdown import parse_markdown, without_fence
from frontends._commands.convert.model.reader import PageReader, Transcript
from frontends._commands.convert.page import Block, ConvertedPage, Reading, Span, plain_text
from frontends._commands.convert.witness import ink
from frontends._commands.convert.witness.words import Witness

# Docling's models stretch a page to whole tiles, with four along its longer side.
_TILE_PIXELS = 512
_MAX_TILES_PER_SIDE = 4
_MAX_MODEL_PIXELS = 2_000_000  # For any other model, this is an A4 page at 144 dpi.
_RETRY_TEMPERATURE = 0.4
_TOP_MARGIN_PIXELS = 150


class PageConverter:
    """Converts pages with one model. Without `is_checking`, it takes the model at its word."""

    def __init__(
        self, inspector: PageInspector, reader: PageReader, pool: media.Pool, is_checking: bool
    ) -> None:
        self._inspector = inspector
        self._reader = reader
        self._pool = pool
        self._is_checking = is_checking

    async def convert(
        self, document: Document, number: int, stored_markdown: str | None
    ) -> ConvertedPage:
        """Return the page. `stored_markdown` is an unchecked reading of it, from an earlier run."""
        start = time.monotonic()
        sheet = await self._inspector.examine(document, number, use_ocr=self._is_checking)
        if sheet.failure:
            checked = await self._pool.run(check_page, [], sheet.witness)
            page = ConvertedPage(number, tuple(checked.blocks), sheet.failure)
        elif sheet.is_blank:
            page = ConvertedPage(number)
        elif self._is_checking:
            page = await self._read_checked(sheet, number, stored_markdown)
        else:
            page = await self._read_unchecked(sheet, number, stored_markdown)
        seconds = round(time.monotonic() - start, 2)
        reading = replace(
            page.reading, witness=sheet.witness.name, degrees=sheet.degrees, seconds=seconds
        )
        return replace(
            page, size=sheet.size, units_per_pixel=sheet.units_per_pixel, reading=reading
        )

    async def _read_checked(
        self, sheet: Sheet, number: int, stored_markdown: str | None
    ) -> ConvertedPage:
        if stored_markdown is not None:
            blocks = await self._pool.run(parse_markdown, stored_markdown)
            checked = await self._pool.run(check_page, blocks, sheet.witness)
            if not checked.failure and not checked.missed_words:
                return _page(number, blocks, checked, ["draft checked"])

        transcript = await self._ask(sheet)
        blocks = await self._pool.run(self._reader.parse, transcript.text, sheet.size)
        checked = await self._pool.run(check_page, blocks, sheet.witness)
        steps = ["model", *transcript.steps]
        if transcript.is_refused:
            return replace(_page(number, blocks, checked, steps), failure=transcript.fault)
        if checked.missed_words:
            steps.append("rest read again")
            blocks, checked = await self._read_rest(sheet, blocks, checked)
        page = _page(number, blocks, checked, steps)
        is_incomplete = transcript.fault and sheet.witness.has_unread_ink(None)
        return replace(page, failure=page.failure or transcript.fault) if is_incomplete else page

    async def _read_rest(
        self, sheet: Sheet, blocks: list[Block], checked: CheckedPage
    ) -> tuple[list[Block], CheckedPage]:
        """Show the model only the words that it has missed, and keep its reply if that helps."""
        missed = set(checked.missed_words)
        done = [word.box for word in sheet.witness.words if word not in missed]
        # A page that starts with a long blank makes the model invent text, so the rest moves up.
        area = lines.box_around(missed).grown(20, 20)
        distance = max(0, round(area.top - _TOP_MARGIN_PIXELS))
        png = await self._pool.run(_only_the_rest, sheet.png, done, area, distance)
        rest = replace(sheet.witness, words=checked.missed_words)
        # The same image would get the same reply, unless it is sampled.
        temperature = _RETRY_TEMPERATURE if len(done) < len(missed) / 10 else 0
        transcript = await self._ask(
            sheet._replace(png=png, witness=rest.raised(distance)), temperature
        )
        more_blocks = [
            replace(block, box=block.box and block.box.lowered(distance))
            for block in await self._pool.run(self._reader.parse, transcript.text, sheet.size)
        ]
        rest_checked = await self._pool.run(check_page, more_blocks, rest)
        if len(rest_checked.missed_words) > 0.9 * len(missed):
            return blocks, checked
        all_blocks = with_blocks_placed(
            blocks, [block for block in more_blocks if block.kind != "picture"]
        )
        return all_blocks, await self._pool.run(check_page, all_blocks, sheet.witness)

    async def _read_unchecked(
        self, sheet: Sheet, number: int, stored_markdown: str | None
    ) -> ConvertedPage:
        if stored_markdown is not None:
            return ConvertedPage(number, (Block("markdown", (Span(stored_markdown),)),))
        transcript = await self._ask(sheet)
        if self._reader.writes_doctags:
            blocks = await self._pool.run(self._reader.parse, transcript.text, sheet.size)
            blocks = with_lists(blocks)
        else:
            markdown = without_fence(transcript.text)
            blocks = [Block("markdown", (Span(markdown),))] if markdown else []
        failure = transcript.fault or (None if blocks else "the model wrote nothing")
        return ConvertedPage(number, tuple(blocks), failure, reading=Reading(steps=("model",)))

    async def _ask(self, sheet: Sheet, temperature: float = 0) -> Transcript:
        png = await self._pool.run(_model_image, sheet.png, self._reader.writes_doctags)
        prediction = await self._pool.run(_prediction, sheet.witness)
        watched = sheet.witness if self._is_checking else None
        return await self._reader.read(png, sheet.size, prediction, watched, temperature)


def _page(
    number: int, model_blocks: list[Block], checked: CheckedPage, steps: list[str]
) -> ConvertedPage:
    texts = [" ".join(block.text for block in blocks) for blocks in (model_blocks, checked.blocks)]
    reading = Reading(
        steps=tuple(dict.fromkeys([*steps, *checked.steps])),
        model_agreement=round(tokens.agreement(*texts), 4),
        agreement=round(checked.agreement, 4),
    )
    # The page is not blank, so what has no text on it is a picture.
    blocks = checked.blocks or [Block("picture")]
    return ConvertedPage(number, tuple(blocks), checked.failure, reading=reading)


def _prediction(witness: Witness) -> str:
    """Return the witness's text as a model would write it, for drafting tokens from."""
    paragraphs = lines.paragraphs_of(witness.words, witness.rules)
    return " ".join(plain_text(check_text((), paragraph).spans) for paragraph in paragraphs)


def _only_the_rest(png: bytes, done: Sequence[Box], area: Box, distance: int) -> bytes:
    """Return a page with only this area on it, raised by `distance` and without the done words."""
    image = ink.erased(from_png(png), done)
    rest = np.full_like(image, np.median(image[::16, ::16], axis=(0, 1)))
    rest[area.pixels()] = image[area.pixels()]
    return to_png(np.roll(rest, -distance, axis=0))


def _model_image(png: bytes, is_tiled: bool) -> bytes:
    """Return the page at the size at which the model reads it.

    The model's processor rounds each side up to whole tiles. Rounding to the nearest distorts a
    page less, and saves a quarter of the tiles of one in Letter size.
    """
    image = from_png(png)
    height, width = image.shape[:2]
    if is_tiled:
        tiles_per_pixel = _MAX_TILES_PER_SIDE / max(width, height)
        width, height = (
            _TILE_PIXELS * max(1, round(side * tiles_per_pixel)) for side in (width, height)
        )
    else:
        scale = min(1, math.sqrt(_MAX_MODEL_PIXELS / (width * height)))
        width, height = (max(1, round(side * scale)) for side in (width, height))
    resized = Image.fromarray(image).resize((width, height), Image.Resampling.LANCZOS)
    return to_png(np.asarray(resized))
