"""Converts between a caller's `MediaInputs` and the tensors of single items. It runs in a worker.

A `MediaInputs` holds all items of one modality, and a `Layout` says how each tensor divides among
them. For two images of 4 and 6 patches:

    name                 layout                      shape     first item's    second item's
    pixel_values         flat, by pixel_values_sizes [10, d]   rows 0 to 3     rows 4 to 9
    pixel_values_sizes   batched                     [2]       4               6

Every item has the whole of a shared tensor.
"""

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

_Offset = Annotated[int, msgspec.Meta(ge=0)]
_Length = Annotated[int, msgspec.Meta(ge=1)]


def join_items(items: Sequence[tuple[MediaItem, list[Span]]], family: Family) -> MediaInputs:
    """Return the items of one modality, each with its spans, as a `MediaInputs` of flat tensors.

    The tensors are copies, so the caller cannot change what the cache holds.
    """
    tensors: dict[str, Tensor] = {}
    layouts: dict[str, Layout] = {}
    exported = [family.exported(item.modality, item.tensors) for item, _ in items]
    for name in exported[0]:
        pieces = [item_tensors[name] for item_tensors in exported]
        sizes_name = f"{name}_sizes"
        tensors[name] = _concatenate_padded(pieces)
        layouts[name] = Layout("flat", sizes_name)
        tensors[sizes_name] = torch.tensor([len(piece) for piece in pieces])
        layouts[sizes_name] = Layout("batched")

    placeholders = []
    hashes = []
    for item, spans in items:
        start = spans[0].positions[0]
        end = spans[-1].positions[-1] + 1
        placeholders.append(Placeholder(offset=start, length=end - start))
        hashes.append(content_hash([tile.mm_hash for tile in item.tiles]))
    return MediaInputs(placeholders=placeholders, tensors=tensors, layouts=layouts, hashes=hashes)


def _concatenate_padded(pieces: list[Tensor]) -> Tensor:
    """Concatenate along the first axis. Smaller images get zeros, as their processor pads them."""
    row_shapes = [piece.shape[1:] for piece in pieces]
    padded_row_shape = [max(sizes) for sizes in zip(*row_shapes, strict=True)]
    lengths = [len(piece) for piece in pieces]
    joined = pieces[0].new_zeros(sum(lengths), *padded_row_shape)
    for destination, piece in zip(joined.split(lengths), pieces, strict=True):
        unpadded = tuple(slice(size) for size in piece.shape)
        destination[unpadded] = piece
    return joined


def split_items(inputs: MediaInputs, max_items: int, where: str) -> list[Tensors]:
    """Return each item's tensors, without those that only give the sizes of others.

    They are copies, so the caller cannot change them once they are hashed.
    """
    tensors = {
        name: _copy_tensor(value, f"{where}.tensors.{name}")
        for name, value in inputs.tensors.items()
    }
    unpaired_names = tensors.keys() ^ inputs.layouts.keys()
    if unpaired_names:
        message = f"{min(unpaired_names)!r} needs both a tensor and a layout"
        raise InvalidRequestError(message, where)

    per_item: dict[str, Sequence[Tensor]] = {}
    shared = {}
    for name, tensor in tensors.items():
        layout = inputs.layouts[name]
        param = f"{where}.tensors.{name}"
        if not isinstance(layout, Layout) or layout.kind not in ("batched", "flat", "shared"):
            raise InvalidRequestError("its layout must be batched, flat or shared", param)
        if layout.kind == "shared":
            shared[name] = tensor
        elif tensor.ndim == 0:
            raise InvalidRequestError("a scalar can only be shared", param)
        elif layout.kind == "batched":
            _check_num_items(len(tensor), max_items, param)
            per_item[name] = tensor.unbind()
        else:
            sizes = tensors.get(layout.sizes or "")
            per_item[name] = _split_flat(tensor, sizes, max_items, param)

    sizes_names = {layout.sizes for layout in inputs.layouts.values()}
    items: list[Tensors] = []
    for index in range(_count_items(per_item, inputs.hashes, where)):
        item = {name: pieces[index] for name, pieces in per_item.items()}
        item.update(shared)
        items.append({name: tensor for name, tensor in item.items() if name not in sizes_names})
    return items


