"""The structs that the kernels take beside plain tensors: weights, caches and a step's batch."""

from collections.abc import Mapping
from typing import Any

import msgspec
from torch import Tensor

from engine._ops.quantised_matrix import CODE_BITS, CodeType


class Weight(msgspec.Struct, frozen=True):
    """A matrix of `outputs` x `inputs`, or one for each expert, in the layout of its packer."""

    data: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None
    # The next six describe a quantised weight, as in `QuantisedMatrix`. A packer may keep the
    # scales, zeros and microscales inside `data`.
    code_type: CodeType | None = None
    group: int = 0
    order: Tensor | None = None  # int32
    scales: Tensor | None = None
    zeros: Tensor | None = None
    microscales: Tensor | None = None
    bands: Tensor | None = None  # Each panel's weights are zero outside this range of inputs.
    block_scales: Tensor | None = None  # A GPU's FP8 matmul can take a scale for each 128 x 128.

    @property
    def bits(self) -> int:
        """Return the size of a code, or 0 for a weight that has none."""
        return CODE_BITS[self.code_type] if self.code_type else 0


class LayerCache(msgspec.Struct, frozen=True):
    """One layer's paged keys and values. The `DeviceOps` that allocates it chooses its strides.

    A token's block is in column `position // BLOCK_SIZE * parts + part` of its sequence's table.
    """

    keys: Tensor  # [blocks, kv_heads, head_dim, BLOCK_SIZE]
    values: Tensor  # [blocks, kv_heads, BLOCK_SIZE, head_dim]
    part: int = 0
    parts: int = 1
    borrowed: bool = False  # An earlier layer has already stored this step's keys and values.

    def count_heads(self, qkv_width: int, gated: bool) -> tuple[int, int]:
        """Return the numbers of query heads and of key heads in a row of this layer's `qkv`."""
        _, num_kv_heads, _, head_dim = self.values.shape
        num_new_kv_heads = 0 if self.borrowed else num_kv_heads
        num_heads = qkv_width // head_dim - 2 * num_new_kv_heads
        if gated:
            num_heads //= 2  # Each query head has a gate of its own size.
        return num_heads, num_new_kv_heads


class StateCache(msgspec.Struct, frozen=True):
    """One recurrent layer's states. Each head of a sequence has one cell.

    A sequence's state takes `blocks` blocks, and head `n` has their cell `first + n`. Its table
    lists the blocks to write, and then the blocks to read, which may be the same.
    """

    cells: Tensor  # fp32 [all blocks, cells in a block, values]
    first: int
    blocks: int


class BlockTensors(msgspec.Struct, frozen=True):
    """The cache of a layer with a `BlockTensorsSpec`. Each tensor is [blocks, *its shape]."""

    tensors: tuple[Tensor, ...]


Cache = LayerCache | StateCache | BlockTensors


class Batch(msgspec.Struct, frozen=True):
    """The attention metadata of a step, which says where each token of a flat batch belongs.

    A sequence's tokens are adjacent and in order. If there are no more tokens than rows of
    `tables`, each token is from a different sequence.
    """

    positions: Tensor  # int32 [tokens]: the index in its sequence, from the start of its table
    sequences: Tensor  # int32 [tokens], ascending: its row of `tables`
    tables: Tensor  # int32 [sequences, blocks]
    cos: Tensor  # [tokens, half of the values that RoPE rotates at the start of a head]
    sin: Tensor
    query_scale: Tensor | None = None  # fp32 [tokens]
    # These bound the positions that a token attends to, and default to 0 and its own position.
    # Both are int32 [tokens], and never fall within a sequence.
    first_visible: Tensor | None = None
    last_visible: Tensor | None = None
    # int32 [tokens, 2]: a token does not attend from the first position up to before the second.
    gaps: Tensor | None = None
    cap: float = 0  # Unless it is 0, the scores are soft-capped to it with tanh.
    # With XD-RoPE, the second half of the rotated values has these angles of its own.
    second_cos: Tensor | None = None
    second_sin: Tensor | None = None
    # The kernels keep here what they work out once in a step, for all layers.
    plans: dict[Any, Any] = msgspec.field(default_factory=dict)


class HeadNorm(msgspec.Struct, frozen=True):
    """An RMSNorm of each query and key head. Its weights may be fp32 in any model."""

    query: Tensor
    key: Tensor
    eps: float
    values: bool = False  # The values are normalised too, with no weight.
    after_rope: bool = False  # Otherwise it comes before RoPE.


class SigmoidRouter(msgspec.Struct, frozen=True):
    """Chooses a token's `top` experts by their merits, which are `sigmoid(logit) + bias`.

    The experts form `groups` of equal size. A group's merit is the sum of its two highest, and only
    the experts of the best `top_groups` may be chosen.
    """

    weight: Weight  # It gives the logits, and is not quantised.
    bias: Tensor  # fp32 [experts]
    top: int
    groups: int
    top_groups: int


class ExpertWeights(msgspec.Struct, frozen=True):
    """Gated MLPs, of which a token takes the `top` that score highest. The first wins a tie.

    Their outputs are weighted by the softmax of those scores. With `weighs_inputs`, their inputs
    are weighted by the sigmoid of each score instead.
    """

    gate_up: Weight
    down: Weight
    top: int
    gelu: bool = False
    weighs_inputs: bool = False
    scales: Tensor | None = None  # fp32 [experts]: a further factor for each expert's output
    softmax_over_all: bool = False  # The softmax also counts the experts that were not chosen.


class LoraWeights(msgspec.Struct, frozen=True):
    """What one adapter adds to one matmul, which is `x @ down.T @ up.T`."""

    down: Weight
    up: Weight


class LoraTable(msgspec.Struct, frozen=True):
    """The weights of all the adapters that change one matmul, by their numbers."""

    weights: Mapping[int, LoraWeights]
    # The kernels keep here what they work out once for the table.
    plans: dict[Any, Any] = msgspec.field(default_factory=dict)


class LoraRows(msgspec.Struct, frozen=True):
    """Says which adapter each row of a step has."""

    adapters: Tensor  # int32 [rows]: an adapter's number, or 0 for none
    numbers: tuple[int, ...]  # These are the adapters among the rows, as the host knows them.


class DeltaWeights(msgspec.Struct, frozen=True):
    """The weights of the gated delta rule, all in fp32.

    A head's cell holds its matrix, [key_dim, value_dim]. After that come the convolution's earlier
    inputs for its query, key and value, [taps - 1, 2 * key_dim + value_dim], oldest first.
    """

    taps: Tensor  # [taps, channels of the queries, keys and values], oldest first
    rates: Tensor  # [heads], negative. A token's log-decay is rate * softplus(its gate + bias).
    biases: Tensor  # [heads]
    norm: Tensor  # [value_dim]
    eps: float
    key_heads: int
    key_dim: int
