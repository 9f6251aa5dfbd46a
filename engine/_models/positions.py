"""Computes the rotary positions of a prompt's tokens. It keeps no state, so any thread may use it.

With M-RoPE, a token has three positions: in time, height and width. They are equal for text, and
follow the grid for an image. For example, take two text tokens, an image of 2 by 2, and more text:

    time    0 1   2 2 2 2   4 5
    height  0 1   2 2 3 3   4 5
    width   0 1   2 3 2 3   4 5

The image's four tokens have used up only two positions, so all later text has a `shift` of -2.

With XD-RoPE, they are the column, the row, and the image's index in the prompt. An image has a
marker at each end, and text and markers have their own index on every axis. So there is no shift:

    column  0 1   2  0 1 0 1  7   8 9
    row     0 1   2  0 0 1 1  7   8 9
    image   0 1   2  0 0 0 0  7   8 9
"""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from engine._api.encoded import MAX_POSITION, Grid
from engine._api.errors import InvalidRequestError
from engine._models.step import PositionScheme, RopePositions


class PlacedTile(Protocol):
    """A tile whose tokens lie in a prompt from `start` up to `end`."""

    @property
    def start(self) -> int: ...

    @property
    def end(self) -> int: ...

    @property
    def grid(self) -> Grid | None: ...


def rope_positions(
    spans: Sequence[PlacedTile], scheme: PositionScheme, longrope_threshold: int
) -> RopePositions:
    """Return the positions for a prompt with these spans. One without a grid counts as text."""
    if scheme is PositionScheme.XD_ROPE:
        return _xd_rope_positions(spans, longrope_threshold)
    return _mrope_positions(spans, longrope_threshold)


def _xd_rope_positions(spans: Sequence[PlacedTile], longrope_threshold: int) -> RopePositions:
    num_tokens = spans[-1].end if spans else 0
    positions = np.tile(np.arange(num_tokens, dtype=np.int32), (3, 1))
    for image_index, span in enumerate(spans):
        if span.grid is None:
            continue
        rows, columns = np.indices((span.grid.height, span.grid.width)).reshape(2, -1)
        between_markers = slice(span.start + 1, span.end - 1)
        positions[0, between_markers] = columns
        positions[1, between_markers] = rows
        positions[2, between_markers] = image_index
    return RopePositions(explicit=positions, longrope_threshold=longrope_threshold)


def _mrope_positions(spans: Sequence[PlacedTile], longrope_threshold: int) -> RopePositions:
    pieces = [np.zeros((3, 0), int)]
    num_tokens = 0  # that `pieces` covers
    next_position = 0
    item_position = 0  # where the current image or video starts
    for span in spans:
        grid = span.grid
        if grid is None:
            continue
        num_text_tokens = span.start - num_tokens
        pieces.append(np.tile(next_position + np.arange(num_text_tokens), (3, 1)))
        next_position += num_text_tokens
        if not grid.joined:
            item_position = next_position
        tile = np.indices((1, grid.height, grid.width)).reshape(3, -1) + item_position
        tile[0] += grid.time
        pieces.append(tile)
        num_tokens = span.start + tile.shape[1]
        next_position = max(next_position, int(tile.max()) + 1)
    if next_position > MAX_POSITION:
        raise InvalidRequestError("the media spans too long a time", "messages")
    return RopePositions(
        explicit=np.hstack(pieces).astype(np.int32),
        shift=next_position - num_tokens,
        longrope_threshold=longrope_threshold,
    )
