"""Computes grammars' masks on worker threads, so that a slow grammar delays only its own request.

The scheduler thread waits for a step's masks, but not for long. A sequence whose mask is late sits
that step out, and runs again once it has its mask.

The choices of one request share a lexer, which llguidance locks, in some calls with the GIL held.
So one worker computes all of a request's masks, and while it is late, all of its choices sit out.
"""

import os
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from engine._grammars.grammar import Grammar, GrammarBudget
from engine._scheduler.sequence import Sequence

T = TypeVar("T")

_MOST_WAIT = 0.1  # seconds in one step
# The scheduler thread advances each grammar past its token, which can take as long as the mask did.
# So the masks that one step uses may have taken this many seconds in all.
_MOST_USED = 0.25
_YIELD = 100  # A mask that took one millisecond lets others go first for this many.


class MaskScheduler:
    """Owned by the scheduler thread."""

    def __init__(self) -> None:
        self._parallel = min(8, os.cpu_count() or 1)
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

    def blocked(self, sequences: Iterable[Sequence]) -> set[Sequence]:
        """Return those whose request has a mask that is still being computed."""
        self._late = [grammar for grammar in self._late if grammar.busy]
        if not self._late:
            return set()
        requests = {grammar.budget for grammar in self._late}
        return {each for each in sequences if each.grammar and each.grammar.budget in requests}

    def prepare(self, sequences: Iterable[Sequence]) -> set[Sequence]:
        """Compute the mask for each sequence's next token. Return those that must do without one.

        No sampled token may be waiting to be read, as its grammar has yet to accept it.
        """
        grammars = {each: each.grammar for each in sequences if each.grammar and not each.finished}
        if not grammars:
            return set()
        in_turn = sorted(grammars, key=lambda sequence: _turn(grammars[sequence]))
        blocked = self.blocked(in_turn)
        self._compute([grammars[each] for each in in_turn if each not in blocked])
        delayed = self.blocked(in_turn)
        for sequence in in_turn:
            if sequence in delayed:
                continue
            if grammars[sequence].has_mask and self._use_left > 0:
                self._use_left -= grammars[sequence].mask_seconds
            else:
                delayed.add(sequence)
        return delayed

    def _compute(self, grammars: list[Grammar]) -> None:
        grammars = [grammar for grammar in grammars if not grammar.has_mask]
        if not grammars or self._wait_left <= 0:
            return
        by_request = defaultdict[GrammarBudget, deque[Grammar]](deque)
        for grammar in grammars:
            grammar.busy = True
            by_request[grammar.budget].append(grammar)
        requests = deque(by_request.values())
        start = time.monotonic()
        workers = min(self._parallel, len(requests))
        wait([self._executor.submit(_work, requests) for _ in range(workers)], self._wait_left)
        self._wait_left -= time.monotonic() - start
        for queue in by_request.values():
            for unstarted in _take_all(queue):
                unstarted.busy = False
        self._late += [grammar for grammar in grammars if grammar.busy]


def _turn(grammar: Grammar) -> float:
    """Order quick grammars before slow ones, though not before one that has waited for long."""
    return grammar.masked_at + _YIELD * grammar.mask_seconds


def _take_all(queue: deque[T]) -> Iterator[T]:
    """Empty a queue that other threads take from too. Each item goes to one, as a pop is atomic."""
    while True:
        try:
            yield queue.popleft()
        except IndexError:
            return


def _work(requests: deque[deque[Grammar]]) -> None:
    for queue in _take_all(requests):
        for grammar in _take_all(queue):
            try:
                grammar.compute_mask()
            finally:
                grammar.busy = False
