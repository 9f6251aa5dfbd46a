"""What rank 0 and the others tell one another."""

import msgspec
import numpy as np
import torch

from engine._models.step import HostStep, Step, Tile
from engine._models.towers.tiles import Tensors


class RunStep(msgspec.Struct, tag=True, array_like=True):
    """Without its embeddings, which reach the other ranks in the first sum of the step."""

    arrays: list[tuple[list[int], bytearray]]
    has_media: bool
    queried: bool
    drafting: bool

    @classmethod
    def of(cls, step: HostStep) -> "RunStep":
        arrays = [(list(each.shape), bytearray(each.tobytes())) for each in step.arrays()]
        return cls(arrays, bool(step.embeddings), step.queried, step.drafting)

    def step(self, media_width: int) -> HostStep:
        arrays = (np.frombuffer(data, np.int32).reshape(shape) for shape, data in self.arrays)
        step = Step.from_arrays(arrays, ())
        step = msgspec.structs.replace(step, queried=self.queried, drafting=self.drafting)
        if not self.has_media:
            return step
        nothing = [torch.zeros(1, media_width)]
        return msgspec.structs.replace(
            step, media_rows=step.media_rows.clip(max=0), embeddings=nothing
        )


class Stop(msgspec.Struct, tag=True, array_like=True):
    pass


class Encode(msgspec.Struct, tag=True, array_like=True):
    """It comes with its tiles' tensors, each named by its tile's index and its own name."""

    tiles: list[tuple[str, int, list[str]]]  # the key, tokens and tensors' names of each

    @classmethod
    def of(cls, tiles: list[Tile]) -> tuple["Encode", Tensors]:
        tensors = {
            f"{index} {name}": tensor
            for index, tile in enumerate(tiles)
            for name, tensor in tile.tensors.items()
        }
        return cls([(tile.mm_hash, tile.tokens, list(tile.tensors)) for tile in tiles]), tensors

    def unpacked(self, tensors: Tensors) -> list[Tile]:
        return [
            Tile({name: tensors[f"{index} {name}"] for name in names}, tokens, mm_hash=key)
            for index, (key, tokens, names) in enumerate(self.tiles)
        ]


class Cancel(msgspec.Struct, tag=True, array_like=True):
    key: str


class EncodeResult(msgspec.Struct, array_like=True):
    """It comes with the embeddings by their tiles' keys. With none of those and no errors, it says
    that a tower is making progress."""

    errors: dict[str, tuple[bool, str]] = {}  # whether the request is to blame, and the message


Command = RunStep | Stop | Encode | Cancel
