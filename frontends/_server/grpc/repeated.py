"""Turns a repeated field into a list, once its length is known to be sane."""

from collections.abc import Collection
from typing import Any

from engine import InvalidRequestError


def bounded(values: Collection[Any], name: str, most: int = 16384) -> list[Any]:
    """A message can hold a hundred million values, and listing them would hold the GIL."""
    if len(values) > most:
        raise InvalidRequestError(f"has {len(values):,} values; the limit is {most:,}", name)
    return list(values)
