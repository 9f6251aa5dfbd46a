"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any resolution, M-RoPE, and in the last, deepstack.

The tower attends within an image or a pair of frames, so each of those is a tile.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers.image_utils import SizeDict
from transformers.models.qwen2_5_vl import modeling_qwen2_5_vl
from transformers.models.qwen2_vl import modeling_qwen2_vl
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.models.qwen3_vl import modeling_qwen3_vl
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from engine._api.encoded import Grid
from engine._api.errors import checked
from engine._api.settings import Modality
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder
from engine._models.families.family import Cost, Family, Processed, timed_metadata
from engine._models.families.llama import load_llama
from engine._models.layers.attention import head_dim
from engine._models.step import Tile
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, entries, expect_only, stacked
from media import MediaError, Video, VideoHeader

_TOWERS: Mapping[str, Any] = {
    "qwen2_vl": modeling_qwen2_vl.Qwen2VisionTransformerPretrainedModel,
    "qwen2_5_vl": modeling_qwen2_5_vl.Qwen2_5_VisionTransformerPretrainedModel,
    "qwen3_vl": modeling_qwen3_vl.Qwen3VLVisionModel,
}
_LOW_DETAIL = 512 * 512
_DEFAULT_FPS = 2  # Qwen's own tools sample so, where a checkpoint says nothing
_Pixels = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class _Size(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class Options(msgspec.Struct, frozen=True):
    """None stands for the checkpoint's bound, which differs between images and video."""

    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    size: _Size = _Size()

    def bounds(self, processor: Any, low_detail: bool) -> tuple[int, int]:
        least = self.min_pixels or self.size.shortest_edge or processor.size["shortest_edge"]
        most = self.max_pixels or self.size.longest_edge or processor.size["longest_edge"]
        most = min(most, _LOW_DETAIL) if low_detail else most
        return min(least, most), most


_Chosen = tuple[Options, bool]


class QwenVl(Family):
    option_names = Options.__struct_fields__
    max_ratio = 200

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        processor, vision = self.processor, config.vision_config
        self._images, self._videos = processor.image_processor, processor.video_processor
        self._merge: int = vision.spatial_merge_size
        self._factor: int = vision.patch_size * self._merge
        self._depth: int = vision.temporal_patch_size
        self._patch_values: int = 3 * self._depth * vision.patch_size**2
        self._stamped = config.model_type == "qwen3_vl"  # time is text, not a position
        self.embedding_width *= 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        video = processor.video_token
        if self._stamped:  # each pair of frames gets these marks of its own
            video = processor.vision_start_token + video + processor.vision_end_token
        self.placeholders = {"image": processor.image_token, "video": video}
        self.embedding_tokens = {"image": config.image_token_id, "video": config.video_token_id}

    def load_decoder(self, weights: Weights) -> Decoder:
        """M-RoPE's three axes get a run of frequencies each, or in Qwen3-VL, take turns."""
        text, third = self.config.get_text_config(), self.config.model_type == "qwen3_vl"
        sizes = text.rope_parameters.get("mrope_section", [24, 20, 20] if third else [16, 24, 24])
        axes = [axis for axis, size in enumerate(sizes) for _ in range(size)]
        if third:
            axes = [n % 3 if n < 3 * sizes[n % 3] else 0 for n in range(head_dim(text) // 2)]
        return load_llama(weights, self.config, qk_norm=third, axes=axes)

    def load_towers(self, weights: Weights) -> None:
        tower = _TOWERS[self.config.model_type]
        self._tower = load_module(weights / "visual", tower, self.config.vision_config)

    def options(self, given: Mapping[str, Any], low_detail: bool) -> _Chosen:
        return checked(given, Options, "mm_processor_kwargs"), low_detail

    def image_cost(self, width: int, height: int, options: _Chosen) -> Cost:
        least, most = options[0].bounds(self._images, options[1])
        return self._cost(1, lambda: smart_resize(height, width, self._factor, least, most))

    def video_cost(self, width: int, height: int, frames: int, options: _Chosen) -> Cost:
        # Qwen3-VL bounds the pixels of the whole clip, the others those of a frame.
        least, most = options[0].bounds(self._videos, options[1] and not self._stamped)
        given = {"height": height, "width": width, "factor": self._factor}
        if self._stamped:
            given |= {"num_frames": max(frames, self._depth), "temporal_factor": self._depth}
            most = min(most, _LOW_DETAIL * frames) if options[1] else most
        resize = sys.modules[type(self._videos).__module__].smart_resize
        return self._cost(
            -(-frames // self._depth), lambda: resize(**given, min_pixels=least, max_pixels=most)
        )

    def _cost(self, tiles: int, resized: Callable[[], tuple[int, int]]) -> Cost:
        with suppress(ValueError):
            height, width = resized()
            tokens = tiles * height * width // self._factor**2
            return Cost(tokens, tokens * self._merge**2 * self._patch_values * 4, (width, height))
        raise MediaError("this model takes frames up to 200 times as long as they are wide")

    def process_image(self, image: Image, options: _Chosen) -> Processed:
        least, most = options[0].bounds(self._images, options[1])
        size = {"shortest_edge": least, "longest_edge": most}
        inputs = self._images([image], size=size, return_tensors="pt")
        return Processed(self.processor.replace_image_token(inputs, 0), dict(inputs))

    def default_frames(self, header: VideoHeader) -> list[int]:
        if header.total_frames < self._depth:
            return [0]
        metadata = VideoMetadata(header.total_frames, fps=header.fps, duration=header.duration)
        fps = None if self._videos.num_frames else self._videos.fps or _DEFAULT_FPS
        indices = self._videos.sample_frames(metadata, num_frames=self._videos.num_frames, fps=fps)
        return sorted({min(int(index), header.total_frames - 1) for index in indices})

    def frame_processor(
        self, width: int, height: int, frames: int, options: _Chosen
    ) -> Callable[[np.ndarray], np.ndarray]:
        width, height = self.video_cost(width, height, frames, options).size
        size, videos = SizeDict(height=height, width=width), self._videos
        return lambda frame: np.asarray(
            BaseVideoProcessor.resize(
                videos, torch.tensor(frame).permute(2, 0, 1).contiguous(), size, videos.resample
            )
        )

    def process_video(self, video: Video, options: _Chosen) -> Processed:
        inputs = self._videos(
            [torch.from_numpy(video.frames)],
            do_resize=False,
            do_sample_frames=False,
            cap_pixels_per_frame=False,
            input_data_format="channels_first",
            return_tensors="pt",
        )
        tensors = {name: inputs[name] for name in ("pixel_values_videos", "video_grid_thw")}
        if self.config.model_type == "qwen2_5_vl":
            sampled_fps = len(video.frames) / video.total_frames * video.fps
            tensors["second_per_grid_ts"] = torch.tensor([self._depth / sampled_fps])
        timed = tensors | {"video_metadata": [timed_metadata(video)]}
        return Processed(self.processor.replace_video_token(timed, 0), tensors)

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        name = "pixel_values_videos" if "pixel_values_videos" in tensors else "pixel_values"
        expect_only(tensors, name, f"{modality}_grid_thw", "second_per_grid_ts")
        patches = entries(tensors, name, self._patch_values).float()
        grid = entries(tensors, f"{modality}_grid_thw", 3)
        count, height, width = grid[0].tolist()
        if (
            grid.is_floating_point()
            or len(grid) > 1
            or min(count, height, width) < 1
            or height % self._merge
            or width % self._merge
            or count * height * width != len(patches)
        ):
            raise ValueError(f"the grid {grid.tolist()} does not fit {len(patches)} patches")
        times = self._times(count, tensors.get("second_per_grid_ts"))
        shape, joined = (height // self._merge, width // self._merge), not self._stamped
        return [
            Tile(
                {"patches": tile, "grid": torch.tensor([1, height, width])},
                shape[0] * shape[1],
                Grid(*shape, times[index], joined and index > 0),
            )
            for index, tile in enumerate(patches.split(height * width))
        ]

    def _times(self, count: int, seconds: Tensor | None) -> list[int]:
        """Each tile's position in time, from the start of its item."""
        if self.config.model_type != "qwen2_5_vl":
            return [0] * count if self._stamped else list(range(count))
        seconds = torch.ones(1) if seconds is None else seconds.float().flatten()
        if len(seconds) != 1 or not 0 <= seconds[0] * count < 1e6:
            raise ValueError("second_per_grid_ts must be one number of seconds for each video")
        step = self.config.vision_config.tokens_per_second * seconds
        return list((torch.arange(count) * step).long().tolist())

    def encode(self, tiles: Sequence[Tensors]) -> Tensor:
        patches = torch.cat([tile["patches"] for tile in tiles])
        output = self._tower(patches, grid_thw=stacked(tiles, "grid"))
        return torch.cat([output.pooler_output, *output.get("deepstack_features", ())], dim=1)
