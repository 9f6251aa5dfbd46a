"""One request as the scheduler sees it. Built in a worker, then owned by the scheduler thread."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import msgspec

from engine._blocks import BLOCK
from engine._settings import Modality
from media import content_hash

if TYPE_CHECKING:
    from torch import Tensor

    from engine._reply import Reply


class Tile(msgspec.Struct, frozen=True):
    """The least that a tower encodes by itself: a tile, a frame, or a whole item."""

    key: str  # covers the tensors, the model and the cache salt
    modality: Modality
    tensors: Mapping[str, Tensor]
    tokens: int


@dataclass(eq=False, slots=True)
class Span:
    """A tile's place in a prompt. It holds the tile until it has the embeddings instead."""

    key: str
    positions: list[int]  # ascending; one for each row of the embeddings
    tile: Tile | None
    embeddings: Tensor | None = None

    def fill(self, embeddings: Tensor) -> None:
        self.tile, self.embeddings = None, embeddings

    def rows(self, start: int, end: int) -> slice | None:
        """The rows of the embeddings that belong to the tokens from `start` to `end`, if any."""
        first, stop = bisect_left(self.positions, start), bisect_left(self.positions, end)
        return slice(first, stop) if first < stop else None


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    spans: list[Span]
    root_key: str | None  # covers the model and the cache salt; None turns prefix caching off
    reply: Reply | None = None  # None asks for the spans' embeddings only
    arrival: int = 0
    computed: int = 0  # tokens whose keys and values are in the cache
    cached: int | None = None  # prompt tokens found there when it first ran
    blocks: list[int] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of its full blocks
    served: int = 0  # the last step that it had a part in
    started_at: float | None = None

    @property
    def behind(self) -> int:
        return len(self.tokens) - self.computed

    def extend_keys(self) -> None:
        """Key each newly full block by all before it, its tokens, and the media inside it."""
        if self.root_key is None:
            return
        for start in range(len(self.keys) * BLOCK, len(self.tokens) - BLOCK + 1, BLOCK):
            end = start + BLOCK
            parent = self.keys[-1] if self.keys else self.root_key
            media = [
                (span.key, rows.start, [at - start for at in span.positions[rows]])
                for span in self.spans
                if (rows := span.rows(start, end))
            ]
            self.keys.append(content_hash((parent, self.tokens[start:end], media)))
