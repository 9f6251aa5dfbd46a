"""Which blocks a sequence needs, and how much of it the cache holds already.

A block holds 16 tokens of every layer, each in the shape that the layer asked for.
"""

from array import array

from engine._ops.paging import BLOCK, blocks_for
from engine._scheduler.block_pool import BlockPool
from engine._scheduler.sequence import Sequence


class KVCache:
    def __init__(self, blocks: int) -> None:
        self.pool = BlockPool(blocks)

    def cached_tokens(self, sequence: Sequence) -> int:
        """The longest prefix from which every layer can resume."""
        return len(self._prefix(sequence)) * BLOCK

    def allocate(self, sequence: Sequence) -> bool:
        """Take that prefix and room for all other tokens; or, if there is too little, nothing."""
        prefix = self._prefix(sequence)
        blocks = self.pool.take(prefix, blocks_for(len(sequence.tokens)) - len(prefix))
        if blocks is not None:
            sequence.blocks, sequence.computed = array("i", blocks), len(prefix) * BLOCK
        return blocks is not None

    def grow(self, sequence: Sequence) -> bool:
        """Take one more block. False if there is none."""
        sequence.blocks.extend(fresh := self.pool.take([], 1) or ())
        return bool(fresh)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that a step computed `count` more tokens, and let others find them."""
        first = sequence.computed // BLOCK
        sequence.computed += count
        if sequence.computed // BLOCK == first:
            return
        sequence.extend_keys()
        for index in range(first, min(sequence.computed // BLOCK, len(sequence.keys))):
            self.pool.publish(sequence.blocks[index], sequence.keys[index])

    def free(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.computed = array("i"), 0

    def next_key(self, sequence: Sequence, start: int) -> list[str]:
        """The key of the block that holds token `start`, if that block is known in full."""
        return sequence.keys[start // BLOCK : start // BLOCK + 1]

    def _prefix(self, sequence: Sequence) -> list[int]:
        # The last token is always computed, as its logits are needed.
        return self.pool.find(sequence.keys[: (len(sequence.tokens) - 1) // BLOCK])
