"""Finds out how a model gives an image's tokens their rotary positions.

The scheduler thread checks the model's positions at start-up. Workers then read each image's grid.
"""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine._api.encoded import Grid
from engine._models.general.hf_processor import HfProcessor
from engine._models.general.refusal import refusal
from engine._models.positions import rope_positions
from engine._models.step import NO_LONGROPE, PositionScheme


class _ImageSpan(NamedTuple):
    start: int
    end: int
    grid: Grid | None


def num_axes(positions: Tensor | None) -> int:
    """Return how many positions a token has in a text model's `position_ids`."""
    if positions is None or positions.ndim != 3:
        return 1
    return len(positions)


def grid_of(
    model: Any, tensors: Mapping[str, Tensor], image_token: int, scheme: PositionScheme
) -> Grid:
    """Return the rows and columns of one image in a model with several axes."""
    get_rope_index = model.base_model.get_rope_index
    parameters = inspect.signature(get_rope_index).parameters
    positions, _ = get_rope_index(**{name: tensors[name] for name in parameters if name in tensors})
    positions = positions[:, 0, tensors["input_ids"][0] == image_token]
    if scheme is PositionScheme.XD_ROPE:
        rows_and_columns = positions[[-2, -3], 1:-1]
    else:
        rows_and_columns = positions[-2:]
    extents = rows_and_columns.amax(1) - rows_and_columns.amin(1) + 1
    height, width = extents.long().tolist()
    return Grid(height, width)


def find_position_scheme(
    positions: Tensor | None, is_image: Tensor, image_token: int, hf: HfProcessor, model: Any
) -> PositionScheme:
    """Return the scheme with which the engine gives the trial's prompt these positions.

    A model for which there is none is refused. One with a single axis needs no grids, and without
    them all schemes are alike.
    """
    if positions is None:
        return PositionScheme.MROPE
    axes = num_axes(positions)
    actual = positions.cpu().reshape(axes, -1).double()
    indices = torch.arange(len(is_image))[None]
    images = hf.single_images if axes > 1 else []
    for scheme in PositionScheme:
        grids = [grid_of(model, image.tensors, image_token, scheme) for image in images]
        expected = torch.cat([indices, _engine_positions(is_image, grids, scheme)])[-axes:]
        if actual.equal(expected.double()):
            return scheme
    raise refusal("its positions are neither token indices nor rows and columns")


def _engine_positions(is_image: Tensor, grids: list[Grid], scheme: PositionScheme) -> Tensor:
    """Return the positions that the engine would give the prompt, as [3, tokens]."""
    run_is_image, run_lengths = is_image.unique_consecutive(return_counts=True)
    remaining_grids = iter(grids)
    spans = []
    start = 0
    for is_image_run, length in zip(run_is_image.tolist(), run_lengths.tolist(), strict=True):
        if is_image_run:
            grid = next(remaining_grids, None)
            if grid and scheme.num_tokens(grid) != length:
                grid = None
            spans.append(_ImageSpan(start, start + length, grid))
        start += length
    positions = rope_positions(spans, scheme, NO_LONGROPE)
    explicit = torch.from_numpy(positions.explicit)
    later_text = torch.arange(explicit.shape[1], len(is_image)) + positions.shift
    return torch.cat([explicit, later_text.repeat(3, 1)], dim=1)
