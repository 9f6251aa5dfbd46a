"""What Phi-3-V and Phi-4 multimodal share. Both see an image as a grid of crops and an overview.

An image is one tile, as each row of its embeddings runs across several crops. The tile has:

    overview   [1, 3, crop_size, crop_size]: the whole image, normalised
    crops      [rows, columns, 3, crop_size, crop_size]
    seen       ones, with a row and a column for each of the patches that the tower attends to
"""

import itertools
import math
import re
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from PIL.Image import Image
from torch import Tensor
from torch.nn import functional
from transformers import CLIPImageProcessor, PreTrainedTokenizerFast

from engine._api.errors import StartupError, checked
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder
from engine._models.families.encoder import MultimodalEncoder
from engine._models.families.llama import load_llama
from engine._models.families.processors import Cost, ImageProcessor, Processed
from engine._models.files import read_json
from engine._models.layers.linear import Linear
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.slices import SlicedLinear
from engine._models.towers.tiles import Tensors, entries, sides

PATCH_SIZE = 14
_MAX_CROPS = 64
_CROPS_PER_PASS = 4  # The tower takes this many at a time, which bounds its memory.
_NumCrops = Annotated[int, msgspec.Meta(ge=1, le=_MAX_CROPS)]


class CropLayout(msgspec.Struct, frozen=True, kw_only=True):
    """How an image lies in its grid of crops. The rest of the grid is white."""

    rows: int
    columns: int
    size: tuple[int, int]  # The image is resized to this width and height.
    seen_patches: tuple[int, int]  # The tower attends to this many rows and columns of patches.


