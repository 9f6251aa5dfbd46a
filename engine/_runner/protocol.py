"""What the scheduler asks of a device. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple, Protocol

import msgspec

from engine._api.encoded import Grid
from engine._models.step import HostStep
from engine._sampling.sampler import Sample, Sampler

if TYPE_CHECKING:
    from torch import Tensor

# Waits for the device. An exception in the list fails that sequence alone.
ReadSamples = Callable[[], list[Sample | Exception]]


class Tile(msgspec.Struct, frozen=True):
    """The least that a tower encodes by itself: a tile, a frame, or a whole item."""

    key: str  # covers the tensors, the model and the cache salt
    tensors: Mapping[str, Tensor]
    tokens: int
    grid: Grid | None = None


class EncoderOutput(NamedTuple):
    results: Mapping[str, Tensor | Exception]  # by key: the tile's embeddings, or why it has none
    seconds: float


class Encoder(Protocol):
    """A queue of tiles in front of the towers."""

    budget: int  # embeddings that one submission may ask for; always at least a tile

    def pending(self) -> list[str]:
        """The keys of the tiles that it holds."""

    def submit(self, tiles: list[Tile]) -> None: ...

    def cancel(self, key: str) -> None: ...

    def poll(self) -> EncoderOutput | None:
        """Let pending work advance, and return what has finished."""


class Runner(Protocol):
    """Whatever one of its calls raises, or its encoder's, is fatal to the engine."""

    blocks: int  # in its KV cache
    max_model_len: int
    # The device works while the host goes on. Otherwise the two share a clock with the encoder.
    asynchronous: bool

    @property
    def encoder(self) -> Encoder: ...

    def execute(self, step: HostStep) -> None:
        """Store the step's keys and values, and compute the logits of its output rows."""

    def sample(self, samplers: list[Sampler]) -> ReadSamples:
        """Choose a token for each output row of the last step, which had at least one."""
