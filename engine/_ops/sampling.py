"""The tables that tell the sampling kernel how to sample each row of a batch."""

from enum import IntEnum

import msgspec
from torch import Tensor


class SamplingColumn(IntEnum):
    """The columns of the fp32 table that holds the sampling parameters of each row of logits."""

    TEMPERATURE = 0
    TOP_K = 1  # It runs from 1 to the size of the vocabulary.
    TOP_P = 2
    MIN_P = 3
    REPETITION = 4
    PRESENCE = 5
    FREQUENCY = 6
    RANDOM = 7  # The host draws this number, from 0 to 1.
    ADJUSTMENT_ROW = 8  # This is the row of `counts` and `biases` to apply, or -1.
    MASK = 9  # This is the row of `masks` to apply, or -1.


class LogitAdjustments(msgspec.Struct, frozen=True):
    """The penalties, biases and grammar masks of a batch, with a column for each token.

    The last row of each table changes nothing, so the index -1 stands for none.
    """

    counts: Tensor  # int32: twice how often the token was generated, plus 1 if the prompt has it
    biases: Tensor  # fp32
    masks: Tensor  # uint8: a bit for each token, the lowest first, set if it is allowed


def mask_bytes(vocabulary: int) -> int:
    """Return the size of a mask, which is whole words of 32 bits."""
    return -(-vocabulary // 32) * 4
