"""A model of torch's caching allocator, whose segments are mappings of host memory.

Each stream and each graph pool has its own free blocks. A block is split to serve a smaller
request, and a segment goes back to the driver only when all of it is free. So the model reserves
and fragments memory as the real allocator does, and a freed block's address is really used again.

Any thread may drop a block. Blocks are allocated and merged by the thread that runs an operator.
"""

import mmap
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import torch

_MIB = 1 << 20
_ALIGNMENT = 512
_SMALL_BLOCK = 1 * _MIB
_SMALL_SEGMENT = 2 * _MIB
_MEDIUM_BLOCK = 10 * _MIB
_MEDIUM_SEGMENT = 20 * _MIB
_CONTEXT_BYTES = 600 * _MIB  # The CUDA context and its libraries take this much.
_MAP_NORESERVE = 0x4000  # This lets Linux map an 80 GB card on a small machine.


@dataclass(eq=False, slots=True)
class Block:
    """A range of a segment, linked to its neighbours in that segment."""

    segment: mmap.mmap
    offset: int
    size: int
    # This is its stream or graph pool, and whether that pool is for small blocks.
    pool: tuple[Hashable, bool]
    in_use: bool = False
    previous: "Block | None" = None
    next: "Block | None" = None

    def frozen(self) -> "Block":
        """Return a copy that keeps these addresses when this block is merged or split."""
        return Block(self.segment, self.offset, self.size, self.pool)

    def zero(self) -> None:
        """Fill the block with zeros. Whole pages go back to the system, which costs no memory."""
        end = self.offset + self.size
        first_page = _round_up(self.offset, mmap.PAGESIZE)
        last_page = end - end % mmap.PAGESIZE
        if first_page >= last_page:
            self.segment[self.offset : end] = bytes(self.size)
            return
        self.segment[self.offset : first_page] = bytes(first_page - self.offset)
        self.segment.madvise(mmap.MADV_DONTNEED, first_page, last_page - first_page)
        self.segment[last_page:end] = bytes(end - last_page)


def _round_up(size: int, unit: int) -> int:
    return size + -size % unit


def _segment_size(size: int) -> int:
    if size <= _SMALL_BLOCK:
        return _SMALL_SEGMENT
    if size < _MEDIUM_BLOCK:
        return _MEDIUM_SEGMENT
    return _round_up(size, 2 * _MIB)


def _size(block: Block) -> int:
    return block.size


class Allocator:
    """Hands out blocks of a device's memory, and keeps the freed ones for reuse.

    `may_release` says whether the free segments of a stream or a graph pool can be returned.
    """

    def __init__(self, total_bytes: int, may_release: Callable[[Hashable], bool]) -> None:
        self.total_bytes = total_bytes
        self.reserved_bytes = 0
        self.peak_reserved_bytes = 0
        self._allocated_bytes = 0
        self._may_release = may_release
        self._free_blocks: defaultdict[tuple[Hashable, bool], list[Block]] = defaultdict(list)
        self._dropped: list[Block] = []

    @property
    def free_bytes(self) -> int:
        """Return the memory that the driver could still give."""
        return self.total_bytes - _CONTEXT_BYTES - self.reserved_bytes

    @property
    def peak_used_bytes(self) -> int:
        """Return the most memory that the driver has had in use, with the context's."""
        return _CONTEXT_BYTES + self.peak_reserved_bytes

    def allocated_bytes(self) -> int:
        """Return the memory of the blocks that are in use."""
        self._free_dropped()
        return self._allocated_bytes

    def allocate(self, size: int, owner: Hashable) -> Block:
        """Return the best-fitting free block of a stream or graph pool, or one of a new segment."""
        self._free_dropped()
        size = _round_up(max(size, 1), _ALIGNMENT)
        is_small = size <= _SMALL_BLOCK
        free_blocks = self._free_blocks[owner, is_small]
        best_fit = bisect_left(free_blocks, size, key=_size)
        if best_fit < len(free_blocks):
            block = free_blocks.pop(best_fit)
        else:
            block = self._new_segment(_segment_size(size), (owner, is_small))
        max_unsplit_bytes = 0 if is_small else _SMALL_BLOCK
        if block.size - size > max_unsplit_bytes:
            self._split(block, size)
        block.in_use = True
        self._allocated_bytes += block.size
        return block

    def drop(self, block: Block) -> None:
        """Free the block later, as the garbage collector may call this at any point."""
        self._dropped.append(block)

    def empty_cache(self) -> None:
        """Return each wholly free segment to the driver, if its owner allows that."""
        self._free_dropped()
        for (owner, _), free_blocks in self._free_blocks.items():
            if self._may_release(owner):
                segments = [block for block in free_blocks if not (block.previous or block.next)]
                self.reserved_bytes -= sum(block.size for block in segments)
                free_blocks[:] = [block for block in free_blocks if block not in segments]

    def _new_segment(self, size: int, pool: tuple[Hashable, bool]) -> Block:
        if size > self.free_bytes:
            self.empty_cache()
        if size > self.free_bytes:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size >> 20} MiB.")
        self.reserved_bytes += size
        self.peak_reserved_bytes = max(self.peak_reserved_bytes, self.reserved_bytes)
        segment = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return Block(segment, 0, size, pool)

    def _split(self, block: Block, size: int) -> None:
        rest = Block(block.segment, block.offset + size, block.size - size, block.pool)
        rest.previous = block
        rest.next = block.next
        if block.next:
            block.next.previous = rest
        block.next = rest
        block.size = size
        insort(self._free_blocks[block.pool], rest, key=_size)

    def _free_dropped(self) -> None:
        """Free the dropped blocks, and merge each with its free neighbours."""
        while self._dropped:
            block = self._dropped.pop()
            block.in_use = False
            self._allocated_bytes -= block.size
            free_blocks = self._free_blocks[block.pool]
            if block.next and not block.next.in_use:
                free_blocks.remove(block.next)
                _absorb_next(block)
            if block.previous and not block.previous.in_use:
                block = block.previous
                free_blocks.remove(block)
                _absorb_next(block)
            insort(free_blocks, block, key=_size)


def _absorb_next(block: Block) -> None:
    assert block.next is not None
    block.size += block.next.size
    block.next = block.next.next
    if block.next:
        block.next.previous = block
