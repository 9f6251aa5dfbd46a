"""Defines the bitmask that says which tokens may come next. Any thread may use it.

A mask has one bit for each token, the lowest bit first, as in llguidance. So token 10 is allowed
if bit 2 of byte 1 is set.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.uint8]


def mask_size(vocab_size: int) -> int:
    """Return the number of bytes in a mask for this vocabulary."""
    return (vocab_size + 7) // 8


def allow_tokens(mask: Mask, tokens: Iterable[int]) -> None:
    """Set the bits of a few tokens, in place."""
    for token in tokens:
        mask[token // 8] |= 1 << (token % 8)


def ban_tokens(mask: Mask, tokens: list[int]) -> None:
    """Clear the bits of the tokens, in place."""
    if tokens:
        token_ids = np.array(tokens)
        bits = (1 << (token_ids % 8)).astype(np.uint8)
        np.bitwise_and.at(mask, token_ids // 8, ~bits)
