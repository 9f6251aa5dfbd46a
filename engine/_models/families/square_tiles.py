"""The parts for families whose towers take square tiles of one size."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from engine._models.families.encoder import CapturableEncoder
from engine._models.families.processors import Cost, ModalityProcessor
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.tiles import Tensors, entries, expect_only

_TILES_IN_GRAPHS = (1, 2, 3, 4, 6, 8, 10, 13, 17)
_PLAIN_TEXT_MODELS = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def has_plain_text_model(config: Mapping[str, Any]) -> bool:
    """Return whether config.json names a text model that treats images as any other tokens."""
    text_config = config.get("text_config") or {}
    return text_config.get("model_type", "llama") in _PLAIN_TEXT_MODELS


class SquareTileProcessor(ModalityProcessor):
    """Splits and exports items whose `pixel_values` are [tiles, 3, tile_size, tile_size]."""

    unused_tensors: tuple[str, ...] = ()  # `transformers` gives these beside the pixels.
    tile_name = "pixel_values"  # The name of a tile's tensor tells the encoder how to normalise it.

    def __init__(self, hf_pixel_processor: Any, tile_size: int, tokens_per_tile: int) -> None:
        self.pixel_table = PixelTable(hf_pixel_processor)
        self.tile_size = tile_size
        self.tokens_per_tile = tokens_per_tile

    def _cost_of_tiles(self, num_tiles: int, size: tuple[int, int]) -> Cost:
        return Cost(
            tokens=num_tiles * self.tokens_per_tile,
            bytes=num_tiles * 3 * self.tile_size**2,
            size=size,
        )

    def export(self, tensors: Tensors) -> Tensors:
        return {"pixel_values": self.pixel_table.to_floats(tensors["pixel_values"])}

    def split(self, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, "pixel_values", *self.unused_tensors)
        tiles = entries(tensors, "pixel_values", 3, self.tile_size, self.tile_size)
        return [
            Tile({self.tile_name: self.pixel_table.to_bytes_if_exact(pixels)}, self.tokens_per_tile)
            for pixels in tiles
        ]


class SquareTileEncoder(CapturableEncoder):
    """An encoder whose `encode` takes normalised pixels, as [tiles, 3, tile_size, tile_size]."""

    def __init__(
        self, config: Any, image: SquareTileProcessor, video: SquareTileProcessor | None = None
    ) -> None:
        super().__init__(config)
        self._image = image
        self._pixel_tables = {image.tile_name: image.pixel_table}
        if video:
            self._pixel_tables[video.tile_name] = video.pixel_table

    def graph_sizes(self) -> list[int]:
        return [num_tiles * self._image.tokens_per_tile for num_tiles in _TILES_IN_GRAPHS]

    def padding_tiles(self, num_tokens: int) -> list[Tile]:
        num_tiles = num_tokens // self._image.tokens_per_tile
        size = self._image.tile_size
        black = torch.zeros(num_tiles, 3, size, size, dtype=torch.uint8)
        return self._image.split({"pixel_values": black})

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        normalised = []
        for tile in tiles:
            [(name, pixels)] = tile.items()
            normalised.append(self._pixel_tables[name].to_floats(pixels))
        return [torch.stack(normalised).to(dtype)]