def _count_items(per_item: dict[str, Sequence[Tensor]], hashes: object, where: str) -> int:
    """Return the number of items, on which all tensors and any hashes must agree."""
    counts = {name: len(pieces) for name, pieces in per_item.items()}
    if hashes is not None:
        counts["hashes"] = len(checked(hashes, list[str], f"{where}.hashes"))
    if not per_item or len(set(counts.values())) != 1:
        raise InvalidRequestError(f"the numbers of items do not agree: {counts}", where)
    return min(len(pieces) for pieces in per_item.values())


def _copy_tensor(value: object, param: str) -> Tensor:
    """Return a checked copy of a caller's tensor or array, on the CPU."""
    try:
        tensor = torch.as_tensor(value).detach()
        dtype = tensor.dtype
        if tensor.is_floating_point():
            dtype = torch.float32
        elif dtype is torch.uint8:
            # A caller's bytes are plain values, but the engine's are pixels yet to be normalised.
            dtype = torch.int16
        tensor = tensor.to("cpu", dtype, copy=True)
        is_real_and_finite = not tensor.is_complex() and tensor.isfinite().all()
    except (TypeError, ValueError, RuntimeError):
        raise InvalidRequestError("must be a dense tensor or an array", param) from None
    if not is_real_and_finite:
        raise InvalidRequestError("every value must be real and finite", param)
    return tensor


def _check_num_items(num_items: int, max_items: int, param: str) -> None:
    if num_items > max_items:
        raise InvalidRequestError(f"a request may hold {max_items} media items", param)


def _split_flat(flat: Tensor, sizes: Tensor | None, max_items: int, param: str) -> Sequence[Tensor]:
    """Return each item's rows of a flat tensor, of which `sizes` has the numbers."""
    if sizes is None or sizes.ndim != 1 or sizes.is_floating_point():
        raise InvalidRequestError("a flat layout must name a vector of integer sizes", param)
    _check_num_items(len(sizes), max_items, param)
    lengths = [int(size) for size in sizes.tolist()]
    if min(lengths, default=0) < 1 or sum(lengths) != len(flat):
        raise InvalidRequestError(f"its sizes must be positive and sum to {len(flat)}", param)
    pieces: Sequence[Tensor] = flat.split(lengths)
    return pieces


def embed_positions(
    inputs: MediaInputs,
    token_ids: list[int],
    embedding_token: int,
    taken_positions: set[int],
    where: str,
) -> list[list[int]]:
    """Return the positions in the prompt that take embeddings, for each placeholder.

    Each placeholder's range is added to `taken_positions`, so that no other modality overlaps it.
    """
    positions: list[list[int]] = []
    previous_end = 0
    for index, placeholder in enumerate(inputs.placeholders):
        param = f"{where}.placeholders[{index}]"
        covered = _covered_positions(placeholder, len(token_ids), param)
        if covered.start < previous_end or not taken_positions.isdisjoint(covered):
            raise InvalidRequestError("ranges must be in order and apart", param)
        taken_positions.update(covered)
        previous_end = covered.stop
        is_embed = placeholder.is_embed
        if is_embed is None:
            is_embed = [token_ids[position] == embedding_token for position in covered]
        elif not isinstance(is_embed, Sized) or len(is_embed) != len(covered):
            raise InvalidRequestError(f"is_embed must have {len(covered)} entries", param)
        positions.append(list(compress(covered, is_embed)))
    return positions


def _covered_positions(placeholder: object, num_tokens: int, param: str) -> range:
    """Return the positions that a caller's placeholder covers, which must lie in the prompt."""
    if not isinstance(placeholder, Placeholder):
        raise InvalidRequestError("must be a Placeholder", param)
    start = checked(placeholder.offset, _Offset, f"{param}.offset")
    length = checked(placeholder.length, _Length, f"{param}.length")
    if start + length > num_tokens:
        raise InvalidRequestError(f"reaches past the prompt's {num_tokens} tokens", param)
    return range(start, start + length)
