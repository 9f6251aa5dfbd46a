"""Puts the general family together. It takes pictures, as a rule each as one tile."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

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
from engine._models.families.llama import SLIDING, TRAITS, load_llama
from engine._models.families.qwen3_5 import load_qwen3_5
from engine._models.general.traced_forward import Front
from engine._models.general.modules import Modules
from engine._models.general.hf_processor import Costs, Pictures
from engine._models.general.placement import stays_on_host
from engine._models.general.refusal import on_trial, refusal
from engine._models.general.sizing import SOFT_TOKENS, MaxPixels, Sizing
from engine._models.general.survey import DEEPSTACK, grid_of, logit_scales, survey, survey_text
from engine._models.general.text_model import TextModel, check_layers
from engine._models.quantised import Scheme
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors
from engine._ops.reference import Ops
from media import MediaError

_LOW_DETAIL, _LEAST_PIXELS = 512 * 512, 112 * 112
_GRID = "foveal_grid"


class Options(msgspec.Struct, frozen=True):
    """A picture of over `max_pixels` is shrunk before the processor sees it, with `keywords`."""

    max_pixels: int = 1 << 31
    keywords: dict[str, Any] = msgspec.field(default_factory=dict)

    def fit(self, width: int, height: int) -> tuple[int, int]:
        return _shrunk(width, height, self.max_pixels)

    def seen(self, width: int, height: int) -> tuple[int, int]:
        """Return about the size that is left of a picture once `size` has bounded it too."""
        width, height = self.fit(width, height)
        size = self.keywords.get("size", {})
        if "shortest_edge" in size:
            return _shrunk(width, height, size["longest_edge"])
        if size:
            scale = size["longest_edge"] / max(width, height)
            return _shrunk(width, height, width * height * scale**2)
        return width, height

    def at_most(self, pixels: int) -> "Options":
        """Return options that shrink a picture to `pixels`, and do not enlarge it again."""
        keywords = dict(self.keywords)
        if keywords.get("size", {}).get("shortest_edge", 0) > pixels:
            keywords["size"] = keywords["size"] | {"shortest_edge": pixels}
        return Options(min(self.max_pixels, pixels), keywords)


def _shrunk(width: int, height: int, pixels: float) -> tuple[int, int]:
    scale = min(1, math.sqrt(pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


class _Own(dict[str, Tensor]):
    """Tensors that the processor made here. A caller's could send an unknown tower anywhere."""


