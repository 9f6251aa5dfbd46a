"""Computes grammars' token masks in worker threads, so that a slow one delays only its own request.

The scheduler thread waits for a step's masks, but not for long. A sequence whose mask is late is
left out of that step, and runs again once it has its mask.

The choices of one request share a lexer, which llguidance locks, in some calls with the GIL held.
So one worker computes all of a request's masks, and while it is late, all of its choices wait.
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

_MAX_WAIT_SECONDS = 0.1  # in one step
# The scheduler thread advances each grammar past its token, which can take as long as the mask did.
# So the masks that one step uses may have taken this many seconds in all.
_MAX_MASK_SECONDS = 0.25
_SLOW_MASK_PENALTY = 100  # A mask that took 1 ms lets other masks go first for 100 ms.


class MaskScheduler:
    """Hands masks to the workers, and tells the scheduler thread which sequences lack one."""

    def __init__(self) -> None:
        self._max_parallel = min(8, os.cpu_count() or 1)
        # Late masks keep their workers, so there are spare ones.
        self._workers = ThreadPoolExecutor(2 * self._max_parallel, "foveal-masks")
        self._late: list[Grammar] = []
        self.begin_step()

    def close(self) -> None:
        self._workers.shutdown(cancel_futures=True)

    @property
    def has_late_masks(self) -> bool:
        return any(grammar.busy for grammar in self._late)

    def begin_step(self) -> None:
        """Renew the time that one step may spend on masks."""
        self._wait_seconds_left = _MAX_WAIT_SECONDS
        self._mask_seconds_left = _MAX_MASK_SECONDS

    def blocked(self, sequences: Iterable[Sequence]) -> set[Sequence]:
        """Return the sequences whose request has a mask that is still being computed."""
        self._late = [grammar for grammar in self._late if grammar.busy]
        if not self._late:
            return set()
        # The choices of a request share one budget, which therefore identifies the request.
        late_requests = {grammar.budget for grammar in self._late}
        return {
            sequence
            for sequence in sequences
            if sequence.grammar and sequence.grammar.budget in late_requests
        }

    def prepare(self, sequences: Iterable[Sequence]) -> set[Sequence]:
        """Compute the mask for each sequence's next token. Return those that must do without one.

        None of them may have a pending token, as its grammar has yet to accept that.
        """
        grammars = {
            sequence: sequence.grammar
            for sequence in sequences
            if sequence.grammar and not sequence.finished
        }
        if not grammars:
            return set()
        ordered = sorted(grammars, key=lambda sequence: _mask_order(grammars[sequence]))
        blocked = self.blocked(ordered)
        self._compute([grammars[sequence] for sequence in ordered if sequence not in blocked])

        without_mask = self.blocked(ordered)
        for sequence in ordered:
            if sequence in without_mask:
                continue
            grammar = grammars[sequence]
            if grammar.has_mask and self._mask_seconds_left > 0:
                self._mask_seconds_left -= grammar.mask_seconds
            else:
                without_mask.add(sequence)
        return without_mask

    def _compute(self, grammars: list[Grammar]) -> None:
        """Have the workers compute the missing masks, and wait for as long as this step may."""
        grammars = [grammar for grammar in grammars if not grammar.has_mask]
        if not grammars or self._wait_seconds_left <= 0:
            return
        by_request = defaultdict[GrammarBudget, deque[Grammar]](deque)
        for grammar in grammars:
            grammar.busy = True
            by_request[grammar.budget].append(grammar)
        requests = deque(by_request.values())

        start = time.monotonic()
        num_workers = min(self._max_parallel, len(requests))
        futures = [self._workers.submit(_compute_masks, requests) for _ in range(num_workers)]
        wait(futures, self._wait_seconds_left)
        self._wait_seconds_left -= time.monotonic() - start

        # Take back the masks that no worker has started. Those that are still busy are late.
        for queue in by_request.values():
            for unstarted in _take_all(queue):
                unstarted.busy = False
        self._late += [grammar for grammar in grammars if grammar.busy]


def _mask_order(grammar: Grammar) -> float:
    """Order quick grammars before slow ones, though not before one that has waited for long."""
    return grammar.masked_at + _SLOW_MASK_PENALTY * grammar.mask_seconds


def _take_all(queue: deque[T]) -> Iterator[T]:
    """Empty a queue that other threads take from too. Each item goes to one, as a pop is atomic."""
    while True:
        try:
            yield queue.popleft()
        except IndexError:
            return


def _compute_masks(requests: deque[deque[Grammar]]) -> None:
    """Compute the masks of one request after another. This runs in a worker."""
    for queue in _take_all(requests):
        for grammar in _take_all(queue):
            try:
                grammar.compute_mask()
            finally:
                grammar.busy = False
