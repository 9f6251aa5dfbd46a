"""The shape of the paged KV cache."""

from typing import NamedTuple

BLOCK = 16  # tokens in a block; the kernels are built for this size


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK)


class KVSpec(NamedTuple):
    """What a layer caches: a key and a value of these heads, for every token."""

    heads: int
    head_dim: int

    @property
    def block_values(self) -> int:
        return 2 * self.heads * BLOCK * self.head_dim