class PhiChatRenderer:
    """Stands in for the processor in Microsoft's remote code.

    Microsoft's templates take each message as a string, with the images' tags in it.
    """

    def __init__(self, folder: Path, part_separator: str) -> None:
        # This class follows the file. Llama's would leave out the space after a special token.
        self.tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        processor_template = read_json(folder / "chat_template.json").get("chat_template")
        self.chat_template = processor_template or self.tokenizer.chat_template
        self.image_token = ""
        self._part_separator = part_separator

    def use_image_token(self, image_token: str) -> None:
        """Write images as this token, which the tokenizer must have."""
        if image_token not in self.tokenizer.get_added_vocab():
            raise StartupError(f"model: its tokenizer lacks the token for an image, {image_token}")
        self.image_token = image_token

    def apply_chat_template(self, chat: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        """Render the chat. Its parts are joined first, unless the template knows of images."""
        options["chat_template"] = self.chat_template
        signs_of_parts = (self.image_token, "'image'", '"image"')
        if not any(sign in self.chat_template for sign in signs_of_parts):
            chat = [{**message, "content": self._as_text(message["content"])} for message in chat]
        return self.tokenizer.apply_chat_template(chat, **options)

    def _as_text(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        texts = [part["text"] if part["type"] == "text" else self.image_token for part in content]
        return self._part_separator.join(texts)


class PhiImageProcessor(ImageProcessor):
    """Cuts an image into crops.

    Its options are one number, the limit on crops. `option_names` has the model's word for that.
    """

    max_ratio = 200
    crop_size: ClassVar[int]
    _hf_defaults: ClassVar[Mapping[str, Any]]  # These apply where the processor's config is silent.
    _text_after_image = ""

    def __init__(self, folder: Path, renderer: PhiChatRenderer) -> None:
        stated = read_json(folder / "processor_config.json").get("image_processor")
        if not stated:
            stated = read_json(folder / "preprocessor_config.json")
        values = {**self._hf_defaults, **stated}
        self._default_max_crops: int = values[self.option_names[0]]
        self._pixel_table = PixelTable(
            CLIPImageProcessor(image_mean=values["image_mean"], image_std=values["image_std"])
        )
        self._patches_per_side = self.crop_size // PATCH_SIZE
        self.placeholder = renderer.image_token
        self.embedding_token = renderer.tokenizer.convert_tokens_to_ids(renderer.image_token)

    def with_placeholders(self, prompt: str) -> str:
        """Replace `<|image_1|>`, `<|image_2|>` and so on with the placeholder.

        A tag that is out of turn is left as it is, so the prompt then lacks a placeholder.
        """
        numbers = itertools.count(1)

        def replace_tag(tag: re.Match[str]) -> str:
            expected_number = str(next(numbers))
            return self.placeholder if tag[1] == expected_number else tag[0]

        return re.sub(r"<\|image_(\d+)\|>", replace_tag, prompt)

    def parse_options(self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool) -> int:
        [name] = self.option_names
        value = mm_processor_kwargs.get(name, self._default_max_crops)
        max_crops: int = checked(value, _NumCrops, f"mm_processor_kwargs.{name}")
        return 1 if low_detail else max_crops

    def smaller(self, options: int, cost: Cost) -> int | None:
        return options - 1 if options > 1 else None

    @abstractmethod
    def _layout(self, width: int, height: int, max_crops: int) -> CropLayout:
        """Return how an image of this size lies in at most that many crops."""

    @abstractmethod
    def _resize_and_pad(self, image: Image, layout: CropLayout) -> Tensor:
        """Return the bytes that fill the grid of crops, as [3, height, width]."""

    def _num_tokens(self, patch_rows: int, patch_columns: int) -> int:
        """Return the tokens of an image with that many patches.

        Each square of 2 x 2 patches is a token, and one more token ends each row. A separator and
        the overview follow.
        """
        crop_tokens = math.ceil(patch_rows / 2) * (math.ceil(patch_columns / 2) + 1)
        overview_side = self._patches_per_side // 2
        overview_tokens = overview_side * (overview_side + 1)
        return crop_tokens + 1 + overview_tokens

    def cost(self, width: int, height: int, options: int) -> Cost:
        layout = self._layout(width, height, options)
        crop_bytes = 3 * self.crop_size**2 + self._patches_per_side**2
        # The overview is in fp32, and so is as large as four crops.
        num_bytes = (layout.rows * layout.columns + 4) * crop_bytes
        return Cost(self._num_tokens(*layout.seen_patches), num_bytes, layout.size)

    def process(self, image: Image, options: int) -> Processed:
        size = self.crop_size
        layout = self._layout(image.width, image.height, options)
        pixels = self._resize_and_pad(image, layout)
        # The overview is resampled after it is normalised, so it cannot be bytes.
        normalised = self._pixel_table.to_floats(pixels)[None]
        tensors = {
            "overview": functional.interpolate(normalised, (size, size), mode="bicubic"),
            "crops": pixels.unfold(1, size, size).unfold(2, size, size).movedim(0, 2).contiguous(),
            "seen": torch.ones(layout.seen_patches, dtype=torch.bool),
        }
        text = self.placeholder * self._num_tokens(*layout.seen_patches) + self._text_after_image
        return Processed(text, tensors)

    def export(self, tensors: Tensors) -> Tensors:
        image_sizes = torch.tensor([tensors["crops"].shape[:2]]) * self.crop_size
        return {"pixel_values": self.normalised_crops(tensors), "image_sizes": image_sizes}

    def normalised_crops(self, tile: Tensors) -> Tensor:
        """Return the overview and then the crops, as the tower takes them."""
        crops = self._pixel_table.to_floats(tile["crops"].flatten(0, 1))
        return torch.cat([tile["overview"], crops])

    def patch_masks(self, tile: Tensors) -> Tensor:
        """Return, for each of `normalised_crops`, the patches that the tower attends to."""
        side = self._patches_per_side
        rows, columns = tile["crops"].shape[:2]
        seen = tile["seen"]
        seen_rows, seen_columns = seen.shape
        whole = functional.pad(seen, (0, columns * side - seen_columns, 0, rows * side - seen_rows))
        crop_masks = whole.unfold(0, side, side).unfold(1, side, side).flatten(0, 1)
        return torch.cat([seen.new_ones(1, side, side), crop_masks])

    def split(self, tensors: Tensors) -> list[Tile]:
        is_callers = "crops" not in tensors or tensors["crops"].dtype is not torch.uint8
        if is_callers:
            tensors = self._import(tensors)
        return [Tile(tensors, self._num_tokens(*tensors["seen"].shape))]

    def _import(self, tensors: Tensors) -> Tensors:
        """Return a caller's tensors as `process` would give them. Blank crops may end them."""
        size = self.crop_size
        pixels = entries(tensors, "pixel_values", 3, size, size).float()
        height, width = sides(tensors, "image_sizes", size)
        rows = height // size
        columns = width // size
        num_crops = rows * columns
        if num_crops > _MAX_CROPS:
            raise ValueError(f"an image may have {_MAX_CROPS} crops")
        if num_crops >= len(pixels):
            raise ValueError(f"image_sizes ask for {num_crops} crops after the overview")
        crops = pixels[1 : 1 + num_crops].unflatten(0, (rows, columns))
        side = self._patches_per_side
        return {
            "overview": pixels[:1].clone(),
            "crops": self._pixel_table.to_bytes_if_exact(crops).clone(),
            "seen": torch.ones(rows * side, columns * side, dtype=torch.bool),
        }


class _Projector:
    """Lays out the features of an image in rows, and projects them to the decoder's width."""

    def __init__(self, weights: Weights, input_width: int, width: int) -> None:
        self._row_end = weights.place("sub_GN", 1, 1, 1, input_width)[0]
        self._separator = weights.place("glb_GN", 1, 1, input_width)[0]
        up = Linear(weights, {"img_projection.0": width}, input_width, bias=True)
        down = Linear(weights, {"img_projection.2": width}, width, bias=True)
        self._up = SlicedLinear(up)
        self._down = SlicedLinear(down)
        self.dtype = self._row_end.dtype

    def __call__(self, detail: Tensor, overview: Tensor) -> Tensor:
        """Return the embeddings of two grids of features, each [rows, columns, width]."""
        features = torch.cat([self._in_rows(detail), self._separator, self._in_rows(overview)])
        embeddings: Tensor = self._down(functional.gelu(self._up(features)))
        return embeddings

    def _in_rows(self, grid: Tensor) -> Tensor:
        row_ends = self._row_end.expand(len(grid), 1, -1)
        return torch.cat([grid, row_ends], dim=1).flatten(0, 1)


class PhiEncoder(MultimodalEncoder):
    """Encodes images one by one, a few crops at a time."""

    def __init__(self, config: Any, image: PhiImageProcessor) -> None:
        super().__init__(config)
        self._image = image

    def _load_projector(self, weights: Weights, input_width: int) -> None:
        self._projector = _Projector(weights, input_width, self.embedding_width)

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensors]:
        return list(tiles)

    def encode(self, *inputs: Tensors) -> Tensor:
        return torch.cat([self._encode_image(tile) for tile in inputs])

    @abstractmethod
    def _crop_features(self, pixels: Tensor, masks: Tensor) -> Tensor:
        """Return the features of each 2 x 2 patches, as [crops, rows, columns, width]."""

    def _encode_image(self, tile: Tensors) -> Tensor:
        pixels = self._image.normalised_crops(tile).to(self._projector.dtype)
        masks = self._image.patch_masks(tile)
        passes = zip(pixels.split(_CROPS_PER_PASS), masks.split(_CROPS_PER_PASS), strict=True)
        features = torch.cat([self._crop_features(crops, mask) for crops, mask in passes])

        # The crops' grids of features are joined into one, whose padding is then cut off.
        by_crop = features[1:].unflatten(0, tile["crops"].shape[:2])
        joined = by_crop.transpose(1, 2).flatten(2, 3).flatten(0, 1)
        seen_rows, seen_columns = tile["seen"].shape
        detail = joined[: math.ceil(seen_rows / 2), : math.ceil(seen_columns / 2)]
        embeddings: Tensor = self._projector(detail, overview=features[0])
        return embeddings


def load_phi_decoder(weights: Weights, config: Any) -> Decoder:
    """Load the text model, which is Phi-3's whatever type the config has."""
    config = deepcopy(config)
    config.model_type = "phi3"
    return load_llama(weights, config)


def expect_config(config: Mapping[str, Any] | None, **supported: object) -> None:
    """Refuse a config whose values are not the `supported` ones.

    The remote code has further options, which no published checkpoint uses.
    """
    config = config or {}
    for name, value in supported.items():
        stated = config.get(name)
        if stated != value:
            raise StartupError(f"model: its {name} is {stated!r}, and only {value!r} is supported")
