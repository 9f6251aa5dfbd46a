"""What the ops take, beside plain tensors."""

from typing import Any

import msgspec
from torch import Tensor


class Weight(msgspec.Struct, frozen=True):
    """A matrix of `outputs` x `inputs`, or one for each expert, as the ops that packed it like."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None
    # Of a quantised one; see `Narrow`. The ops may keep its scales and zeros within `data`.
    bits: int = 0  # 4, or 8 for FP8
    group: int = 0
    order: Tensor | None = None  # int32
    scales: Tensor | None = None
    zeros: Tensor | None = None
    bands: Tensor | None = None  # where the ops have found it to be other than zero
    block_scales: Tensor | None = None  # one for each 128 x 128, where a GPU's product takes those


class LayerCache(msgspec.Struct, frozen=True):
    """One layer's paged keys and values. The ops that allocate it choose its strides.

    A token's block is in column `position // BLOCK * parts + part` of its sequence's table.
    """

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK]
    values: Tensor  # [blocks, kv_heads, BLOCK, head_dim]
    part: int = 0
    parts: int = 1
    borrowed: bool = False  # an earlier layer has stored this step's keys and values


class StateCache(msgspec.Struct, frozen=True):
    """One recurrent layer's states. Head n has cell `first + n` of a sequence's `blocks` blocks.

    A sequence's table has the blocks to write, and then those to read, which may be the same.
    """

    cells: Tensor  # fp32 [all blocks, cells in a block, values]
    first: int
    blocks: int


Cache = LayerCache | StateCache


class Batch(msgspec.Struct, frozen=True):
    """Where the tokens of a flat batch belong. A sequence's tokens are adjacent and in order.

    With no more tokens than `tables`, each token is of another sequence.
    """

    positions: Tensor  # int32 [tokens]: the index in its sequence, from the start of its table
    sequences: Tensor  # int32 [tokens], ascending: its row of `tables`
    tables: Tensor  # int32 [sequences, blocks]
    cos: Tensor  # [tokens, half of the values that rope turns at the start of a head]
    sin: Tensor
    query_scale: Tensor | None = None  # fp32 [tokens]
    # int32 [tokens], never falling within a sequence. By default, 0 and the token's own position.
    first_visible: Tensor | None = None
    last_visible: Tensor | None = None
    cap: float = 0  # unless 0, the scores approach it, by tanh
    tiles: dict[Any, Any] = msgspec.field(default_factory=dict)  # the ops' own, for all layers


class HeadNorm(msgspec.Struct, frozen=True):
    """RMSNorm on each query and key head, before rope. The weights may be fp32 in any model."""

    query: Tensor
    key: Tensor
    eps: float
    values: bool = False  # whether they are normalised too, with no weight


class ExpertWeights(msgspec.Struct, frozen=True):
    """Gated MLPs, of which a token takes the `top` that score highest, or if level, come first.

    Their outputs are weighed by the softmax of those scores, or with `weighs_inputs`, their
    inputs by the sigmoid of each.
    """

    gate_up: Weight
    down: Weight
    top: int
    gelu: bool = False
    weighs_inputs: bool = False
    scales: Tensor | None = None  # fp32 [experts], for their outputs


class DeltaWeights(msgspec.Struct, frozen=True):
    """Of the gated delta rule, all in fp32.

    A head's cell is its matrix [key_dim, value_dim], and then the earlier inputs of the
    convolution for its query, key and value: [taps - 1, 2 * key_dim + value_dim], oldest first.
    """

    taps: Tensor  # [taps, channels of the queries, keys and values], oldest first
    rates: Tensor  # [heads], negative: a token's log-decay is rate * softplus(its gate + bias)
    biases: Tensor  # [heads]
    norm: Tensor  # [value_dim]
    eps: float
    key_heads: int
    key_dim: int
