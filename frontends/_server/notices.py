"""Collects where a reply departs from its request, so that every protocol can say so.

Whatever serves a request opens `collecting`, and sends the result as headers, gRPC trailers or part
of a batch result. The code that calls the engine adds to it, whichever route it serves.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol
from urllib.parse import quote

from frontends._server.errors import callers_name, renaming

SCALED_MEDIA = "x-scaled-media"
DROPPED_FRAMES = "x-dropped-frames"
IGNORED_FIELDS = "x-ignored-fields"
HEADERS = (SCALED_MEDIA, DROPPED_FRAMES, IGNORED_FIELDS)

_LONGEST_HEADER = 1024  # characters. Proxies refuse a reply whose headers pass about 4 KiB.


class Adjusted(Protocol):
    """Any result of the engine that says where it has departed from the request."""

    @property
    def scaled_media(self) -> Mapping[str, tuple[int, int]]: ...

    @property
    def dropped_frames(self) -> Mapping[str, int]: ...

    @property
    def ignored_fields(self) -> Sequence[str]: ...


class Notices:
    """Each entry starts with a field, by the name that the caller knows it as."""

    def __init__(self) -> None:
        # The inner dicts serve as ordered sets.
        self._entries: dict[str, dict[str, None]] = {header: {} for header in HEADERS}
        self._unknown_kinds: set[str] = set()

    def add_result(self, result: Adjusted, names: Mapping[str, str]) -> None:
        for place, (width, height) in result.scaled_media.items():
            self._entries[SCALED_MEDIA][f"{callers_name(place, names)}={width}x{height}"] = None
        for place, count in result.dropped_frames.items():
            self._entries[DROPPED_FRAMES][f"{callers_name(place, names)}={count}"] = None
        self.add_ignored(callers_name(place, names) for place in result.ignored_fields)

    def add_ignored(self, places: Iterable[str]) -> None:
        self._entries[IGNORED_FIELDS].update(dict.fromkeys(places))

    def add_unknown(self, places: Iterable[str]) -> None:
        """Add fields that we do not know. One that many items of a list have is named only once."""
        for place in places:
            kind = re.sub(r"\[\d+\]", "", place)
            if kind not in self._unknown_kinds:
                self._unknown_kinds.add(kind)
                self.add_ignored([place])

    @contextmanager
    def translating(self, names: Mapping[str, str]) -> Iterator[None]:
        """Give the caller's names to the fields that the block ignores or raises an error about."""
        earlier = self._entries[IGNORED_FIELDS]
        self._entries[IGNORED_FIELDS] = {}
        try:
            with renaming(names):
                yield
        finally:
            added = self._entries[IGNORED_FIELDS]
            self._entries[IGNORED_FIELDS] = earlier
            self.add_ignored(callers_name(place, names) for place in added)

    def entries(self) -> dict[str, list[str]]:
        """Return all entries, under the name of each header that has any."""
        return {header: list(entries) for header, entries in self._entries.items() if entries}

    def headers(self) -> dict[str, str]:
        return {header: _header_value(entries) for header, entries in self.entries().items()}


def _header_value(entries: list[str]) -> str:
    """Join as many entries as fit, and count the rest. A schema's keys may hold any character."""
    shown: list[str] = []
    length = 0
    for entry in entries:
        encoded = quote(entry, safe="[]=$", errors="replace")
        length += len(encoded) + 2
        if length > _LONGEST_HEADER:
            shown.append(f"+{len(entries) - len(shown)} more")
            break
        shown.append(encoded)
    return ", ".join(shown)


_current: ContextVar[Notices] = ContextVar("foveal_notices")


@contextmanager
def collecting(notices: Notices | None = None) -> Iterator[Notices]:
    notices = notices or Notices()
    token = _current.set(notices)
    try:
        yield notices
    finally:
        _current.reset(token)


def current_notices() -> Notices:
    """Return those of the request that is being served."""
    return _current.get()
