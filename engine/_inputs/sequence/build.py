"""Builds a `Sequence` from token ids and spans, without a model. It runs in a worker thread."""

from collections.abc import Container
from itertools import islice

from engine._models.positions import rope_positions
from engine._models.step import NO_LONGROPE, PositionScheme
from engine._ops.paging import BLOCK_SIZE
from engine._scheduler.sequence import Sequence, Span

_MAX_OPENING_TOKENS = 4  # Markers such as `<|vision_start|>` come before an item's embeddings.


def build_sequence(
    token_ids: list[int],
    spans: list[Span],
    root_hash: str | None,
    end_of_turn_ids: Container[int],
    longrope_threshold: int = NO_LONGROPE,
    position_scheme: PositionScheme = PositionScheme.MROPE,
) -> Sequence:
    """Return a sequence with its positions, fork points and block hashes, but no reply yet."""
    sequence = Sequence(
        token_ids=token_ids,
        spans=spans,
        root_hash=root_hash,
        rope=rope_positions(spans, position_scheme, longrope_threshold),
        fork_points=_fork_points(token_ids, spans, end_of_turn_ids),
        # Past LongRoPE's threshold the frequencies change, for the earlier tokens too.
        recompute_past_length=longrope_threshold,
    )
    sequence.hash_full_blocks()
    return sequence


def _fork_points(
    token_ids: list[int], spans: list[Span], end_of_turn_ids: Container[int]
) -> frozenset[int]:
    """Return the block edges at which a later prompt is likely to part from this one.

    Chats part after their last message, and after a media item. Of many items, only the first
    counts, and the last, the second last, the fourth last and so on. A chat that loses
    its oldest turns or media parts from its earlier form after its first message, or before its
    first item.
    """
    item_ends = [span.end for span in spans if span.ends_item]
    points = item_ends[:1]
    distance = 1
    while distance <= len(item_ends):
        points.append(item_ends[-distance])
        distance *= 2
    points.append(_end_of_last_turn(token_ids, end_of_turn_ids))
    points += _ends_of_first_message(token_ids, end_of_turn_ids)
    points += [max(0, span.positions[0] - _MAX_OPENING_TOKENS) for span in spans[:1]]
    last = len(token_ids) - 1
    return frozenset(min(point, last) // BLOCK_SIZE * BLOCK_SIZE for point in points)


def _ends_of_first_message(token_ids: list[int], end_of_turn_ids: Container[int]) -> list[int]:
    """Return the position after the first closed message, unless none is closed."""
    ends = (position + 1 for position, token in enumerate(token_ids) if token in end_of_turn_ids)
    return list(islice(ends, 1))


def _end_of_last_turn(token_ids: list[int], end_of_turn_ids: Container[int]) -> int:
    """Return the position after the last closed turn, or the last token's if there is none."""
    last = len(token_ids) - 1
    for position in range(last, 0, -1):
        if token_ids[position - 1] in end_of_turn_ids:
            return position
    return last
