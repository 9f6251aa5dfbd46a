"""Collects where a reply departs from its request, so that every protocol can say so.

Whatever serves a request opens `collecting`, and sends the result as headers, gRPC trailers or part
of a batch result. The code that calls the engine adds to it, whichever route it serves. It
may do so from the event loop, or from a worker thread that has the request's context.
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
DROPPED_INPUT = "x-dropped-input"
HEADERS = (SCALED_MEDIA, DROPPED_FRAMES, DROPPED_INPUT, IGNORED_FIELDS)

# Proxies refuse a reply whose headers pass about 4 KiB.
_MAX_HEADER_CHARACTERS = 1024


class AdjustedResult(Protocol):
    """This is any result of the engine that says where it has departed from the request."""

    @property
    def scaled_media(self) -> Mapping[str, tuple[int, int]]: ...

    @property
    def dropped_frames(self) -> Mapping[str, int]: ...

    @property
    def dropped_input(self) -> Sequence[str]: ...

    @property
    def ignored_fields(self) -> Sequence[str]: ...


class Notices:
    """Lists one request's scaled media, dropped frames, dropped input and ignored fields.

    Each entry starts with the path of a field, as the caller wrote it.
    """

    def __init__(self) -> None:
        # The inner dicts serve as ordered sets.
        self._entries: dict[str, dict[str, None]] = {header: {} for header in HEADERS}
        self._unknown_fields: set[str] = set()

    def add_result(self, result: AdjustedResult, names: Mapping[str, str]) -> None:
        """Add a result's adjustments. `names` maps the engine's field names to the caller's."""
        for path, (width, height) in result.scaled_media.items():
            self._add(SCALED_MEDIA, f"{callers_name(path, names)}={width}x{height}")
        for path, num_frames in result.dropped_frames.items():
            self._add(DROPPED_FRAMES, f"{callers_name(path, names)}={num_frames}")
        # A header has room for few of them, and the newest says where the cut is.
        for path in reversed(result.dropped_input):
            self._add(DROPPED_INPUT, callers_name(path, names))
        self.add_ignored(callers_name(path, names) for path in result.ignored_fields)

    def add_ignored(self, paths: Iterable[str]) -> None:
        """Add fields that had no effect on the reply."""
        for path in paths:
            self._add(IGNORED_FIELDS, path)

    def add_unknown(self, paths: Iterable[str]) -> None:
        """Add fields that we do not know. One that many items of a list have is named only once."""
        for path in paths:
            path_without_indices = re.sub(r"\[\d+\]", "", path)
            if path_without_indices not in self._unknown_fields:
                self._unknown_fields.add(path_without_indices)
                self._add(IGNORED_FIELDS, path)

    def _add(self, header: str, entry: str) -> None:
        self._entries[header][entry] = None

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
            self.add_ignored(callers_name(path, names) for path in added)

    def entries(self) -> dict[str, list[str]]:
        """Return all entries, under the name of each header that has any."""
        return {header: list(entries) for header, entries in self._entries.items() if entries}

    def headers(self) -> dict[str, str]:
        """Return the entries as HTTP headers of limited length."""
        return {header: _header_value(entries) for header, entries in self.entries().items()}


def _header_value(entries: list[str]) -> str:
    """Join as many entries as fit, and count the rest. A schema's keys may hold any character."""
    shown: list[str] = []
    length = 0
    for entry in entries:
        encoded = quote(entry, safe="[]=$", errors="replace")
        length += len(encoded) + 2
        if length > _MAX_HEADER_CHARACTERS:
            shown.append(f"+{len(entries) - len(shown)} more")
            break
        shown.append(encoded)
    return ", ".join(shown)


_current: ContextVar[Notices] = ContextVar("foveal_notices")


@contextmanager
def collecting(notices: Notices | None = None) -> Iterator[Notices]:
    """Make `notices`, or a new collection, the current one within the block."""
    notices = notices or Notices()
    token = _current.set(notices)
    try:
        yield notices
    finally:
        _current.reset(token)


def current_notices() -> Notices:
    """Return the notices of the request that is being served."""
    return _current.get()
