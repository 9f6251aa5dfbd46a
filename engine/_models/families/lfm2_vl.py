"""LFM2-VL and LFM2.5-VL, which put SigLIP 2 before LFM2's decoder.

A small image is one tile, of about its own shape. A large one is a grid of square tiles, and such a
tile of the whole image follows as its thumbnail. No tile is padded.
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby, product
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from PIL.Image import Image
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.image_utils import SizeDict
from transformers.models.lfm2_vl.image_processing_lfm2_vl import (
    find_closest_aspect_ratio,
    round_by_factor,
)

from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Settings
from engine._models.checkpoint import Weights
from engine._models.families.encoder import MultimodalEncoder
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.families.lfm2 import load_lfm2
from engine._models.families.processors import Cost, ImageProcessor, Processed
from engine._models.layers.linear import Linear
from engine._models.layers.norms import LayerNorm
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.siglip import Siglip2
from engine._models.towers.slices import SlicedLinear
from engine._models.towers.tiles import Tensors

_MAX_TILES = 10  # The vocabulary has tokens for this many rows and columns.
_MAX_IMAGE_TOKENS = 512
_PROJECTOR_NORM_EPS = 1e-5
_PIXELS = "pixel_values"


class Lfm2VlOptions(msgspec.Struct, frozen=True):
    """LFM2-VL's `mm_processor_kwargs`. The tokens bound a small image, or a thumbnail."""

    do_image_splitting: bool
    min_tiles: int
    max_tiles: int
    min_image_tokens: int
    max_image_tokens: int


class _Tiling(msgspec.Struct, frozen=True):
    """How an image is cut. Without a grid of square tiles, `columns` and `rows` are 1."""

    columns: int
    rows: int
    whole_size: tuple[int, int]  # This is the width and height of a tile of the whole image.

    @property
    def has_grid(self) -> bool:
        """Return whether the image is cut into square tiles."""
        return self.columns * self.rows > 1


def _grids(min_tiles: int, max_tiles: int) -> list[tuple[int, int]]:
    """Return the columns and rows of each grid with that many tiles, the smallest grids first.

    Grids of one size keep the order of a set. The checkpoint's processor breaks ties by it.
    """
    counts = range(1, max_tiles + 1)
    pairs = product(counts, counts)
    grids = [pair for pair in pairs if min_tiles <= math.prod(pair) <= max_tiles]
    grids.sort(key=lambda grid: max(min_tiles, *grid))  # This is the order of its insertions.
    return sorted(set(grids), key=math.prod)


