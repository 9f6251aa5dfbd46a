"""Chooses the family's options that give an image or a video its size. It runs in a worker."""

from collections.abc import Callable
from typing import Any

import msgspec

from engine._inputs.media.size_ceiling import CostAt, exceeds_ceiling
from engine._models.families.processors import Cost, ImageProcessor, VideoProcessor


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


def choose_image_size(
    processor: ImageProcessor, limits: SizeLimits, width: int, height: int
) -> ChosenSize:
    """Size an image within the limits, as far as the processor can."""
    return _choose_size(processor.cost, processor.smaller, limits, width, height)


def choose_video_size(
    processor: VideoProcessor, limits: SizeLimits, width: int, height: int, num_frames: int
) -> ChosenSize:
    """Size so many frames of a video within the limits, as far as the processor can."""

    def cost_at(width: int, height: int, options: Any) -> Cost:
        return processor.cost(width, height, num_frames, options)

    def shrink(options: Any, cost: Cost) -> Any:
        return processor.smaller(options, cost, num_frames)

    return _choose_size(cost_at, shrink, limits, width, height)


def _choose_size(
    cost_at: CostAt,
    shrink: Callable[[Any, Cost], Any],
    limits: SizeLimits,
    width: int,
    height: int,
) -> ChosenSize:
    capped = False
    if limits.ceiling is not None:
        capped = exceeds_ceiling(cost_at, width, height, limits.requested, limits.ceiling)
    options = limits.ceiling if capped else limits.requested
    cost = cost_at(width, height, options)
    while cost.tokens > limits.max_embeddings:
        smaller = shrink(options, cost)
        if not smaller:
            break
        options = smaller
        cost = cost_at(width, height, options)
    return ChosenSize(options, cost, capped)
