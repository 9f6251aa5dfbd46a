"""Tracks one reply's state in its grammar, and the time that its request spends on grammars.

The scheduler thread owns a `Grammar`. It lends it to a mask worker for `compute_mask`, and leaves
the matcher alone while `busy` is set.
"""

import threading
import time
from collections import deque
from collections.abc import Sequence

import numpy as np
from llguidance import LLMatcher

from engine._api.errors import InvalidRequestError
from engine._grammars.forced_text import Continuation, ForcedText, Mask, compute_mask

# These are seconds of processor time. A usual mask takes less than a millisecond.
_LONGEST_MASK = 0.25
_BUDGET = 1.0
_REFILL = 0.02  # for each token position, shared among the choices
_LEAST_REFILL = 0.005  # for each mask
_MOST_COPIED = 1 << 26  # characters of a grammar, times the choices that each have a copy of it


class GrammarBudget:
    """Limits what all of one request's choices spend on their grammar.

    The time is a token bucket. Each mask refills it a little, so that a long reply with usual masks
    never empties it.
    """

    def __init__(self, param: str, source_length: int) -> None:
        self.param = param
        self.exhausted = False
        self._seconds = _BUDGET
        self._source_length = source_length
        self._copies = 0
        self._lock = threading.Lock()

    def refill(self) -> None:
        seconds = max(_LEAST_REFILL, _REFILL / max(1, self._copies))
        with self._lock:
            self._seconds = min(self._seconds + seconds, _BUDGET)

    def charge(self, seconds: float) -> None:
        with self._lock:
            self._seconds -= seconds
            if self._seconds < 0 or seconds > _LONGEST_MASK:
                self.exhausted = True

    def charge_copy(self) -> None:
        self._copies += 1
        if self._copies * self._source_length > _MOST_COPIED:
            message = f"its characters times the choices may be at most {_MOST_COPIED:,}"
            raise InvalidRequestError(message, self.param)


class Grammar:
    """Says which tokens may come next in one reply.

    `ignored` names the keywords of its schemas that are not enforced. Without `forcing`, the model
    also chooses how forced text is split into tokens.
    """

    def __init__(
        self,
        matcher: LLMatcher,
        forcing: ForcedText | None,
        vocab_size: int,
        budget: GrammarBudget,
        ignored: Sequence[str],
    ) -> None:
        self.matcher = matcher
        self.budget = budget
        self.ignored = ignored
        self.busy = False
        self.mask_seconds = 0.0  # that its last mask took
        self.masked_at = 0.0
        self._forcing = forcing
        self._vocab_size = vocab_size
        self._previous: int | None = None
        self._forced = deque[int]()
        self._mask: Mask | None = None  # for the position after the forced tokens
        self._likely: list[int] = []
        self._error: Exception | None = None

    def copy(self) -> "Grammar":
        """Return the grammar of a further choice, which shares the budget and the first mask."""
        self.budget.charge_copy()
        matcher = self.matcher.deep_copy()
        other = Grammar(matcher, self._forcing, self._vocab_size, self.budget, self.ignored)
        other.mask_seconds = self.mask_seconds
        other.continue_with(Continuation(list(self._forced), self._mask, self._likely))
        return other

    @property
    def has_mask(self) -> bool:
        """Whether `allowed` would return or raise at once."""
        if self.budget.exhausted:
            return True
        if self.busy:
            return False
        return bool(self._forced or self._error) or self._mask is not None

    def compute_mask(self) -> None:
        """Do the work for `allowed`, which raises any error that this meets."""
        if self.budget.exhausted:
            return
        start = time.thread_time()
        try:
            if self._forcing:
                deadline = start + _LONGEST_MASK
                self.continue_with(self._forcing.look_ahead(self.matcher, self._previous, deadline))
            else:
                self._mask = compute_mask(self.matcher)
            self._check_matcher()
        except Exception as error:
            self._error = error
        self.mask_seconds = time.thread_time() - start
        self.masked_at = time.monotonic()
        self.budget.refill()
        self.budget.charge(self.mask_seconds)

    def allowed(self) -> Mask:
        """Return one bit for each token, the lowest first, which is set if it may come next."""
        if not self.has_mask:
            self.compute_mask()
        self._check_usable()
        size = -(-self._vocab_size // 8)
        if self._forced:
            mask = np.zeros(size, np.uint8)
            mask[self._forced[0] // 8] = 1 << self._forced[0] % 8
            return mask
        assert self._mask is not None
        return self._mask[:size]

    def forced(self) -> tuple[Sequence[int], Sequence[int]]:
        """Return the tokens that must come next, and those that are likely to follow them."""
        return self._forced, self._likely

    def accept(self, token: int) -> None:
        """Move past the token. This takes at most as long as the mask that allowed it."""
        self._check_usable()
        start = time.thread_time()
        self.matcher.consume_token(token)
        self.budget.charge(time.thread_time() - start)
        self._check_matcher()
        self._previous = token
        if self._forced and self._forced[0] == token:
            self._forced.popleft()
        else:
            self.continue_with(Continuation([], None, []))

    @property
    def complete(self) -> bool:
        return self.matcher.is_stopped()

    def continue_with(self, continuation: Continuation) -> None:
        """Take this as what may follow the tokens that it has accepted."""
        self._forced = deque(continuation.forced)
        self._mask = continuation.mask
        self._likely = continuation.likely

    def _check_usable(self) -> None:
        if self._error is not None:
            raise self._error
        if self.budget.exhausted:
            raise InvalidRequestError(
                "it is too slow to follow; is it ambiguous?", self.budget.param
            )

    def _check_matcher(self) -> None:
        if self.matcher.is_error():
            cause = self.matcher.get_error().split("\n")[0][:300]
            raise InvalidRequestError(f"it cannot be followed: {cause}", self.budget.param)
