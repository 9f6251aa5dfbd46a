"""Qwen2-VL, Qwen2.5-VL and Qwen3-VL, which take any resolution and use M-RoPE.

The tower attends within an image or a pair of frames, so each of those is a tile. A tile's pixels
are [frames, height, width, 3], where an image has one frame. Qwen3-VL adds deepstack, and writes
the time of each pair of frames as text, where the others make it a position.
"""

import math
import sys
from collections.abc import Mapping, Sequence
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

from engine._api.encoded import Grid
from engine._api.errors import checked
from engine._api.settings import Modality, Settings
from engine._models.checkpoint import Weights
from engine._models.families.encoder import CapturableEncoder
from engine._models.families.family import (
    DecoderLoader,
    Family,
    FamilySpec,
    read_config,
    read_hf_processor,
)
from engine._models.families.llama import load_llama
from engine._models.families.processors import (
    Cost,
    FrameProcessor,
    ImageProcessor,
    ModalityProcessor,
    Processed,
    VideoProcessor,
    header_metadata,
    timed_metadata,
)
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.qwen import QwenTower
from engine._models.towers.tiles import Tensors, entries, expect_only
from media import MediaError, Video, VideoHeader

_LOW_DETAIL_PIXELS = 512 * 512
_MIN_FRAME_TOKENS = 32  # Below this, fewer frames show more than smaller ones do.
_DEFAULT_FPS = 2  # Qwen's own tools sample at this rate where a checkpoint says nothing.
_MAX_VIDEO_SECONDS = 1_000_000  # Qwen2.5-VL turns seconds into positions.
_TOO_THIN = "this model takes frames up to 200 times as long as they are wide"
_Pixels = Annotated[int, msgspec.Meta(ge=1, le=1 << 31)]


