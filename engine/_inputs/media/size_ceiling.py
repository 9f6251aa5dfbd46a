"""Keeps a request's preprocessing options within the size that the engine's own options allow.

It compares costs and not options, so it holds for every family and for each way to spell a size.
It runs in the text and media workers.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from engine._models.families.processors import Cost

CostAt = Callable[[int, int, Any], Cost]  # It takes a width, a height and a family's options.

_HUGE_PIXELS = 1 << 31  # No bound on an image's size exceeds this.
# Each pair is two spellings of one bound. Either may be inside `size`, and the first beside it.
_BOUND_SPELLINGS = (("min_pixels", "shortest_edge"), ("max_pixels", "longest_edge"))


def merge_processor_kwargs(
    defaults: Mapping[str, Any], requested: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a request's options over the engine's, however each of them spells a bound.

    For example, a request's `{"size": {"longest_edge": 500}}` replaces the engine's `max_pixels`.
    """
    options = {**defaults, **requested}
    requested_size = requested.get("size")
    if not isinstance(requested_size, Mapping):
        return options
    default_size = dict(defaults.get("size", {}))
    for pixels_name, edge_name in _BOUND_SPELLINGS:
        if pixels_name in requested_size or edge_name in requested_size:
            default_size.pop(pixels_name, None)
            default_size.pop(edge_name, None)
            if pixels_name not in requested:
                options.pop(pixels_name, None)
    options["size"] = {**default_size, **requested_size}
    return options


def exceeds_ceiling(cost_at: CostAt, width: int, height: int, requested: Any, ceiling: Any) -> bool:
    """Return whether `requested` makes an item larger than `ceiling` makes any item of its shape.

    For example, under a `max_pixels` of 1,000,000, a request's `min_pixels` may enlarge a small
    image to 500,000 pixels, though the engine's own options would leave it small.
    """
    cost = cost_at(width, height, requested)
    scale = math.ceil(math.sqrt(_HUGE_PIXELS / (width * height)))
    ceiling_cost = cost_at(width, height, ceiling)
    ceiling_cost_if_huge = cost_at(width * scale, height * scale, ceiling)
    if cost.tokens > max(ceiling_cost.tokens, ceiling_cost_if_huge.tokens):
        return True
    # Some processors cannot count their tokens ahead, and then only the size tells.
    max_pixels = max(math.prod(ceiling_cost.size), math.prod(ceiling_cost_if_huge.size))
    return math.prod(cost.size) > max_pixels
