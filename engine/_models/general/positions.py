"""Finds out how a model gives an image's tokens their rotary positions.

The scheduler thread checks the model's positions at start-up. Workers then read each image's grid.
"""

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from engine._api.encoded import Grid
from engine._models.general.hf_processor import HfProcessor
from engine._models.general.refusal import refusal
from engine._models.step import PositionScheme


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
    for scheme, engine_positions in _POSITIONS_BY_SCHEME.items():
        grids = [grid_of(model, image.tensors, image_token, scheme) for image in images]
        expected = torch.cat([indices, engine_positions(is_image, grids)])[-axes:]
        if actual.equal(expected.double()):
            return scheme
    raise refusal("its positions are neither token indices nor rows and columns")


def _runs(is_image: Tensor) -> list[tuple[bool, int]]:
    """Split the prompt into runs of text and of images. Return `(is_image, length)` for each."""
    run_is_image, run_lengths = is_image.unique_consecutive(return_counts=True)
    return list(zip(run_is_image.tolist(), run_lengths.tolist(), strict=True))


def _mrope_positions(is_image: Tensor, grids: list[Grid]) -> Tensor:
    """Return the engine's positions in time, height and width, as [3, tokens]."""
    pieces = []
    next_position = 0
    remaining_grids = iter(grids)
    for is_image_run, length in _runs(is_image):
        grid = next(remaining_grids, None) if is_image_run else None
        if grid and PositionScheme.MROPE.num_tokens(grid) == length:
            rows = torch.arange(grid.height)
            columns = torch.arange(grid.width)
            offsets = torch.cartesian_prod(torch.arange(1), rows, columns).T
        else:
            offsets = torch.arange(length).repeat(3, 1)
        pieces.append(offsets + next_position)
        next_position += int(offsets.max()) + 1
    return torch.cat(pieces, dim=1)


def _xd_rope_positions(is_image: Tensor, grids: list[Grid]) -> Tensor:
    """Return the engine's columns, rows and indices of images, as [3, tokens]."""
    positions = torch.arange(len(is_image)).repeat(3, 1)
    remaining_grids = enumerate(grids)
    start = 0
    for is_image_run, length in _runs(is_image):
        if is_image_run:
            index, grid = next(remaining_grids, (0, None))
            if grid and PositionScheme.XD_ROPE.num_tokens(grid) == length:
                rows = torch.arange(grid.height)
                columns = torch.arange(grid.width)
                cells = torch.cartesian_prod(torch.tensor([index]), rows, columns).T
                positions[:, start + 1 : start + length - 1] = cells.flip(0)
        start += length
    return positions


_POSITIONS_BY_SCHEME = {
    PositionScheme.MROPE: _mrope_positions,
    PositionScheme.XD_ROPE: _xd_rope_positions,
}
