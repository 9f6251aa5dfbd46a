"""What rank 0 and the others tell one another."""

import msgspec
import numpy as np
import safetensors.torch
import torch

from engine._models.step import HostStep, Step, Tile


class RunStep(msgspec.Struct, tag=True, array_like=True):
    """Without its embeddings, which reach the other ranks in the first sum of the step."""

    arrays: list[tuple[list[int], bytearray]]
    has_media: bool
    probed: bool
    drafting: bool

    @classmethod
    def of(cls, step: HostStep) -> "RunStep":
        arrays = [(list(each.shape), bytearray(each.tobytes())) for each in step.arrays()]
        return cls(arrays, bool(step.embeddings), step.probed, step.drafting)

    def step(self, media_width: int) -> HostStep:
        arrays = (np.frombuffer(data, np.int32).reshape(shape) for shape, data in self.arrays)
        step = Step.from_arrays(arrays, ())
        step = msgspec.structs.replace(step, probed=self.probed, drafting=self.drafting)
        if not self.has_media:
            return step
        nothing = [torch.zeros(1, media_width)]
        return msgspec.structs.replace(
            step, media_rows=step.media_rows.clip(max=0), embeddings=nothing
        )


class Stop(msgspec.Struct, tag=True, array_like=True):
    pass


class Encode(msgspec.Struct, tag=True, array_like=True):
    tiles: list[tuple[str, int, bytes]]  # the key, tokens and tensors of each

    @classmethod
    def of(cls, tiles: list[Tile]) -> "Encode":
        return cls([(tile.key, tile.tokens, as_bytes(**tile.tensors)) for tile in tiles])

    def unpacked(self) -> list[Tile]:
        load = safetensors.torch.load
        return [Tile(load(tensors), tokens, key=key) for key, tokens, tensors in self.tiles]


class Cancel(msgspec.Struct, tag=True, array_like=True):
    key: str


class Encoded(msgspec.Struct, array_like=True):
    """With no results, it says that a tower is making progress."""

    embeddings: dict[str, bytes] = {}
    errors: dict[str, tuple[bool, str]] = {}  # whether the request is to blame, and the message


Command = RunStep | Stop | Encode | Cancel


def as_bytes(**tensors: torch.Tensor) -> bytes:
    own = {
        n: t.to("cpu", copy=True, memory_format=torch.contiguous_format) for n, t in tensors.items()
    }
    return safetensors.torch.save(own)
