"""Keeps a request's preprocessing options within the size that the engine's own options allow.

It compares costs and not options, so it holds for every family and for each way to spell a size.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from engine._models.families.processors import Cost

CostAt = Callable[[int, int, Any], Cost]  # from a width, a height and a family's options
_HUGE = 1 << 31  # pixels, which no bound on a picture's size exceeds
_EDGES = {"min_pixels": "shortest_edge", "max_pixels": "longest_edge"}


def merged(defaults: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Return a request's options over the engine's, however each of them spells a bound."""
    options = {**defaults, **own}
    size = own.get("size")
    if not isinstance(size, Mapping):
        return options
    inherited = dict(defaults.get("size", {}))
    for name, edge in _EDGES.items():
        if name in size or edge in size:
            inherited.pop(name, None)
            inherited.pop(edge, None)
            if name not in own:
                options.pop(name, None)
    options["size"] = {**inherited, **size}
    return options


def exceeds(cost_at: CostAt, width: int, height: int, asked: Any, ceiling: Any) -> bool:
    """Return whether `asked` makes an item larger than `ceiling` makes any item of its shape.

    For example, under a `max_pixels` of 1,000,000, a request's `min_pixels` may enlarge a small
    picture to 500,000 pixels, though the engine's own options would leave it small.
    """
    cost = cost_at(width, height, asked)
    scale = math.ceil(math.sqrt(_HUGE / (width * height)))
    allowed = [cost_at(width, height, ceiling), cost_at(width * scale, height * scale, ceiling)]
    if cost.tokens > max(each.tokens for each in allowed):
        return True
    # Some processors cannot count their tokens ahead, and then only the size tells.
    return math.prod(cost.size) > max(math.prod(each.size) for each in allowed)
