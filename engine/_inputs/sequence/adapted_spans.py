"""Gives a request's media to the towers as its LoRA adapter changes them. Any thread may run it."""

from dataclasses import replace

import msgspec

from engine._models.adapter_identity import Adapter
from engine._scheduler.sequence import Span
from media import content_hash


def adapted_spans(spans: list[Span], adapter: Adapter | None) -> list[Span]:
    """Return the spans with hashes and tiles of the adapter's own, if it changes a tower.

    The pixels stay shared with other requests. The hash covers the adapter's number as well as its
    content, so that no tile waits for another that runs on weights which are about to be freed.
    """
    if adapter is None or adapter.tower_key is None:
        return spans
    adapted = []
    for span in spans:
        mm_hash = content_hash((span.mm_hash, adapter.tower_key, adapter.number))
        tile = span.tile
        if tile is not None:
            tile = msgspec.structs.replace(tile, mm_hash=mm_hash, adapter=adapter.number)
        adapted.append(replace(span, mm_hash=mm_hash, tile=tile))
    return adapted
