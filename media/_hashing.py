"""Content identity. docs/hashing.md specifies the encoding; any change needs a new SCHEME."""

import math
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import numpy as np
from blake3 import blake3
from numpy.typing import NDArray
from PIL import Image

from media._decoders.decoded import Audio, Video
from media._decoders.pixels import load_shared, orientation
from media._pool import check_cancelled

SCHEME = "foveal-content-1"
_INLINE = 256  # Longer text and bytes are replaced by their digest, which spares a copy.
_BLOCK = 2**20


def content_hash(value: object) -> str:
    """Return the hex BLAKE3 of the canonical encoding of `value`.

    Takes None, bools, numbers, text, bytes, arrays, tensors, PIL images, `Video` and `Audio`, and
    lists, tuples and dicts of those. Anything else is a TypeError.
    """
    return blake3(msgspec.msgpack.encode((SCHEME, _node(value)))).hexdigest()


def _node(value: object) -> object:
    """Reduce `value` to a msgpack scalar, or to an array that starts with a tag.

    A caller's own containers are tagged too, so none of them can pass for another kind of node.
    """
    if type(value) is int:
        return value if -(2**63) <= value < 2**64 else ("int", hex(value))
    if isinstance(value, str):
        if len(value) <= _INLINE and value.isascii():
            return str.__str__(value)
        pieces = (value[at : at + _BLOCK] for at in range(0, len(value), _BLOCK))
        return "text", _digest(piece.encode(errors="surrogatepass") for piece in pieces)
    if isinstance(value, list | tuple):
        return "list", *map(_node, value)
    if isinstance(value, bytes | bytearray | memoryview):
        view = memoryview(value)
        if view.nbytes <= _INLINE:
            return view.tobytes()
        return "bytes", _digest(_slices(view if view.c_contiguous else memoryview(bytes(view))))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return _node(int(value))
    if isinstance(value, float):
        return math.nan if math.isnan(value) else float(value)
    if isinstance(value, dict):
        pairs = (msgspec.msgpack.encode((_node(k), _node(v))) for k, v in value.items())
        return "dict", *map(msgspec.Raw, sorted(pairs))
    return _media_node(value)


def _media_node(value: object) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return _node(value.item())
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        return _array_node(value, value.dtype.str)
    if isinstance(value, Image.Image):
        return _image_node(value)
    if isinstance(value, Audio):
        return "audio", _node(value.samples), _node(value.sample_rate)
    if isinstance(value, Video):
        times = tuple(map(float, value.timestamps))
        clip = (float(value.fps), float(value.duration), value.total_frames, value.audio)
        return "video", *map(_node, (value.frames, times, value.frame_indices, *clip))
    torch = sys.modules.get("torch")  # If it was never imported, `value` cannot be a tensor.
    if torch is not None and isinstance(value, getattr(torch, "Tensor", ())):
        return _tensor_node(value, torch)
    raise TypeError(f"cannot hash a value of type {type(value).__name__}")


def _array_node(array: NDArray[Any], dtype: str) -> object:
    # Objects are pointers, and records and long doubles have padding of arbitrary content.
    if array.dtype.kind not in "biufcSU" or array.dtype.char in "gG":
        raise TypeError(f"cannot hash an array of dtype {array.dtype}")
    return "array", dtype, array.shape, _digest(_array_blocks(np.asarray(array)))


def _tensor_node(tensor: Any, torch: Any) -> object:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError("cannot hash a sparse, quantized or meta tensor")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        array = tensor.numpy()
    except TypeError:  # numpy has no bfloat16 or float8, so hash the bits under torch's name.
        bits = tensor.view(getattr(torch, f"int{8 * tensor.element_size()}")).numpy()
        return _array_node(bits, str(tensor.dtype).removeprefix("torch."))
    return _array_node(array, array.dtype.str)


def _image_node(image: Image.Image) -> object:
    load_shared(image)
    width, height = image.size
    rows = max(1, _BLOCK // max(1, width))
    strips = (
        image.crop((0, top, width, min(top + rows, height))).tobytes()
        for top in range(0, height, rows)
    )
    # Everything that `decode_image` looks at, since `tobytes` gives only the pixel values.
    palette = bytes(image.getpalette("RGBA") or ()) if image.mode in ("P", "PA") else None
    looks = (palette, image.info.get("transparency"), image.info.get("icc_profile") or None)
    return "image", image.mode, image.size, *map(_node, looks), orientation(image), _digest(strips)


def _array_blocks(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield the elements in C order. Only a strided array is copied, a block at a time."""
    if array.flags.c_contiguous:
        yield from _slices(array.reshape(-1).view(np.uint8).data)
    elif array.ndim > 1 and array[0].nbytes > _BLOCK:
        for row in array:
            yield from _array_blocks(row)
    else:
        rows = max(1, _BLOCK * len(array) // array.nbytes)
        for top in range(0, len(array), rows):
            yield from _array_blocks(np.ascontiguousarray(array[top : top + rows]))


def _slices(view: memoryview) -> Iterator[memoryview]:
    flat = view.cast("B")
    # Large, because the hasher has to win back the GIL after each one.
    return (flat[at : at + 16 * _BLOCK] for at in range(0, len(flat), 16 * _BLOCK))


def _digest(blocks: Iterable[bytes | memoryview]) -> bytes:
    hasher = blake3()
    for block in blocks:
        check_cancelled()
        hasher.update(block)
    return hasher.digest()
