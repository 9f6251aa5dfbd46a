"""Which blocks a sequence needs, and how much of it the cache holds already.

Keys that are kept for every token can be resumed at any block. A window can be resumed where its
last blocks are still there, and a state only where it was saved. Saving copies nothing: the next
step reads the saved blocks and writes new ones.
"""

from array import array
from collections.abc import Iterable

from engine._ops.paging import BLOCK_SIZE, KVCacheLayout, blocks_for
from engine._scheduler.block_pool import BlockPool
from engine._scheduler.sequence import Held, Sequence

# Beside the key of a block of tokens, those of its window and of the state at its end.
_WINDOW, _STATE = "window", "state"


class KVCache:
    """A step computes no more than `step_tokens` of a sequence, or the rest of a picture."""

    def __init__(self, blocks: int, layout: KVCacheLayout, step_tokens: int) -> None:
        self.pool, self._step_tokens = BlockPool(blocks), step_tokens
        self._window, self._window_size = layout.window, layout.window_blocks
        self.state_size = layout.state_blocks
        self._resumes_anywhere = not (self._window or self.state_size)

    def cached_tokens(self, sequence: Sequence) -> int:
        """The longest prefix from which every layer can resume."""
        return self._resumable(sequence.keys, len(self._matched(sequence))) * BLOCK_SIZE

    def allocate(self, sequence: Sequence) -> bool:
        """Take that prefix and room to go on; or, if there is too little, nothing."""
        pool, keys, matched = self.pool, sequence.keys, self._matched(sequence)
        count = self._resumable(keys, len(matched))
        start, prefix, first = (
            count * BLOCK_SIZE,
            matched[:count],
            self._window_start(count * BLOCK_SIZE),
        )
        window = pool.find(_WINDOW + key for key in keys[first:count]) if self._window else []
        state = pool.find([_STATE + keys[count - 1]]) if self.state_size and count else []
        fresh = blocks_for(len(sequence.tokens)) - count
        windowed = (blocks_for(self._reach(sequence, start)) - count) * self._window_size
        if not pool.has_room(fresh + windowed + self.state_size, shared := prefix + window + state):
            return False
        pool.hold(shared)
        held = Held(
            array("i", prefix) + pool.take(fresh), self._blocks_of(window), first * BLOCK_SIZE
        )
        if self.state_size:
            held.state = pool.take(1, self.state_size)
            held.source = self._blocks_of(state) or held.state
        sequence.held, sequence.computed = held, start
        sequence.forks |= {
            len(matched) * BLOCK_SIZE
        }  # keys went further than the others, if they did
        return self.grow(sequence)

    def grow(self, sequence: Sequence, extra: int = 0) -> bool:
        """Make room for its next step, which `held.room` bounds. False if there is too little."""
        pool, held, computed = self.pool, sequence.held, sequence.computed
        reach = self._reach(sequence, computed) + extra
        if self._window:
            self._slide(sequence)
        fresh = max(0, blocks_for(len(sequence.tokens) + extra) - len(held.blocks))
        covered = held.window_start // BLOCK_SIZE + len(held.window) // (self._window_size or 1)
        windowed = max(0, blocks_for(reach) - covered) if self._window else 0
        if not pool.has_room(fresh + windowed * self._window_size):
            return False
        held.blocks += pool.take(fresh)
        if windowed:
            held.window += pool.take(windowed, self._window_size)
        held.room = blocks_for(reach) * BLOCK_SIZE
        if self.state_size and sequence.root_key is not None:
            self._save_state(sequence)
            held.room = min([held.room, *(fork for fork in sequence.forks if fork > computed)])
        return True

    def extend(self, sequence: Sequence, drafted: int) -> int:
        """Make room for so many tokens of a stream's draft, if it is spare. How many fit.

        A state cannot be taken back. So the step writes another, which counts only if all of the
        draft is accepted. It stops at a block's edge, where that state may be saved.
        """
        held, known = sequence.held, len(sequence.tokens)
        if not self.state_size:
            if held.room < known + drafted:
                self.grow(sequence, drafted)
        elif held.room > known and held.source is held.state:
            if not self.pool.has_room(self.state_size):
                return 0
            held.state = self.pool.take(1, self.state_size)
        return min(drafted, held.room - known)

    def advance(self, sequence: Sequence, count: int) -> None:
        """Record that a step computed `count` more tokens, and let others find them."""
        held, first = sequence.held, sequence.computed // BLOCK_SIZE
        sequence.computed += count
        if held.source is not held.state:
            self.pool.release(held.source[:1])
            held.source = held.state
        if sequence.computed // BLOCK_SIZE == first:
            return
        sequence.extend_keys()
        for index in range(first, min(sequence.computed // BLOCK_SIZE, len(sequence.keys))):
            self.pool.publish(held.blocks[index], sequence.keys[index])
            if self._window:
                entry = held.window[(index - held.window_start // BLOCK_SIZE) * self._window_size]
                self.pool.publish(entry, _WINDOW + sequence.keys[index])

    def free(self, sequence: Sequence) -> None:
        held = sequence.held
        if held.window:
            self._slide(sequence)  # or all of a prompt's last step would be kept as if at a fork
        self.pool.release(held.window[:: self._window_size or 1])
        self.pool.release(list({*held.state[:1], *held.source[:1]}))
        self.pool.release(held.blocks)
        sequence.held, sequence.computed = Held(), 0

    def coming_keys(self, sequence: Sequence) -> list[str]:
        """Of a running sequence: those that `follow` looks for."""
        first = sequence.computed // BLOCK_SIZE
        return sequence.keys[first : first + 1 if self._resumes_anywhere else None]

    def follow(self, sequence: Sequence, leaders: dict[str, Sequence]) -> bool:
        """Whether one of the `leaders` is about to compute more of this sequence than it can
        resume now. That one will then leave all that is needed where the two part."""
        matched, most = len(self._matched(sequence)), sequence.skippable // BLOCK_SIZE
        first = max(matched - 1, self._resumable(sequence.keys, matched))
        for index in range(first, min(matched + 1, most, len(sequence.keys))):
            if leader := leaders.get(sequence.keys[index]):
                if not self._resumes_anywhere:
                    end = min(most, len(sequence.keys), len(leader.keys))
                    while index < end and sequence.keys[index] == leader.keys[index]:
                        index += 1
                    leader.forks |= {index * BLOCK_SIZE}
                    if self.state_size:
                        leader.held.room = min(leader.held.room, index * BLOCK_SIZE)
                return True
        return False

    def _matched(self, sequence: Sequence) -> list[int]:
        return self.pool.find(sequence.keys[: sequence.skippable // BLOCK_SIZE])

    def _resumable(self, keys: list[str], count: int) -> int:
        """The most blocks, up to `count`, after which the window and the state are there too."""
        get = self.pool.get
        while count and not self._resumes_anywhere:
            window = reversed(range(self._window_start(count * BLOCK_SIZE), count))
            if self.state_size and get(_STATE + keys[count - 1]) is None:
                count -= 1
            elif (gap := next((n for n in window if get(_WINDOW + keys[n]) is None), -1)) >= 0:
                count = gap
            else:
                break
        return count

    def _window_start(self, position: int) -> int:
        """The first block that the token there reads. Without a window, that is none before it."""
        return max(0, position - max(0, self._window - 1)) // BLOCK_SIZE

    def _reach(self, sequence: Sequence, start: int) -> int:
        """How far a step from `start` may go. Only windows are not allocated to the end."""
        if not self._window:
            return len(sequence.tokens)
        end = min(len(sequence.tokens), start + self._step_tokens)
        return sequence.picture_around(end)[1]

    def _slide(self, sequence: Sequence) -> None:
        """Let go of what has left the window. The last window before a fork is worth keeping."""
        held, size = sequence.held, self._window_size
        while held.window_start < self._window_start(sequence.computed) * BLOCK_SIZE:
            start, held.window_start = held.window_start, held.window_start + BLOCK_SIZE
            valued = any(0 < fork - start < self._window + BLOCK_SIZE for fork in sequence.forks)
            self.pool.release(held.window[:1], valued)
            del held.window[:size]

    def _save_state(self, sequence: Sequence) -> None:
        """At a fork, and at the latest block edge of a reply, wherever that will end.

        Only ever before a step: a GPU may have run a step that `computed` does not count.
        """
        pool, held, computed = self.pool, sequence.held, sequence.computed
        is_fork = computed in sequence.forks
        if computed % BLOCK_SIZE or not computed or not (is_fork or sequence.uncomputed == 1):
            return
        key = _STATE + sequence.keys[computed // BLOCK_SIZE - 1]
        if held.source is not held.state or pool.get(key) is not None:
            return
        if not is_fork:
            pool.forget(held.reply_state)
            held.reply_state = key
        if pool.has_room(self.state_size):
            pool.publish(held.state[0], key)
            held.state = pool.take(1, self.state_size)

    def _blocks_of(self, entries: Iterable[int]) -> "array[int]":
        return array("i", [block for entry in entries for block in self.pool.blocks_of(entry)])
