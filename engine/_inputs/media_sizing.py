"""Chooses the family's options that give an image or a video its size. It runs in a worker."""

from typing import Any

import msgspec

from engine._inputs.size_ceiling import exceeds
from engine._models.families.family import Cost, Family


class SizeLimits(msgspec.Struct, frozen=True):
    """What decides an item's size. `requested` and `ceiling` are a family's options."""

    requested: Any
    ceiling: Any  # They are the engine's own, or None if the request cannot lift them.
    max_embeddings: float


class ChosenSize(msgspec.Struct, frozen=True):
    """The family's options that an item is processed with, and what it then costs."""

    options: Any
    cost: Cost
    capped: bool  # The engine's options took the place of the request's.


def choose_size(
    family: Family, limits: SizeLimits, width: int, height: int, num_frames: int = 0
) -> ChosenSize:
    """Size an image, or with `num_frames` a video, within the limits as far as the family can."""

    def cost_at(width: int, height: int, options: Any) -> Cost:
        if num_frames:
            return family.video_cost(width, height, num_frames, options)
        return family.image_cost(width, height, options)

    capped = False
    if limits.ceiling is not None:
        capped = exceeds(cost_at, width, height, limits.requested, limits.ceiling)
    options = limits.ceiling if capped else limits.requested
    cost = cost_at(width, height, options)
    while cost.tokens > limits.max_embeddings:
        smaller = family.smaller(options, cost, num_frames)
        if not smaller:
            break
        options = smaller
        cost = cost_at(width, height, options)
    return ChosenSize(options, cost, capped)
