"""Tokenises a long text window by window, to the ids that one call would give. Runs in a worker.

A tokenizer needs some hundreds of bytes for each token of a call, and cannot be interrupted. With
windows, that scratch has a fixed size, and the work can stop between any two.

A window's last tokens may be wrong, as its text ends early. So it is cut between two tokens well
before its end, and the next window starts at that cut. The cut counts only if both windows give
the same tokens after it:

    window 1   ... | the| quick| brown| fox| ju|
    window 2            | quick| brown| fox| jumps| over| ...
                        ^ the cut, confirmed by " quick", " brown" and " fox"
"""

import sys
from array import array
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tokenizers

from engine._api.errors import InvalidRequestError
from media import check_cancelled, content_hash

# These five are counts of characters.
WINDOW = 1 << 14
_OVERLAP = 1024  # A cut is at least this far from the end of its window.
_UNSURE_TAIL = 256  # The text that follows a window could still change the tokens of these.
_MAX_WINDOW = 1 << 17
_CUT_SPACING = 37  # Cuts are spread out, so that one odd word does not spoil them all.

_MAX_CUTS = 8  # This many are tried before a window is made larger.


class _Cut(NamedTuple):
    """A place between two tokens at which the next window may start."""

    offset: int  # This counts characters in the window's text.
    token: int  # This is the index of the first token after the cut.
    sure_end: int  # This is the index of the first token that could still change.


class _Window(NamedTuple):
    """The tokens of a piece of text."""

    ids: list[int]
    ends: "array[int]"  # Each token ends at this offset in the window's text.
    cuts: list[_Cut]  # The latest comes first.


class WindowCache:
    """Keeps the windows of one prompt, for other prompts that start with the same text.

    One thread fills it while `recording` is set. After that, any number may read it.
    """

    def __init__(self) -> None:
        self.recording = True
        self.windows: dict[str, _Window] = {}

    @property
    def nbytes(self) -> int:
        """Return about the memory that the windows take."""
        return sum(sys.getsizeof(part) for window in self.windows.values() for part in window)


class LongText:
    """Tokenises text in windows, and translates the backend's ids through `real_ids`.

    `lead` is put before each later window, or the tokenizer would take that for a text's start.
    """

    def __init__(self, backend: tokenizers.Tokenizer, real_ids: Sequence[int], lead: str) -> None:
        self._backend = backend
        self._real_ids = real_ids
        self._lead = lead
        self._num_lead_tokens = len(backend.encode(lead, add_special_tokens=False)) if lead else 0

    def encode(self, text: str, cache: WindowCache | None) -> Iterator[list[int]]:
        """Yield the text's ids in pieces, without the special tokens that a tokenizer adds."""
        start = 0
        size = WINDOW
        window = self._window(text, start, size, cache)
        while start + size < len(text):
            for cut in window.cuts:
                following = self._window(text, start + cut.offset, WINDOW, cache)
                if _agree(window, cut, following):
                    yield window.ids[: cut.token]
                    start += cut.offset
                    size = WINDOW
                    window = following
                    break
            else:
                size *= 2
                if size > _MAX_WINDOW:
                    message = f"the text has over {_MAX_WINDOW:,} blank characters in a row"
                    raise InvalidRequestError(f"{message}, or as long a token", "messages")
                window = self._window(text, start, size, cache)
        yield window.ids

    def _window(self, text: str, start: int, size: int, cache: WindowCache | None) -> _Window:
        """Return the window of `size` characters from `start`, from the cache if it is there."""
        check_cancelled()
        piece = text[start : start + size]
        is_first = start == 0
        if cache is None:
            return self._tokenize(piece, is_first)
        digest = content_hash((is_first, piece))
        window = cache.windows.get(digest)
        if window is None:
            window = self._tokenize(piece, is_first)
        if cache.recording:
            cache.windows[digest] = window
        return window

    def _tokenize(self, piece: str, is_first: bool) -> _Window:
        lead = "" if is_first else self._lead
        num_skipped = 0 if is_first else self._num_lead_tokens
        # The batch call is the one that releases the GIL.
        [encoding] = self._backend.encode_batch([lead + piece], add_special_tokens=False)
        ids = [self._real_ids[token] for token in encoding.ids[num_skipped:]]
        spans = encoding.offsets[num_skipped:]
        starts = [start - len(lead) for start, _ in spans]
        ends = array("i", [end - len(lead) for _, end in spans])
        return _Window(ids, ends, _find_cuts(piece, starts, ends))


def _find_cuts(piece: str, starts: Sequence[int], ends: Sequence[int]) -> list[_Cut]:
    """Return cuts to try, the latest first. `starts` and `ends` are the tokens' offsets."""
    length = len(piece.rstrip())
    sure_end = bisect_right(ends, length - _UNSURE_TAIL)
    latest = min(bisect_right(ends, length - _OVERLAP), sure_end - 1)
    cuts: list[_Cut] = []
    for token in range(latest, 0, -1):
        # A token's span may leave out its leading space, or the marks that a normaliser has merged
        # into its last letter.
        offset = ends[token - 1]
        if not piece[offset : starts[token]].isspace():
            offset = starts[token]
        if offset < len(piece) // 4 or len(cuts) == _MAX_CUTS:
            break
        inside_character = offset < ends[token - 1]
        # How a run of white space is split can depend on both of its ends.
        inside_blanks = piece[offset - 1 : offset + 1].isspace()
        near_another = len(cuts) > 1 and cuts[-2].offset - offset < _CUT_SPACING
        if not (inside_character or inside_blanks or near_another):
            cuts.append(_Cut(offset, token, sure_end))
    return cuts


def _agree(window: _Window, cut: _Cut, following: _Window) -> bool:
    """Return whether both windows have the same tokens after the cut, for the same characters."""
    expected = window.ids[cut.token : cut.sure_end]
    if following.ids[: len(expected)] != expected:
        return False
    return cut.offset + following.ends[len(expected) - 1] == window.ends[cut.sure_end - 1]
