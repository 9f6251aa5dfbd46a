"""Pixtral's tower, as in Pixtral 12B and Mistral 3. It is known, so a caller may bring tensors."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image

from engine._api.settings import Modality
from engine._models.families.family import Processed
from engine._models.general.family import General, Options
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.tiles import Tensors, expect_only, sides

_PIXELS, _SIZES = "pixel_values", "image_sizes"


class Pixtral(General):
    """Its own pictures take the same way as a caller's, and so have the same keys."""

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        images = self.processor.image_processor
        self._levels = PixelTable(images)
        self._unit = config.vision_config.patch_size * getattr(config, "spatial_merge_size", 1)
        # LightOnOCR's processor rounds sides to patches, and its merger drops an odd last one.
        to_patches = hasattr(self.processor, "effective_patch_size")
        self._step = config.vision_config.patch_size if to_patches else self._unit
        longest = max(filter(None, dict(images.size).values()))
        self._longest = math.ceil(longest / self._unit) * self._unit

    def process_image(self, image: Image, options: Options) -> Processed:
        done = super().process_image(image, options)
        pixels = self._levels.to_bytes_if_exact(done.tensors[_PIXELS])
        return Processed(done.text, {_PIXELS: pixels, _SIZES: done.tensors[_SIZES]})

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        return {**tensors, _PIXELS: self._levels.floats(tensors[_PIXELS])}

    def accepted(self, tensors: Tensors) -> Tensors:
        expect_only(tensors, _PIXELS, _SIZES)
        if (pixels := tensors.get(_PIXELS)) is None or pixels.shape[:-2] not in ((3,), (1, 3)):
            raise ValueError(f"each picture needs {_PIXELS} of shape (3, height, width)")
        height, width = sides(tensors, _SIZES, self._step)
        if height > pixels.shape[-2] or width > pixels.shape[-1]:
            raise ValueError(
                f"{_SIZES} are height then width, and {height}, {width} do not fit "
                f"{_PIXELS} of shape {tuple(pixels.shape)}"
            )
        if max(height, width) > self._longest:
            raise ValueError(f"a picture's sides may be {self._longest} pixels")
        pixels = pixels[..., :height, :width].reshape(1, 3, height, width)  # less a batch's padding
        places = (1, (height // self._unit) * (width // self._unit))
        return {
            _PIXELS: self._levels.to_bytes_if_exact(pixels).contiguous(),
            _SIZES: torch.tensor([[height, width]]),
            "input_ids": torch.full(places, self.embedding_tokens["image"]),
        }

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Any]:
        return [self.exported("image", tile) for tile in tiles]
