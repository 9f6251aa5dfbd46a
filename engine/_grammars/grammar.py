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
from engine._grammars.forced_text import Continuation, ForcedText, compute_mask
from engine._grammars.token_mask import Mask, allow_tokens, mask_size

# These are seconds of processor time. A usual mask takes less than a millisecond.
_MAX_MASK_SECONDS = 0.25
_BUDGET_SECONDS = 1.0
_REFILL_SECONDS = 0.02  # Each token position adds this, shared among the choices.
_MIN_REFILL_SECONDS = 0.005  # Each mask adds at least this.
# This bounds a grammar's characters times the choices, as each choice has a copy of it.
_MAX_COPIED_CHARACTERS = 1 << 26


class GrammarBudget:
    """Limits what all of one request's choices spend on their grammar.

    The time is a token bucket. Each mask refills it a little, so that a long reply with usual masks
    never empties it.
    """

    def __init__(self, param: str, source_length: int) -> None:
        self.param = param
        self.exhausted = False
        self._remaining_seconds = _BUDGET_SECONDS
        self._source_length = source_length
        self._num_copies = 0
        self._lock = threading.Lock()

    def refill(self) -> None:
        """Add the time that one choice earns with one mask."""
        seconds = max(_MIN_REFILL_SECONDS, _REFILL_SECONDS / max(1, self._num_copies))
        with self._lock:
            self._remaining_seconds = min(self._remaining_seconds + seconds, _BUDGET_SECONDS)

    def charge(self, seconds: float) -> None:
        """Spend the time. An empty bucket, or a single slow mask, exhausts the budget for good."""
        with self._lock:
            self._remaining_seconds -= seconds
            if self._remaining_seconds < 0 or seconds > _MAX_MASK_SECONDS:
                self.exhausted = True

    def charge_copy(self) -> None:
        """Count another copy of the grammar, or raise if the copies would be too large."""
        self._num_copies += 1
        if self._num_copies * self._source_length > _MAX_COPIED_CHARACTERS:
            message = f"its characters times the choices may be at most {_MAX_COPIED_CHARACTERS:,}"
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
        self.mask_seconds = 0.0  # The last mask took this much processor time.
        self.masked_at = 0.0  # The last mask was finished at this monotonic time.
        self._forcing = forcing
        self._vocab_size = vocab_size
        self._previous_token: int | None = None
        self._forced_tokens = deque[int]()
        self._mask: Mask | None = None  # This is for the position after the forced tokens.
        self._likely_tokens: list[int] = []
        self._error: Exception | None = None

    def copy(self) -> "Grammar":
        """Return the grammar of a further choice, which shares the budget and the first mask."""
        self.budget.charge_copy()
        other = Grammar(
            self.matcher.deep_copy(),
            forcing=self._forcing,
            vocab_size=self._vocab_size,
            budget=self.budget,
            ignored=self.ignored,
        )
        other.mask_seconds = self.mask_seconds
        other.continue_with(
            Continuation(list(self._forced_tokens), self._mask, self._likely_tokens)
        )
        return other

    @property
    def has_mask(self) -> bool:
        """Return whether `allowed` would return or raise at once."""
        if self.budget.exhausted:
            return True
        if self.busy:
            return False
        return bool(self._forced_tokens) or self._mask is not None or self._error is not None

    def compute_mask(self) -> None:
        """Compute the next mask. An error is kept, and `allowed` raises it later."""
        if self.budget.exhausted:
            return
        start = time.thread_time()
        try:
            if self._forcing:
                deadline = start + _MAX_MASK_SECONDS
                continuation = self._forcing.look_ahead(
                    self.matcher, self._previous_token, deadline
                )
                self.continue_with(continuation)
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
        """Return the mask of the tokens that may come next. The caller must not change it."""
        if not self.has_mask:
            self.compute_mask()
        self._check_usable()
        size = mask_size(self._vocab_size)
        if self._forced_tokens:
            mask = np.zeros(size, np.uint8)
            allow_tokens(mask, [self._forced_tokens[0]])
            return mask
        assert self._mask is not None
        return self._mask[:size]

    def forced(self) -> tuple[Sequence[int], Sequence[int]]:
        """Return the tokens that must come next, and those that are likely to follow them."""
        return self._forced_tokens, self._likely_tokens

    def accept(self, token: int) -> None:
        """Move past the token. This takes at most as long as the mask that allowed it."""
        self._check_usable()
        start = time.thread_time()
        self.matcher.consume_token(token)
        self.budget.charge(time.thread_time() - start)
        self._check_matcher()
        self._previous_token = token
        if self._forced_tokens and self._forced_tokens[0] == token:
            self._forced_tokens.popleft()
        else:
            self.continue_with(Continuation(forced=[], mask=None, likely=[]))

    @property
    def complete(self) -> bool:
        """Return whether the grammar has ended, so that no more text may come."""
        return self.matcher.is_stopped()

    def continue_with(self, continuation: Continuation) -> None:
        """Record what may follow the tokens that have been accepted so far."""
        self._forced_tokens = deque(continuation.forced)
        self._mask = continuation.mask
        self._likely_tokens = continuation.likely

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
