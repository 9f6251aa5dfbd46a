"""What Phi-3-V and Phi-4 multimodal share: a picture is a grid of crops and an overview."""

import itertools
import re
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
from engine._api.settings import Modality
from engine._models.checkpoint import Weights
from engine._models.decoder import Decoder
from engine._models.families.family import Cost, Family, Processed
from engine._models.families.llama import load_llama
from engine._models.files import read_json
from engine._models.layers.linear import Linear
from engine._models.step import Tile
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.slices import SlicedLinear
from engine._models.towers.tiles import Tensors, entries, sides

PATCH = 14
_MOST_CROPS = 64
_AT_ONCE = 4  # crops in the tower, which bounds its memory


class Shape(msgspec.Struct, frozen=True):
    """Of a picture in its crops. The rest of them is white."""

    rows: int
    columns: int
    size: tuple[int, int]  # its width and height
    seen: tuple[int, int]  # the rows and columns of patches that the tower attends to


class _Processor:
    """Stands in for the remote code. Microsoft's templates take strings, with the tags in them."""

    def __init__(self, folder: Path, gap: str) -> None:
        # As its file has it. Llama's class would leave out the space after a special token.
        self.tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
        own = read_json(folder / "chat_template.json").get("chat_template")
        self.chat_template = own or self.tokenizer.chat_template
        self.tag, self._gap = "", gap

    def apply_chat_template(self, chat: Sequence[Mapping[str, Any]], **options: Any) -> Any:
        options["chat_template"] = template = self.chat_template
        if not any(mark in template for mark in (self.tag, "'image'", '"image"')):
            chat = [{**each, "content": self._as_text(each["content"])} for each in chat]
        return self.tokenizer.apply_chat_template(chat, **options)

    def _as_text(self, content: Any) -> str:
        if isinstance(content, str):
            return content
        return self._gap.join(p["text"] if p["type"] == "text" else self.tag for p in content)


