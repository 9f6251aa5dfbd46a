"""The KV events, which tell a router what the prefix cache holds. Any thread may use them."""

from typing import TypeAlias

import msgspec


class BlockStored(msgspec.Struct, frozen=True):
    """The cache now holds these tokens, after those of the parent block.

    `block_hash` is a signed 64-bit name for the tokens up to this block's end. A prompt's first
    block has no parent.
    """

    block_hash: int
    parent_block_hash: int | None
    token_ids: tuple[int, ...]


class BlockRemoved(msgspec.Struct, frozen=True):
    """The block that was stored under this hash has been evicted."""

    block_hash: int


KVEvent: TypeAlias = BlockStored | BlockRemoved
