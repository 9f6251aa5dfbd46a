"""Plans an image or a document's page from its header. It runs in a media worker."""

import math
from typing import Any

import numpy as np
from PIL import Image

import media
from engine._inputs.media.pages import DocumentPage
from engine._inputs.media.plan import SCRATCH_BYTES_PER_PIXEL, Recipe, Size
from engine._inputs.media.sizing import SizeLimits, choose_image_size
from engine._models.families.processors import ImageProcessor, Processed

# A JPEG keeps this many times the size that the tower sees. It is not quite 2, as a quarter of the
# usual 24 MP photo is 1,000 pixels high, and a tile 512.
_JPEG_DRAFT_MARGIN = 1.95
# Any other image with more pixels than this is halved first, to fit the usual memory budget.
_HUGE_PIXELS = 100_000_000
# An image that is padded keeps at most this many pixels along its long side.
_MAX_PADDED_LENGTH = 16384


class ImagePlanner:
    """Works out what an image will cost, and how to decode and process it."""

    def __init__(self, processor: ImageProcessor, policy: media.Policy, jpeg_draft: bool) -> None:
        self._processor = processor
        self._policy = policy
        self._jpeg_draft = jpeg_draft

    def plan_pdf_page(self, page: DocumentPage, limits: SizeLimits) -> Recipe:
        """Plan to render the page at the size that the tower sees, so nothing is resampled."""
        max_ratio = self._processor.max_ratio
        _, (width, height) = _pad_if_thin(page.natural_size(), max_ratio)
        first = choose_image_size(self._processor, limits, width, height)
        size = first.cost.size
        if self._processor.pads:  # The processor adds margins, so the page keeps its own shape.
            scale = min(size[0] / width, size[1] / height)
            size = (max(1, round(width * scale)), max(1, round(height * scale)))
        _, size = _pad_if_thin(size, max_ratio)
        # At that size its sides may round otherwise, so the ceiling is checked again.
        final_limits = SizeLimits(first.options, limits.ceiling, math.inf)
        final = choose_image_size(self._processor, final_limits, *size)

        def process(rendered_page: Image.Image) -> Processed:
            return self._processor.process(rendered_page, final.options)

        return Recipe(
            content=(page.file_hash, page.number, size),
            cost=final.cost,
            scratch_bytes=SCRATCH_BYTES_PER_PIXEL * size[0] * size[1],
            process=process,
            render_size=size,
            capped=first.capped or final.capped,
        )

    def plan_image(self, source: Any, limits: SizeLimits, is_file: bool) -> Recipe:
        """Plan an image's bytes, a caller's decoded image, or a TIFF's page."""
        page = None
        if isinstance(source, DocumentPage):
            page = source
            source = page.file
        header = self._probe(source, is_file)
        max_ratio = self._processor.max_ratio
        image_size, padded_size = _pad_if_thin((header.width, header.height), max_ratio)
        is_padded = image_size != padded_size
        sizing = choose_image_size(self._processor, limits, *padded_size)
        target_width, target_height = sizing.cost.size

        draft_size = None  # A JPEG may be decoded at a reduced scale, down to this size.
        if self._jpeg_draft and not is_padded:
            draft_width = int(_JPEG_DRAFT_MARGIN * target_width)
            draft_height = int(_JPEG_DRAFT_MARGIN * target_height)
            draft_size = (draft_width, draft_height)
        num_pixels = _num_decoded_pixels(source, header, draft_size, self._policy)
        is_huge = num_pixels > max(_HUGE_PIXELS, 4 * target_width * target_height)
        halve_first = is_huge and draft_size is not None

        def process() -> Processed:
            image = media.decode_image(source, at_least=draft_size, policy=self._policy)
            if halve_first:
                image = image.reduce(2)
            if is_padded:
                image = image.resize(image_size)
                image = _centre_on_white(image, padded_size)
            media.check_cancelled()
            return self._processor.process(image, sizing.options)

        scratch_bytes = SCRATCH_BYTES_PER_PIXEL * num_pixels
        if halve_first:  # The processor gets a quarter of the pixels, and Pillow holds them all.
            scratch_bytes = scratch_bytes // 4 + 4 * num_pixels
        identity = hashable_image(source) if page is None else (page.file_hash, page.number)
        return Recipe(
            content=(identity, draft_size),
            cost=sizing.cost,
            scratch_bytes=max(header.peak_bytes, scratch_bytes),
            process=process,
            capped=sizing.capped,
        )

    def _probe(self, source: Any, is_file: bool) -> media.ImageHeader:
        try:
            return media.probe_image(source, policy=self._policy)
        except media.MediaError as error:
            message = str(error)
            if is_file:
                message = message.replace("expected an image", "expected a PDF or an image")
            raise type(error)(message) from None


def hashable_image(source: Any) -> object:
    """Return a caller's image in a form that `content_hash` takes."""
    return np.asarray(source) if hasattr(source, "__array__") else source


def _pad_if_thin(size: Size, max_ratio: int | None) -> tuple[Size, Size]:
    """Return an image's size and its padded size, which differ if it is too thin for the model."""
    long_side = max(size)
    short_side = min(size)
    if max_ratio is None or long_side <= max_ratio * short_side:
        return size, size
    length = min(long_side, _MAX_PADDED_LENGTH)
    thickness = max(1, length * short_side // long_side)
    padded_thickness = length // max_ratio + 1
    width, height = size
    if width > height:
        return (length, thickness), (length, padded_thickness)
    return (thickness, length), (padded_thickness, length)


def _centre_on_white(image: Image.Image, size: Size) -> Image.Image:
    canvas = Image.new("RGB", size, "white")
    left = (canvas.width - image.width) // 2
    top = (canvas.height - image.height) // 2
    canvas.paste(image, (left, top))
    return canvas


def _num_decoded_pixels(
    source: Any, header: media.ImageHeader, draft_size: Size | None, policy: media.Policy
) -> int:
    """Return the header's pixels, or fewer for a JPEG that will be decoded at a reduced scale."""
    num_pixels = header.width * header.height
    is_jpeg = isinstance(source, bytes) and source.startswith(b"\xff\xd8")
    if not is_jpeg:
        return num_pixels
    max_reduction = 1 if num_pixels <= policy.max_pixels else 2
    if draft_size:
        draft_reduction = min(header.width // draft_size[0], header.height // draft_size[1])
        max_reduction = max(max_reduction, draft_reduction)
    reduction = max(factor for factor in (1, 2, 4, 8) if factor <= max_reduction)
    return num_pixels // reduction**2
