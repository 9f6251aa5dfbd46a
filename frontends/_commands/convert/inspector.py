"""Finds out a file's pages, their text and which are blank, without the model.

It is called on the event loop, and hands its work to a pool of threads.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from PIL import Image, ImageChops, ImageFilter, ImageStat

import media

T = TypeVar("T")
_LINE_END_HYPHEN = "\ufffe"  # PDFium gives this for a hyphen that breaks a word at a line's end.
_MAX_SIDE_PIXELS = 1200  # This is 100 dpi or more.
# Ink differs from paper by more than this, out of 255. Grain and what shows through are fainter.
_INK_CONTRAST = 32
_LETTER_RADIUS = 5  # A square of this radius holds one small letter.
_MAX_SPECK_PIXELS = 6  # So many pixels of ink in such a square are only a speck.


class PageInspector:
    """Looks at PDFs, TIFFs and images. Its pages are numbered from 1.

    It uses up to `memory_bytes` at a time, and a third of that for one PDF.
    """

    def __init__(self, policy: media.Policy, memory_bytes: int, pool: media.Pool) -> None:
        self._policy = policy
        self._pool = pool
        self._pdf_bytes = memory_bytes // 3
        self._budget = media.ByteBudget(memory_bytes)
        self._renderer = media.PdfRenderer(policy)

    def close(self) -> None:
        """Close the PDF renderer."""
        self._renderer.close()

    async def count_pages(self, file: bytes) -> int:
        """Return the number of pages, or raise `MediaError` if the file cannot be read."""
        if media.is_pdf(file):
            probe = partial(self._renderer.probe, file, memory=self._pdf_bytes)
            return len(await self._run_reserving(probe, self._pdf_bytes))
        tiff_pages = await self._pool.run(media.tiff_pages, file)
        if tiff_pages:
            return len(tiff_pages)
        await self._pool.run(partial(media.probe_image, file, policy=self._policy))
        return 1

    async def text_layer(self, file: bytes, number: int) -> str:
        """Return the page's text on one line, as a model writes a paragraph.

        It is empty if the page has no text that can be read.
        """
        if not media.is_pdf(file):
            return ""
        read_text = partial(self._renderer.text, file, number - 1, memory=self._pdf_bytes)
        try:
            text = await self._run_reserving(read_text, self._pdf_bytes)
        except media.MediaError:
            return ""
        return " ".join(text.replace(_LINE_END_HYPHEN, "").split())

    async def is_blank(self, file: bytes, number: int) -> bool:
        """Return whether the page has no ink. A model that is shown a blank page invents one."""
        size = (_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS)
        if media.is_pdf(file):
            memory_bytes = self._pdf_bytes
            draw = partial(self._renderer.render, file, number - 1, size, memory=memory_bytes)
        else:
            tiff_pages = await self._pool.run(media.tiff_pages, file)
            page = tiff_pages[number - 1] if tiff_pages else file
            probed = await self._pool.run(partial(media.probe_image, page, policy=self._policy))
            memory_bytes = probed.peak_bytes
            draw = partial(media.decode_image, page, at_least=size, policy=self._policy)
        has_ink = await self._run_reserving(lambda: _has_ink(draw()), memory_bytes)
        return not has_ink

    async def _run_reserving(self, work: Callable[[], T], memory_bytes: int) -> T:
        """Run the work in the pool, once that much of the memory budget is free."""
        reservation = await self._budget.reserve(memory_bytes)
        try:
            return await self._pool.run(work)
        finally:
            reservation.release()


def _has_ink(page: Image.Image) -> bool:
    """Return whether any letter-sized square of the page has more than a speck of ink.

    In doubt the page has ink, as with a scanner's dark edges. The paper has its median colour.
    """
    size = (min(page.width, _MAX_SIDE_PIXELS), min(page.height, _MAX_SIDE_PIXELS))
    page = page.resize(size, Image.Resampling.BOX)
    paper_colour = tuple(int(channel) for channel in ImageStat.Stat(page).median)
    difference = ImageChops.difference(page, Image.new("RGB", page.size, paper_colour))
    ink_by_channel = difference.point(lambda value: 255 if value > _INK_CONTRAST else 0)
    ink = ink_by_channel.convert("L").point(lambda value: 255 if value > 0 else 0)

    # After the blur, a pixel's value is the share of ink in the square around it, out of 255.
    density_histogram = ink.filter(ImageFilter.BoxBlur(_LETTER_RADIUS)).histogram()
    square_pixels = (2 * _LETTER_RADIUS + 1) ** 2
    max_speck_density = round(255 * (_MAX_SPECK_PIXELS + 0.5) / square_pixels)
    return any(density_histogram[max_speck_density + 1 :])
