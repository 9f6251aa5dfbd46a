"""One choice of a request. Built in a worker, then owned by the scheduler thread."""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Container, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine._api.encoded import MAX_POSITION, Grid
from engine._api.errors import InvalidRequestError
from engine._api.results import Adjustments
from engine._grammars.grammar import Grammar
from engine._models.step import Embeddings, Tile
from engine._ops.paging import BLOCK_SIZE
from engine._outputs.reply import Reply
from engine._pooling.pooler import Pooler
from media import content_hash


@dataclass(eq=False, slots=True)
class Span:
    """A tile's place in a prompt. It holds the tile until it has the embeddings instead."""

    key: str
    positions: list[int]  # ascending; one for each row of the embeddings
    tile: Tile | None
    embeddings: Embeddings | None = None
    grid: Grid | None = None
    bidirectional: bool = (
        False  # its tokens are adjacent and see one another, so one step computes them
    )
    ends_item: bool = False

    def fill(self, embeddings: Embeddings) -> None:
        self.tile, self.embeddings = None, embeddings


_no_blocks = partial(array, "i")


@dataclass(eq=False, slots=True)
class Held:
    """A running sequence's share of the cache. See `Step` for the tables that these fill."""

    blocks: array[int] = field(default_factory=_no_blocks)
    window: array[int] = field(default_factory=_no_blocks)
    window_start: int = 0
    state: array[int] = field(default_factory=_no_blocks)  # what its next step writes
    source: array[int] = field(init=False)  # and reads: the very same array, or a saved state
    room: int = 0  # where its next step must end, at the latest
    reply_state: str = ""  # the key of the last state that it saved within its reply

    def __post_init__(self) -> None:
        self.source = self.state


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]  # the prompt, then what has been generated; see `Step` for negative ones
    spans: list[Span]  # in order
    root_key: str | None  # covers the model and the cache salt; None turns prefix caching off
    reply: Reply | None = None  # None asks only for its pooler, or else for the spans' embeddings
    pooler: Pooler | None = None
    grammar: Grammar | None = None  # its reply's
    adjustments: Adjustments = field(default_factory=Adjustments)
    priority: int = 0  # the lowest goes first
    arrival: int = 0
    request: object = None  # the same for all choices and prompts of one request
    surplus: bool | None = None  # whether it is past its request's share. None until it is queued
    computed: int = 0  # tokens whose keys and values are in the cache
    cached: int | None = None  # prompt tokens found there when it first ran
    held: Held = field(default_factory=Held)
    forks: frozenset[int] = frozenset()  # block edges after which another prompt may well differ
    keys: list[str] = field(default_factory=list)  # of its full blocks
    adapter: int = 0  # see `Step`
    long: bool = False  # it is past `KVCacheLayout.short_context`
    last_step: int = 0  # that it had a part in
    started_at: float | None = None
    finished: bool = False  # it has left the scheduler for good
    # Rope's three positions for each token up to the last grid. Later ones are shifted indices.
    rope: NDArray[np.int32] = field(init=False)
    rope_shift: int = field(init=False)
    media_end: int = field(init=False)  # only text follows

    def __post_init__(self) -> None:
        self.media_end = self.spans[-1].positions[-1] + 1 if self.spans else 0
        gridded = [(s.positions[0], s.grid) for s in self.spans if s.grid and self.tokens]
        pieces, done, start, following = [np.zeros((3, 0), int)], 0, 0, 0
        for first, grid in gridded:
            pieces.append(np.tile(following + np.arange(first - done), (3, 1)))
            following += first - done
            start = start if grid.joined else following
            places = np.indices((1, grid.height, grid.width)).reshape(3, -1) + start
            places[0] += grid.time
            pieces.append(places)
            done, following = first + places.shape[1], max(following, int(places.max()) + 1)
        if following > MAX_POSITION:
            raise InvalidRequestError("the media spans too long a time", "messages")
        self.rope, self.rope_shift = np.hstack(pieces).astype(np.int32), following - done

    def fork(self, reply: Reply) -> Sequence:
        """A choice of this prompt. All share its spans, and so hold its media once."""
        other = copy(self)
        other.tokens, other.keys, other.held = list(self.tokens), list(self.keys), Held()
        other.reply = reply
        other.pooler = reply.pooler
        other.grammar = reply.sampler.grammar
        return other

    @property
    def uncomputed(self) -> int:
        return len(self.tokens) - self.computed

    @property
    def skippable(self) -> int:
        """How many tokens the prefix cache may spare it: never the last, nor one to be read."""
        pooler, last = self.pooler, len(self.tokens) - 1
        return min(pooler.start, last) if pooler and pooler.start < pooler.end else last

    def spans_within(self, start: int, end: int) -> Iterator[tuple[Span, slice]]:
        """Each span that has tokens from `start` to `end`, and the rows of their embeddings."""
        first = bisect_left(self.spans, start, key=lambda span: span.positions[-1])
        for span in map(self.spans.__getitem__, range(first, len(self.spans))):
            if span.positions[0] >= end:
                return
            rows = slice(bisect_left(span.positions, start), bisect_left(span.positions, end))
            if rows.start < rows.stop:
                yield span, rows

    def picture_around(self, edge: int) -> tuple[int, int]:
        """Return the bounds of the bidirectional span that a step ending at `edge` would cut."""
        for span, rows in self.spans_within(edge, edge + 1) if edge < self.media_end else ():
            if span.bidirectional and rows.start:
                return span.positions[0], span.positions[-1] + 1
        return edge, edge

    def expect_forks(self, turn_ends: Container[int]) -> None:
        """Chats fork after the last message, and after a media item. Of many items, the first
        counts, and the last, second last, fourth last and so on."""
        ends = [span.positions[-1] + 1 for span in self.spans if span.ends_item]
        points = ends[:1] + [ends[-(1 << n)] for n in range(len(ends).bit_length())]
        last = len(self.tokens) - 1
        points.append(
            next((n for n in range(last, 0, -1) if self.tokens[n - 1] in turn_ends), last)
        )
        self.forks = frozenset(min(point, last) // BLOCK_SIZE * BLOCK_SIZE for point in points)

    def lengthen(self) -> None:
        """Its blocks will hold other keys than those of the same tokens in a short sequence."""
        self.long, self.root_key, self.keys = True, self.root_key and f"{self.root_key} long", []
        self.extend_keys()
        del self.keys[(len(self.tokens) - 1) // BLOCK_SIZE :]  # its last token may not be known yet

    def extend_keys(self) -> None:
        """Key each newly full block by all before it, its tokens, and the media inside it."""
        if self.root_key is None:
            return
        for start in range(
            len(self.keys) * BLOCK_SIZE, len(self.tokens) - BLOCK_SIZE + 1, BLOCK_SIZE
        ):
            end = start + BLOCK_SIZE
            parent = self.keys[-1] if self.keys else self.root_key
            media = [
                (
                    span.key,
                    span.grid and msgspec.structs.astuple(span.grid),
                    rows.start,
                    bytes(at - start for at in span.positions[rows]),
                )
                for span, rows in self.spans_within(start, end)
            ]
            self.keys.append(
                content_hash((parent, array("i", self.tokens[start:end]).tobytes(), media))
            )
