"""Collects where a reply departs from its request, so that every protocol can say so.

Whatever serves a request opens `collecting`, and sends the result as headers, gRPC trailers or part
of a batch result. The code that calls the engine adds to it, whichever route it serves.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Protocol
from urllib.parse import quote

from frontends._server.errors import callers_name

SCALED_MEDIA = "x-scaled-media"
DROPPED_FRAMES = "x-dropped-frames"
IGNORED_FIELDS = "x-ignored-fields"
HEADERS = (SCALED_MEDIA, DROPPED_FRAMES, IGNORED_FIELDS)

_LONGEST_HEADER = 1024  # characters. Proxies refuse a reply whose headers pass about 4 KiB.


class Scaled(Protocol):
    """Any result of the engine whose media may have been scaled down to fit."""

    @property
    def scaled_media(self) -> Mapping[str, tuple[int, int]]: ...

    @property
    def dropped_frames(self) -> Mapping[str, int]: ...


class Notices:
    """Each entry starts with a field, by the name that the caller knows it as."""

    def __init__(self) -> None:
        # The inner dicts serve as ordered sets.
        self._entries: dict[str, dict[str, None]] = {header: {} for header in HEADERS}

    def add_scaling(self, result: Scaled, names: Mapping[str, str]) -> None:
        for place, (width, height) in result.scaled_media.items():
            self._entries[SCALED_MEDIA][f"{callers_name(place, names)}={width}x{height}"] = None
        for place, count in result.dropped_frames.items():
            self._entries[DROPPED_FRAMES][f"{callers_name(place, names)}={count}"] = None

    def add_ignored(self, places: Iterable[str], names: Mapping[str, str]) -> None:
        for place in places:
            self._entries[IGNORED_FIELDS][callers_name(place, names)] = None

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
def collecting() -> Iterator[Notices]:
    notices = Notices()
    token = _current.set(notices)
    try:
        yield notices
    finally:
        _current.reset(token)


def current_notices() -> Notices:
    """Return those of the request that is being served."""
    return _current.get()
