"""Gemma 4: each picture or frame scaled to a budget of tokens, and in E2B and E4B, sound.

A picture, a frame and a sound are each one tile. Pixels are [frames, 3, height, width].
"""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, Literal, get_args

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size
from transformers.video_utils import VideoMetadata

from engine._api.errors import checked
from engine._api.settings import Modality
from engine._models.checkpoint import Weights
from engine._models.families.family import Cost, Processed, timed_metadata
from engine._models.families.gemma4_text import Gemma4Text
from engine._models.step import Tile
from engine._models.towers.gemma_audio import GemmaAudio
from engine._models.towers.gemma_vision import GemmaVision
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.tiles import Tensors, entries, expect_only
from media import MediaError, Video, VideoHeader

_Budget = Literal[70, 140, 280, 560, 1120]  # tokens; it was trained on no others
_BUDGETS = get_args(_Budget)
_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_COUNTS = ("num_soft_tokens_per_image", "num_soft_tokens_per_video", "num_frames_per_video")
_PADDING = 0.1  # seconds that a codec may add to a clip
_FRAMES = 4  # of sound, in a token


class Options(msgspec.Struct, frozen=True):
    """None stands for the checkpoint's budget, which differs between images and video."""

    max_soft_tokens: _Budget | None = None


class Gemma4(Gemma4Text):
    option_names = Options.__struct_fields__
    _sound: Any = None

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        processor, self._extractor = self.processor, self.processor.feature_extractor
        self._processors = {"image": processor.image_processor, "video": processor.video_processor}
        self._levels = {name: PixelTable(each) for name, each in self._processors.items()}
        self._patch: int = processor.image_processor.patch_size
        self._pool: int = processor.image_processor.pooling_kernel_size
        self._seconds = processor.audio_seq_length * processor.audio_ms_per_token / 1000
        self.sample_rate = self._extractor.sampling_rate if config.audio_config else 0
        if config.vision_config and config.text_config.use_bidirectional_attention:
            self.bidirectional_tokens = _BUDGETS[-1]
        for modality in get_args(Modality):
            if config.audio_config if modality == "audio" else config.vision_config:
                self.placeholders[modality] = getattr(processor, f"{modality}_token")
                self.embedding_tokens[modality] = getattr(config, f"{modality}_token_id")

    def load_towers(self, weights: Weights) -> None:
        if self.config.vision_config:
            self._tower = GemmaVision(weights, self.config.vision_config, self.embedding_width)
        if self.config.audio_config:
            self._sound = GemmaAudio(weights, self.config.audio_config, self.embedding_width)

    def unload_towers(self) -> None:
        self._tower = self._sound = None

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Options:
        options: Options = checked(given, Options, "mm_processor_kwargs")
        return Options(_BUDGETS[0]) if low_detail else options

    def bounds(self, modality: Modality) -> set[str]:
        return set() if modality == "audio" else set(self.option_names)

    def smaller(self, options: Options, cost: Cost, frames: int) -> Options | None:
        index = _BUDGETS.index(self._budget("video" if frames else "image", options))
        return Options(_BUDGETS[index - 1]) if index else None

    def _budget(self, modality: Modality, options: Options) -> int:
        return int(options.max_soft_tokens or self._processors[modality].max_soft_tokens)

    def _geometry(self, modality: Modality, options: Options) -> tuple[int, int, int]:
        """As the processors' functions take it."""
        return self._patch, self._budget(modality, options) * self._pool**2, self._pool

    def _tokens(self, height: int, width: int) -> int:
        return height * width // (self._patch * self._pool) ** 2

    def _cost(
        self, modality: Modality, size: tuple[int, int], frames: int, options: Options
    ) -> Cost:
        height, width = get_aspect_ratio_preserving_size(*size, *self._geometry(modality, options))
        tokens = frames * self._tokens(height, width)
        return Cost(tokens, frames * 3 * height * width, (width, height))

    def _resized(self, modality: Modality, picture: Image | np.ndarray, options: Options) -> Tensor:
        processor, pixels = self._processors[modality], torch.from_numpy(np.array(picture))
        resized: Tensor = processor.aspect_ratio_preserving_resize(
            pixels.permute(2, 0, 1), *self._geometry(modality, options), processor.resample
        )
        return resized.contiguous()

    def image_cost(self, width: int, height: int, options: Options) -> Cost:
        return self._cost("image", (height, width), 1, options)

    def process_image(self, image: Image, options: Options) -> Processed:
        pixels = self._resized("image", image, options)
        counts = {"num_soft_tokens_per_image": [self._tokens(*pixels.shape[1:])]}
        text = self.processor.replace_image_token(counts, 0)
        return Processed(text, {_PIXELS["image"]: pixels[None]})

    def default_frames(self, header: VideoHeader) -> list[int]:
        videos, total = self._processors["video"], header.total_frames
        if total <= (videos.num_frames or 0):  # which the processor would refuse
            return list(range(total))
        metadata = VideoMetadata(total, fps=header.fps, duration=header.duration)
        return sorted({min(int(index), total - 1) for index in videos.sample_frames(metadata)})

    def video_cost(self, width: int, height: int, frames: int, options: Options) -> Cost:
        return self._cost("video", (height, width), frames, options)

    def frame_processor(
        self, width: int, height: int, frames: int, options: Options
    ) -> Callable[[np.ndarray], np.ndarray]:
        return lambda frame: self._resized("video", frame, options).numpy()

    def process_video(self, video: Video, options: Options) -> Processed:
        frames = torch.from_numpy(video.frames)
        inputs = {
            "num_soft_tokens_per_video": [self._tokens(*frames.shape[2:])],
            "video_metadata": [timed_metadata(video)],
        }
        return Processed(self.processor.replace_video_token(inputs, 0), {_PIXELS["video"]: frames})

    def _sound_frames(self, seconds: float) -> int:
        return int(seconds * self.sample_rate / self._extractor.hop_length)

    def audio_cost(self, seconds: float) -> Cost:
        if seconds > self._seconds + _PADDING:
            message = f"this model hears {self._seconds:g} s at a time; cut the sound into parts"
            raise MediaError(message)
        size = self._sound_frames(seconds + _PADDING) * (4 * self._extractor.feature_size + 1)
        return Cost(self._sound_frames(max(0, seconds - _PADDING)) // _FRAMES, size)

    def process_audio(self, samples: np.ndarray) -> Processed:
        self.audio_cost(len(samples) / self.sample_rate)  # a header may understate it
        if len(samples) <= self._extractor.frame_length // 2:
            raise MediaError("the sound is too short for this model")
        inputs = self._extractor(
            [samples], truncation=False, pad_to_multiple_of=None, return_tensors="pt"
        )
        tensors = {name: batch[0] for name, batch in inputs.items()}
        return Processed(self.processor.replace_audio_token(inputs, 0), tensors)

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        """Without padding, so that items of any sizes can be joined."""
        if modality == "audio":
            return tensors
        name, patch = _PIXELS[modality], self._patch
        frames, _, height, width = tensors[name].shape
        values = self._levels[modality].floats(tensors[name])
        grid = values.view(frames, 3, height // patch, patch, width // patch, patch)
        return {
            name: grid.permute(0, 2, 4, 3, 5, 1).reshape(-1, 3 * patch**2),
            f"{modality}_position_ids": _places(frames, height // patch, width // patch),
        }

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        if modality == "audio":
            return [self._sound_tile(tensors)]
        expect_only(tensors, name := _PIXELS[modality], f"{modality}_position_ids", *_COUNTS)
        if (frames := tensors.get(name)) is None or frames.dtype is not torch.uint8:
            frames = self._unpatched(modality, tensors)
        tokens, levels = self._tokens(*frames.shape[2:]), self._levels[modality]
        return [Tile({modality: levels.to_bytes_if_exact(frame)}, tokens) for frame in frames]

    def _unpatched(self, modality: Modality, tensors: Tensors) -> Tensor:
        """A caller's patches, with or without padding, as pixels."""
        patch, pool, name = self._patch, self._pool, f"{modality}_position_ids"
        patches = entries(tensors, _PIXELS[modality], 3 * patch**2)
        places = entries(tensors, name, 2)
        real = (places != -1).any(1)
        columns, rows = (max(int(last), 0) + 1 for last in places.amax(0))
        frames = int(real.sum()) // (rows * columns)
        if (
            len(places) != len(patches)
            or rows % pool
            or columns % pool
            or rows * columns > _BUDGETS[-1] * pool**2
            or not torch.equal(places[real].double(), _places(frames, rows, columns).double())
        ):
            raise ValueError(
                f"{name} must give each patch's column and row, row by row, in a grid of up to "
                f"{_BUDGETS[-1]} whole squares of {pool} x {pool}"
            )
        grid = patches[real].view(frames, rows, columns, patch, patch, 3)
        return grid.permute(0, 5, 1, 3, 2, 4).reshape(frames, 3, rows * patch, columns * patch)

    def _sound_tile(self, tensors: Tensors) -> Tile:
        expect_only(tensors, "input_features", "input_features_mask")
        features = entries(tensors, "input_features", self._extractor.feature_size)
        mask = entries(tensors, "input_features_mask", len(features))
        frames, most = int(mask.count_nonzero()), self._sound_frames(self._seconds + _PADDING)
        if len(mask) != 1 or not 0 < frames <= most or not mask[0, :frames].all():
            raise ValueError(f"an item is one sound of 1 to {most} frames, before any padding")
        return Tile({"audio": features[:frames].float()}, -(-frames // _FRAMES))

    def usual_tokens(self) -> list[int]:
        return [70, 140, 280, 420, 560, 840, 1120] if self.config.vision_config else []

    def blanks(self, tokens: int) -> list[Tile]:
        side = self._patch * self._pool
        return [Tile({"image": torch.zeros(3, side, tokens * side, dtype=torch.uint8)}, tokens)]

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        """In order: one tensor with three axes for a sound, and three for a run of pictures."""
        inputs = []
        for is_sound, run in groupby(tiles, lambda tile: "audio" in tile):
            if is_sound:
                inputs += [tile["audio"][..., None].to(dtype) for tile in run]
            else:
                pictures = [self._levels[name].floats(tile[name]) for tile in run for name in tile]
                inputs += self._tower.prepare(pictures)
        return inputs

    def encode(self, *inputs: Tensor) -> Tensor:
        rest = iter(inputs)
        parts = [
            self._sound(x) if x.ndim == 3 else self._tower(x, next(rest), next(rest)) for x in rest
        ]
        return torch.cat(parts)


def _places(frames: int, rows: int, columns: int) -> Tensor:
    return torch.cartesian_prod(torch.arange(rows), torch.arange(columns)).flip(1).repeat(frames, 1)
