"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL: any resolution, M-RoPE, and in the last, deepstack.

The tower attends within an image or a pair of frames, so each of those is a tile. Its pixels are
[frames, height, width, 3], where a still picture has one frame.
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
from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize
from transformers.video_processing_utils import BaseVideoProcessor
from transformers.video_utils import VideoMetadata

from engine._api.encoded import Grid
from engine._api.errors import checked
from engine._api.settings import Modality
from engine._models.checkpoint import Weights
from engine._models.families.family import Cost, Family, Processed, timed_metadata
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.qwen import QwenTower
from engine._models.towers.tiles import Tensors, entries, expect_only
from media import MediaError, Video, VideoHeader

_PIXELS = {"image": "pixel_values", "video": "pixel_values_videos"}
_LOW_DETAIL = 512 * 512
_LEAST_FRAME = 32  # tokens; below that, fewer frames show more than smaller ones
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
        self._patch: int = vision.patch_size
        self._levels = {"image": PixelTable(self._images), "video": PixelTable(self._videos)}
        self._stamped = config.model_type.startswith("qwen3")  # time is text, not a position
        self.embedding_width *= 1 + len(getattr(vision, "deepstack_visual_indexes", ()))
        video = processor.video_token
        if self._stamped:  # each pair of frames gets these marks of its own
            video = processor.vision_start_token + video + processor.vision_end_token
        self.placeholders = {"image": processor.image_token, "video": video}
        self.embedding_tokens = {"image": config.image_token_id, "video": config.video_token_id}

    def load_towers(self, weights: Weights) -> None:
        kind = "qwen3_vl" if self._stamped else self.config.model_type
        self._tower = QwenTower(weights / "visual", self.config.vision_config, kind)

    def options(self, given: Mapping[str, Any], low_detail: bool) -> _Chosen:
        return checked(given, Options, "mm_processor_kwargs"), low_detail

    def bounds(self, modality: Modality) -> set[str]:
        return {"size"} if self._stamped and modality == "video" else {"size", "max_pixels"}

    def smaller(self, options: _Chosen, cost: Cost, frames: int) -> _Chosen | None:
        each = frames if frames and self._stamped else 1  # a bound for the whole clip
        bound = options[0].size.longest_edge or sys.maxsize
        pixels = min(cost.size[0] * cost.size[1], bound // each) * 9 // 10
        if pixels < (_LEAST_FRAME if frames else 1) * self._factor**2:
            return None
        return Options(size=_Size(longest_edge=pixels * each)), options[1]

    def image_cost(self, width: int, height: int, options: _Chosen) -> Cost:
        least, most = options[0].bounds(self._images, options[1])
        return self._cost(1, 1, lambda: smart_resize(height, width, self._factor, least, most))

    def video_cost(self, width: int, height: int, frames: int, options: _Chosen) -> Cost:
        # Qwen3-VL bounds the pixels of the whole clip, the others those of a frame. There,
        # `min_pixels` and `max_pixels` are for images alone.
        bounds = Options(size=options[0].size) if self._stamped else options[0]
        least, most = bounds.bounds(self._videos, options[1] and not self._stamped)
        given = {"height": height, "width": width, "factor": self._factor}
        if self._stamped:
            given |= {"num_frames": max(frames, self._depth), "temporal_factor": self._depth}
            most = min(most, _LOW_DETAIL * frames) if options[1] else most
        resize = sys.modules[type(self._videos).__module__].smart_resize
        return self._cost(
            -(-frames // self._depth),
            self._depth,
            lambda: resize(**given, min_pixels=least, max_pixels=most),
        )

    def _cost(self, tiles: int, depth: int, resized: Callable[[], tuple[int, int]]) -> Cost:
        with suppress(ValueError):
            height, width = resized()
            tokens = tiles * height * width // self._factor**2
            return Cost(tokens, tiles * depth * height * width * 3, (width, height), tiles)
        raise MediaError("this model takes frames up to 200 times as long as they are wide")

    def _resized(self, pixels: np.ndarray, size: tuple[int, int], resample: Any) -> Tensor:
        """As the processor does it, but with the channels left last, which spares two copies."""
        wanted, given = SizeDict(width=size[0], height=size[1]), torch.from_numpy(pixels)
        resized = BaseVideoProcessor.resize(self._videos, given.permute(2, 0, 1), wanted, resample)
        return torch.as_tensor(resized).permute(1, 2, 0).contiguous()

    def _tensors(self, modality: Modality, frames: Tensor) -> dict[str, Tensor]:
        count, height, width, _ = frames.shape
        grid = [-(-count // self._depth), height // self._patch, width // self._patch]
        return {_PIXELS[modality]: frames, f"{modality}_grid_thw": torch.tensor([grid])}

    def process_image(self, image: Image, options: _Chosen) -> Processed:
        size = self.image_cost(*image.size, options).size
        pixels = self._resized(np.array(image), size, self._images.resample)
        tensors = self._tensors("image", pixels[None])
        return Processed(self.processor.replace_image_token(tensors, 0), tensors)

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
        size, resample = self.video_cost(width, height, frames, options).size, self._videos.resample
        return lambda frame: self._resized(np.array(frame), size, resample).numpy()

    def process_video(self, video: Video, options: _Chosen) -> Processed:
        frames = torch.from_numpy(video.frames)
        if missing := -len(frames) % self._depth:
            frames = torch.cat([frames, *[frames[-1:]] * missing])
        tensors = self._tensors("video", frames)
        if self.config.model_type == "qwen2_5_vl":
            sampled_fps = len(video.frames) / video.total_frames * video.fps
            tensors["second_per_grid_ts"] = torch.tensor([self._depth / sampled_fps])
        timed = tensors | {"video_metadata": [timed_metadata(video)]}
        return Processed(self.processor.replace_video_token(timed, 0), tensors)

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        name, merge, patch = _PIXELS[modality], self._merge, self._patch
        count, height, width = tensors[f"{modality}_grid_thw"][0].tolist()
        values = self._levels[modality].floats(tensors[name].movedim(-1, 1))
        values = values.reshape(
            count, -1, 3, height // merge, merge, patch, width // merge, merge, patch
        )
        patches = values.expand(-1, self._depth, *values.shape[2:]).permute(
            0, 3, 6, 4, 7, 2, 1, 5, 8
        )
        return {**tensors, name: patches.reshape(count * height * width, -1)}

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        name = "pixel_values_videos" if "pixel_values_videos" in tensors else "pixel_values"
        expect_only(tensors, name, f"{modality}_grid_thw", "second_per_grid_ts")
        if name in tensors and tensors[name].dtype is torch.uint8:
            tiles = list(tensors[name].split(self._depth))
        else:
            patches = entries(tensors, name, 3 * self._depth * self._patch**2)
            tiles = self._unpatched(modality, patches, entries(tensors, f"{modality}_grid_thw", 3))
        times = self._times(len(tiles), tensors.get("second_per_grid_ts"))
        height, width = (side // self._factor for side in tiles[0].shape[1:3])
        return [
            Tile(
                {modality: tile},
                height * width,
                Grid(height, width, time, n > 0 and not self._stamped),
            )
            for n, (tile, time) in enumerate(zip(tiles, times, strict=True))
        ]

    def _unpatched(self, modality: Modality, patches: Tensor, grid: Tensor) -> list[Tensor]:
        """A caller's patches, as the pixels of each tile."""
        (count, height, width), merge, patch = grid[0].tolist(), self._merge, self._patch
        if (
            grid.is_floating_point()
            or len(grid) > 1
            or min(count, height, width) < 1
            or height % merge
            or width % merge
            or count * height * width != len(patches)
        ):
            raise ValueError(f"the grid {grid.tolist()} does not fit {len(patches)} patches")
        tiles, squares = [], (height // merge, width // merge, merge, merge)
        for tile in patches.reshape(count, *squares, 3, self._depth, patch, patch):
            frames = tile.permute(5, 4, 0, 2, 6, 1, 3, 7)
            if modality == "image" and bool((frames == frames[0]).all()):
                frames = frames[:1]
            frames = frames.reshape(len(frames), 3, height * patch, width * patch)
            tiles.append(
                self._levels[modality].to_bytes_if_exact(frames).movedim(1, -1).contiguous()
            )
        return tiles

    def _times(self, count: int, seconds: Tensor | None) -> list[int]:
        """Each tile's position in time, from the start of its item."""
        if self.config.model_type != "qwen2_5_vl":
            return [0] * count if self._stamped else list(range(count))
        seconds = torch.ones(1) if seconds is None else seconds.float().flatten()
        if len(seconds) != 1 or not 0 <= seconds[0] * count < 1e6:
            raise ValueError("second_per_grid_ts must be one number of seconds for each video")
        step = self.config.vision_config.tokens_per_second * seconds
        return list((torch.arange(count) * step).long().tolist())

    def usual_tokens(self) -> list[int]:
        return [64, *range(128, 1024, 128), 1024, 1280, 1536, 2048]

    def blanks(self, tokens: int) -> list[Tile]:
        strip = torch.zeros(1, self._factor, tokens * self._factor, 3, dtype=torch.uint8)
        return [Tile({"image": strip}, tokens)]

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        pictures = [(tile[name], self._levels[name]) for tile in tiles for name in tile]
        return list(self._tower.prepare(pictures))

    def encode(self, *inputs: Tensor) -> Tensor:
        embeddings: Tensor = self._tower(*inputs)
        return embeddings
