"""What is found out about a file without the model: its pages, their text, and which are blank."""

from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from typing import TypeVar

from PIL import Image, ImageChops, ImageFilter, ImageStat

import media

T = TypeVar("T")
_HYPHEN = "\ufffe"  # as PDFium gives one that breaks a word at the end of a line
_SIDE = 1200  # pixels, which is 100 dpi or more
_CONTRAST = 32  # levels between paper and ink. Grain and what shows through are fainter
_RADIUS = 5  # of a square that holds one small letter
_SPECK = 6  # pixels of ink in such a square


class Inspector:
    """Takes up to `memory` bytes at a time, and a third of that for one PDF."""

    def __init__(self, policy: media.Policy, memory: int, pool: media.Pool) -> None:
        self._policy, self._memory, self._pool = policy, memory, pool
        self._budget, self._renderer = media.ByteBudget(memory), media.PdfRenderer(policy)

    def close(self) -> None:
        self._renderer.close()

    async def count(self, file: bytes) -> int:
        if media.is_pdf(file):
            share = self._memory // 3
            return len(await self._run(partial(self._renderer.probe, file, memory=share), share))
        if not (pages := await self._pool.run(media.tiff_pages, file)):
            await self._pool.run(partial(media.probe_image, file, policy=self._policy))
        return len(pages) or 1

    async def text_layer(self, file: bytes, number: int) -> str:
        """In one line, as a model writes a paragraph. Empty if the page has none to be read."""
        share, text = self._memory // 3, ""
        if media.is_pdf(file):
            with suppress(media.MediaError):
                read = partial(self._renderer.text, file, number - 1, memory=share)
                text = await self._run(read, share)
        return " ".join(text.replace(_HYPHEN, "").split())

    async def is_blank(self, file: bytes, number: int) -> bool:
        """A model that is shown a blank page invents one."""
        size, policy = (_SIDE, _SIDE), self._policy
        if media.is_pdf(file):
            share = self._memory // 3
            draw = partial(self._renderer.render, file, number - 1, size, memory=share)
        else:
            pages = await self._pool.run(media.tiff_pages, file)
            page = pages[number - 1] if pages else file
            share = (
                await self._pool.run(partial(media.probe_image, page, policy=policy))
            ).peak_bytes
            draw = partial(media.decode_image, page, at_least=size, policy=policy)
        return await self._run(lambda: not _has_ink(draw()), share)

    async def _run(self, work: Callable[[], T], memory: int) -> T:
        with ExitStack() as held:
            held.callback((await self._budget.reserve(memory)).release)
            return await self._pool.run(work)


def _has_ink(page: Image.Image) -> bool:
    """In doubt it has, as with a scanner's dark edges."""
    page = page.resize((min(page.width, _SIDE), min(page.height, _SIDE)), Image.Resampling.BOX)
    paper = Image.new("RGB", page.size, tuple(map(int, ImageStat.Stat(page).median)))
    marks = ImageChops.difference(page, paper).point(lambda level: 255 * (level > _CONTRAST))
    ink = marks.convert("L").point(lambda level: 255 * (level > 0))
    density = ink.filter(ImageFilter.BoxBlur(_RADIUS)).histogram()
    return any(density[round(255 * (_SPECK + 0.5) / (2 * _RADIUS + 1) ** 2) + 1 :])
