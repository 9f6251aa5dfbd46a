"""The general family for Pixtral's tower, as in Pixtral 12B and Mistral 3.

This tower is known, so a caller's tensors can be checked for it.
"""

import math
from typing import Any

import torch
from PIL.Image import Image

from engine._models.families.processors import Processed
from engine._models.general.family import general_spec
from engine._models.general.image_processor import GeneralImageProcessor, GeneralOptions
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.tiles import Tensors, expect_only, sides

_PIXELS = "pixel_values"
_SIZES = "image_sizes"


class PixtralTileProcessor(GeneralImageProcessor):
    """Treats its own tensors as it does a caller's, so an image has one hash however it came."""

    has_preprocessed_form = True

    def __init__(self, config: Any, hf_processor: Any) -> None:
        super().__init__(config, hf_processor)
        hf_images = hf_processor.image_processor
        patch_size = config.vision_config.patch_size
        self._pixel_table = PixelTable(hf_images)
        self._token_size = patch_size * getattr(config, "spatial_merge_size", 1)
        # LightOnOCR's processor rounds sides to patches, and its merger drops an odd last one.
        rounds_to_patches = hasattr(hf_processor, "effective_patch_size")
        self._side_multiple = patch_size if rounds_to_patches else self._token_size
        max_side = max(side for side in dict(hf_images.size).values() if side)
        self._max_side = math.ceil(max_side / self._token_size) * self._token_size

    def process(self, image: Image, options: GeneralOptions) -> Processed:
        processed = super().process(image, options)
        pixels = self._pixel_table.to_bytes_if_exact(processed.tensors[_PIXELS])
        return Processed(processed.text, {_PIXELS: pixels, _SIZES: processed.tensors[_SIZES]})

    def export(self, tensors: Tensors) -> Tensors:
        return {**tensors, _PIXELS: self._pixel_table.to_floats(tensors[_PIXELS])}

    def split(self, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, _PIXELS, _SIZES)
        pixels = tensors.get(_PIXELS)
        if pixels is None or pixels.shape[:-2] not in ((3,), (1, 3)):
            raise ValueError(f"each image needs {_PIXELS} of shape (3, height, width)")
        height, width = sides(tensors, _SIZES, self._side_multiple)
        if height > pixels.shape[-2] or width > pixels.shape[-1]:
            raise ValueError(
                f"{_SIZES} are height then width, and {height}, {width} do not fit "
                f"{_PIXELS} of shape {tuple(pixels.shape)}"
            )
        if max(height, width) > self._max_side:
            raise ValueError(f"an image's sides may be {self._max_side} pixels")

        without_padding = pixels[..., :height, :width].reshape(1, 3, height, width)
        num_tokens = (height // self._token_size) * (width // self._token_size)
        inputs = {
            _PIXELS: self._pixel_table.to_bytes_if_exact(without_padding).contiguous(),
            _SIZES: torch.tensor([[height, width]]),
            "input_ids": torch.full((1, num_tokens), self._findings.image_token),
        }
        return self._split_checked(inputs)


PIXTRAL = general_spec(PixtralTileProcessor)
