"""Gemma 4, which scales each image or frame to a budget of tokens. E2B and E4B take audio too.

An image, a frame and an audio clip are each one tile. Pixels are [frames, 3, height, width].
"""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

from engine._api.errors import checked
from engine._api.settings import Modality, Settings
from engine._models.checkpoint import Weights
from engine._models.families.encoder import CapturableEncoder
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.families.gemma4_text import Gemma4Decoder
from engine._models.families.processors import (
    CODEC_PADDING_SECONDS,
    AudioProcessor,
    Cost,
    FrameProcessor,
    ImageProcessor,
    ModalityProcessor,
    Processed,
    VideoProcessor,
    check_audio_length,
    header_metadata,
    timed_metadata,
)
from engine._models.step import Tile
from engine._models.towers.gemma_audio import GemmaAudio
from engine._models.towers.gemma_vision import GemmaVision
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.tiles import Tensors, entries, expect_only
from media import MediaError, Video, VideoHeader

_TokenBudget = Literal[70, 140, 280, 560, 1120]  # The model was trained on no others.
_TOKEN_BUDGETS = get_args(_TokenBudget)
# `transformers` gives these beside the pixels, and the tower needs none of them.
_UNUSED_TENSORS = ("num_soft_tokens_per_image", "num_soft_tokens_per_video", "num_frames_per_video")
_MEL_FRAMES_PER_TOKEN = 4


class Gemma4Options(msgspec.Struct, frozen=True):
    """Gemma 4's `mm_processor_kwargs`.

    None stands for the checkpoint's budget, which differs between images and video.
    """

    max_soft_tokens: _TokenBudget | None = None


