"""The values that pass between the stages of loading media. Any thread may read them."""

from collections.abc import Callable, Iterable

import msgspec

from engine._api.settings import Modality
from engine._inputs.chat.parts import Part
from engine._inputs.media.pages import Document
from engine._models.families.processors import Cost, Processed
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors

Size = tuple[int, int]  # It is a width and a height.

EMBEDDINGS = "embeddings"  # A tile with a tensor of this name needs no tower.
# Preprocessing needs this much for Pillow's image, and for the processor's copies of it.
SCRATCH_BYTES_PER_PIXEL = 15


class MediaItem(msgspec.Struct, frozen=True):
    """A preprocessed image, video or audio clip. The tiles are views of the tensors."""

    modality: Modality
    text: str  # It takes the place of the item's placeholder in the prompt.
    tensors: Tensors
    tiles: list[Tile]
    num_tokens: int  # It counts the text: the embeddings, and the marker tokens around them.

    def num_bytes(self) -> int:
        """Return the memory that the item takes in the cache."""
        return len(self.text) + sum(tensor.nbytes for tensor in self.tensors.values())


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """What the planner of one modality learns from a header. It becomes a `MediaPlan`."""

    content: object  # It is hashed to identify the item.
    cost: Cost
    scratch_bytes: int
    process: Callable[..., Processed]
    render_size: Size | None = None
    num_frames: int = 0
    capped: bool = False  # The engine's options took the place of the request's.


class MediaPlan(msgspec.Struct, frozen=True, kw_only=True):
    """What an item will cost and how to make it, known before anything is decoded."""

    item_hash: str  # It identifies the item in the cache of preprocessed media.
    cost: Cost
    scratch_bytes: int  # They are needed only while the item is being made.
    make: Callable[..., MediaItem]  # It takes no argument, or else a PDF's rendered page.
    scalable: bool = False
    render_size: Size | None = None  # Only a PDF's page has one.
    limited: bool = False  # `max_image_tokens` or the engine's options scaled it down.
    num_frames: int = 0  # They are sampled from a video file.


class PlannedItem(msgspec.Struct, frozen=True):
    """A part, or one page of it, that will become one `MediaItem`."""

    part: Part
    source: object  # It is what `MediaProcessor.plan` takes, kept to plan a smaller size.
    plan: MediaPlan


class PlannedPart(msgspec.Struct, frozen=True):
    """A fetched part, with one planned item, or one for each chosen page of its document."""

    part: Part
    document: Document | None
    items: list[PlannedItem]


def count_embeddings(items: Iterable[PlannedItem]) -> int:
    """Return how many embeddings the items are planned to have."""
    return sum(item.plan.cost.tokens for item in items)
