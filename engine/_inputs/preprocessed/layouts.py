"""Converts between a caller's `MediaInputs` and the tensors of single items."""

from collections.abc import Sequence, Sized
from itertools import compress
from typing import Annotated

import msgspec
import torch
from torch import Tensor

from engine._api.errors import InvalidRequestError, checked
from engine._api.preprocessed import Layout, MediaInputs, Placeholder
from engine._inputs.media.plan import MediaItem
from engine._models.families.family import Family
from engine._models.towers.tiles import Tensors
from engine._scheduler.sequence import Span
from media import content_hash


def join_items(items: Sequence[tuple[MediaItem, list[Span]]], family: Family) -> MediaInputs:
    """The tensors are copies, so the caller cannot change what the cache holds."""
    tensors: dict[str, Tensor] = {}
    layouts: dict[str, Layout] = {}
    exported = [family.exported(item.modality, item.tensors) for item, _ in items]
    for name in exported[0]:
        pieces = [each[name] for each in exported]
        sizes = f"{name}_sizes"
        tensors |= {name: _joined(pieces), sizes: torch.tensor([len(p) for p in pieces])}
        layouts |= {name: Layout("flat", sizes), sizes: Layout("batched")}
    ends = [(spans[0].positions[0], spans[-1].positions[-1] + 1) for _, spans in items]
    hashes = [content_hash([tile.mm_hash for tile in item.tiles]) for item, _ in items]
    return MediaInputs([Placeholder(at, end - at) for at, end in ends], tensors, layouts, hashes)


def _joined(pieces: list[Tensor]) -> Tensor:
    """Smaller pictures are padded with zeros, as their processor does."""
    largest = map(max, zip(*(piece.shape[1:] for piece in pieces), strict=True))
    lengths = list(map(len, pieces))
    joined = pieces[0].new_zeros(sum(lengths), *largest)
    for place, piece in zip(joined.split(lengths), pieces, strict=True):
        place[tuple(map(slice, piece.shape))] = piece
    return joined


def split_items(inputs: MediaInputs, most: int, where: str) -> list[Tensors]:
    """Each item's tensors, copied, so the caller cannot change them once they are hashed."""
    tensors = {name: _tensor(t, f"{where}.tensors.{name}") for name, t in inputs.tensors.items()}
    if odd := tensors.keys() ^ inputs.layouts.keys():
        raise InvalidRequestError(f"{min(odd)!r} needs both a tensor and a layout", where)
    columns: dict[str, Sequence[Tensor]] = {}
    shared = {}
    for name, tensor in tensors.items():
        layout, param = inputs.layouts[name], f"{where}.tensors.{name}"
        if not isinstance(layout, Layout) or layout.kind not in ("batched", "flat", "shared"):
            raise InvalidRequestError("its layout must be batched, flat or shared", param)
        if layout.kind == "shared":
            shared[name] = tensor
        elif tensor.ndim == 0:
            raise InvalidRequestError("a scalar can only be shared", param)
        elif layout.kind == "batched":
            _check_count(tensor, most, param)
            columns[name] = tensor.unbind()
        else:
            lengths = _sizes(tensors.get(layout.sizes or ""), tensor, most, param)
            columns[name] = tensor.split(lengths)
    counts = {name: len(column) for name, column in columns.items()}
    if inputs.hashes is not None:
        counts["hashes"] = len(checked(inputs.hashes, list[str], f"{where}.hashes"))
    if not columns or len(set(counts.values())) != 1:
        raise InvalidRequestError(f"the numbers of items do not agree: {counts}", where)
    sizes = {layout.sizes for layout in inputs.layouts.values()}
    return [
        {
            name: t
            for name, t in [*zip(columns, row, strict=True), *shared.items()]
            if name not in sizes
        }
        for row in zip(*columns.values(), strict=True)
    ]


def _tensor(value: object, param: str) -> Tensor:
    try:
        tensor = torch.as_tensor(value).detach()
        # A caller's bytes are values like any other. Ours are pixels that are yet to be normalised.
        widened = torch.int16 if tensor.dtype is torch.uint8 else None
        tensor = tensor.to(
            "cpu", torch.float32 if tensor.is_floating_point() else widened, copy=True
        )
        finite = not tensor.is_complex() and tensor.isfinite().all()
    except (TypeError, ValueError, RuntimeError):
        raise InvalidRequestError("must be a dense tensor or an array", param) from None
    if not finite:
        raise InvalidRequestError("every value must be real and finite", param)
    return tensor


def _check_count(batched: Tensor, most: int, param: str) -> None:
    if len(batched) > most:
        raise InvalidRequestError(f"a request may hold {most} media items", param)


def _sizes(sizes: Tensor | None, flat: Tensor, most: int, param: str) -> list[int]:
    if sizes is None or sizes.ndim != 1 or sizes.is_floating_point():
        raise InvalidRequestError("a flat layout must name a vector of integer sizes", param)
    _check_count(sizes, most, param)
    lengths = [int(size) for size in sizes.tolist()]
    if min(lengths, default=0) < 1 or sum(lengths) != len(flat):
        raise InvalidRequestError(f"its sizes must be positive and sum to {len(flat)}", param)
    return lengths


def embed_positions(
    inputs: MediaInputs, tokens: list[int], embedding_token: int, taken: set[int], where: str
) -> list[list[int]]:
    """Where each range's embeddings go. `taken` gathers the ranges of all modalities."""
    positions: list[list[int]] = []
    end = 0
    for index, given in enumerate(inputs.placeholders):
        param = f"{where}.placeholders[{index}]"
        if not isinstance(given, Placeholder):
            raise InvalidRequestError("must be a Placeholder", param)
        start = checked(given.offset, Annotated[int, msgspec.Meta(ge=0)], f"{param}.offset")
        length = checked(given.length, Annotated[int, msgspec.Meta(ge=1)], f"{param}.length")
        if start + length > len(tokens):
            raise InvalidRequestError(f"reaches past the prompt's {len(tokens)} tokens", param)
        places = range(start, start + length)
        if start < end or not taken.isdisjoint(places):
            raise InvalidRequestError("ranges must be in order and apart", param)
        taken.update(places)
        end = places.stop
        mask = given.is_embed
        if mask is None:
            mask = [tokens[at] == embedding_token for at in places]
        elif not isinstance(mask, Sized) or len(mask) != length:
            raise InvalidRequestError(f"is_embed must have {length} entries", param)
        positions.append(list(compress(places, mask)))
    return positions