class PhiCrops(Family):
    """A picture is one tile, as each row of its embeddings runs across several crops.

    Its options are the most crops, and `option_names` has the processor's word for that.
    """

    max_ratio = 200
    _edge: ClassVar[int]
    _gap: ClassVar[str]  # between the parts of a message
    _defaults: ClassVar[Mapping[str, Any]]  # of the processor
    _after = ""  # a picture's places

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        nested = read_json(folder / "processor_config.json").get("image_processor")
        given = {**self._defaults, **(nested or read_json(folder / "preprocessor_config.json"))}
        self._crops: int = given[self.option_names[0]]
        levels = {name: given[name] for name in ("image_mean", "image_std")}
        self._levels = PixelTable(CLIPImageProcessor(**levels))
        self._side = self._edge // PATCH  # of a crop, in patches

    def _read_processor(self, folder: Path) -> Any:
        return _Processor(folder, self._gap)

    def _use_tag(self, tag: str) -> None:
        if tag not in self.tokenizer.get_added_vocab():
            raise StartupError(f"model: its tokenizer lacks the token for a picture, {tag}")
        self.processor.tag = self.placeholders["image"] = tag
        self.embedding_tokens["image"] = self.tokenizer.convert_tokens_to_ids(tag)

    def with_placeholders(self, prompt: str) -> str:
        """Tags count from `<|image_1|>`. One that is out of turn is left, and so is missed."""
        tag, numbers = self.placeholders["image"], map(str, itertools.count(1))
        return re.sub(
            r"<\|image_(\d+)\|>", lambda m: tag if m[1] == next(numbers) else m[0], prompt
        )

    def load_decoder(self, weights: Weights) -> Decoder:
        config = deepcopy(self.config)
        config.model_type = "phi3"
        return load_llama(weights, config)

    def _load_projector(self, weights: Weights, inputs: int) -> None:
        width = self.embedding_width
        self._projector = (
            weights.place("sub_GN", 1, 1, 1, inputs)[0],
            weights.place("glb_GN", 1, 1, inputs)[0],
            SlicedLinear(Linear(weights, {"img_projection.0": width}, inputs, bias=True)),
            SlicedLinear(Linear(weights, {"img_projection.2": width}, width, bias=True)),
        )

    def options(self, given: Mapping[str, Any], low_detail: bool) -> int:
        [name], count = self.option_names, Annotated[int, msgspec.Meta(ge=1, le=_MOST_CROPS)]
        crops: int = checked(given.get(name, self._crops), count, f"mm_processor_kwargs.{name}")
        return 1 if low_detail else crops

    def smaller(self, options: int, cost: Cost, frames: int) -> int | None:
        return options - 1 or None

    def _shape(self, width: int, height: int, crops: int) -> Shape:
        raise NotImplementedError

    def _padded(self, image: Image, shape: Shape) -> Tensor:
        """Bytes, [3, height, width], that fill the crops."""
        raise NotImplementedError

    def _tokens(self, rows: int, columns: int) -> int:
        """Of that many patches, merged in fours, and the overview. A mark ends each row."""
        half = self._side // 2
        return (rows + 1) // 2 * ((columns + 1) // 2 + 1) + 1 + half * (half + 1)

    def image_cost(self, width: int, height: int, options: int) -> Cost:
        shape = self._shape(width, height, options)
        size = (shape.rows * shape.columns + 4) * (3 * self._edge**2 + self._side**2)
        return Cost(self._tokens(*shape.seen), size, shape.size)

    def process_image(self, image: Image, options: int) -> Processed:
        shape, edge = self._shape(*image.size, options), self._edge
        pixels = self._padded(image, shape)
        # The overview is resampled after it is normalised, so it cannot be bytes.
        floats = self._levels.floats(pixels)[None]
        tensors = {
            "overview": functional.interpolate(floats, (edge, edge), mode="bicubic"),
            "crops": pixels.unfold(1, edge, edge).unfold(2, edge, edge).movedim(0, 2).contiguous(),
            "seen": torch.ones(shape.seen, dtype=torch.bool),
        }
        text = self.placeholders["image"] * self._tokens(*shape.seen) + self._after
        return Processed(text, tensors)

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        sizes = torch.tensor([tensors["crops"].shape[:2]]) * self._edge
        return {"pixel_values": self._pixels(tensors), "image_sizes": sizes}

    def _pixels(self, tile: Tensors) -> Tensor:
        return torch.cat([tile["overview"], self._levels.floats(tile["crops"].flatten(0, 1))])

    def _masks(self, tile: Tensors) -> Tensor:
        """Of the patches in `_pixels`."""
        (rows, columns), seen, side = tile["crops"].shape[:2], tile["seen"], self._side
        whole = functional.pad(
            seen, (0, columns * side - seen.shape[1], 0, rows * side - len(seen))
        )
        crops = whole.unfold(0, side, side).unfold(1, side, side).flatten(0, 1)
        return torch.cat([seen.new_ones(1, side, side), crops])

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        if "crops" not in tensors or tensors["crops"].dtype is not torch.uint8:
            tensors = self.accepted(tensors)
        return [Tile(tensors, self._tokens(*tensors["seen"].shape))]

    def accepted(self, tensors: Tensors) -> Tensors:
        """A caller's tensors, as `process_image` would give them. Blank crops may follow."""
        edge = self._edge
        pixels = entries(tensors, "pixel_values", 3, edge, edge).float()
        rows, columns = (side // edge for side in sides(tensors, "image_sizes", edge))
        if rows * columns > _MOST_CROPS:
            raise ValueError(f"a picture may have {_MOST_CROPS} crops")
        if rows * columns >= len(pixels):
            raise ValueError(f"image_sizes ask for {rows * columns} crops after the overview")
        crops = pixels[1 : 1 + rows * columns].unflatten(0, (rows, columns))
        return {
            "overview": pixels[:1].clone(),
            "crops": self._levels.to_bytes_if_exact(crops).clone(),
            "seen": torch.ones(rows * self._side, columns * self._side, dtype=torch.bool),
        }

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Any]:
        return list(tiles)

    def encode(self, *inputs: Any) -> Tensor:
        return torch.cat(list(map(self._embeddings, inputs)))

    def _features(self, pixels: Tensor, masks: Tensor) -> Tensor:
        """Of the crops' patches, merged in fours: [crops, rows, columns, width]."""
        raise NotImplementedError

    def _embeddings(self, tile: Tensors) -> Tensor:
        row_end, between, up, down = self._projector
        pixels, masks = self._pixels(tile).to(row_end.dtype), self._masks(tile)
        few = (each.split(_AT_ONCE) for each in (pixels, masks))
        features = torch.cat(list(map(self._features, *few)))
        whole = features[1:].unflatten(0, tile["crops"].shape[:2]).transpose(1, 2)
        rows, columns = ((count + 1) // 2 for count in tile["seen"].shape)
        detail, overview = (
            torch.cat([grid, row_end.expand(len(grid), 1, -1)], dim=1).flatten(0, 1)
            for grid in (whole.flatten(2, 3).flatten(0, 1)[:rows, :columns], features[0])
        )
        embeddings: Tensor = down(functional.gelu(up(torch.cat([detail, between, overview]))))
        return embeddings


def expect(given: Mapping[str, Any] | None, **known: object) -> None:
    """The remote code has further options, which no published checkpoint uses."""
    for name, value in known.items():
        if (other := (given or {}).get(name)) != value:
            raise StartupError(f"model: its {name} is {other!r}, and only {value!r} is supported")
