"""Counts a file's pages, draws them and examines them, without the model.

It is called on the event loop, and hands its work to a pool of threads.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import anyio
import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

import media
from frontends._commands.convert.witness import examination, ink
from frontends._commands.convert.witness.ocr import LineOcr, Pixels
from frontends._commands.convert.witness.turning import Turn
from frontends._commands.convert.witness.words import Witness

T = TypeVar("T")

# Every page is drawn with about as many pixels as a Letter page at 186 dpi.
_PAGE_PIXELS = 1583 * 2048
_MAX_SIDE_PIXELS = 6000
_MIN_SIDE_PIXELS = 32
_MAX_ENLARGEMENT = 3  # A small image gains nothing from more.
_OCR_THREADS = 2


class Document(NamedTuple):
    """A file's bytes. `page_sizes` has each page's width and height in points, if it is a PDF."""

    data: bytes
    num_pages: int
    page_sizes: NDArray[np.float32] | None = None


class Sheet(NamedTuple):
    """An upright page with its witness. One that cannot be drawn has a `failure` and no `png`."""

    png: bytes
    size: tuple[int, int]
    units_per_pixel: float
    degrees: float
    witness: Witness
    is_blank: bool = False
    failure: str | None = None


class PageInspector:
    """Looks at PDFs, TIFFs and images. Its pages are numbered from 1.

    It draws with up to `memory_bytes` at a time, and a third of that for one PDF.
    """

    def __init__(
        self, policy: media.Policy, memory_bytes: int, pool: media.Pool, num_cores: int
    ) -> None:
        self._policy = policy
        self._pool = pool
        self._pdf_bytes = memory_bytes // 3
        self._budget = media.ByteBudget(memory_bytes)
        self._renderer = media.PdfRenderer(policy)
        self._ocr = LineOcr(min(_OCR_THREADS, num_cores))
        # This also bounds the pages that are in memory as pixels.
        self._examiners = anyio.Semaphore(
            max(1, min(num_cores // _OCR_THREADS, memory_bytes >> 29))
        )

    def close(self) -> None:
        """Close the PDF renderer."""
        self._renderer.close()

    async def open(self, data: bytes) -> Document:
        """Return the file with its pages counted, or raise `MediaError` if it cannot be read."""
        if media.is_pdf(data):
            probe = partial(self._renderer.probe, data, memory=self._pdf_bytes)
            page_sizes = await self._run_reserving(probe, self._pdf_bytes)
            return Document(data, len(page_sizes), page_sizes)
        tiff_pages = await self._pool.run(media.tiff_pages, data)
        if not tiff_pages:
            await self._pool.run(partial(media.probe_image, data, policy=self._policy))
        return Document(data, len(tiff_pages or [data]))

    async def examine(self, document: Document, number: int, use_ocr: bool) -> Sheet:
        """Return the page with its witness. Without OCR, that is its layer, taken on trust."""
        async with self._examiners:
            layout = await self._layout(document, number)
            try:
                image, units_per_pixel = await self._draw(document, number)
            except media.MediaError as error:
                size, units_per_pixel = _drawn_size(*_page_size(document, number))
                witness = await self._pool.run(examination.layer_only, layout, size)
                return Sheet(b"", size, units_per_pixel, 0, witness, failure=str(error))
            examine = self._examined if use_ocr else _unexamined
            return await self._pool.run(examine, image, layout, units_per_pixel)

    async def upright_image(self, document: Document, number: int, degrees: float) -> Pixels:
        """Return the page as it was examined, given how far it was turned then."""
        image, _ = await self._draw(document, number)
        return await self._pool.run(Turn(_size_of(image), degrees).image, image)

    def _examined(self, image: Pixels, layout: media.PdfLayout, units_per_pixel: float) -> Sheet:
        found = examination.examine(self._ocr, image, layout)
        size = _size_of(found.image)
        return Sheet(
            to_png(found.image), size, units_per_pixel, found.degrees, found.witness, found.is_blank
        )

    async def _layout(self, document: Document, number: int) -> media.PdfLayout:
        """Return what the file stores about the page's text. Without it, OCR reads the page."""
        if document.page_sizes is None:
            return media.PdfLayout()
        read = partial(self._renderer.layout, document.data, number - 1, memory=self._pdf_bytes)
        try:
            return await self._run_reserving(read, self._pdf_bytes)
        except media.MediaError:
            return media.PdfLayout()

    async def _draw(self, document: Document, number: int) -> tuple[Pixels, float]:
        """Return the page's pixels, and how many of the page's own units each is wide."""
        if document.page_sizes is not None:
            size, units_per_pixel = _drawn_size(*_page_size(document, number))
            render = partial(
                self._renderer.render, document.data, number - 1, size, memory=self._pdf_bytes
            )
            return await self._run_reserving(
                lambda: np.asarray(render()), self._pdf_bytes
            ), units_per_pixel

        tiff_pages = await self._pool.run(media.tiff_pages, document.data)
        page = tiff_pages[number - 1] if tiff_pages else document.data
        header = await self._pool.run(partial(media.probe_image, page, policy=self._policy))
        size, units_per_pixel = _drawn_size(header.width, header.height, _MAX_ENLARGEMENT)

        def decode() -> Pixels:
            image = media.decode_image(page, at_least=size, policy=self._policy)
            return np.asarray(image.resize(size, Image.Resampling.LANCZOS))

        return await self._run_reserving(decode, header.peak_bytes), units_per_pixel

    async def _run_reserving(self, work: Callable[[], T], memory_bytes: int) -> T:
        """Run the work in the pool, once that much of the memory budget is free."""
        reservation = await self._budget.reserve(memory_bytes)
        try:
            return await self._pool.run(work)
        finally:
            reservation.release()


def to_png(image: Pixels) -> bytes:
    """Return the image as a PNG file, which is a fraction of its size and what a server takes."""
    _, encoded = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    return encoded.tobytes()


def from_png(png: bytes) -> Pixels:
    return np.asarray(cv2.imdecode(np.frombuffer(png, np.uint8), cv2.IMREAD_COLOR_RGB), np.uint8)


def _unexamined(image: Pixels, layout: media.PdfLayout, units_per_pixel: float) -> Sheet:
    size = _size_of(image)
    witness = examination.layer_only(layout, size)
    is_blank = not witness.words and ink.inked_area(ink.find_ink(image)) is None
    return Sheet(to_png(image), size, units_per_pixel, 0, witness, is_blank)


def _size_of(image: Pixels) -> tuple[int, int]:
    return image.shape[1], image.shape[0]


def _page_size(document: Document, number: int) -> tuple[float, float]:
    """Return a PDF page's size in points. Any other, and a damaged one, is taken to be Letter."""
    if document.page_sizes is None or not document.page_sizes[number - 1].all():
        return 612, 792
    width, height = document.page_sizes[number - 1].tolist()
    return width, height


def _drawn_size(
    width: float, height: float, max_scale: float = math.inf
) -> tuple[tuple[int, int], float]:
    """Return the size in pixels at which a page is drawn, and the page's units for each pixel."""
    scale = min(
        math.sqrt(_PAGE_PIXELS / (width * height)), _MAX_SIDE_PIXELS / max(width, height), max_scale
    )
    return (
        max(_MIN_SIDE_PIXELS, round(width * scale)),
        max(_MIN_SIDE_PIXELS, round(height * scale)),
    ), 1 / scale
