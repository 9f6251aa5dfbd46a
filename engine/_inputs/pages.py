"""A document's pages as pictures, and how many of them a request may hold."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import msgspec

import media
from engine._api.errors import ContextLengthError
from engine._api.settings import Settings
from engine._inputs.chat import Part
from engine._inputs.fitting import Room

_SCALE = 2  # pixels to a point, which is 144 dpi
# Scanners and slide makers give pages any size in points, which says little about their print.
_LEAST_PIXELS, _MOST_PIXELS = 1_000_000, 4_000_000


class Page(msgspec.Struct, frozen=True):
    """A page of a PDF or a TIFF."""

    file: bytes | media.TiffPage
    digest: str  # of the whole file
    number: int
    width: float = 0  # of a PDF's page, in points
    height: float = 0

    def natural_size(self) -> tuple[int, int]:
        """The size of the picture that a PDF's page counts as."""
        width, height = float(self.width), float(self.height)
        if not 0 < width * height < math.inf:
            raise media.MediaError("the page is missing or damaged")
        pixels = min(max(width * height * _SCALE**2, _LEAST_PIXELS), _MOST_PIXELS)
        scale = math.sqrt(pixels / (width * height))
        return max(1, round(width * scale)), max(1, round(height * scale))


class Document(msgspec.Struct, frozen=True):
    count: int  # of the file's pages
    numbers: list[int]  # of those that its part chooses
    page: Callable[[int], Page]

    def refusal(self, why: str) -> str:
        some = "" if len(self.numbers) == self.count else f" ({len(self.numbers)} are chosen)"
        return f"the document has {self.count} pages{some}, and {why}; choose fewer with `pages`"


@contextmanager
def naming_page(source: object) -> Iterator[None]:
    try:
        yield
    except media.MediaError as error:
        if not isinstance(source, Page):
            raise
        raise type(error)(f"page {source.number}: {error}") from None


def page_limit(
    parts: Sequence[Part], settings: Settings, several: bool
) -> Callable[[Document], None]:
    """Counts a request's documents in turn, each page as an image. All `parts` count as one."""
    spare = settings.max_media_items - len(parts)
    why = f"a request may hold {settings.max_media_items} media items, of which a page is one"
    if (images := settings.limit_mm_per_prompt.get("image")) is not None:
        left = images - sum(part.modality == "image" for part in parts)
        spare, why = min((spare, why), (left, f"a request may hold {images} images or pages"))
    if not several:
        spare, why = 0, "only a chat has places for more than one"

    def admit(document: Document) -> None:
        nonlocal spare
        if (spare := spare - len(document.numbers) + 1) < 0:
            raise media.MediaError(document.refusal(why))

    return admit


def check_fit(
    parts: Sequence[Part], documents: Sequence[Document | None], room: Room, tokens: int
) -> None:
    """If the media's `tokens` leave no room for the reply, blame the longest document."""
    long = [(d, part) for d, part in zip(documents, parts, strict=True) if d and d.numbers[1:]]
    if long and not room.fits(tokens):
        document, part = max(long, key=lambda each: len(each[0].numbers))
        why = room.overflow(f"its {room.text + tokens} or more tokens leave no room for the reply")
        cure = "" if part.low_detail else ', or send "detail": "low"'
        raise ContextLengthError(document.refusal(why) + cure, part.where)
