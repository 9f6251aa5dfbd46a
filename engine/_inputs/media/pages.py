"""A document's pages as images, and how many of them a request may hold.

Pages are counted on the event loop, and sized in media workers.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

import media
from engine._api.errors import ContextLengthError
from engine._api.settings import Settings
from engine._inputs.chat.parts import Part
from engine._inputs.length.token_budget import TokenBudget

_PIXELS_PER_POINT = 2  # This is 144 dpi.
# Scanners and slide makers give pages any size in points, which says little about their print.
_MIN_PIXELS = 1_000_000
_MAX_PIXELS = 4_000_000


class DocumentPage(msgspec.Struct, frozen=True):
    """A page of a PDF or a TIFF. Only a PDF's has a `width` and a `height`, which are in points."""

    file: bytes | media.TiffPage
    file_hash: str
    number: int  # It counts from 1.
    width: float = 0
    height: float = 0

    @property
    def is_pdf(self) -> bool:
        """Return whether the page has to be rendered, where a TIFF's is decoded."""
        return isinstance(self.file, bytes)

    def natural_size(self) -> tuple[int, int]:
        """Return the size of the image that a PDF's page counts as."""
        width = float(self.width)
        height = float(self.height)
        area = width * height
        if not 0 < area < math.inf:
            raise media.MediaError("the page is missing or damaged")
        num_pixels = min(max(area * _PIXELS_PER_POINT**2, _MIN_PIXELS), _MAX_PIXELS)
        scale = math.sqrt(num_pixels / area)
        return max(1, round(width * scale)), max(1, round(height * scale))


class Document(msgspec.Struct, frozen=True):
    """A PDF or a TIFF, and the pages that its part chooses."""

    num_pages: int
    chosen_pages: list[int]
    page: Callable[[int], DocumentPage]  # A page is built only once the count has been allowed.

    def refusal(self, reason: str) -> str:
        """Return the message that refuses the document for having too many pages."""
        count = f"{self.num_pages} pages"
        if len(self.chosen_pages) != self.num_pages:
            count += f" ({len(self.chosen_pages)} are chosen)"
        return f"the document has {count}, and {reason}; choose fewer with `pages`"


class PageCounter:
    """Counts the pages of a request's documents against its limits, each page as an image."""

    def __init__(self, parts: Sequence[Part], settings: Settings, allow_several: bool) -> None:
        # Each part counts as one item from the start, so only a document's further pages are added.
        max_items = settings.max_media_items
        reason = f"a request may hold {max_items} media items, of which a page is one"
        limits = [(max_items - len(parts), reason)]
        max_images = settings.limit_mm_per_prompt.get("image")
        if max_images is not None:
            num_images = sum(1 for part in parts if part.modality == "image")
            reason = f"a request may hold {max_images} images or pages"
            limits.append((max_images - num_images, reason))
        if not allow_several:
            limits = [(0, "only a chat has places for more than one")]
        self._num_spare, self._reason = min(limits)

    def add(self, document: Document) -> None:
        """Count the document's chosen pages, and raise if the request now has too many."""
        self._num_spare -= len(document.chosen_pages) - 1
        if self._num_spare < 0:
            raise media.MediaError(document.refusal(self._reason))


@contextmanager
def naming_page(source: object) -> Iterator[None]:
    """Put the page's number before a media error in the block, if `source` is a page."""
    try:
        yield
    except media.MediaError as error:
        if not isinstance(source, DocumentPage):
            raise
        raise type(error)(f"page {source.number}: {error}") from None


def check_documents_fit(
    documents: Sequence[tuple[Part, Document]], budget: TokenBudget, num_media_tokens: int
) -> None:
    """Blame the longest document of several pages, if the media leaves no tokens for the reply."""
    if not documents or budget.fits(num_media_tokens):
        return
    part, document = max(documents, key=lambda pair: len(pair[1].chosen_pages))
    if len(document.chosen_pages) <= 1:
        return
    total = budget.num_text_tokens + num_media_tokens
    reason = budget.overflow_message(f"its {total} or more tokens leave too few for the reply")
    message = document.refusal(reason)
    if not part.low_detail:
        message += ', or send "detail": "low"'
    raise ContextLengthError(message, part.where)
