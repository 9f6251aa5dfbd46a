"""The options with which a checkpoint's own processor sizes a picture.

An option is offered only if its cost is known before the picture is decoded. Each is tried once at
start-up, to see that the processor's own count of tokens follows it.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta
from PIL import Image

from engine._api.errors import InvalidRequestError, checked
from engine._models.general.hf_processor import Pictures

_PARAM = "mm_processor_kwargs"
_Budget = Literal[70, 140, 280, 560, 1120]
SOFT_TOKENS: tuple[int, ...] = get_args(_Budget)
MaxPixels = Annotated[int, Meta(ge=1024, le=1 << 31)]
_MinPixels = Annotated[int, Meta(ge=1, le=1 << 24)]
_MOST_TILES = 64
_TRIAL_SHAPE = (700, 300)
_TRIAL_AREA = {"shortest_edge": 50_000, "longest_edge": 100_000}

# Each option's type, and the value with which it is tried.
_COUNTED: Mapping[str, tuple[Any, object]] = {
    "crop_to_patches": (bool, True),
    "do_image_splitting": (bool, False),
    "split_image": (bool, True),
    "min_patches": (Annotated[int, Meta(ge=1, le=_MOST_TILES)], 4),
    "max_patches": (Annotated[int, Meta(ge=1, le=_MOST_TILES)], 4),
    "max_soft_tokens": (_Budget, SOFT_TOKENS[0]),
    "max_image_tokens": (Annotated[int, Meta(ge=1, le=16384)], 16),
}
# Gemma 3's processor leaves its crops out of its count, so `Pictures.crops` counts them.
_PAN_AND_SCAN: Mapping[str, Any] = {
    "do_pan_and_scan": bool,
    "pan_and_scan_min_crop_size": Annotated[int, Meta(ge=16, le=1 << 16)],
    "pan_and_scan_max_num_crops": Annotated[int, Meta(ge=1, le=16)],
    "pan_and_scan_min_ratio_to_activate": Annotated[float, Meta(ge=1, le=1000)],
}


class _Area(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The edges are counts of pixels. PaddleX gives them under the other two names."""

    shortest_edge: _MinPixels | None = None
    longest_edge: MaxPixels | None = None
    min_pixels: _MinPixels | None = None
    max_pixels: MaxPixels | None = None


class Sizing:
    """Checks a caller's options, and turns them into the processor's keywords."""

    def __init__(self, pictures: Pictures, images: Any) -> None:
        self._pictures = pictures
        self._images = images
        self._types: dict[str, Any] = {}
        taken = getattr(getattr(images, "valid_kwargs", None), "__annotations__", {})
        for name, (kind, value) in _COUNTED.items():
            if name in taken and self._is_counted({name: value}):
                self._types[name] = kind
        if "max_patches" in self._types and images.max_patches > _MOST_TILES:  # they are no tiles
            self._types["max_patches"] = Annotated[int, Meta(ge=1, le=images.max_patches)]
        if pictures.pans_and_scans:
            self._types |= _PAN_AND_SCAN
        size = dict(getattr(images, "size", None) or {})
        self._size = {edge: value for edge, value in size.items() if value}
        self._offer_size("max_pixels" in taken)

    def _offer_size(self, takes_pixels: bool) -> None:
        """Offer `size` if it bounds a picture's area or its longer side."""
        longest = self._size.get("longest_edge", 0)
        if self._size.keys() == {"longest_edge"}:
            side = Annotated[int, Meta(ge=min(64, longest), le=longest)]
            kind = msgspec.defstruct("Side", [("longest_edge", side)], forbid_unknown_fields=True)
            if self._is_counted({"size": {"longest_edge": longest // 2}}):
                self._types["size"] = kind
        elif self._size.keys() == _TRIAL_AREA.keys() and self._is_counted({"size": _TRIAL_AREA}):
            self._types["size"] = _Area
            if takes_pixels:
                self._types |= {"min_pixels": _MinPixels, "max_pixels": MaxPixels}

    def _is_counted(self, keywords: Mapping[str, Any]) -> bool:
        """Return whether the processor's count of tokens holds with these keywords."""
        with suppress(Exception):  # it may refuse them
            estimate = self._pictures.estimate(*_TRIAL_SHAPE, keywords)
            if estimate is not None:
                made = self._pictures.process(Image.new("RGB", _TRIAL_SHAPE), keywords)
                ids = made.tensors["input_ids"]
                places = int(ids.unique(return_counts=True)[1].max())
                return places <= estimate <= ids.numel()
        return False

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self._types)

    def withdraw(self) -> None:
        """Offer nothing, as the processor's count was wrong for another picture."""
        self._types = {}

    def keywords(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """Return the processor's keywords for those of the given options that are its own."""
        own = {
            name: checked(given[name], kind, f"{_PARAM}.{name}")
            for name, kind in self._types.items()
            if name in given
        }
        if self._types.get("size") is _Area:
            self._gather_area(own)
        elif "size" in own:
            own["size"] = msgspec.structs.asdict(own["size"])
        if "min_patches" in self._types:
            least = own.get("min_patches", self._images.min_patches)
            most = own.get("max_patches", self._images.max_patches)
            if least > most:
                message = f"min_patches is {least}, which is more than max_patches, {most}"
                raise InvalidRequestError(message, _PARAM)
        return own

    def _gather_area(self, own: dict[str, Any]) -> None:
        """Replace every spelling of the bounds on the area with one whole `size`."""
        size = own.pop("size", _Area())
        least = own.pop("min_pixels", None) or size.shortest_edge or size.min_pixels
        most = own.pop("max_pixels", None) or size.longest_edge or size.max_pixels
        if least or most:
            own["size"] = {
                "shortest_edge": least or self._size["shortest_edge"],
                "longest_edge": most or self._size["longest_edge"],
            }

    def soft_tokens(self, keywords: Mapping[str, Any]) -> int | None:
        """Return the tokens that every picture is resized to fill, if the processor works so."""
        if "max_soft_tokens" not in self._types:
            return None
        return int(keywords.get("max_soft_tokens", self._images.max_soft_tokens))

    def padding(self, keywords: Mapping[str, Any]) -> float:
        """Return how many times more padding a picture may have than it has by default."""
        raised = keywords.keys() & {"max_soft_tokens", "max_patches"}
        return max([1.0, *(keywords[name] / getattr(self._images, name) for name in raised)])