class _QwenSize(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Despite their names, both edges are counts of pixels."""

    shortest_edge: _Pixels | None = None
    longest_edge: _Pixels | None = None


class _QwenKwargs(msgspec.Struct, frozen=True):
    """Qwen's `mm_processor_kwargs`."""

    min_pixels: _Pixels | None = None
    max_pixels: _Pixels | None = None
    size: _QwenSize = _QwenSize()


class QwenVlOptions(_QwenKwargs, frozen=True):
    """Bounds on the pixels of an item.

    None stands for the checkpoint's bound, which differs between images and video.
    """

    low_detail: bool = False

    def pixel_range(self, default_size: Any) -> tuple[int, int]:
        """Return the lower and the upper bound, with the checkpoint's for any that is not set."""
        min_pixels = self.min_pixels or self.size.shortest_edge or default_size["shortest_edge"]
        max_pixels = self.max_pixels or self.size.longest_edge or default_size["longest_edge"]
        if self.low_detail:
            max_pixels = min(max_pixels, _LOW_DETAIL_PIXELS)
        return min(min_pixels, max_pixels), max_pixels


def _is_qwen3(config: Any) -> bool:
    """Return whether the model has Qwen3-VL's tower and processor, as the later ones do too."""
    return bool(config.model_type.startswith(("qwen3", "qwen4")))


class _QwenPixelProcessor(ModalityProcessor):
    """What the processors of images and video share: resizing, and the layout of patches."""

    modality: Modality
    _pixels_name: str

    def __init__(self, config: Any, hf_processor: Any, hf_pixel_processor: Any) -> None:
        vision = config.vision_config
        self._config = config
        self._hf_processor = hf_processor
        self._hf_pixel_processor = hf_pixel_processor
        self._grid_name = f"{self.modality}_grid_thw"
        self._is_qwen3 = _is_qwen3(config)
        self._patch_size: int = vision.patch_size
        self._merge_size: int = vision.spatial_merge_size
        self._frames_per_tile: int = vision.temporal_patch_size
        self.token_size = self._patch_size * self._merge_size  # A token is a square of this side.
        self.pixel_table = PixelTable(hf_pixel_processor)

    def _shrink(
        self, options: QwenVlOptions, cost: Cost, min_tokens: int, frames_in_bound: int = 1
    ) -> QwenVlOptions | None:
        """Return options for a tenth fewer pixels, or None if that is under `min_tokens`."""
        bound = options.size.longest_edge or sys.maxsize
        pixels = min(math.prod(cost.size), bound // frames_in_bound) * 9 // 10
        if pixels < min_tokens * self.token_size**2:
            return None
        size = _QwenSize(longest_edge=pixels * frames_in_bound)
        return QwenVlOptions(size=size, low_detail=options.low_detail)

    def _cost_of_tiles(self, num_tiles: int, frames_per_tile: int, width: int, height: int) -> Cost:
        return Cost(
            tokens=num_tiles * height * width // self.token_size**2,
            bytes=num_tiles * frames_per_tile * height * width * 3,
            size=(width, height),
            tiles=num_tiles,
        )

    def _resize(self, pixels: np.ndarray, size: tuple[int, int]) -> Tensor:
        """Resize as `transformers` does, but leave the channels last, which spares two copies."""
        width, height = size
        resized = BaseVideoProcessor.resize(
            self._hf_processor.video_processor,
            torch.from_numpy(pixels).permute(2, 0, 1),
            SizeDict(width=width, height=height),
            self._hf_pixel_processor.resample,
        )
        return torch.as_tensor(resized).permute(1, 2, 0).contiguous()

    def _with_grid(self, frames: Tensor) -> dict[str, Tensor]:
        """Return an item's tensors, which are its frames and its size in patches."""
        num_frames, height, width, _ = frames.shape
        num_tiles = math.ceil(num_frames / self._frames_per_tile)
        grid = [num_tiles, height // self._patch_size, width // self._patch_size]
        return {self._pixels_name: frames, self._grid_name: torch.tensor([grid])}

    def export(self, tensors: Tensors) -> Tensors:
        merge = self._merge_size
        patch = self._patch_size
        num_tiles, rows, columns = tensors[self._grid_name][0].tolist()
        values = self.pixel_table.to_floats(tensors[self._pixels_name].movedim(-1, 1))
        values = values.reshape(
            num_tiles, -1, 3, rows // merge, merge, patch, columns // merge, merge, patch
        )
        # An image's one frame is repeated to fill its tile.
        values = values.expand(-1, self._frames_per_tile, *values.shape[2:])
        # Patches go by tile, by token and by place in the token. Each is [3, frames, patch, patch].
        patches = values.permute(0, 3, 6, 4, 7, 2, 1, 5, 8)
        return {**tensors, self._pixels_name: patches.reshape(num_tiles * rows * columns, -1)}

    def split(self, tensors: Tensors) -> list[Tile]:
        name = "pixel_values_videos" if "pixel_values_videos" in tensors else "pixel_values"
        expect_only(tensors, name, self._grid_name, "second_per_grid_ts")
        if name in tensors and tensors[name].dtype is torch.uint8:
            tile_pixels = list(tensors[name].split(self._frames_per_tile))
        else:
            patches = entries(tensors, name, 3 * self._frames_per_tile * self._patch_size**2)
            tile_pixels = self._patches_to_pixels(patches, entries(tensors, self._grid_name, 3))
        times = self._time_positions(len(tile_pixels), tensors.get("second_per_grid_ts"))
        rows = tile_pixels[0].shape[1] // self.token_size
        columns = tile_pixels[0].shape[2] // self.token_size

        tiles = []
        for index, (pixels, time) in enumerate(zip(tile_pixels, times, strict=True)):
            continues_item = index > 0 and not self._is_qwen3
            grid = Grid(rows, columns, time, continues_item)
            tiles.append(Tile({self.modality: pixels}, rows * columns, grid))
        return tiles

    def _patches_to_pixels(self, patches: Tensor, grid: Tensor) -> list[Tensor]:
        """Undo `export` on a caller's patches, and return the pixels of each tile."""
        merge = self._merge_size
        patch = self._patch_size
        num_tiles, rows, columns = grid[0].tolist()
        if (
            grid.is_floating_point()
            or len(grid) > 1
            or min(num_tiles, rows, columns) < 1
            or rows % merge
            or columns % merge
            or num_tiles * rows * columns != len(patches)
        ):
            raise ValueError(f"the grid {grid.tolist()} does not fit {len(patches)} patches")
        patches = patches.reshape(num_tiles, rows // merge, columns // merge, merge, merge, -1)
        tile_pixels = []
        for tile in patches.unflatten(-1, (3, self._frames_per_tile, patch, patch)):
            frames = tile.permute(5, 4, 0, 2, 6, 1, 3, 7)
            if self.modality == "image" and bool((frames == frames[0]).all()):
                frames = frames[:1]
            frames = frames.reshape(len(frames), 3, rows * patch, columns * patch)
            tile_pixels.append(
                self.pixel_table.to_bytes_if_exact(frames).movedim(1, -1).contiguous()
            )
        return tile_pixels

    def _time_positions(self, num_tiles: int, seconds_per_tile: Tensor | None) -> list[int]:
        """Return each tile's position on M-RoPE's time axis, from the start of its item."""
        if self._is_qwen3:
            return [0] * num_tiles
        if self._config.model_type != "qwen2_5_vl":
            return list(range(num_tiles))
        if seconds_per_tile is None:
            seconds_per_tile = torch.ones(1)
        seconds_per_tile = seconds_per_tile.float().flatten()
        if (
            len(seconds_per_tile) != 1
            or not 0 <= seconds_per_tile[0] * num_tiles < _MAX_VIDEO_SECONDS
        ):
            raise ValueError("second_per_grid_ts must be one number of seconds for each video")
        step = self._config.vision_config.tokens_per_second * seconds_per_tile
        return list((torch.arange(num_tiles) * step).long().tolist())


class QwenVlImageProcessor(_QwenPixelProcessor, ImageProcessor):
    """Resizes an image to whole tokens, within the bounds on its pixels."""

    modality = "image"
    _pixels_name = "pixel_values"
    option_names = _QwenKwargs.__struct_fields__
    max_ratio = 200

    def __init__(self, config: Any, hf_processor: Any) -> None:
        super().__init__(config, hf_processor, hf_processor.image_processor)
        self.placeholder = hf_processor.image_token
        self.embedding_token = config.image_token_id

    def parse_options(
        self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool
    ) -> QwenVlOptions:
        kwargs = checked(mm_processor_kwargs, _QwenKwargs, "mm_processor_kwargs")
        return QwenVlOptions(**msgspec.structs.asdict(kwargs), low_detail=low_detail)

    def size_options(self) -> set[str]:
        return {"size", "max_pixels"}

    def smaller(self, options: QwenVlOptions, cost: Cost) -> QwenVlOptions | None:
        return self._shrink(options, cost, min_tokens=1)

    def cost(self, width: int, height: int, options: QwenVlOptions) -> Cost:
        min_pixels, max_pixels = options.pixel_range(self._hf_pixel_processor.size)
        try:
            height, width = smart_resize(height, width, self.token_size, min_pixels, max_pixels)
        except ValueError:
            raise MediaError(_TOO_THIN) from None
        return self._cost_of_tiles(num_tiles=1, frames_per_tile=1, width=width, height=height)

    def process(self, image: Image, options: QwenVlOptions) -> Processed:
        size = self.cost(image.width, image.height, options).size
        pixels = self._resize(np.array(image), size)
        tensors = self._with_grid(pixels[None])
        return Processed(self._hf_processor.replace_image_token(tensors, 0), tensors)


class QwenVlVideoProcessor(_QwenPixelProcessor, VideoProcessor):
    """Resizes frames to whole tokens, and pairs them.

    Qwen3-VL bounds the pixels of a whole clip, and only by `size`, as its `min_pixels` and
    `max_pixels` are for images. The others bound the pixels of a frame.
    """

    modality = "video"
    _pixels_name = "pixel_values_videos"

    def __init__(self, config: Any, hf_processor: Any) -> None:
        super().__init__(config, hf_processor, hf_processor.video_processor)
        self.frames_per_tile = self._frames_per_tile
        self.embedding_token = config.video_token_id
        self.placeholder = hf_processor.video_token
        if self._is_qwen3:  # The template's start and end tokens give way to those of each pair.
            start = hf_processor.vision_start_token
            self.placeholder = start + self.placeholder + hf_processor.vision_end_token

    def size_options(self) -> set[str]:
        return {"size"} if self._is_qwen3 else {"size", "max_pixels"}

    def default_frames(self, header: VideoHeader) -> list[int]:
        if header.total_frames < self._frames_per_tile:
            return [0]
        hf_videos = self._hf_pixel_processor
        fps = None
        if not hf_videos.num_frames:
            fps = hf_videos.fps or _DEFAULT_FPS
        metadata = header_metadata(header)
        indices = hf_videos.sample_frames(metadata, num_frames=hf_videos.num_frames, fps=fps)
        return sorted({min(int(index), header.total_frames - 1) for index in indices})

    def smaller(self, options: QwenVlOptions, cost: Cost, num_frames: int) -> QwenVlOptions | None:
        frames_in_bound = num_frames if self._is_qwen3 else 1
        return self._shrink(options, cost, _MIN_FRAME_TOKENS, frames_in_bound)

    def cost(self, width: int, height: int, num_frames: int, options: QwenVlOptions) -> Cost:
        # Each model's video processor has a `smart_resize` of its own in its module.
        resize = sys.modules[type(self._hf_pixel_processor).__module__].smart_resize
        bounds = self._resize_bounds(num_frames, options)
        try:
            height, width = resize(height=height, width=width, factor=self.token_size, **bounds)
        except ValueError:
            raise MediaError(_TOO_THIN) from None
        num_tiles = math.ceil(num_frames / self._frames_per_tile)
        return self._cost_of_tiles(num_tiles, self._frames_per_tile, width, height)

    def _resize_bounds(self, num_frames: int, options: QwenVlOptions) -> dict[str, int]:
        """Return the keywords that bound the size of a frame in the model's `smart_resize`."""
        default_size = self._hf_pixel_processor.size
        if not self._is_qwen3:
            min_pixels, max_pixels = options.pixel_range(default_size)
            return {"min_pixels": min_pixels, "max_pixels": max_pixels}
        min_pixels, max_pixels = QwenVlOptions(size=options.size).pixel_range(default_size)
        if options.low_detail:
            max_pixels = min(max_pixels, _LOW_DETAIL_PIXELS * num_frames)
        return {
            "min_pixels": min_pixels,
            "max_pixels": max_pixels,
            "num_frames": max(num_frames, self._frames_per_tile),
            "temporal_factor": self._frames_per_tile,
        }

    def frame_processor(
        self, width: int, height: int, num_frames: int, options: QwenVlOptions
    ) -> FrameProcessor:
        size = self.cost(width, height, num_frames, options).size
        return lambda frame: self._resize(np.array(frame), size).numpy()

    def process(self, video: Video, options: QwenVlOptions) -> Processed:
        frames = torch.from_numpy(video.frames)
        num_missing = -len(frames) % self._frames_per_tile
        if num_missing:  # The last frame is repeated to fill its tile.
            frames = torch.cat([frames, frames[-1:].expand(num_missing, -1, -1, -1)])
        tensors = self._with_grid(frames)
        if self._config.model_type == "qwen2_5_vl":
            sampled_fps = len(video.frames) / video.total_frames * video.fps
            if len(frames) / sampled_fps >= _MAX_VIDEO_SECONDS:
                raise MediaError(f"this model takes frames within {_MAX_VIDEO_SECONDS:,} s")
            tensors["second_per_grid_ts"] = torch.tensor([self._frames_per_tile / sampled_fps])
        inputs = {**tensors, "video_metadata": [timed_metadata(video)]}
        return Processed(self._hf_processor.replace_video_token(inputs, 0), tensors)


class QwenVlEncoder(CapturableEncoder):
    """Runs the tower on tiles of any sizes at once. Deepstack's features widen the embeddings."""

    def __init__(
        self, config: Any, image: QwenVlImageProcessor, video: QwenVlVideoProcessor
    ) -> None:
        super().__init__(config)
        self._pixel_tables = {"image": image.pixel_table, "video": video.pixel_table}
        self._token_size = image.token_size
        deepstack_layers = getattr(config.vision_config, "deepstack_visual_indexes", ())
        self.embedding_width *= 1 + len(deepstack_layers)

    def load(self, weights: Weights) -> None:
        tower_type = "qwen3_vl" if _is_qwen3(self._config) else self._config.model_type
        self._tower = QwenTower(weights / "visual", self._config.vision_config, tower_type)

    def graph_sizes(self) -> list[int]:
        return [64, *range(128, 1024, 128), 1024, 1280, 1536, 2048]

    def padding_tiles(self, num_tokens: int) -> list[Tile]:
        side = self._token_size
        strip = torch.zeros(1, side, num_tokens * side, 3, dtype=torch.uint8)
        return [Tile({"image": strip}, num_tokens)]

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        images = []
        for tile in tiles:
            [(modality, pixels)] = tile.items()
            images.append((pixels, self._pixel_tables[modality]))
        return list(self._tower.prepare(images))

    def encode(self, *inputs: Tensor) -> Tensor:
        embeddings: Tensor = self._tower(*inputs)
        return embeddings


def qwen_vl_spec(load_decoder: DecoderLoader) -> FamilySpec:
    """Return the spec of a family with Qwen's processors and tower, and with this decoder."""

    def build(folder: Path, settings: Settings) -> Family:
        config = read_config(folder)
        hf_processor = read_hf_processor(folder, config)
        image = QwenVlImageProcessor(config, hf_processor)
        video = QwenVlVideoProcessor(config, hf_processor)
        return Family(
            config=config,
            hf_processor=hf_processor,
            image=image,
            video=video,
            encoder=QwenVlEncoder(config, image, video),
            load_decoder=load_decoder,
        )

    return FamilySpec(build=build)


QWEN_VL = qwen_vl_spec(load_llama)
