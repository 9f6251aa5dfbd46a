"""Computes grammars' masks on worker threads, so that a slow grammar delays only its own reply.

The scheduler thread waits for a step's masks, but not for long. A sequence whose mask is late sits
that step out, and runs again once it has its mask.
"""

import os
import time
from collections import deque
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

from engine._sampling.grammar import Grammar
from engine._scheduler.sequence import Sequence

_MOST_WAIT = 0.1  # seconds in one step
# The scheduler thread advances each grammar past its token, which can take as long as the mask did.
# So the masks that one step uses may have taken this many seconds in all.
_MOST_USED = 0.25
_YIELD = 100  # A mask that took one millisecond lets others go first for this many.


class MaskScheduler:
    """Owned by the scheduler thread."""

    def __init__(self) -> None:
        self._parallel = min(8, os.cpu_count() or 1)
        # One request's late masks can occupy only `_parallel` threads, which leaves as many free.
        self._executor = ThreadPoolExecutor(2 * self._parallel, "foveal-masks")
        self._late: list[Grammar] = []
        self.begin_step()

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)

    @property
    def has_late_masks(self) -> bool:
        return any(grammar.busy for grammar in self._late)

    def begin_step(self) -> None:
        self._wait_left = _MOST_WAIT
        self._use_left = _MOST_USED

    def prepare(self, sequences: Iterable[Sequence]) -> set[Sequence]:
        """Compute the mask for each sequence's next token. Return those that must do without one.

        The grammar of each sequence must have accepted all of its tokens.
        """
        grammars = {each: each.grammar for each in sequences if each.grammar and not each.finished}
        if not grammars:
            return set()
        in_turn = sorted(grammars, key=lambda sequence: _turn(grammars[sequence]))
        self._compute([grammars[each] for each in in_turn if not grammars[each].has_mask])
        delayed = set()
        for sequence in in_turn:
            grammar = grammars[sequence]
            if grammar.has_mask and self._use_left > 0:
                self._use_left -= grammar.mask_seconds
            else:
                delayed.add(sequence)
        return delayed

    def _compute(self, grammars: list[Grammar]) -> None:
        self._late = [grammar for grammar in self._late if grammar.busy]
        late_requests = {grammar.budget for grammar in self._late}
        grammars = [grammar for grammar in grammars if grammar.budget not in late_requests]
        if not grammars or self._wait_left <= 0:
            return
        for grammar in grammars:
            grammar.busy = True
        queue = deque(grammars)
        start = time.monotonic()
        workers = min(self._parallel, len(grammars))
        wait([self._executor.submit(_work, queue) for _ in range(workers)], self._wait_left)
        self._wait_left -= time.monotonic() - start
        # A pop is atomic, so each grammar goes either to a worker or back to this thread.
        with suppress(IndexError):
            while True:
                queue.pop().busy = False
        self._late += [grammar for grammar in grammars if grammar.busy]


def _turn(grammar: Grammar) -> float:
    """Order quick grammars before slow ones, though not before one that has waited for long."""
    return grammar.masked_at + _YIELD * grammar.mask_seconds


def _work(queue: deque[Grammar]) -> None:
    while True:
        try:
            grammar = queue.popleft()
        except IndexError:
            return
        try:
            grammar.compute_mask()
        finally:
            grammar.busy = False
