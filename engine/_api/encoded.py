"""One item's encoder output, and its form as safetensors. Any thread may use this module."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

import msgspec
import pybase64

from engine._api.errors import InvalidRequestError
from engine._api.settings import Modality

if TYPE_CHECKING:
    from torch import Tensor

_FORMAT = "foveal.encoded.v1"  # This names our entry in the file's metadata.
_LENGTH_BYTES = 8  # A safetensors file starts with the length of its JSON header.
_MAX_HEADER_BYTES = 16 << 20
MAX_POSITION = 1 << 24  # fp32 holds every whole number up to this one exactly.


class Grid(msgspec.Struct, frozen=True, array_like=True):
    """Says where M-RoPE puts a tile's tokens, from the start of its item."""

    height: Annotated[int, msgspec.Meta(ge=1)]
    width: Annotated[int, msgspec.Meta(ge=1)]
    time: Annotated[int, msgspec.Meta(ge=0, le=MAX_POSITION)] = 0
    joined: bool = False  # If set, it shares the start of the tile before it.


class Structure(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Holds what a decoder needs beside the embeddings. Its field names are a stored format."""

    modality: Modality
    towers: str  # This is the fingerprint of the towers that made the embeddings.
    text: str  # It takes the place of the item's placeholder in a prompt.
    # Each tile has its number of rows in the embeddings, and its grid.
    tiles: list[tuple[Annotated[int, msgspec.Meta(ge=1)], Grid | None]]

    def dump(self) -> str:
        """Return the JSON that `Encoded.metadata` holds."""
        return msgspec.json.encode(self).decode()


class _Header(msgspec.Struct):
    metadata: dict[str, str] = msgspec.field(name="__metadata__")


class Encoded(msgspec.Struct, frozen=True):
    """An item's embeddings, which `Engine.encode` gives and a part of type `image_embeds` takes.

    `embeddings` has a row for each of the item's placeholder tokens. `metadata` is opaque.
    `ignored_fields` is as a stream's, and is not saved.
    """

    embeddings: Tensor
    metadata: str
    ignored_fields: Sequence[str] = ()

    def to_bytes(self) -> bytes:
        """Return a safetensors file with one tensor, `embeddings`."""
        from safetensors.torch import save

        return save({"embeddings": self.embeddings.contiguous()}, {_FORMAT: self.metadata})

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Read what `to_bytes` wrote, and raise `InvalidRequestError` for anything else."""
        from safetensors.torch import load

        metadata = structure_of(data).dump()
        try:
            return cls(load(data)["embeddings"], metadata)
        except Exception as error:
            raise InvalidRequestError(f"the embeddings are damaged: {error!r:.200}") from None


def structure_of(source: object, where: str | None = None) -> Structure:
    """Return the structure of an `Encoded`, its bytes, or their base64, from the header alone."""
    try:
        if isinstance(source, Encoded):
            return msgspec.json.decode(source.metadata, type=Structure)
        header_length = int.from_bytes(_first_bytes(source, _LENGTH_BYTES), "little")
        header_end = _LENGTH_BYTES + min(header_length, _MAX_HEADER_BYTES)
        header_json = _first_bytes(source, header_end)[_LENGTH_BYTES:]
        header = msgspec.json.decode(header_json, type=_Header)
        return msgspec.json.decode(header.metadata[_FORMAT], type=Structure)
    except (TypeError, ValueError, KeyError, RecursionError):
        message = "embeddings must be what `encode` gave: safetensors, in JSON as base64"
        raise InvalidRequestError(message, where) from None


def _first_bytes(source: object, count: int) -> bytes:
    """Return the first bytes of a buffer or of base64 text, without decoding the rest."""
    if isinstance(source, str):
        num_characters = math.ceil(count / 3) * 4
        return pybase64.b64decode(source[:num_characters])[:count]
    return bytes(memoryview(source)[:count])  # type: ignore[arg-type]
