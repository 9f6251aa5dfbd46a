"""The interface of a family's towers and projectors. The scheduler thread runs all of it."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors


class MultimodalEncoder(ABC):
    """Turns tiles of any of the model's modalities into embeddings for its decoder."""

    embedding_width: int
    # If the tokens of an image or a frame all attend to one another, `load` sets this to the
    # largest number of them.
    bidirectional_tokens = 0
    _tower: Any = None
    _projector: Any = None

    def __init__(self, config: Any) -> None:
        self._config = config
        self.embedding_width = config.get_text_config().hidden_size

    @abstractmethod
    def load(self, weights: Weights) -> None:
        """Build `_tower`, and `_projector` if there is one. `language_model_only` skips this."""

    def unload(self) -> None:
        """Let go of the weights, even if something still refers to the encoder."""
        self._tower = None
        self._projector = None

    def stays_on_host(self, name: str, tensor: Tensor) -> bool:
        """Return whether `prepare` gets this tensor of a tile on the host, not on the device."""
        return False

    @abstractmethod
    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Any]:
        """Return the arguments with which `encode` encodes these tiles as one batch."""

    @abstractmethod
    def encode(self, *inputs: Any) -> Tensor:
        """Return the embeddings of the tiles, one after another, as [tokens, embedding_width].

        It neither changes its inputs nor waits for the device.
        """


class CapturableEncoder(MultimodalEncoder):
    """An encoder whose batches a GPU can capture as CUDA graphs.

    For the tiles of a graph, the shapes that `prepare` returns depend only on the number of tokens.
    """

    @abstractmethod
    def graph_sizes(self) -> list[int]:
        """Return the numbers of tokens for which graphs are captured, in ascending order."""

    @abstractmethod
    def padding_tiles(self, num_tokens: int) -> list[Tile]:
        """Return black tiles of that many tokens, which fill a batch up to a graph's size."""
