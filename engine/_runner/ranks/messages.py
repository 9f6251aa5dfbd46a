"""The messages between the leader and its followers.

The thread that launches steps, on either side, builds and unpacks them. A `Channel` carries them.
"""

import msgspec
import numpy as np
import torch
from msgspec.structs import replace

from engine._models.adapters.peft_files import LoraPair
from engine._models.adapters.store import AdapterWeights
from engine._models.step import HostStep, Step, Tile
from engine._models.towers.tiles import Tensors


class RunStep(msgspec.Struct, tag=True, array_like=True):
    """Tells a follower to execute a step. Its embeddings come in the step's first all-reduce."""

    arrays: list[tuple[list[int], bytearray]]  # Each int32 array has its shape and its bytes.
    has_media: bool
    queried: bool
    drafting: bool

    @classmethod
    def from_step(cls, step: HostStep) -> "RunStep":
        """Return the message for a step, without its embeddings."""
        arrays = [(list(array.shape), bytearray(array.tobytes())) for array in step.arrays()]
        return cls(
            arrays, has_media=bool(step.embeddings), queried=step.queried, drafting=step.drafting
        )

    def to_step(self, media_width: int) -> HostStep:
        """Return the follower's step, in which every media token reads the same row of zeros."""
        arrays = [np.frombuffer(data, np.int32).reshape(shape) for shape, data in self.arrays]
        step = Step.from_arrays(arrays, embeddings=())
        step = replace(step, queried=self.queried, drafting=self.drafting)
        if not self.has_media:
            return step
        zeros = torch.zeros(1, media_width)
        return replace(step, media_rows=step.media_rows.clip(max=0), embeddings=[zeros])


class Stop(msgspec.Struct, tag=True, array_like=True):
    """Tells a follower to exit."""


class Encode(msgspec.Struct, tag=True, array_like=True):
    """Tells a follower to encode a batch of tiles, whose tensors come with the message."""

    # Each tile has its hash, its number of tokens, its adapter, and the names of its tensors.
    tiles: list[tuple[str, int, int, list[str]]]

    @classmethod
    def from_tiles(cls, tiles: list[Tile]) -> tuple["Encode", Tensors]:
        """Return the message and its tensors, each named by its tile's index and its own name."""
        tile_specs = []
        tensors = {}
        for index, tile in enumerate(tiles):
            tile_specs.append((tile.mm_hash, tile.tokens, tile.adapter, list(tile.tensors)))
            for name, tensor in tile.tensors.items():
                tensors[f"{index} {name}"] = tensor
        return cls(tile_specs), tensors

    def to_tiles(self, tensors: Tensors) -> list[Tile]:
        """Return the tiles, given the tensors that came with the message."""
        tiles = []
        for index, (mm_hash, num_tokens, adapter, names) in enumerate(self.tiles):
            tile_tensors = {name: tensors[f"{index} {name}"] for name in names}
            tiles.append(Tile(tile_tensors, num_tokens, mm_hash=mm_hash, adapter=adapter))
        return tiles


class Cancel(msgspec.Struct, tag=True, array_like=True):
    """Tells a follower to drop a tile."""

    mm_hash: str


class AddAdapter(msgspec.Struct, tag=True, array_like=True):
    """Tells a follower to add a LoRA adapter, whose matrices come with the message."""

    number: int
    decoder_modules: list[str]
    tower_modules: list[str]

    @classmethod
    def from_weights(cls, number: int, weights: AdapterWeights) -> tuple["AddAdapter", Tensors]:
        """Return the message and its tensors, each named by its letter and its module."""
        tensors = {}
        for module, (lora_a, lora_b) in (weights.decoder | weights.towers).items():
            tensors[f"A {module}"] = lora_a
            tensors[f"B {module}"] = lora_b
        return cls(number, list(weights.decoder), list(weights.towers)), tensors

    def to_weights(self, tensors: Tensors) -> AdapterWeights:
        """Return the adapter's weights, given the tensors that came with the message."""

        def pairs_of(modules: list[str]) -> dict[str, LoraPair]:
            return {module: (tensors[f"A {module}"], tensors[f"B {module}"]) for module in modules}

        return AdapterWeights(pairs_of(self.decoder_modules), pairs_of(self.tower_modules))


class RemoveAdapter(msgspec.Struct, tag=True, array_like=True):
    """Tells a follower to free a LoRA adapter."""

    number: int


class EncodeResult(msgspec.Struct, array_like=True):
    """Reports a follower's finished tiles. Their embeddings come with it, named by their hashes.

    With no embeddings and no errors, it says that a tower is making progress.
    """

    # This maps a failed tile's hash to whether the request is to blame, and the error's message.
    errors: dict[str, tuple[bool, str]] = {}


Command = RunStep | Stop | Encode | Cancel | AddAdapter | RemoveAdapter
