"""SmolVLM and SmolVLM2, which put each square tile through a SigLIP tower on its own."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor

from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Settings
from engine._models.checkpoint import Weights
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.families.llama import load_llama
from engine._models.families.processors import (
    Cost,
    FrameProcessor,
    ImageProcessor,
    Processed,
    VideoProcessor,
    header_metadata,
    timed_metadata,
)
from engine._models.families.square_tiles import (
    SquareTileEncoder,
    SquareTileProcessor,
    has_plain_text_model,
)
from engine._models.layers.linear import Linear
from engine._models.towers.pixel_table import AS_BYTES
from engine._models.towers.siglip import Siglip
from engine._models.towers.slices import SlicedLinear
from media import Video, VideoHeader

_MAX_GRID_SIDE = 6  # The vocabulary has tokens for this many rows and columns.
_MAX_LONGEST_EDGE = 4096  # This is the bound of `transformers`' processor.


class SmolVlmSize(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The size to which an image is scaled before it is cut into tiles."""

    longest_edge: int


class SmolVlmOptions(msgspec.Struct, frozen=True):
    """SmolVLM's `mm_processor_kwargs`."""

    do_image_splitting: bool
    size: SmolVlmSize


def _tile_size(hf_processor: Any) -> int:
    return int(hf_processor.image_processor.max_image_size["longest_edge"])


class SmolVlmImageProcessor(SquareTileProcessor, ImageProcessor):
    """Cuts an image into a grid of tiles, and adds an overview of the whole."""

    option_names = SmolVlmOptions.__struct_fields__

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._hf_processor = hf_processor
        self._hf_images = hf_processor.image_processor
        super().__init__(self._hf_images, _tile_size(hf_processor), hf_processor.image_seq_len)
        self.placeholder = hf_processor.image_token
        self.embedding_token = config.image_token_id

    def parse_options(
        self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool
    ) -> SmolVlmOptions:
        values = {
            "do_image_splitting": self._hf_images.do_image_splitting,
            "size": {"longest_edge": self._hf_images.size["longest_edge"]},
            **mm_processor_kwargs,
        }
        options: SmolVlmOptions = checked(values, SmolVlmOptions, "mm_processor_kwargs")
        max_edge = min(_MAX_GRID_SIDE * self.tile_size, _MAX_LONGEST_EDGE)
        if "size" in mm_processor_kwargs and not 2 <= options.size.longest_edge <= max_edge:
            raise InvalidRequestError(
                f"must be from 2 to {max_edge}", "mm_processor_kwargs.size.longest_edge"
            )
        if low_detail:
            return SmolVlmOptions(do_image_splitting=False, size=options.size)
        return options

    def smaller(self, options: SmolVlmOptions, cost: Cost) -> SmolVlmOptions | None:
        if not options.do_image_splitting:
            return None
        longest_edge = max(cost.size) - self.tile_size
        if longest_edge > self.tile_size:
            return SmolVlmOptions(do_image_splitting=True, size=SmolVlmSize(longest_edge))
        return SmolVlmOptions(do_image_splitting=False, size=options.size)

    def cost(self, width: int, height: int, options: SmolVlmOptions) -> Cost:
        columns = rows = 1
        if options.do_image_splitting:
            columns, rows = self._grid(width, height, options.size.longest_edge)
        num_tiles = columns * rows
        if num_tiles > 1:
            num_tiles += 1  # This is the overview.
        return self._cost_of_tiles(num_tiles, (columns * self.tile_size, rows * self.tile_size))

    def _grid(self, width: int, height: int, longest_edge: int) -> tuple[int, int]:
        """Return the columns and rows of tiles.

        This repeats the two resizes of `transformers`' processor, with its rounding, because the
        processor's own estimate is not always right.
        """
        # The first resize fixes the long side, and makes the short one even.
        short_edge = _short_side(longest_edge, width, height)
        short_edge = max(short_edge + short_edge % 2, 1)
        if width >= height:
            width = longest_edge
            height = short_edge
        else:
            width = short_edge
            height = longest_edge

        # The second rounds both sides up to whole tiles.
        long_tiles = math.ceil(max(width, height) / self.tile_size)
        short_edge = _short_side(long_tiles * self.tile_size, width, height)
        short_tiles = max(math.ceil(short_edge / self.tile_size), 1)
        if width >= height:
            return long_tiles, short_tiles
        return short_tiles, long_tiles

    def process(self, image: Image, options: SmolVlmOptions) -> Processed:
        # Tiles are all of one size, so padding would only add a copy and a mask of ones.
        inputs = self._hf_images(
            [[image]],
            do_pad=False,
            return_row_col_info=True,
            **msgspec.to_builtins(options),
            **AS_BYTES,
        )
        pixels = torch.stack([torch.as_tensor(tile) for tile in inputs["pixel_values"][0]])
        text = self._hf_processor.replace_image_token(inputs, 0)
        return Processed(text, {"pixel_values": pixels})


