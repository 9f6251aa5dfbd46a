"""Holds what the parent tells a replica's process, and the ids that lead back to a replica."""

import re

import msgspec

from engine import Settings

_TAGGED_ID = re.compile(r"_[0-9a-f]{12}r(?P<index>\d{1,4})x\d*$")


class ReplicaConfig(msgspec.Struct, frozen=True, kw_only=True):
    """A replica's instructions, which it reads as JSON from the first line of standard input."""

    index: int
    settings: Settings
    flags: frozenset[str]  # An error may name these in place of settings.
    socket_path: str
    root_path: str
    files_folder: str  # The parent stores the uploaded files here.
    # This is an open file with no name. A replica that drains leaves its stored responses there,
    # and the one that replaces it takes them.
    handover_descriptor: int


def id_tag(index: int) -> str:
    """Return what a replica puts in the ids of its stored responses, and of their output items."""
    return f"r{index}x"


def index_in_id(stored_id: str) -> int | None:
    """Return the index of the replica that made this id, or None if none did."""
    match = _TAGGED_ID.search(stored_id[-32:])
    return int(match["index"]) if match else None
