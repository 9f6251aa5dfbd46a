"""SmolVLM and SmolVLM2: square tiles, each through a SigLIP tower on its own."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.video_utils import VideoMetadata

from engine._api.errors import InvalidRequestError, checked
from engine._models.checkpoint import Weights
from engine._models.families.family import Cost, Processed, timed_metadata
from engine._models.families.square_tiles import SquareTiles, has_plain_text
from engine._models.layers.linear import Linear
from engine._models.towers.pixel_table import AS_BYTES
from engine._models.towers.siglip import Siglip
from engine._models.towers.slices import SlicedLinear
from media import Video, VideoHeader

_MAX_GRID = 6  # the vocabulary has tokens for this many rows and columns
_MAX_EDGE = 4096  # the processor's own bound


class Size(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    longest_edge: int


class Options(msgspec.Struct, frozen=True):
    do_image_splitting: bool
    size: Size


class SmolVlm(SquareTiles):
    option_names = Options.__struct_fields__

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self._edge = self._images.max_image_size["longest_edge"]
        self._tile_tokens = self.processor.image_seq_len
        self.placeholders["image"] = self.processor.image_token
        if hasattr(self.processor, "video_processor"):
            self.placeholders["video"] = self.processor.video_token
        self.embedding_tokens = dict.fromkeys(self.placeholders, config.image_token_id)

    @classmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        return has_plain_text(config)

    def load_towers(self, weights: Weights) -> None:
        vision = self.config.vision_config
        self._tower = Siglip(weights / "vision_model", vision)
        outputs = {"connector.modality_projection.proj": self.embedding_width}
        inputs = vision.hidden_size * self.config.scale_factor**2
        self._projector = SlicedLinear(Linear(weights, outputs, inputs, bias=False))

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Options:
        defaults = {
            "do_image_splitting": self._images.do_image_splitting,
            "size": {"longest_edge": self._images.size["longest_edge"]},
        }
        options: Options = checked({**defaults, **given}, Options, "mm_processor_kwargs")
        most = min(_MAX_GRID * self._edge, _MAX_EDGE)
        if "size" in given and not 2 <= options.size.longest_edge <= most:
            raise InvalidRequestError(
                f"must be from 2 to {most}", "mm_processor_kwargs.size.longest_edge"
            )
        return Options(False, options.size) if low_detail else options

    def smaller(self, options: Options, cost: Cost, frames: int) -> Options | None:
        if frames or not options.do_image_splitting:
            return None
        longest = max(cost.size) - self._edge
        return (
            Options(True, Size(longest)) if longest > self._edge else Options(False, options.size)
        )

    def image_cost(self, width: int, height: int, options: Options) -> Cost:
        columns = rows = 1
        if options.do_image_splitting:
            columns, rows = self._grid(width, height, options.size.longest_edge)
        tiles = 1 if columns * rows == 1 else columns * rows + 1  # with the overview
        return self._cost(tiles, (columns * self._edge, rows * self._edge))

    def _grid(self, width: int, height: int, longest: int) -> tuple[int, int]:
        """The processor's two resizes, with its rounding. Its own estimate is not always right."""

        def short_side(long: int, ratio: float) -> int:
            return int(long / ratio if wide else long * ratio)

        wide = width >= height
        short = short_side(longest, width / height)
        short = max(short + short % 2, 1)
        width, height = (longest, short) if wide else (short, longest)
        wide = width >= height
        long_tiles = -(-max(width, height) // self._edge)
        short_tiles = max(-(-short_side(long_tiles * self._edge, width / height) // self._edge), 1)
        return (long_tiles, short_tiles) if wide else (short_tiles, long_tiles)

    def process_image(self, image: Image, options: Options) -> Processed:
        # Tiles are all of one size, so padding would only add a copy and a mask of ones.
        inputs = self._images(
            [[image]],
            do_pad=False,
            return_row_col_info=True,
            **msgspec.to_builtins(options),
            **AS_BYTES,
        )
        pixels = torch.stack([torch.as_tensor(tile) for tile in inputs["pixel_values"][0]])
        return Processed(self.processor.replace_image_token(inputs, 0), {"pixel_values": pixels})

    def default_frames(self, header: VideoHeader) -> list[int]:
        metadata = VideoMetadata(header.total_frames, fps=header.fps, duration=header.duration)
        return [int(index) for index in self.processor.video_processor.sample_frames(metadata)]

    def video_cost(self, width: int, height: int, frames: int, options: Options) -> Cost:
        return self._cost(frames, (self._edge, self._edge))

    def frame_processor(
        self, width: int, height: int, frames: int, options: Options
    ) -> Callable[[np.ndarray], np.ndarray]:
        def process(frame: np.ndarray) -> np.ndarray:
            inputs = self.processor.video_processor(
                [torch.tensor(frame).permute(2, 0, 1)[None]],
                do_sample_frames=False,
                do_pad=False,
                input_data_format="channels_first",
                **AS_BYTES,
            )
            return np.asarray(inputs["pixel_values"][0][0])

        return process

    def process_video(self, video: Video, options: Options) -> Processed:
        pixels = torch.from_numpy(video.frames)
        inputs = {"pixel_values": pixels[None], "video_metadata": [timed_metadata(video)]}
        return Processed(self.processor.replace_video_token(inputs, 0), {"pixel_values": pixels})

    def encode(self, *inputs: Tensor) -> Tensor:
        hidden = self._tower(*inputs)
        # Each square of scale x scale patches becomes one token.
        scale, side = self.config.scale_factor, math.isqrt(self._tile_tokens)
        squares = hidden.view(len(hidden) * side, scale, side, -1).transpose(1, 2)
        embeddings: Tensor = self._projector(squares.reshape(len(hidden) * side**2, -1))
        return embeddings
