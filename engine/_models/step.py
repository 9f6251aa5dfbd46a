"""Describes what a model is asked to compute, as plain data that passes between threads and ranks.

The scheduler thread builds each `Step`, and the runner of every rank reads it. A `Tile` reaches the
scheduler thread with its request. Importing this module does not import torch.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from enum import Enum, auto
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeAlias, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine._api.encoded import Grid

if TYPE_CHECKING:
    from torch import Tensor

A = TypeVar("A")


NO_LONGROPE = 2**31 - 1  # No sequence passes this threshold.


class Embeddings(Protocol):
    """A tile's embeddings, wherever the encoder keeps them. The scheduler only slices them."""

    @property
    def nbytes(self) -> int:
        """Return the memory that they take."""

    def __getitem__(self, rows: slice, /) -> Tensor: ...


class Tile(msgspec.Struct, frozen=True):
    """The smallest input that a tower encodes by itself: a tile, a frame, or a whole item."""

    tensors: Mapping[str, Tensor]
    tokens: int
    grid: Grid | None = None
    mm_hash: str = ""  # It covers the tensors, the model and the cache salt, once it is set.
    adapter: int = 0  # This is the number of the LoRA adapter that changes the tower for it.


class PositionScheme(Enum):
    """How a tile's `Grid` gives its tokens their positions. See `_models/positions.py`."""

    MROPE = auto()
    XD_ROPE = auto()  # A tile has one token before its grid and one after, which count as text.

    def num_tokens(self, grid: Grid) -> int:
        """Return the number of tokens of a tile with this grid."""
        num_markers = 2 if self is PositionScheme.XD_ROPE else 0
        return grid.height * grid.width + num_markers


class RopePositions(msgspec.Struct, frozen=True):
    """The rotary positions of one sequence's tokens. See `_models/positions.py`."""

    # This has the three axes of a `PositionScheme`, [3, tokens], up to the end of the last grid.
    explicit: NDArray[np.int32] = msgspec.field(default_factory=lambda: np.zeros((3, 0), np.int32))
    shift: int = 0  # Each later token's position is its index plus this.
    longrope_threshold: int = NO_LONGROPE  # A longer sequence uses LongRoPE's long frequencies.


def pending_token_id(row: int) -> int:
    """Return the id that stands for a sample of the step before, which the host has not read."""
    return -1 - row


class Step(msgspec.Struct, Generic[A], frozen=True, kw_only=True):
    """The inputs of one forward pass: int32 arrays on the host, and tensors on the device.

    There is a row for each token. A sequence's rows are adjacent and in order.
    """

    token_ids: A  # [rows]. A negative one comes from `pending_token_id`.
    positions: A  # [rows]: the token's index in its sequence
    rope_positions: A  # [3, rows]: on the axes of a `PositionScheme`, which are equal for text
    uses_long_rope: A  # [rows]: 1 if the token's sequence is past LongRoPE's threshold
    sequences: A  # [rows]: the token's row of `block_tables`
    last_visible: A  # [rows]: the token's own position, or the last of its bidirectional span
    prompt_lengths: A  # [rows]: the number of tokens in the prompt of the token's sequence
    block_tables: A  # [sequences, blocks]
    window_starts: A  # [sequences]: the tokens that its window has dropped from its table
    window_tables: A  # [sequences, blocks]: `KVCacheLayout.window_blocks` for each 16 tokens
    state_tables: A  # [sequences, 2 * `KVCacheLayout.state_blocks`]: those to write, then to read
    output_rows: A  # [outputs]: the rows whose logits are wanted, in ascending order
    media_rows: A  # [rows]: the row of `embeddings` that takes the token's place, or -1
    adapters: A  # [rows]: the number of the token's LoRA adapter, or 0 for none
    embeddings: Sequence[Tensor] = ()  # Their rows are numbered one after another.
    queried: bool = False  # Poolers may read the hidden states of other rows than the outputs.
    # The MTP head runs on the rows of the step before, each with the token that followed it.
    drafting: bool = False
    # On a GPU, these are the host's `sequences` and `positions`. A graph must not depend on them.
    host_rows: tuple[NDArray[np.int32], NDArray[np.int32]] | None = None

    def arrays(self) -> tuple[A, ...]:
        """Return the fields that are arrays, in the order that `from_arrays` takes."""
        return _get_arrays(self)

    def of_outputs(self: Step[Tensor]) -> Step[Tensor]:
        """Return the output rows alone, each as a sequence, for layers that cache nothing."""
        rows = self.output_rows
        output_sequences = self.sequences[rows]
        new_rows = rows.new_ones(len(rows)).cumsum_(0) - 1
        return Step(
            token_ids=self.token_ids[rows],
            positions=self.positions[rows],
            rope_positions=self.rope_positions[:, rows],
            uses_long_rope=self.uses_long_rope[rows],
            sequences=new_rows,
            last_visible=self.last_visible[rows],
            prompt_lengths=self.prompt_lengths[rows],
            block_tables=self.block_tables[output_sequences],
            window_starts=self.window_starts[output_sequences],
            window_tables=self.window_tables[output_sequences],
            state_tables=self.state_tables[output_sequences],
            output_rows=new_rows,
            media_rows=self.media_rows[rows],
            adapters=self.adapters[rows],
        )

    @staticmethod
    def from_arrays(arrays: Iterable[A], embeddings: Sequence[Tensor]) -> Step[A]:
        """Build a step from arrays in the order that `arrays` gives them."""
        fields: dict[str, Any] = dict(zip(_ARRAY_FIELDS, arrays, strict=True))
        return Step(**fields, embeddings=embeddings)


_ARRAY_FIELDS = Step.__struct_fields__[: Step.__struct_fields__.index("embeddings")]
_get_arrays: Callable[[Step[Any]], tuple[Any, ...]] = attrgetter(*_ARRAY_FIELDS)

HostStep: TypeAlias = Step[NDArray[np.int32]]
