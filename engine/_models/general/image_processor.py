"""The general family's image processor, which makes one tile of an image as a rule.

Workers call it, once the scheduler thread has calibrated it at start-up.
"""

import math
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from msgspec.structs import replace
from PIL import Image
from torch import Tensor

from engine._api.encoded import Grid
from engine._api.errors import InvalidRequestError, checked, summarise
from engine._models.families.llama import SLIDING
from engine._models.families.processors import Cost, ImageProcessor, Processed
from engine._models.general.costs import CostEstimator
from engine._models.general.hf_processor import HfProcessor
from engine._models.general.positions import grid_of
from engine._models.general.refusal import on_trial
from engine._models.general.sizing import SOFT_TOKEN_BUDGETS, MaxPixels, Sizing
from engine._models.general.survey import Findings
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors
from media import MediaError

_LOW_DETAIL_PIXELS = 512 * 512
_MIN_PIXELS = 112 * 112  # An image that does not fit is scaled down no further than this.
_HUGE_SIDE = 1 << 14
_GRID = "foveal_grid"


class GeneralOptions(msgspec.Struct, frozen=True):
    """An image is shrunk to `max_pixels`, and then goes to `transformers` with `keywords`."""

    max_pixels: int = 1 << 31
    keywords: dict[str, Any] = msgspec.field(default_factory=dict)

    def input_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size at which `transformers`' processor is given an image."""
        return _shrink(width, height, self.max_pixels)

    def output_size(self, width: int, height: int) -> tuple[int, int]:
        """Return about the size that is left of an image once `size` has bounded it too."""
        width, height = self.input_size(width, height)
        size = self.keywords.get("size", {})
        if "shortest_edge" in size:  # Then both edges are counts of pixels.
            return _shrink(width, height, size["longest_edge"])
        if size:
            scale = size["longest_edge"] / max(width, height)
            return _shrink(width, height, width * height * scale**2)
        return width, height

    def at_most(self, pixels: int) -> "GeneralOptions":
        """Return options that shrink an image to `pixels`, and do not enlarge it again."""
        keywords = dict(self.keywords)
        if keywords.get("size", {}).get("shortest_edge", 0) > pixels:
            keywords["size"] = keywords["size"] | {"shortest_edge": pixels}
        return GeneralOptions(min(self.max_pixels, pixels), keywords)


def _shrink(width: int, height: int, max_pixels: float) -> tuple[int, int]:
    scale = min(1, math.sqrt(max_pixels / (width * height)))
    return max(1, int(width * scale)), max(1, int(height * scale))


class _TrustedTensors(dict[str, Tensor]):
    """Tensors that were made here. A caller's could make an unknown tower do anything."""