class _GemmaPixelProcessor(ModalityProcessor):
    """What the processors of images and video share: resizing, and the layout of patches."""

    modality: Modality
    _pixels_name: str

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._hf_processor = hf_processor
        self._hf_pixel_processor = getattr(hf_processor, f"{self.modality}_processor")
        self._positions_name = f"{self.modality}_position_ids"
        self._patch_size: int = hf_processor.image_processor.patch_size
        self._pool_size: int = hf_processor.image_processor.pooling_kernel_size
        self.token_size = self._patch_size * self._pool_size  # A token is a square of this side.
        self.pixel_table = PixelTable(self._hf_pixel_processor)
        self.placeholder = getattr(hf_processor, f"{self.modality}_token")
        self.embedding_token = getattr(config, f"{self.modality}_token_id")

    def size_options(self) -> set[str]:
        return set(Gemma4Options.__struct_fields__)

    def _token_budget(self, options: Gemma4Options) -> int:
        return int(options.max_soft_tokens or self._hf_pixel_processor.max_soft_tokens)

    def _next_lower_budget(self, options: Gemma4Options) -> Gemma4Options | None:
        index = _TOKEN_BUDGETS.index(self._token_budget(options))
        if index == 0:
            return None
        return Gemma4Options(_TOKEN_BUDGETS[index - 1])

    def _max_patches(self, options: Gemma4Options) -> int:
        return self._token_budget(options) * self._pool_size**2

    def _tokens_per_frame(self, pixels: Tensor) -> int:
        height, width = pixels.shape[-2:]
        return int(height * width // self.token_size**2)

    def _cost_of_frames(
        self, width: int, height: int, num_frames: int, options: Gemma4Options
    ) -> Cost:
        height, width = get_aspect_ratio_preserving_size(
            height, width, self._patch_size, self._max_patches(options), self._pool_size
        )
        return Cost(
            tokens=num_frames * (height * width // self.token_size**2),
            bytes=num_frames * 3 * height * width,
            size=(width, height),
        )

    def _resize(self, image: Image | np.ndarray, options: Gemma4Options) -> Tensor:
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
        resized: Tensor = self._hf_pixel_processor.aspect_ratio_preserving_resize(
            pixels,
            self._patch_size,
            self._max_patches(options),
            self._pool_size,
            self._hf_pixel_processor.resample,
        )
        return resized.contiguous()

    def export(self, tensors: Tensors) -> Tensors:
        """Return patches and their positions, unpadded so that items of any sizes can be joined."""
        patch = self._patch_size
        pixels = self.pixel_table.to_floats(tensors[self._pixels_name])
        num_frames, _, height, width = pixels.shape
        rows = height // patch
        columns = width // patch
        grid = pixels.view(num_frames, 3, rows, patch, columns, patch)
        return {
            self._pixels_name: grid.permute(0, 2, 4, 3, 5, 1).reshape(-1, 3 * patch**2),
            self._positions_name: _patch_positions(num_frames, rows, columns),
        }

    def split(self, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, self._pixels_name, self._positions_name, *_UNUSED_TENSORS)
        frames = tensors.get(self._pixels_name)
        if frames is None or frames.dtype is not torch.uint8:
            frames = self._patches_to_pixels(tensors)
        num_tokens = self._tokens_per_frame(frames)
        return [
            Tile({self.modality: self.pixel_table.to_bytes_if_exact(frame)}, num_tokens)
            for frame in frames
        ]

    def _patches_to_pixels(self, tensors: Tensors) -> Tensor:
        """Undo `export` on a caller's patches, which may be padded with positions of -1."""
        patch = self._patch_size
        pool = self._pool_size
        patches = entries(tensors, self._pixels_name, 3 * patch**2)
        positions = entries(tensors, self._positions_name, 2)
        is_real = (positions != -1).any(1)
        last_column, last_row = positions.amax(0)
        columns = max(int(last_column), 0) + 1
        rows = max(int(last_row), 0) + 1
        num_frames = int(is_real.sum()) // (rows * columns)
        if (
            len(positions) != len(patches)
            or rows % pool
            or columns % pool
            or rows * columns > _TOKEN_BUDGETS[-1] * pool**2
            or not torch.equal(
                positions[is_real].double(), _patch_positions(num_frames, rows, columns).double()
            )
        ):
            raise ValueError(
                f"{self._positions_name} must give each patch's column and row, row by row, in a "
                f"grid of up to {_TOKEN_BUDGETS[-1]} whole squares of {pool} x {pool}"
            )
        grid = patches[is_real].view(num_frames, rows, columns, patch, patch, 3)
        return grid.permute(0, 5, 1, 3, 2, 4).reshape(num_frames, 3, rows * patch, columns * patch)


def _patch_positions(num_frames: int, rows: int, columns: int) -> Tensor:
    """Return the column and the row of each patch, row by row and frame by frame."""
    rows_and_columns = torch.cartesian_prod(torch.arange(rows), torch.arange(columns))
    return rows_and_columns.flip(1).repeat(num_frames, 1)


class Gemma4ImageProcessor(_GemmaPixelProcessor, ImageProcessor):
    """Scales an image to its budget of tokens, and keeps its shape."""

    modality = "image"
    _pixels_name = "pixel_values"
    option_names = Gemma4Options.__struct_fields__

    def parse_options(
        self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool
    ) -> Gemma4Options:
        options: Gemma4Options = checked(mm_processor_kwargs, Gemma4Options, "mm_processor_kwargs")
        return Gemma4Options(_TOKEN_BUDGETS[0]) if low_detail else options

    def smaller(self, options: Gemma4Options, cost: Cost) -> Gemma4Options | None:
        return self._next_lower_budget(options)

    def cost(self, width: int, height: int, options: Gemma4Options) -> Cost:
        return self._cost_of_frames(width, height, 1, options)

    def process(self, image: Image, options: Gemma4Options) -> Processed:
        pixels = self._resize(image, options)
        inputs = {"num_soft_tokens_per_image": [self._tokens_per_frame(pixels)]}
        text = self._hf_processor.replace_image_token(inputs, 0)
        return Processed(text, {self._pixels_name: pixels[None]})


class Gemma4VideoProcessor(_GemmaPixelProcessor, VideoProcessor):
    """Scales each frame to its budget of tokens, and keeps its shape."""

    modality = "video"
    _pixels_name = "pixel_values_videos"

    def default_frames(self, header: VideoHeader) -> list[int]:
        hf_videos = self._hf_pixel_processor
        if header.total_frames <= (hf_videos.num_frames or 0):  # `transformers` would refuse it.
            return list(range(header.total_frames))
        indices = hf_videos.sample_frames(header_metadata(header))
        return sorted({min(int(index), header.total_frames - 1) for index in indices})

    def smaller(self, options: Gemma4Options, cost: Cost, num_frames: int) -> Gemma4Options | None:
        return self._next_lower_budget(options)

    def cost(self, width: int, height: int, num_frames: int, options: Gemma4Options) -> Cost:
        return self._cost_of_frames(width, height, num_frames, options)

    def frame_processor(
        self, width: int, height: int, num_frames: int, options: Gemma4Options
    ) -> FrameProcessor:
        return lambda frame: self._resize(frame, options).numpy()

    def process(self, video: Video, options: Gemma4Options) -> Processed:
        frames = torch.from_numpy(video.frames)
        inputs = {
            "num_soft_tokens_per_video": [self._tokens_per_frame(frames)],
            "video_metadata": [timed_metadata(video)],
        }
        text = self._hf_processor.replace_video_token(inputs, 0)
        return Processed(text, {self._pixels_name: frames})


class Gemma4AudioProcessor(AudioProcessor):
    """Turns a clip into one tile of mel frames, without padding."""

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._hf_processor = hf_processor
        self._extractor = hf_processor.feature_extractor
        self._max_seconds = hf_processor.audio_seq_length * hf_processor.audio_ms_per_token / 1000
        self.sample_rate = self._extractor.sampling_rate
        self.placeholder = hf_processor.audio_token
        self.embedding_token = config.audio_token_id

    def _num_frames(self, seconds: float) -> int:
        return int(seconds * self.sample_rate / self._extractor.hop_length)

    def cost(self, seconds: float) -> Cost:
        check_audio_length(seconds, self._max_seconds)
        min_frames = self._num_frames(max(0, seconds - CODEC_PADDING_SECONDS))
        max_frames = self._num_frames(seconds + CODEC_PADDING_SECONDS)
        frame_bytes = 4 * self._extractor.feature_size + 1  # The last byte is the mask's.
        return Cost(min_frames // _MEL_FRAMES_PER_TOKEN, max_frames * frame_bytes)

    def process(self, samples: np.ndarray) -> Processed:
        # A header may understate the length, so it is checked again.
        check_audio_length(len(samples) / self.sample_rate, self._max_seconds)
        if len(samples) <= self._extractor.frame_length // 2:
            raise MediaError("the audio is too short for this model")
        inputs = self._extractor(
            [samples], truncation=False, pad_to_multiple_of=None, return_tensors="pt"
        )
        tensors = {name: batch[0] for name, batch in inputs.items()}
        return Processed(self._hf_processor.replace_audio_token(inputs, 0), tensors)

    def split(self, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, "input_features", "input_features_mask")
        features = entries(tensors, "input_features", self._extractor.feature_size)
        mask = entries(tensors, "input_features_mask", len(features))
        num_frames = int(mask.count_nonzero())
        max_frames = self._num_frames(self._max_seconds + CODEC_PADDING_SECONDS)
        if len(mask) != 1 or not 0 < num_frames <= max_frames or not mask[0, :num_frames].all():
            raise ValueError(
                f"an item is one audio clip of 1 to {max_frames} frames, before any padding"
            )
        num_tokens = math.ceil(num_frames / _MEL_FRAMES_PER_TOKEN)
        return [Tile({"audio": features[:num_frames].float()}, num_tokens)]


class Gemma4Encoder(CapturableEncoder):
    """Runs the vision tower and the audio tower. One batch may have tiles for both."""

    _audio_tower: Any = None

    def __init__(self, config: Any, pixel_processors: Sequence[_GemmaPixelProcessor]) -> None:
        super().__init__(config)
        self._pixel_processors: dict[str, _GemmaPixelProcessor] = {
            processor.modality: processor for processor in pixel_processors
        }

    def load(self, weights: Weights) -> None:
        config = self._config
        if config.vision_config:
            self._tower = GemmaVision(weights, config.vision_config, self.embedding_width)
            if config.text_config.use_bidirectional_attention:
                self.bidirectional_tokens = _TOKEN_BUDGETS[-1]
        if config.audio_config:
            self._audio_tower = GemmaAudio(weights, config.audio_config, self.embedding_width)

    def unload(self) -> None:
        super().unload()
        self._audio_tower = None

    def graph_sizes(self) -> list[int]:
        return [70, 140, 280, 420, 560, 840, 1120] if self._config.vision_config else []

    def padding_tiles(self, num_tokens: int) -> list[Tile]:
        side = self._pixel_processors["image"].token_size
        strip = torch.zeros(3, side, num_tokens * side, dtype=torch.uint8)
        return [Tile({"image": strip}, num_tokens)]

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        """Return, in the tiles' order, one tensor for each clip and three for each run of images.

        A clip's tensor has three axes, by which `encode` tells it from the first of a run's.
        """
        inputs = []
        for is_audio, run in groupby(tiles, lambda tile: "audio" in tile):
            if is_audio:
                inputs += [tile["audio"][..., None].to(dtype) for tile in run]
            else:
                inputs += self._tower.prepare([self._normalise(tile) for tile in run])
        return inputs

    def _normalise(self, tile: Tensors) -> Tensor:
        [(modality, pixels)] = tile.items()
        return self._pixel_processors[modality].pixel_table.to_floats(pixels)

    def encode(self, *inputs: Tensor) -> Tensor:
        embeddings = []
        index = 0
        while index < len(inputs):
            if inputs[index].ndim == 3:
                embeddings.append(self._audio_tower(inputs[index]))
                index += 1
            else:
                embeddings.append(self._tower(*inputs[index : index + 3]))
                index += 3
        return torch.cat(embeddings)


def _build(folder: Path, settings: Settings) -> Family:
    config = read_config(folder)
    hf_processor = read_hf_processor(folder, config)
    image = video = audio = None
    pixel_processors: list[_GemmaPixelProcessor] = []
    if config.vision_config:
        image = Gemma4ImageProcessor(config, hf_processor)
        video = Gemma4VideoProcessor(config, hf_processor)
        pixel_processors = [image, video]
    if config.audio_config:
        audio = Gemma4AudioProcessor(config, hf_processor)
    return Family(
        config=config,
        hf_processor=hf_processor,
        image=image,
        video=video,
        audio=audio,
        encoder=Gemma4Encoder(config, pixel_processors),
        load_decoder=Gemma4Decoder,
    )


GEMMA4 = FamilySpec(build=_build)
