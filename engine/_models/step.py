"""What a model is asked to compute, as plain data. Importing this does not import torch."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine._api.encoded import Grid

if TYPE_CHECKING:
    from torch import Tensor

A = TypeVar("A")


class Embeddings(Protocol):
    """A tile's, wherever the encoder keeps them. The scheduler only holds and slices them."""

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class Tile(msgspec.Struct, frozen=True):
    """The least that a tower encodes by itself: a tile, a frame, or a whole item."""

    tensors: Mapping[str, Tensor]
    tokens: int
    grid: Grid | None = None
    key: str = ""  # once it is hashed: covers the tensors, the model and the cache salt


class Step(msgspec.Struct, Generic[A], frozen=True):
    """A pass of the decoder, with a row for each token: int32 arrays, or on the device, tensors.

    A sequence's rows are adjacent and in order. A token id of -1 - n stands for sample n of the
    step before, which the host has not read yet.
    """

    token_ids: A  # [rows]
    positions: A  # [rows]: the token's index in its sequence
    rope_positions: A  # [3, rows]: in time, height and width, which are equal for text
    # The width is -1 all through a sequence that is longer than `KVCacheLayout.short_context`.
    sequences: A  # [rows]: the token's row of `block_tables`
    last_visible: A  # [rows]: its own position, or the last of a picture that attends both ways
    block_tables: A  # [sequences, blocks]
    window_starts: A  # [sequences]: the position at which its row of `window_tables` begins
    window_tables: A  # [sequences, blocks]: `KVCacheLayout.window_blocks` for each 16 tokens
    state_tables: (
        A  # [sequences, 2 * `KVCacheLayout.state_blocks`]: those to write, then those to read
    )
    output_rows: A  # ascending: the rows whose logits are wanted
    media_rows: A  # [rows]: the row of `embeddings` that takes the token's place, or -1
    adapters: A  # [rows]: the token's LoRA adapter, from 1, or 0 for none
    embeddings: Sequence[Tensor] = ()  # their rows are numbered one after another
    queried: bool = False  # whether other rows than the outputs may be read
    # For the model's draft head: the rows of the step before, each with the token that followed.
    drafting: bool = False

    def arrays(self) -> tuple[A, ...]:
        """The fields before `embeddings`, in order."""
        return msgspec.structs.astuple(self)[:-3]

    def of_outputs(self: Step[Tensor]) -> Step[Tensor]:
        """The output rows alone, each as a sequence, for layers that store nothing."""
        rows = self.output_rows
        owners, order = self.sequences[rows], rows.new_ones(len(rows)).cumsum_(0) - 1
        return Step(
            token_ids=self.token_ids[rows],
            positions=self.positions[rows],
            rope_positions=self.rope_positions[:, rows],
            sequences=order,
            last_visible=self.last_visible[rows],
            block_tables=self.block_tables[owners],
            window_starts=self.window_starts[owners],
            window_tables=self.window_tables[owners],
            state_tables=self.state_tables[owners],
            output_rows=order,
            media_rows=self.media_rows[rows],
            adapters=self.adapters[rows],
        )

    @staticmethod
    def from_arrays(arrays: Iterable[A], embeddings: Sequence[Tensor]) -> Step[A]:
        fields: list[Any] = [*arrays, embeddings]
        return Step(*fields)


HostStep: TypeAlias = Step[NDArray[np.int32]]