def _short_side(long_side: int, width: int, height: int) -> int:
    """Return the short side that goes with `long_side` in an image of this shape."""
    ratio = width / height
    if width >= height:
        return int(long_side / ratio)
    return int(long_side * ratio)


class SmolVlmVideoProcessor(SquareTileProcessor, VideoProcessor):
    """Makes one tile of each frame, whatever the options."""

    tile_name = "frame"

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._hf_processor = hf_processor
        self._hf_videos = hf_processor.video_processor
        super().__init__(self._hf_videos, _tile_size(hf_processor), hf_processor.image_seq_len)
        self.placeholder = hf_processor.video_token
        self.embedding_token = config.image_token_id

    def default_frames(self, header: VideoHeader) -> list[int]:
        return [int(index) for index in self._hf_videos.sample_frames(header_metadata(header))]

    def cost(self, width: int, height: int, num_frames: int, options: SmolVlmOptions) -> Cost:
        return self._cost_of_tiles(num_frames, (self.tile_size, self.tile_size))

    def frame_processor(
        self, width: int, height: int, num_frames: int, options: SmolVlmOptions
    ) -> FrameProcessor:
        return self._process_frame

    def _process_frame(self, frame: np.ndarray) -> np.ndarray:
        inputs = self._hf_videos(
            [torch.tensor(frame).permute(2, 0, 1)[None]],
            do_sample_frames=False,
            do_pad=False,
            input_data_format="channels_first",
            **AS_BYTES,
        )
        return np.asarray(inputs["pixel_values"][0][0])

    def process(self, video: Video, options: SmolVlmOptions) -> Processed:
        pixels = torch.from_numpy(video.frames)
        inputs = {"pixel_values": pixels[None], "video_metadata": [timed_metadata(video)]}
        text = self._hf_processor.replace_video_token(inputs, 0)
        return Processed(text, {"pixel_values": pixels})


class SmolVlmEncoder(SquareTileEncoder):
    """Runs SigLIP, a pixel shuffle and a linear projector."""

    def load(self, weights: Weights) -> None:
        vision = self._config.vision_config
        self._tower = Siglip(weights / "vision_model", vision)
        outputs = {"connector.modality_projection.proj": self.embedding_width}
        input_width = vision.hidden_size * self._config.scale_factor**2
        self._projector = SlicedLinear(Linear(weights, outputs, input_width, bias=False))

    def encode(self, *inputs: Tensor) -> Tensor:
        hidden = self._tower(*inputs)
        num_tiles = len(hidden)
        # Each square of scale x scale patches becomes one token.
        scale = self._config.scale_factor
        side = math.isqrt(self._image.tokens_per_tile)
        squares = hidden.view(num_tiles * side, scale, side, -1).transpose(1, 2)
        embeddings: Tensor = self._projector(squares.reshape(num_tiles * side**2, -1))
        return embeddings


def _build(folder: Path, settings: Settings) -> Family:
    config = read_config(folder)
    hf_processor = read_hf_processor(folder, config)
    image = SmolVlmImageProcessor(config, hf_processor)
    video = None
    if hasattr(hf_processor, "video_processor"):
        video = SmolVlmVideoProcessor(config, hf_processor)
    return Family(
        config=config,
        hf_processor=hf_processor,
        image=image,
        video=video,
        encoder=SmolVlmEncoder(config, image, video),
        load_decoder=load_llama,
    )


SMOLVLM = FamilySpec(build=_build, serves=has_plain_text_model)
