"""One request as the scheduler sees it. Built in a worker, then owned by the scheduler thread."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine._api.errors import InvalidRequestError
from engine._scheduler.block_pool import BLOCK
from media import content_hash

if TYPE_CHECKING:
    from torch import Tensor

    from engine._sampling.reply import Reply
    from engine._sampling.sampler import Choice, Sampler

_MAX_POSITION = 1 << 24  # the last that fp32 holds exactly
EMBEDDINGS = "embeddings"  # a tile with a tensor of this name needs no tower
PENDING = -1  # stands last among a sequence's tokens for one that the device is still choosing


class Grid(msgspec.Struct, frozen=True, array_like=True):
    """Where M-RoPE puts a tile's tokens, from the start of its item."""

    height: Annotated[int, msgspec.Meta(ge=1)]
    width: Annotated[int, msgspec.Meta(ge=1)]
    time: Annotated[int, msgspec.Meta(ge=0, le=_MAX_POSITION)] = 0
    joined: bool = False  # to the tile before it, whose start it shares


class Tile(msgspec.Struct, frozen=True):
    """The least that a tower encodes by itself: a tile, a frame, or a whole item."""

    key: str  # covers the tensors, the model and the cache salt
    tensors: Mapping[str, Tensor]
    tokens: int
    grid: Grid | None = None


@dataclass(eq=False, slots=True)
class Span:
    """A tile's place in a prompt. It holds the tile until it has the embeddings instead."""

    key: str
    positions: list[int]  # ascending; one for each row of the embeddings
    tile: Tile | None
    embeddings: Tensor | None = None
    grid: Grid | None = None

    def fill(self, embeddings: Tensor) -> None:
        self.tile, self.embeddings = None, embeddings


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated
    spans: list[Span]  # in order
    root_key: str | None  # covers the model and the cache salt; None turns prefix caching off
    reply: Reply | None = None  # None asks for the spans' embeddings only
    arrival: int = 0
    computed: int = 0  # tokens whose keys and values are in the cache
    cached: int | None = None  # prompt tokens found there when it first ran
    blocks: list[int] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)  # of its full blocks
    served: int = 0  # the last step that it had a part in
    started_at: float | None = None
    left: bool = False  # the scheduler, for good
    # Rope's three positions for each token up to the last grid. Later ones are shifted indices.
    rope: NDArray[np.int32] = field(init=False)
    rope_shift: int = field(init=False)

    def __post_init__(self) -> None:
        gridded = [
            (span.positions[0], span.grid) for span in self.spans if span.grid and self.tokens
        ]
        pieces, done, start, following = [np.zeros((3, 0), int)], 0, 0, 0
        for first, grid in gridded:
            pieces.append(np.tile(following + np.arange(first - done), (3, 1)))
            following += first - done
            start = start if grid.joined else following
            places = np.indices((1, grid.height, grid.width)).reshape(3, -1) + start
            places[0] += grid.time
            pieces.append(places)
            done, following = first + places.shape[1], max(following, int(places.max()) + 1)
        if following > _MAX_POSITION:
            raise InvalidRequestError("the media spans too long a time", "messages")
        self.rope, self.rope_shift = np.hstack(pieces).astype(np.int32), following - done

    @property
    def sampler(self) -> Sampler:
        assert self.reply is not None
        return self.reply.sampler

    @property
    def behind(self) -> int:
        return len(self.tokens) - self.computed

    def spans_within(self, start: int, end: int) -> Iterator[tuple[Span, slice]]:
        """Each span that has tokens from `start` to `end`, and the rows of their embeddings."""
        first = bisect_left(self.spans, start, key=lambda span: span.positions[-1])
        for span in map(self.spans.__getitem__, range(first, len(self.spans))):
            if span.positions[0] >= end:
                return
            rows = slice(bisect_left(span.positions, start), bisect_left(span.positions, end))
            if rows.start < rows.stop:
                yield span, rows

    def extend_keys(self) -> None:
        """Key each newly full block by all before it, its tokens, and the media inside it."""
        if self.root_key is None:
            return
        for start in range(len(self.keys) * BLOCK, len(self.tokens) - BLOCK + 1, BLOCK):
            end = start + BLOCK
            parent = self.keys[-1] if self.keys else self.root_key
            media = [
                (
                    span.key,
                    span.grid and msgspec.structs.astuple(span.grid),
                    rows.start,
                    [at - start for at in span.positions[rows]],
                )
                for span, rows in self.spans_within(start, end)
            ]
            self.keys.append(content_hash((parent, self.tokens[start:end], media)))


class Flight(NamedTuple):
    """A step that has been launched, and how to get the next token of each who caught up."""

    choices: Mapping[Sequence, Callable[[], Choice]]
    lingers: bool  # the next step may be launched before these are read