class General(Family):
    """The text model runs on our layers where they can express it."""

    max_ratio = 200
    _window = math.inf  # of the layers in which a picture attends both ways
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
        self._sizing = Sizing(self._pictures, getattr(self.processor, "image_processor", None))
        self.option_names = tuple(sorted({"max_pixels", *self._sizing.names}))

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
        return self._modules.read(folder, tick, settings, scheme)

    def _caught(self) -> nn.Module:
        """The module whose arguments have the pictures in them."""
        text: nn.Module = self._modules.text
        return text

    def load_towers(self, weights: Weights) -> None:
        self._ops = weights.ops
        self._tower = front = Front(self._modules, weights, weights.ops, self._caught())
        with on_trial("its forward pass"):
            self._findings = found = survey(front, self._pictures, self._modules.model)
            self._costs = Costs(self._pictures, found.token)
            words = self._pictures.pair["input_ids"][:, :2]
            self._logit_scales = logit_scales(front, words, self._modules.head.out_features)
        front.pack(weights)
        self.embedding_tokens["image"] = found.token
        self.other_embedding_tokens = frozenset(found.places.tolist()) - {found.token}
        self.embedding_width = self._modules.table.shape[1] * (1 + len(found.depths))
        if not self._costs.is_exact:
            self._sizing.withdraw()
            self.option_names = ("max_pixels",)
        if found.bidirectional:
            self.bidirectional_tokens = max(
                self._costs.most_tokens, self._costs(1 << 14, 1 << 14).tokens
            )
            if SLIDING in found.bidirectional:
                self._window = (
                    getattr(self.config.get_text_config(), "sliding_window", None) or math.inf
                )
            if "max_soft_tokens" in self.option_names:
                budgets = [each for each in SOFT_TOKENS if each <= self._window]
                self.bidirectional_tokens = max([self.bidirectional_tokens, *budgets])

    def skip_towers(self, weights: Weights) -> None:
        """Learn what the model does around its text model, from a prompt without a picture."""
        super().skip_towers(weights)
        self._tower = front = Front(self._modules, None, weights.ops, self._caught())
        with on_trial("its forward pass"):
            words = self._pictures.pair["input_ids"][:, :2]
            self._findings = survey_text(front, words, self._modules.model)
            self._logit_scales = logit_scales(front, words, self._modules.head.out_features)

    def load_decoder(self, weights: Weights) -> Decoder:
        kind, found = self.config.get_text_config().model_type, self._findings
        traits, decoder = TRAITS.get(kind), None
        more = {found.deep, *found.labels} - {""}
        if self._our_layers and traits:
            carried = DEEPSTACK if traits.deepstack else set()
            if (found.axes == 1 or traits.sections) and more <= carried:
                decoder = load_llama(weights, self.config, found.bidirectional)
        elif self._is_qwen3_5 and not (found.bidirectional or more):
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
        options = Options(keywords=self._sizing.keywords(given))
        if options.keywords.get("max_soft_tokens", 0) > self._window:
            # `transformers` would let the picture's tokens see past the window, and we cannot.
            raise InvalidRequestError(
                f"must not exceed the model's sliding window of {self._window} tokens",
                "mm_processor_kwargs.max_soft_tokens",
            )
        if "max_pixels" in given and "max_pixels" not in self._sizing.names:
            pixels = checked(given["max_pixels"], MaxPixels, "mm_processor_kwargs.max_pixels")
            options = replace(options, max_pixels=pixels)
        return options.at_most(_LOW_DETAIL) if low_detail else options

    def bounds(self, modality: Modality) -> set[str]:
        return super().bounds(modality) - {"min_pixels", "min_patches"}

    def smaller(self, options: Options, cost: Cost, frames: int) -> Options | None:
        budget = self._sizing.soft_tokens(options.keywords)
        if budget is not None:  # a smaller picture would be enlarged to as many tokens
            lower = [each for each in SOFT_TOKENS if each < budget]
            if not lower:
                return None
            return replace(options, keywords=options.keywords | {"max_soft_tokens": lower[-1]})
        pixels = math.prod(cost.size) * 3 // 4
        return options.at_most(pixels) if pixels >= _LEAST_PIXELS else None

    def image_cost(self, width: int, height: int, options: Options) -> Cost:
        padding = self._sizing.padding(options.keywords)
        cost = self._costs(*options.fit(width, height), options.keywords, padding)
        return replace(cost, size=options.seen(width, height))

    def process_image(self, image: Image.Image, options: Options) -> Processed:
        image = image.resize(options.fit(*image.size), Image.Resampling.BICUBIC)
        try:
            done = self._pictures.process(image, options.keywords)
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
        if self._pictures.pans_and_scans:
            # Each crop attends only within itself, so it is encoded as a picture of its own.
            prompt = self._pictures.singles[0].tensors
            crops = inputs["pixel_values"].split(1)
            return [self._tile({**prompt, "pixel_values": crop}) for crop in crops]
        return [self._tile(inputs)]

    def _tile(self, inputs: dict[str, Tensor]) -> Tile:
        tokens = int(torch.isin(inputs["input_ids"], self._findings.places).sum())
        grid = Grid(*inputs.pop(_GRID).tolist()) if _GRID in inputs else None
        if not tokens or (grid and grid.height * grid.width != tokens):
            raise MediaError("the model's processor gives it no places, or no rows and columns")
        return Tile(inputs, tokens, grid)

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
