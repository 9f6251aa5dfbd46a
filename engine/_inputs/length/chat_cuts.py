"""Chooses what a chat that is too long loses. It only counts, so any thread may use it.

Nothing is remembered between requests, and yet a chat's cut must stay put for many turns, or each
turn would miss the prefix cache. So a cut is the roundest number among those that would do, from
the least that fits to the most that still fills a sixth of the room. Both ends only grow as the
chat does. For example, with room for 12 frames:

| Frames sent | Cuts that would do | Frames dropped |
|-------------|--------------------|----------------|
| 12          | 0 to 10            | 0              |
| 13          | 1 to 11            | 8              |
| 17          | 5 to 15            | 8              |
| 18          | 6 to 16            | 16             |
"""

import math
from collections.abc import Mapping, Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

import msgspec

_MIN_KEPT_SHARE = 1 / 6  # A cut leaves about this share of the room filled, or more.
_RECENT_SHARE = 1 / 4  # Recent text fills this share of the room, and its media as much.


class Cut(NamedTuple):
    """Says how many of a chat's oldest turns are dropped, and how many of its media parts."""

    turns: int = 0
    media: int = 0


class MediaSize(NamedTuple):
    """What one media part takes of the context, and of the limits on items."""

    turn: int
    num_tokens: int
    modalities: tuple[str, ...]  # There is one for each item, such as a page or a sound track.

    def count_items(self, modality: str | None = None) -> int:
        """Return how many items the part has of this modality, or else of all together."""
        return len(self.modalities) if modality is None else self.modalities.count(modality)


class ChatSizes(msgspec.Struct, frozen=True, kw_only=True):
    """Holds estimates for a chat's turns and media, from the newest back to one that cannot fit."""

    room: int  # These tokens are left beside the system prompt, the tools and the reply.
    num_turns: int
    turn_tokens: Sequence[int]  # They count text alone.
    num_media: int
    num_safe_media: int  # These are in the last turn, which loses nothing.
    media: Sequence[MediaSize]
    max_items: Mapping[str | None, int]  # The key is a modality, or None for all of them together.

    def cut(self, least: Cut) -> Cut:
        """Return the cut that makes the chat fit, and that drops at least as much as `least`."""
        text_room = self.room - self._claim_of_recent_media()
        turns = _batch(self.num_turns, self.turn_tokens, text_room, least.turns, num_safe=1)
        media_room = self.room - sum(self.turn_tokens[: self.num_turns - turns])
        if turns:
            # What dropped turns have freed is for text, so that no dropped media comes back.
            media_room = min(media_room, self._share_of_media())
        loads = self._loads(media_room)
        return Cut(turns, _batch(self.num_media, loads, 1, least.media, self.num_safe_media))

    def deeper_than(self, cut: Cut) -> Cut | None:
        """Return the next cut to try if this one has not fitted after all, or None at the end."""
        can_drop_media = cut.media < self.num_media - self.num_safe_media
        can_drop_turns = cut.turns < self.num_turns - 1
        kept_media = self.media[: self.num_media - cut.media]
        exceeds_claim = sum(size.num_tokens for size in kept_media) > self._claim_of_recent_media()
        if can_drop_media and (exceeds_claim or not can_drop_turns):
            return self.cut(Cut(cut.turns, cut.media + 1))
        if can_drop_turns:
            return self.cut(Cut(cut.turns + 1, cut.media))
        return None

    def _share_of_media(self) -> int:
        """Return a quarter of the room, or more if the newest turn with media takes more."""
        newest = [size.num_tokens for size in self.media if size.turn == self.media[0].turn]
        return max(int(self.room * _RECENT_SHARE), sum(newest))

    def _claim_of_recent_media(self) -> int:
        """Return the tokens that old text must leave to the media of the latest turns."""
        num_recent_turns = max(1, _count_fitting(self.turn_tokens, self.room * _RECENT_SHARE))
        recent = [size for size in self.media if size.turn >= self.num_turns - num_recent_turns]
        return min(self._share_of_media(), sum(size.num_tokens for size in recent))

    def _loads(self, media_room: int) -> list[float]:
        """Return how much each part adds to the share that is taken of the tightest limit."""
        totals = [accumulate(size.num_tokens / max(media_room, 0.1) for size in self.media)]
        for modality, limit in self.max_items.items():
            counts = [size.count_items(modality) for size in self.media]
            totals.append(accumulate([count / max(limit, 0.1) for count in counts]))
        tightest = [max(shares) for shares in zip(*totals, strict=True)]
        return [after - before for before, after in zip([0, *tightest], tightest, strict=False)]


def images_to_drop(num_images: int, num_to_keep: int) -> int:
    """Return how many go, in batches of `num_to_keep`, so that at least that many stay."""
    if num_to_keep == 0:
        return num_images
    return max(0, num_images // num_to_keep - 1) * num_to_keep


def _batch(count: int, sizes: Sequence[float], room: float, least: int, num_safe: int) -> int:
    """Return how many of `count` things to drop. `sizes` has those of the newest ones."""
    most = count - num_safe
    low = min(most, max(least, count - _count_fitting(sizes, room)))
    high = min(most, count - _count_fitting(sizes, room * _MIN_KEPT_SHARE))
    if high < low:  # The estimates were far too small, so this goes on by halves.
        high = (low + most) // 2
    return _roundest(low, high)


def _count_fitting(sizes: Sequence[float], room: float) -> int:
    totals = accumulate(sizes)
    return len(list(takewhile(lambda total: total <= room or math.isclose(total, room), totals)))


def _roundest(low: int, high: int) -> int:
    """Return the number in this inclusive range that is divisible by the highest power of two."""
    number = high
    while number and number & (number - 1) >= low:
        number &= number - 1  # This clears the lowest bit that is set.
    return number
