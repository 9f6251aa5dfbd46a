"""Content hashes, which identify a value by what it holds. They are computed on worker threads.

A value is reduced to a tree of nodes, and the tree's msgpack encoding is hashed. docs/hashing.md
specifies the encoding, and any change to it needs a new `SCHEME`.
"""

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
from media._decoders.exif import orientation
from media._decoders.pixels import load_shared
from media._pool import check_cancelled

SCHEME = "foveal-content-1"
# Longer text and bytes are replaced by their digest, which spares a copy.
_MAX_INLINE_LENGTH = 256
_CHUNK_SIZE = 2**20
# Chunks that need no copy are larger, because the hasher has to win back the GIL after each one.
_BUFFER_CHUNK_SIZE = 16 * _CHUNK_SIZE


def content_hash(value: object) -> str:
    """Return the hex BLAKE3 of the canonical encoding of `value`.

    The value may be None, a bool, a number, text, bytes, an array, a tensor, a PIL image, a
    `Video`, an `Audio`, or a list, tuple or dict of those. Anything else raises TypeError.
    """
    return blake3(msgspec.msgpack.encode((SCHEME, _node(value)))).hexdigest()


def _node(value: object) -> object:
    """Reduce `value` to a msgpack scalar, or to an array that starts with a tag.

    A caller's own containers are tagged too, so none of them can pass for another kind of node.
    """
    if type(value) is int:
        fits_msgpack = -(2**63) <= value < 2**64
        return value if fits_msgpack else ("int", hex(value))
    if isinstance(value, str):
        if len(value) <= _MAX_INLINE_LENGTH and value.isascii():
            return str.__str__(value)  # This gives a plain str, even for a subclass.
        return "text", _digest(_text_chunks(value))
    if isinstance(value, list | tuple):
        return "list", *map(_node, value)
    if isinstance(value, bytes | bytearray | memoryview):
        return _bytes_node(memoryview(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):  # It is of a subclass, such as an IntEnum.
        return _node(int(value))
    if isinstance(value, float):
        return math.nan if math.isnan(value) else float(value)  # All NaNs hash alike.
    if isinstance(value, dict):
        return _dict_node(value)
    return _media_node(value)


def _bytes_node(view: memoryview) -> object:
    if view.nbytes <= _MAX_INLINE_LENGTH:
        return view.tobytes()
    if not view.c_contiguous:
        view = memoryview(bytes(view))
    return "bytes", _digest(_buffer_chunks(view))


def _dict_node(mapping: dict[Any, Any]) -> object:
    """Return a node of the items sorted by their encodings, so that their order does not count."""
    encoded_items = [
        msgspec.msgpack.encode((_node(key), _node(value))) for key, value in mapping.items()
    ]
    return "dict", *map(msgspec.Raw, sorted(encoded_items))


def _media_node(value: object) -> object:
    """Return the node of a numpy value, a tensor or decoded media, or raise TypeError."""
    if isinstance(value, np.generic) and value.dtype.kind in "biuf" and value.itemsize <= 8:
        return _node(value.item())
    if isinstance(value, np.ndarray) and not hasattr(value, "mask"):
        return _array_node(value, value.dtype.str)
    if isinstance(value, Image.Image):
        return _image_node(value)
    if isinstance(value, Audio):
        return "audio", _node(value.samples), _node(value.sample_rate)
    if isinstance(value, Video):
        return _video_node(value)
    torch = sys.modules.get("torch")  # If it was never imported, `value` cannot be a tensor.
    if torch is not None and isinstance(value, getattr(torch, "Tensor", ())):
        return _tensor_node(value, torch)
    raise TypeError(f"cannot hash a value of type {type(value).__name__}")


def _video_node(video: Video) -> object:
    timestamps = [float(timestamp) for timestamp in video.timestamps]
    return (
        "video",
        _node(video.frames),
        _node(timestamps),
        _node(video.frame_indices),
        _node(float(video.fps)),
        _node(float(video.duration)),
        _node(video.total_frames),
        _node(video.audio),
    )


def _array_node(array: NDArray[Any], dtype: str) -> object:
    # Objects are pointers, and records and long doubles have padding of arbitrary content.
    if array.dtype.kind not in "biufcSU" or array.dtype.char in "gG":
        raise TypeError(f"cannot hash an array of dtype {array.dtype}")
    return "array", dtype, array.shape, _digest(_array_chunks(np.asarray(array)))


def _tensor_node(tensor: Any, torch: Any) -> object:
    if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_meta:
        raise TypeError("cannot hash a sparse, quantized or meta tensor")
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    try:
        array = tensor.numpy()
    except TypeError:  # numpy has no bfloat16 or float8, so hash the bits under torch's name.
        same_width_int = getattr(torch, f"int{8 * tensor.element_size()}")
        bits = tensor.view(same_width_int).numpy()
        return _array_node(bits, str(tensor.dtype).removeprefix("torch."))
    return _array_node(array, array.dtype.str)


def _image_node(image: Image.Image) -> object:
    """Return a node of the pixel values and of everything else that `decode_image` looks at."""
    load_shared(image)
    palette = None
    if image.mode in ("P", "PA"):
        palette = bytes(image.getpalette("RGBA") or ())
    return (
        "image",
        image.mode,
        image.size,
        _node(palette),
        _node(image.info.get("transparency")),
        _node(image.info.get("icc_profile") or None),
        orientation(image),
        _digest(_image_chunks(image)),
    )


def _text_chunks(text: str) -> Iterator[bytes]:
    for start in range(0, len(text), _CHUNK_SIZE):
        yield text[start : start + _CHUNK_SIZE].encode(errors="surrogatepass")


def _image_chunks(image: Image.Image) -> Iterator[bytes]:
    width, height = image.size
    rows_per_chunk = max(1, _CHUNK_SIZE // max(1, width))
    for top in range(0, height, rows_per_chunk):
        bottom = min(top + rows_per_chunk, height)
        yield image.crop((0, top, width, bottom)).tobytes()


def _array_chunks(array: NDArray[Any]) -> Iterator[memoryview]:
    """Yield the elements in C order. Only a strided array is copied, a chunk at a time."""
    if array.flags.c_contiguous:
        yield from _buffer_chunks(array.reshape(-1).view(np.uint8).data)
    elif array.ndim > 1 and array[0].nbytes > _CHUNK_SIZE:
        for row in array:
            yield from _array_chunks(row)
    else:
        rows_per_chunk = max(1, _CHUNK_SIZE * len(array) // array.nbytes)
        for top in range(0, len(array), rows_per_chunk):
            yield from _array_chunks(np.ascontiguousarray(array[top : top + rows_per_chunk]))


def _buffer_chunks(view: memoryview) -> Iterator[memoryview]:
    flat = view.cast("B")
    for start in range(0, len(flat), _BUFFER_CHUNK_SIZE):
        yield flat[start : start + _BUFFER_CHUNK_SIZE]


def _digest(chunks: Iterable[bytes | memoryview]) -> bytes:
    """Return the BLAKE3 of the chunks. A cancelled job stops between two of them."""
    hasher = blake3()
    for chunk in chunks:
        check_cancelled()
        hasher.update(chunk)
    return hasher.digest()
