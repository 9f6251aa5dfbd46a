"""What the families share whose towers take square tiles of one size."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from engine._api.settings import Modality
from engine._models.families.family import Cost, Family
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.tiles import Tensors, entries, expect_only

_IMAGE, _FRAME = "pixel_values", "frame"  # a tile's name says how it is normalised


def has_plain_text(config: Mapping[str, Any]) -> bool:
    kind = (config.get("text_config") or {}).get("model_type", "llama")
    return kind in ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


class SquareTiles(Family):
    """`encode` takes [tiles, 3, edge, edge], normalised."""

    unused_tensors: tuple[str, ...] = ()  # that the processor gives beside the pixels
    _edge: int
    _tile_tokens: int

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self._images = self.processor.image_processor
        videos = getattr(self.processor, "video_processor", self._images)
        self._levels = {_IMAGE: PixelTable(self._images), _FRAME: PixelTable(videos)}

    def usual_tokens(self) -> list[int]:
        return [tiles * self._tile_tokens for tiles in (1, 2, 3, 4, 6, 8, 10, 13, 17)]

    def _cost(self, tiles: int, size: tuple[int, int]) -> Cost:
        return Cost(tiles * self._tile_tokens, tiles * 3 * self._edge**2, size)

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        levels = self._levels[_FRAME if modality == "video" else _IMAGE]
        return {"pixel_values": levels.floats(tensors["pixel_values"])}

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, "pixel_values", *self.unused_tensors)
        name = _FRAME if modality == "video" else _IMAGE
        pixels = entries(tensors, "pixel_values", 3, self._edge, self._edge)
        return [
            Tile({name: self._levels[name].to_bytes_if_exact(t)}, self._tile_tokens) for t in pixels
        ]

    def blanks(self, tokens: int) -> list[Tile]:
        shape = (tokens // self._tile_tokens, 3, self._edge, self._edge)
        return self.split("image", {"pixel_values": torch.zeros(shape, dtype=torch.uint8)})

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        pixels = [self._levels[name].floats(tile[name]) for tile in tiles for name in tile]
        return [torch.stack(pixels).to(dtype)]
