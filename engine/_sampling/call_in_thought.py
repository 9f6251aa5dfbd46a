"""Tells a tool call that ends an unclosed thought from one that the thought only talks about.

Models sometimes call a tool without closing their thought. But a thought may also mention a call's
tag, or try out a whole call and then go on. This runs on the scheduler thread.
"""

import time
from typing import NamedTuple

from llguidance import LLMatcher

from engine._grammars.grammar import Grammar


class HeldToken(NamedTuple):
    """Is a token that may belong either to the thought or to a tool call."""

    token: int
    has_text: bool


class CallInThought:
    """Holds back a thought's tokens from a call's opening on, for as long as they may be calls.

    The thought is never constrained. A copy of the reply's grammar, which has not yet seen a token,
    only watches. Without a grammar, any tokens may be calls. `prose_tokens` spell some words, which
    a grammar takes after other text, but not directly after a call.
    """

    def __init__(
        self, opening_token: int, grammar: Grammar | None, prose_tokens: list[int]
    ) -> None:
        self.held: list[HeldToken] = []
        self.complete = False  # This is set while the held tokens are whole calls.
        self._opening_token = opening_token
        self._grammar = grammar
        self._prose_tokens = prose_tokens
        self._matcher: LLMatcher | None = None

    def hold(self, token: int, has_text: bool) -> bool:
        """Hold the token if it starts or continues what may be calls, and return whether it did."""
        if not self.held and token != self._opening_token:
            return False
        if self._grammar is None:
            self.complete = bool(self.held)
        else:
            start = time.thread_time()
            fits = self._advance_matcher(self._grammar, token)
            self._grammar.budget.refill()
            self._grammar.budget.charge(time.thread_time() - start)
            if not fits:
                return False
        self.held.append(HeldToken(token, has_text))
        return True

    def release(self) -> list[HeldToken]:
        """Return the held tokens, and wait for another opening."""
        released = self.held
        self.held = []
        self.complete = False
        if released and self._matcher is not None:
            was_reset = self._matcher.reset()
            if not was_reset:
                self._matcher = None
        return released

    def _advance_matcher(self, grammar: Grammar, token: int) -> bool:
        """Show the token to the copy of the grammar, and return whether it may be part of calls."""
        if grammar.budget.exhausted:
            return False
        if self._matcher is None:
            self._matcher = grammar.matcher.deep_copy()
        matcher = self._matcher
        if not matcher.try_consume_tokens([token]):
            return False
        if not self.held:
            return True
        self.complete = matcher.is_accepting()
        # If prose may follow, the grammar has read the tokens as ordinary text, and not as a call.
        is_prose = self.complete and matcher.validate_tokens(self._prose_tokens) > 0
        return not is_prose
