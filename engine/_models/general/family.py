"""Puts the general family together. It takes pictures, each as one tile."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import msgspec
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor, nn
from transformers import AutoModelForImageTextToText

from engine._api.encoded import Grid
from engine._api.errors import InvalidRequestError, checked, summarise
from engine._api.settings import Modality, Settings
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.decoder import Decoder
from engine._models.families.family import Cost, Family, Processed
from engine._models.families.llama import TRAITS, load_llama
from engine._models.families.qwen3_5 import load_qwen3_5
from engine._models.general.front import Front
from engine._models.general.modules import Modules
from engine._models.general.pictures import Costs, Pictures
from engine._models.general.placement import stays_on_host
from engine._models.general.refusal import on_trial, refusal
from engine._models.general.survey import DEEPSTACK, grid_of, logit_scales, survey
from engine._models.general.text_model import TextModel, check_layers
from engine._models.quantised import Scheme
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors
from engine._ops.reference import Ops
from media import MediaError

_LOW_DETAIL, _LEAST_PIXELS = 512 * 512, 112 * 112
_GRID = "foveal_grid"


class Options(msgspec.Struct, frozen=True):
    """A larger picture is shrunk before the processor sees it."""

    max_pixels: Annotated[int, msgspec.Meta(ge=1024, le=1 << 31)] = 1 << 31

    def fit(self, width: int, height: int) -> tuple[int, int]:
        scale = min(1, math.sqrt(self.max_pixels / (width * height)))
        return max(1, int(width * scale)), max(1, int(height * scale))


class _Own(dict[str, Tensor]):
    """Tensors that the processor made here. A caller's could send an unknown tower anywhere."""


