"""What the coordinator asks of each kind of cache. It all runs on the scheduler thread."""

from abc import ABC, abstractmethod

from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.sequence import Sequence


class CacheManager(ABC):
    """Manages the blocks of the layers of one kind, such as those with a sliding window.

    It keeps its own table in each `Sequence.blocks`. All managers share one pool. "A block of
    tokens" below means 16 tokens of the sequence, however many blocks the manager needs for them.
    """

    def __init__(self, pool: BlockPool) -> None:
        self._pool = pool

    @abstractmethod
    def longest_hit(self, block_hashes: list[str], max_blocks: int) -> int:
        """Return the most blocks of tokens, up to `max_blocks`, after which it could resume."""

    @abstractmethod
    def attach_prefix(self, sequence: Sequence, num_blocks: int) -> list[int]:
        """Put what is cached for that many blocks of tokens in the sequence's empty table.

        Return those groups. The coordinator acquires them, if all the rest fits too.
        """

    def touch(self, block_hashes: list[str], num_blocks: int) -> None:  # noqa: B027
        """Put off the eviction of what a sequence would need to resume after so many blocks."""

    def release_unneeded(self, sequence: Sequence) -> None:  # noqa: B027
        """Release the blocks that the sequence's later steps will not read."""

    @abstractmethod
    def num_blocks_needed(self, sequence: Sequence, num_draft_tokens: int) -> int:
        """Return how many new blocks `allocate` must have."""

    @abstractmethod
    def allocate(self, sequence: Sequence, num_draft_tokens: int) -> None:
        """Allocate the blocks for the sequence's next step, which are known to fit."""

    @abstractmethod
    def step_limit(self, sequence: Sequence) -> int:
        """Return the position at which the sequence's next step must end, at the latest."""

    def cache_blocks(self, sequence: Sequence, filled_blocks: range) -> None:  # noqa: B027
        """Let others find these blocks of tokens, which a step has just filled."""

    @abstractmethod
    def groups(self, sequence: Sequence) -> list[int]:
        """Return the groups to which the sequence has a reference, the earliest first."""
