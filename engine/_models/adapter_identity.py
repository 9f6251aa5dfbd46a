"""Identifies an adapter to requests, to the caches and to saved encodings.

Any thread may use this module.
"""

from collections.abc import Mapping

import msgspec

from engine._models.adapters.store import AdapterWeights
from engine._models.chat_formats import ChatFormat
from media import content_hash


class Adapter(msgspec.Struct, frozen=True, eq=False, weakref=True, kw_only=True):
    """A LoRA adapter, as requests and sequences refer to it."""

    name: str
    number: int  # Steps and tiles know it by this.
    content_key: str  # This is the hash of its weights, which salts the prefix cache.
    tower_key: str | None  # If it changes a tower or a projector, this is the hash of that part.
    chat_format: ChatFormat


def describe_adapter(
    name: str, number: int, weights: AdapterWeights, chat_format: ChatFormat
) -> Adapter:
    """Return the adapter that has these weights, with their hashes."""
    tower_key = _hash_pairs(weights.towers) if weights.towers else None
    return Adapter(
        name=name,
        number=number,
        content_key=content_hash((_hash_pairs(weights.decoder), tower_key)),
        tower_key=tower_key,
        chat_format=chat_format,
    )


def _hash_pairs(pairs: Mapping[str, object]) -> str:
    return content_hash([(module, pairs[module]) for module in sorted(pairs)])


def towers_fingerprint(base_fingerprint: str, tower_key: str | None) -> str:
    """Return the fingerprint that saved encodings have, under an adapter with this `tower_key`."""
    if tower_key is None:
        return base_fingerprint
    return content_hash((base_fingerprint, tower_key))