class Lfm2VlImageProcessor(ImageProcessor):
    """Sizes an image by the rules of the checkpoint's processor, and cuts it into tiles."""

    option_names = Lfm2VlOptions.__struct_fields__
    max_ratio = 200
    has_preprocessed_form = False

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._hf_processor = hf_processor
        self._hf_images = hf_processor.image_processor
        self._tile_size: int = self._hf_images.tile_size
        self._token_side = self._hf_images.encoder_patch_size * self._hf_images.downsample_factor
        self._pixels_per_token: int = self._token_side**2
        self.pixel_table = PixelTable(self._hf_images)
        self.placeholder = hf_processor.image_token
        self.embedding_token = config.image_token_id

    def parse_options(
        self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool
    ) -> Lfm2VlOptions:
        defaults = {name: getattr(self._hf_images, name) for name in self.option_names}
        values = {**defaults, **mm_processor_kwargs}
        options: Lfm2VlOptions = checked(values, Lfm2VlOptions, "mm_processor_kwargs")
        max_tiles = max(_MAX_TILES, defaults["max_tiles"])
        max_tokens = max(_MAX_IMAGE_TOKENS, defaults["max_image_tokens"])
        bounds = {
            "min_tiles": max_tiles,
            "max_tiles": max_tiles,
            "min_image_tokens": max_tokens,
            "max_image_tokens": max_tokens,
        }
        for name, bound in bounds.items():
            if not 1 <= getattr(options, name) <= bound:
                param = f"mm_processor_kwargs.{name}"
                raise InvalidRequestError(f"must be from 1 to {bound}", param)
        if options.do_image_splitting and options.min_tiles > options.max_tiles:
            message = f"must be at least min_tiles, which is {options.min_tiles}"
            raise InvalidRequestError(message, "mm_processor_kwargs.max_tiles")
        return replace(options, do_image_splitting=False) if low_detail else options

    def size_options(self) -> set[str]:
        return {"do_image_splitting", "max_tiles", "max_image_tokens"}

    def smaller(self, options: Lfm2VlOptions, cost: Cost) -> Lfm2VlOptions | None:
        if options.do_image_splitting and options.max_tiles > options.min_tiles:
            return replace(options, max_tiles=options.max_tiles - 1)
        if options.do_image_splitting:
            return replace(options, do_image_splitting=False)
        max_tokens = options.max_image_tokens * 3 // 4
        if max_tokens < options.min_image_tokens:
            return None
        return replace(options, max_image_tokens=max_tokens)

    def _tiling(self, width: int, height: int, options: Lfm2VlOptions) -> _Tiling:
        hf_images = self._hf_images
        whole_size = hf_images.smart_resize(
            height=height,
            width=width,
            downsample_factor=hf_images.downsample_factor,
            min_image_tokens=options.min_image_tokens,
            max_image_tokens=options.max_image_tokens,
            encoder_patch_size=hf_images.encoder_patch_size,
        )
        max_pixels = options.max_image_tokens * self._pixels_per_token
        rounded_pixels = self._rounded(width) * self._rounded(height)
        is_large = rounded_pixels > max_pixels * hf_images.max_pixels_tolerance
        if not (is_large and options.do_image_splitting):
            return _Tiling(columns=1, rows=1, whole_size=whole_size)
        grids = _grids(options.min_tiles, options.max_tiles)
        columns, rows = find_closest_aspect_ratio(
            width / height, grids, width, height, self._tile_size
        )
        return _Tiling(columns=columns, rows=rows, whole_size=whole_size)

    def _rounded(self, side: int) -> int:
        """Round a side of an image to whole tokens, but to no less than a patch."""
        patch_size: int = self._hf_images.encoder_patch_size
        return max(patch_size, round_by_factor(side, self._token_side))

    def _sizes(self, tiling: _Tiling) -> dict[str, tuple[int, int]]:
        """Return the width and height of the grid and of the whole image's tile, if it has each."""
        sizes = {}
        if tiling.has_grid:
            sizes["grid"] = (tiling.columns * self._tile_size, tiling.rows * self._tile_size)
        if self._hf_images.use_thumbnail or not tiling.has_grid:
            sizes["whole"] = tiling.whole_size
        return sizes

    def cost(self, width: int, height: int, options: Lfm2VlOptions) -> Cost:
        sizes = list(self._sizes(self._tiling(width, height, options)).values())
        num_pixels = sum(math.prod(size) for size in sizes)
        num_tokens = num_pixels // self._pixels_per_token
        return Cost(tokens=num_tokens, bytes=3 * num_pixels, size=sizes[0])

    def process(self, image: Image, options: Lfm2VlOptions) -> Processed:
        # The checkpoint's processor would cut every tile into patches of floats, and pad those.
        hf_images = self._hf_images
        tiling = self._tiling(image.width, image.height, options)
        pixels = hf_images.process_image(image, do_convert_rgb=True)
        tensors = {}
        for name, (width, height) in self._sizes(tiling).items():
            size = SizeDict(height=height, width=width)
            tensors[name] = hf_images.resize(pixels, size, resample=hf_images.resample)
        layout = {
            "image_rows": [tiling.rows],
            "image_cols": [tiling.columns],
            "image_sizes": [tiling.whole_size[::-1]],
        }
        uses_special_tokens = getattr(self._hf_processor, "use_image_special_tokens", True)
        text = self._hf_processor.replace_image_token(
            layout, 0, use_image_special_tokens=uses_special_tokens
        )
        return Processed(text, tensors)

    def split(self, tensors: Tensors) -> list[Tile]:
        if not tensors or any(tensor.dtype is not torch.uint8 for tensor in tensors.values()):
            raise ValueError("this model takes images, and no preprocessed tensors")
        tiles: list[Tensor] = []
        if "grid" in tensors:
            for row in tensors["grid"].split(self._tile_size, dim=1):
                tiles += row.split(self._tile_size, dim=2)
        if "whole" in tensors:
            tiles.append(tensors["whole"])
        return [
            Tile({_PIXELS: pixels}, pixels[0].numel() // self._pixels_per_token) for pixels in tiles
        ]


class _Projector:
    """Joins each square of patches into one token, and passes that through an MLP."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._side: int = config.downsample_factor
        input_width = config.vision_config.hidden_size * self._side**2
        inner_width = config.projector_hidden_size
        output_width = config.text_config.hidden_size
        self._norm = None
        if config.projector_use_layernorm:
            self._norm = LayerNorm(weights / "layer_norm", input_width, _PROJECTOR_NORM_EPS)
        self._up = SlicedLinear(Linear(weights, {"linear_1": inner_width}, input_width))
        self._activation = ACT2FN[config.projector_hidden_act]
        self._down = SlicedLinear(Linear(weights, {"linear_2": output_width}, inner_width))

    def __call__(self, features: Tensor) -> Tensor:
        """Return a row for each token of [tiles, rows, columns, width]."""
        _, _, columns, width = features.shape
        side = self._side
        squares = features.view(-1, side, columns // side, side * width).transpose(1, 2)
        x = squares.reshape(-1, side**2 * width)
        if self._norm:
            x = self._norm(x)
        embeddings: Tensor = self._down(self._activation(self._up(x)))
        return embeddings


class Lfm2VlEncoder(MultimodalEncoder):
    """Runs SigLIP 2 and the projector, on each run of tiles that have one shape."""

    def __init__(self, config: Any, pixel_table: PixelTable) -> None:
        super().__init__(config)
        self._pixel_table = pixel_table

    def load(self, weights: Weights) -> None:
        self._tower = Siglip2(weights / "vision_tower", self._config.vision_config)
        self._projector = _Projector(weights / "multi_modal_projector", self._config)

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        runs = groupby((tile[_PIXELS] for tile in tiles), key=lambda pixels: pixels.shape)
        return [self._pixel_table.to_floats(torch.stack(list(run))).to(dtype) for _, run in runs]

    def encode(self, *inputs: Tensor) -> Tensor:
        return torch.cat([self._projector(self._tower(pixels)) for pixels in inputs])


def _build(folder: Path, settings: Settings) -> Family:
    config = read_config(folder)
    hf_processor = read_hf_processor(folder, config)
    image = Lfm2VlImageProcessor(config, hf_processor)
    return Family(
        config=config,
        hf_processor=hf_processor,
        image=image,
        encoder=Lfm2VlEncoder(config, image.pixel_table),
        load_decoder=load_lfm2,
    )


def _has_the_usual_parts(config: Mapping[str, Any]) -> bool:
    text_type = (config.get("text_config") or {}).get("model_type")
    tower_type = (config.get("vision_config") or {}).get("model_type")
    return text_type in (None, "lfm2") and tower_type in (None, "siglip2_vision_model")


LFM2_VL = FamilySpec(build=_build, serves=_has_the_usual_parts)