class GeneralImageProcessor(ImageProcessor):
    """Preprocesses images with the checkpoint's own processor."""

    max_ratio = 200
    has_preprocessed_form = False

    def __init__(self, config: Any, hf_processor: Any) -> None:
        with on_trial("its processor"):
            self.hf = HfProcessor(hf_processor)
        self._config = config
        self._sizing = Sizing(self.hf, getattr(hf_processor, "image_processor", None))
        # This is the sliding window of the layers in which an image attends bidirectionally.
        self._window = math.inf
        self.placeholder = self.hf.placeholder
        self.option_names = tuple(sorted({"max_pixels", *self._sizing.names}))

    def calibrate(self, findings: Findings, model: Any) -> None:
        """Take in what the survey of the model has found. No image can be processed before."""
        self._findings = findings
        self._model = model
        self._costs = CostEstimator(self.hf, findings.image_token)
        self.embedding_token = findings.image_token
        self.position_scheme = findings.position_scheme
        image_tokens = frozenset(findings.image_tokens.tolist())
        self.other_embedding_tokens = image_tokens - {findings.image_token}
        if not self._costs.is_exact:
            self._sizing.withdraw()
            self.option_names = ("max_pixels",)
        if SLIDING in findings.bidirectional_layers:
            text_config = self._config.get_text_config()
            self._window = getattr(text_config, "sliding_window", None) or math.inf

    def max_tokens(self) -> int:
        """Return the number of tokens of the largest image that a request may have."""
        counts = [self._costs.max_sample_tokens, self._costs(_HUGE_SIDE, _HUGE_SIDE).tokens]
        if "max_soft_tokens" in self.option_names:
            counts += [budget for budget in SOFT_TOKEN_BUDGETS if budget <= self._window]
        return max(counts)

    def parse_options(
        self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool
    ) -> GeneralOptions:
        options = GeneralOptions(keywords=self._sizing.keywords(mm_processor_kwargs))
        if options.keywords.get("max_soft_tokens", 0) > self._window:
            # `transformers` would let the image's tokens see past the window, and we cannot.
            raise InvalidRequestError(
                f"must not exceed the model's sliding window of {self._window} tokens",
                "mm_processor_kwargs.max_soft_tokens",
            )
        if "max_pixels" in mm_processor_kwargs and "max_pixels" not in self._sizing.names:
            param = "mm_processor_kwargs.max_pixels"
            max_pixels = checked(mm_processor_kwargs["max_pixels"], MaxPixels, param)
            options = replace(options, max_pixels=max_pixels)
        return options.at_most(_LOW_DETAIL_PIXELS) if low_detail else options

    def size_options(self) -> set[str]:
        return set(self.option_names) - {"min_pixels", "min_patches"}

    def smaller(self, options: GeneralOptions, cost: Cost) -> GeneralOptions | None:
        budget = self._sizing.soft_tokens(options.keywords)
        if budget is not None:  # A smaller image would only be enlarged to as many tokens.
            lower_budgets = [lower for lower in SOFT_TOKEN_BUDGETS if lower < budget]
            if not lower_budgets:
                return None
            keywords = options.keywords | {"max_soft_tokens": lower_budgets[-1]}
            return replace(options, keywords=keywords)
        pixels = math.prod(cost.size) * 3 // 4
        return options.at_most(pixels) if pixels >= _MIN_PIXELS else None

    def cost(self, width: int, height: int, options: GeneralOptions) -> Cost:
        input_width, input_height = options.input_size(width, height)
        padding = self._sizing.padding(options.keywords)
        cost = self._costs(input_width, input_height, options.keywords, padding)
        return replace(cost, size=options.output_size(width, height))

    def process(self, image: Image.Image, options: GeneralOptions) -> Processed:
        size = options.input_size(image.width, image.height)
        image = image.resize(size, Image.Resampling.BICUBIC)
        try:
            processed = self.hf.process(image, options.keywords)
        except (ValueError, ZeroDivisionError, RuntimeError) as error:
            raise MediaError(f"the model's processor refuses it: {summarise(error)}") from None
        tensors = _TrustedTensors(processed.tensors)
        if self._findings.position_axes > 1:
            grid = grid_of(self._model, tensors, self._findings.image_token, self.position_scheme)
            tensors[_GRID] = torch.tensor([grid.height, grid.width])
        return Processed(processed.text, tensors)

    def split(self, tensors: Tensors) -> list[Tile]:
        if not isinstance(tensors, _TrustedTensors):
            raise ValueError("this model takes images, and no preprocessed tensors")
        return self._split_checked(tensors)

    def _split_checked(self, tensors: Tensors) -> list[Tile]:
        """Return the tiles of tensors that are safe for the tower, and that have `input_ids`."""
        if not self.hf.has_pan_and_scan:
            return [self._make_tile(dict(tensors))]
        # Each crop attends only within itself, so it is encoded as an image of its own.
        prompt = self.hf.single_images[0].tensors
        crops = tensors["pixel_values"].split(1)
        return [self._make_tile({**prompt, "pixel_values": crop}) for crop in crops]

    def _make_tile(self, inputs: dict[str, Tensor]) -> Tile:
        num_tokens = int(torch.isin(inputs["input_ids"], self._findings.image_tokens).sum())
        grid = None
        if _GRID in inputs:
            height, width = inputs.pop(_GRID).tolist()
            grid = Grid(height, width)
        if not num_tokens or (grid and self.position_scheme.num_tokens(grid) != num_tokens):
            raise MediaError("the model's processor gives it no places, or no rows and columns")
        return Tile(inputs, num_tokens, grid)
