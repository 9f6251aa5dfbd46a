"""Tells a call that ends an unclosed thought from a mention of its tag, or a draft of it."""

import time

from llguidance import LLMatcher

from engine._grammars.grammar import Grammar


class CallInThought:
    """Holds back a thought's tokens from a call's opening on, for as long as they may be calls.

    The thought is never constrained. A copy of the reply's grammar, which has not yet seen a token,
    only watches. Without a grammar, any tokens may be calls. `prose` spells some words, which a
    grammar takes after other text, but not after a call.
    """

    def __init__(self, opening: int, grammar: Grammar | None, prose: list[int]) -> None:
        self.opening = opening
        self.held: list[tuple[int, bool]] = []  # each token, and whether it has text
        self.complete = False  # whether the held tokens are whole calls
        self._grammar = grammar
        self._prose = prose
        self._matcher: LLMatcher | None = None

    def hold(self, token: int, has_text: bool) -> bool:
        """Hold the token if it starts or continues what may be calls, and return whether it did."""
        if not self.held and token != self.opening:
            return False
        if self._grammar is None:
            self.complete = bool(self.held)
        else:
            start = time.thread_time()
            fits = self._advance(self._grammar, token)
            self._grammar.budget.refill()
            self._grammar.budget.charge(time.thread_time() - start)
            if not fits:
                return False
        self.held.append((token, has_text))
        return True

    def release(self) -> list[tuple[int, bool]]:
        """Return the held tokens, and wait for another opening."""
        held = self.held
        self.held = []
        self.complete = False
        if held and self._matcher is not None and not self._matcher.reset():
            self._matcher = None
        return held

    def _advance(self, grammar: Grammar, token: int) -> bool:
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
        return not (self.complete and matcher.validate_tokens(self._prose))
