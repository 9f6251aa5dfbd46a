"""The options with which a checkpoint's own processor sizes an image.

An option is offered only if its cost is known before the image is decoded. Each is tried once at
start-up, to see that the processor's own count of tokens follows it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec
from msgspec import Meta
from PIL import Image

from engine._api.errors import InvalidRequestError, checked
from engine._models.general.hf_processor import HfProcessor, Keywords

_PARAM = "mm_processor_kwargs"
_SoftTokenBudget = Literal[70, 140, 280, 560, 1120]
SOFT_TOKEN_BUDGETS: tuple[int, ...] = get_args(_SoftTokenBudget)
MaxPixels = Annotated[int, Meta(ge=1024, le=1 << 31)]
_MinPixels = Annotated[int, Meta(ge=1, le=1 << 24)]
_MAX_TILES = 64
_NumTiles = Annotated[int, Meta(ge=1, le=_MAX_TILES)]
_TRIAL_SIZE = (700, 300)
_TRIAL_AREA = {"shortest_edge": 50_000, "longest_edge": 100_000}


class _Candidate(NamedTuple):
    """An option that some processors take."""

    type: Any
    trial_value: object


_CANDIDATES: Mapping[str, _Candidate] = {
    "crop_to_patches": _Candidate(bool, True),
    "do_image_splitting": _Candidate(bool, False),
    "split_image": _Candidate(bool, True),
    "min_patches": _Candidate(_NumTiles, 4),
    "max_patches": _Candidate(_NumTiles, 4),
    "max_soft_tokens": _Candidate(_SoftTokenBudget, SOFT_TOKEN_BUDGETS[0]),
    "max_image_tokens": _Candidate(Annotated[int, Meta(ge=1, le=16384)], 16),
}
# Gemma 3's processor leaves its crops out of its count, so `HfProcessor.num_crops` counts them.
_PAN_AND_SCAN_TYPES: Mapping[str, Any] = {
    "do_pan_and_scan": bool,
    "pan_and_scan_min_crop_size": Annotated[int, Meta(ge=16, le=1 << 16)],
    "pan_and_scan_max_num_crops": Annotated[int, Meta(ge=1, le=16)],
    "pan_and_scan_min_ratio_to_activate": Annotated[float, Meta(ge=1, le=1000)],
}


class _Area(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """A `size` whose edges are counts of pixels. PaddleX gives them under the other two names."""

    shortest_edge: _MinPixels | None = None
    longest_edge: MaxPixels | None = None
    min_pixels: _MinPixels | None = None
    max_pixels: MaxPixels | None = None


class Sizing:
    """Checks a caller's options, and turns them into the processor's keywords."""

    def __init__(self, hf: HfProcessor, hf_images: Any) -> None:
        self._hf = hf
        self._hf_images = hf_images
        self._option_types: dict[str, Any] = {}
        valid_kwargs = getattr(hf_images, "valid_kwargs", None)
        valid_names = getattr(valid_kwargs, "__annotations__", {})
        for name, candidate in _CANDIDATES.items():
            if name in valid_names and self._count_holds({name: candidate.trial_value}):
                self._option_types[name] = candidate.type
        if "max_patches" in self._option_types and hf_images.max_patches > _MAX_TILES:
            # With so many, this processor's patches are not tiles.
            self._option_types["max_patches"] = Annotated[int, Meta(ge=1, le=hf_images.max_patches)]
        if hf.has_pan_and_scan:
            self._option_types |= _PAN_AND_SCAN_TYPES
        size = dict(getattr(hf_images, "size", None) or {})
        self._default_size = {edge: value for edge, value in size.items() if value}
        self._offer_size(takes_max_pixels="max_pixels" in valid_names)

    def _offer_size(self, takes_max_pixels: bool) -> None:
        """Offer `size` if it bounds an image's area or its longer side."""
        edges = self._default_size.keys()
        if edges == {"longest_edge"}:
            max_side = self._default_size["longest_edge"]
            side_type = Annotated[int, Meta(ge=min(64, max_side), le=max_side)]
            if self._count_holds({"size": {"longest_edge": max_side // 2}}):
                self._option_types["size"] = msgspec.defstruct(
                    "Side", [("longest_edge", side_type)], forbid_unknown_fields=True
                )
        elif edges == _TRIAL_AREA.keys() and self._count_holds({"size": _TRIAL_AREA}):
            self._option_types["size"] = _Area
            if takes_max_pixels:
                self._option_types |= {"min_pixels": _MinPixels, "max_pixels": MaxPixels}

    def _count_holds(self, keywords: Keywords) -> bool:
        """Return whether the processor's count of tokens is right with these keywords."""
        with suppress(Exception):  # The processor may refuse them.
            estimate = self._hf.estimate_tokens(*_TRIAL_SIZE, keywords)
            if estimate is not None:
                processed = self._hf.process(Image.new("RGB", _TRIAL_SIZE), keywords)
                ids = processed.tensors["input_ids"]
                _, counts = ids.unique(return_counts=True)
                num_image_tokens = int(counts.max())  # The image's token is the commonest.
                return num_image_tokens <= estimate <= ids.numel()
        return False

    @property
    def names(self) -> tuple[str, ...]:
        """Return the names of the options that are offered."""
        return tuple(self._option_types)

    def withdraw(self) -> None:
        """Offer no option, as the processor's count was wrong for another image."""
        self._option_types = {}

    def keywords(self, mm_processor_kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """Return the processor's keywords for those of a caller's options that are offered."""
        keywords = {
            name: checked(mm_processor_kwargs[name], option_type, f"{_PARAM}.{name}")
            for name, option_type in self._option_types.items()
            if name in mm_processor_kwargs
        }
        if self._option_types.get("size") is _Area:
            self._gather_area(keywords)
        elif "size" in keywords:
            keywords["size"] = msgspec.structs.asdict(keywords["size"])
        if "min_patches" in self._option_types:
            min_patches = keywords.get("min_patches", self._hf_images.min_patches)
            max_patches = keywords.get("max_patches", self._hf_images.max_patches)
            if min_patches > max_patches:
                raise InvalidRequestError(
                    f"min_patches is {min_patches}, which is more than max_patches, {max_patches}",
                    _PARAM,
                )
        return keywords

    def _gather_area(self, keywords: dict[str, Any]) -> None:
        """Replace every spelling of the bounds on the area with one whole `size`."""
        size = keywords.pop("size", _Area())
        min_pixels = keywords.pop("min_pixels", None) or size.shortest_edge or size.min_pixels
        max_pixels = keywords.pop("max_pixels", None) or size.longest_edge or size.max_pixels
        if min_pixels or max_pixels:
            keywords["size"] = {
                "shortest_edge": min_pixels or self._default_size["shortest_edge"],
                "longest_edge": max_pixels or self._default_size["longest_edge"],
            }

    def soft_tokens(self, keywords: Keywords) -> int | None:
        """Return the tokens that every image is resized to fill, if the processor works so."""
        if "max_soft_tokens" not in self._option_types:
            return None
        return int(keywords.get("max_soft_tokens", self._hf_images.max_soft_tokens))

    def padding(self, keywords: Keywords) -> float:
        """Return how many times more padding an image may have than it has by default."""
        factor = 1.0
        for name in ("max_soft_tokens", "max_patches"):
            if name in keywords:
                factor = max(factor, keywords[name] / getattr(self._hf_images, name))
        return factor
