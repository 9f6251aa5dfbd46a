"""One item's encoder output, and its form as safetensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

import msgspec
import pybase64

from engine._api.errors import InvalidRequestError
from engine._api.settings import Modality

if TYPE_CHECKING:
    from torch import Tensor

_FORMAT = "foveal.encoded.v1"  # the name of our entry in the file's metadata
_MAX_HEADER = 16 << 20
MAX_POSITION = 1 << 24  # the last that fp32 holds exactly


class Grid(msgspec.Struct, frozen=True, array_like=True):
    """Where M-RoPE puts a tile's tokens, from the start of its item."""

    height: Annotated[int, msgspec.Meta(ge=1)]
    width: Annotated[int, msgspec.Meta(ge=1)]
    time: Annotated[int, msgspec.Meta(ge=0, le=MAX_POSITION)] = 0
    joined: bool = False  # to the tile before it, whose start it shares


class Structure(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """What a decoder needs beside the embeddings."""

    modality: Modality
    towers: str  # the fingerprint of those that made them
    text: str  # takes the place of the item in a prompt
    tiles: list[tuple[Annotated[int, msgspec.Meta(ge=1)], Grid | None]]  # the rows of each

    def dump(self) -> str:
        return msgspec.json.encode(self).decode()


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")


class Encoded(msgspec.Struct, frozen=True):
    """What `Engine.encode` gives, and a part of type `image_embeds` takes.

    `embeddings` has a row for each of the item's placeholder tokens. `metadata` is opaque.
    `ignored_fields` is as a stream's, and is not saved.
    """

    embeddings: Tensor
    metadata: str
    ignored_fields: Sequence[str] = ()

    def to_bytes(self) -> bytes:
        """A safetensors file with one tensor, `embeddings`."""
        from safetensors.torch import save

        return save({"embeddings": self.embeddings.contiguous()}, {_FORMAT: self.metadata})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Raises `InvalidRequestError` if `to_bytes` did not write it."""
        from safetensors.torch import load

        metadata = structure_of(data).dump()
        try:
            return cls(load(data)["embeddings"], metadata)
        except Exception as error:
            raise InvalidRequestError(f"the embeddings are damaged: {error!r:.200}") from None


def structure_of(source: object, where: str | None = None) -> Structure:
    """Of an `Encoded`, its bytes, or their base64. It reads no more than the header."""

    def first(count: int) -> bytes:
        if isinstance(source, str):
            return pybase64.b64decode(source[: -(-count // 3) * 4])[:count]
        return bytes(memoryview(source)[:count])  # type: ignore[arg-type]

    try:
        if isinstance(source, Encoded):
            return msgspec.json.decode(source.metadata, type=Structure)
        size = min(int.from_bytes(first(8), "little"), _MAX_HEADER)
        header = msgspec.json.decode(first(8 + size)[8:], type=_Header)
        return msgspec.json.decode(header.metadata[_FORMAT], type=Structure)
    except (TypeError, ValueError, KeyError, RecursionError):
        message = "embeddings must be what `encode` gave: safetensors, in JSON as base64"
        raise InvalidRequestError(message, where) from None