class General(Family):
    """The text model runs on our layers where they can express it."""

    option_names = Options.__struct_fields__
    max_ratio = 200
    auto: ClassVar[Any] = AutoModelForImageTextToText

    def __init__(self, folder: Path, config: Any) -> None:
        if config.is_encoder_decoder:
            raise refusal("its decoder attends across to an encoder")
        if getattr(config.get_text_config(), "cross_attention_layers", None):
            raise refusal("its text model attends across to the pictures")
        super().__init__(folder, config)
        with on_trial("its processor"):
            self._pictures = Pictures(self.processor)
        self.placeholders["image"] = self._pictures.placeholder

    def converted(
        self,
        folder: Path,
        ops: Ops,
        tick: Callable[[], None],
        settings: Settings,
        scheme: Scheme | None,
    ) -> Checkpoint:
        text = self.config.get_text_config()
        self._our_layers = settings.model_impl != "transformers"
        self._is_qwen3_5 = self._our_layers and text.model_type.startswith("qwen3_5")
        if not (settings.encode_only or self._is_qwen3_5):
            check_layers(text)
        with on_trial("building it"):
            self._modules = Modules(self.auto, self.config, ops)
        return self._modules.read(folder, tick, settings.encode_only, scheme)

    def _caught(self) -> nn.Module:
        """The module whose arguments have the pictures in them."""
        text: nn.Module = self._modules.text
        return text

    def load_towers(self, weights: Weights) -> None:
        self._ops = weights.ops
        self._tower = front = Front(self._modules, weights, self._caught())
        with on_trial("its forward pass"):
            self._findings = found = survey(front, self._pictures, self._modules.model)
            self._costs = Costs(self._pictures, found.token)
            words = self._pictures.pair["input_ids"][:, :2]
            self._logit_scales = logit_scales(front, words, self._modules.head.out_features)
        front.pack()
        self.embedding_tokens["image"] = found.token
        self.other_embedding_tokens = frozenset(found.places.tolist()) - {found.token}
        self.embedding_width = self._modules.table.shape[1] * (1 + len(found.depths))
        if found.two_way:
            self.two_way_tokens = max(self._costs.most_tokens, self._costs(1 << 14, 1 << 14).tokens)

    def load_decoder(self, weights: Weights) -> Decoder:
        kind, found = self.config.get_text_config().model_type, self._findings
        traits, decoder = TRAITS.get(kind), None
        more = {found.deep, *found.labels} - {""}
        if self._our_layers and traits:
            carried = DEEPSTACK if traits.deepstack else set()
            if (found.axes == 1 or traits.sections) and more <= carried:
                decoder = load_llama(weights, self.config, found.two_way)
        elif self._is_qwen3_5 and not (found.two_way or more):
            decoder = load_qwen3_5(weights, self.config)
        if decoder is None:
            with on_trial("its text model"):
                decoder = TextModel(self._modules, weights, found)
        scale, cap = self._logit_scales
        decoder.scales = replace(decoder.scales, logits=scale, cap=cap)
        return decoder

    def unload_towers(self) -> None:
        """Its modules and their stand-ins refer to one another. A module without weights, such as
        an activation, may be shared by the whole process."""
        own = [each for each in self._modules.paths if each.state_dict()]
        for each in (self._tower, *own, self._modules):
            vars(each).clear()
        super().unload_towers()

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Options:
        options: Options = checked(given, Options, "mm_processor_kwargs")
        return Options(min(options.max_pixels, _LOW_DETAIL)) if low_detail else options

    def smaller(self, options: Options, cost: Cost, frames: int) -> Options | None:
        pixels = math.prod(cost.size) * 3 // 4
        return Options(pixels) if pixels >= _LEAST_PIXELS else None

    def image_cost(self, width: int, height: int, options: Options) -> Cost:
        return self._costs(*options.fit(width, height))

    def process_image(self, image: Image.Image, options: Options) -> Processed:
        image = image.resize(options.fit(*image.size), Image.Resampling.BICUBIC)
        try:
            done = self._pictures.process(image)
        except (ValueError, ZeroDivisionError, RuntimeError) as error:
            raise MediaError(f"the model's processor refuses it: {summarise(error)}") from None
        tensors = _Own(done.tensors)
        if self._findings.axes > 1:
            grid = grid_of(self._modules.model, tensors, self._findings.token)
            tensors[_GRID] = torch.tensor([grid.height, grid.width])
        return Processed(done.text, tensors)

    def numbered(self, text: str, index: int) -> str:
        return self._pictures.numbered(text, index)

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        raise InvalidRequestError("this model has no preprocessed form; use `encode`", "messages")

    def accepted(self, tensors: Tensors) -> Tensors:
        """A caller's tensors for one picture, checked, and with `input_ids` for its places."""
        raise ValueError("this model takes pictures, and no preprocessed tensors")

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        inputs = dict(tensors if isinstance(tensors, _Own) else self.accepted(tensors))
        tokens = int(torch.isin(inputs["input_ids"], self._findings.places).sum())
        grid = Grid(*inputs.pop(_GRID).tolist()) if _GRID in inputs else None
        if not tokens or (grid and grid.height * grid.width != tokens):
            raise MediaError("the model's processor gives it no places, or no rows and columns")
        return [Tile(inputs, tokens, grid)]

    def stays_on_host(self, name: str, tensor: Tensor) -> bool:
        return stays_on_host(name, tensor)

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Any]:
        return list(tiles)

    def encode(self, *inputs: Any) -> Tensor:
        return torch.cat(list(map(self._embeddings, inputs)))

    def _embeddings(self, tile: Tensors) -> Tensor:
        """Return the rows at the picture's places.

        Its token ids stay on the host, so finding those places reads nothing back from a GPU.
        """
        found = self._findings
        send = self._ops.send
        ids = tile["input_ids"]
        given = self._tower(tile)
        rows = given["inputs_embeds"][0]
        is_place = torch.isin(ids[0], found.places)
        differences = [self._tower.replaced(ids[0], rows) & send(~is_place)]
        for name, table in found.labels.items():
            differences.append(send(given[name]) != send(table[ids]))
        places = send(is_place.nonzero()[:, 0])
        deep = [given[found.deep][depth] for depth in found.depths]
        embeddings = torch.cat([rows[places], *deep], dim=1)
        differs = torch.stack([each.any() for each in differences])
        if self._tower.placement.read(differs).any():
            raise MediaError("the model treats it unlike the pictures that were tried at start-up")
        return embeddings
