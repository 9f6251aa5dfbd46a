r"""Follows the thought with which a reply may start, and says when it has to end.

A worker sets a `Thought` up, and the scheduler thread then adds each token to it. The thought lies
between an opening and a closing mark. A mark is either one token, or else it is found in the text,
where it may be split anywhere. For example, with marks that are not tokens, and no grammar:

    token      phase after it    thought's text
    "<th"      START                               This may be the start of the opening mark.
    "ink>"     INSIDE
    "Hm"       INSIDE            "Hm"
    "\n</"     INSIDE                              This may be the end, so it is held back.
    "think>"   GAP                                 The line break before the mark is dropped.
    "\n\n"     GAP
    "Red"      ANSWER                              `Thought.add` returns this token.

Had the second token been "ing", there would be no thought, and `add` would return both tokens as
the start of the answer. When a thought has used up its budget, the closing mark is forced.
"""

import codecs
from collections.abc import Sequence
from enum import Enum, auto
from typing import TYPE_CHECKING

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams
from engine._grammars.grammar import Grammar
from engine._models.tokenizer import Tokenizer
from engine._sampling.call_in_thought import CallInThought

if TYPE_CHECKING:  # That module imports `transformers`, which `import engine` must not.
    from engine._models.marks import ThoughtMarks

# This precedes the bytes of a mark that is one token. No text has this byte, so such a mark differs
# from the same characters in ordinary tokens.
_MARK_TOKEN_PREFIX = b"\xff"
_NUM_TAIL_TOKENS = 32  # So many of a prompt's last tokens are searched for a mark that is no token.


class Phase(Enum):
    """Says where a reply stands in relation to its thought."""

    START = auto()  # The reply may still open a thought.
    INSIDE = auto()
    GAP = auto()  # The thought is closed, and line breaks may come before the answer.
    ANSWER = auto()


class Thinking:
    """Holds a model's `ThoughtMarks` as bytes and as tokens. All of its replies share one."""

    def __init__(self, marks: "ThoughtMarks", tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._marks = marks
        # An id is None if the mark is not a single token.
        self.opening_id = tokenizer.added_token_id(marks.opening)
        self.closing_id = tokenizer.added_token_id(marks.closing)
        self.opening = _mark_bytes(marks.opening, self.opening_id)
        self.closing = _mark_bytes(marks.closing, self.closing_id)
        if self.closing_id is None:
            self.closing_ids = tokenizer.encode_inside(marks.closing)
        else:
            self.closing_ids = [self.closing_id]
        self.label = marks.label.encode()
        self.label_ids = tokenizer.encode_inside(marks.label)
        self.lead_ids = tokenizer.encode_inside(marks.lead)
        self.gap = marks.gap.encode()
        self.gap_ids: set[int] = set()  # These spell the gap, or a start of it.
        for length in range(1, len(marks.gap) + 1):
            self.gap_ids.update(tokenizer.encode_inside(marks.gap[:length]))
        self._prose_ids = tokenizer.encode_inside("and")  # A space may follow a call too.

    def bytes_of(self, token: int) -> bytes:
        """Return the token's bytes, in the form in which `opening` and `closing` are found."""
        data = self._tokenizer.token_bytes(token)
        if token in (self.opening_id, self.closing_id):
            return _MARK_TOKEN_PREFIX + data
        return data

    def follow(
        self,
        phase: Phase,
        params: SamplingParams,
        grammar: Grammar | None,
        call_opening: int | None,
    ) -> "Thought | None":
        """Return the thought of a reply that starts in that phase, or None if it is over.

        `call_opening` is the token that opens a tool call, if the prompt shows tools. A grammar
        usually waits for the answer. But a regex or a Lark grammar that spells the closing mark
        describes the thought too.
        """
        if phase is Phase.ANSWER:
            return None
        spells_closing = self._marks.closing in (params.regex or params.grammar or "")
        # In the grammar of tool calls, the mark can only be part of a schema.
        grammar_covers_thought = spells_closing and call_opening is None
        if grammar_covers_thought and params.thinking_token_budget is not None:
            message = "cannot be combined with a grammar that holds the thought"
            raise InvalidRequestError(message, "thinking_token_budget")

        call = None
        if call_opening is not None:
            may_start_with_call = grammar is None or grammar.matcher.validate_tokens([call_opening])
            if may_start_with_call:
                call = CallInThought(call_opening, grammar, self._prose_ids)
        return Thought(
            self,
            phase,
            budget=params.thinking_token_budget,
            grammar_waits=grammar is not None and not grammar_covers_thought,
            call=call,
        )

    def phase_after(self, prompt: Sequence[int]) -> Phase:
        """Return the phase in which the prompt's last turn ends.

        That turn starts at the last special token that is not a mark.
        """
        tail = b"".join(map(self.bytes_of, prompt[-_NUM_TAIL_TOKENS:])).rstrip()
        if tail.endswith((self.opening, self.opening + self.label.rstrip())):
            return Phase.INSIDE
        if tail.endswith(self.closing):
            return Phase.ANSWER
        for token in reversed(prompt):
            if token == self.opening_id:
                return Phase.INSIDE
            if token == self.closing_id:
                return Phase.ANSWER
            if token in self._tokenizer.special_ids:
                break
        return Phase.START


class Thought:
    """Separates one reply's thought from its answer.

    Its text and `num_tokens` leave out the marks. With `grammar_waits`, the reply has a grammar
    that applies only to the answer. `call` watches for tool calls in a thought that is not closed.
    """

    def __init__(
        self,
        thinking: Thinking,
        phase: Phase,
        budget: int | None,
        grammar_waits: bool,
        call: CallInThought | None = None,
    ) -> None:
        self.phase = phase
        # An opening of several tokens cannot be told from the start of what a grammar allows.
        if phase is Phase.START and grammar_waits and thinking.opening_id is None:
            self.phase = Phase.ANSWER
        self.grammar_waits = grammar_waits
        self.num_tokens = 0
        self.overrun = ""  # If a token runs past the closing mark, this is its part of the answer.
        self._thinking = thinking
        self._budget = budget
        self._call = call
        self._text = _ThoughtText()
        self._lead_ids = thinking.lead_ids  # Only the reply's first token can be one of these.
        self._pending_bytes = b""  # These may be the start of a mark or of the label.
        self._pending_tokens: list[int] = []  # These brought the pending bytes.
        self._awaited_label = b""
        self._forced_tokens: list[int] = []
        self._remaining_gap = thinking.gap
        self._force_closing_if_spent()

    @property
    def forced_token(self) -> int | None:
        """Return the token that has to come next, if the budget is forcing the thought to close."""
        if self._forced_tokens and self.phase is Phase.INSIDE:
            return self._forced_tokens[0]
        return None

    @property
    def optional_tokens(self) -> list[int]:
        """Return the tokens that may come next, whatever a grammar that waits would say."""
        thinking = self._thinking
        if self.phase is Phase.GAP:
            gap = self._remaining_gap
            return [token for token in thinking.gap_ids if gap.startswith(thinking.bytes_of(token))]
        if self.phase is Phase.START and thinking.opening_id is not None:
            return [thinking.opening_id, *self._lead_ids]
        return []

    @property
    def ends_in_calls(self) -> bool:
        """Return whether the thought's last tokens are whole tool calls, so the reply may end."""
        return self._call is not None and self._call.complete

    def add(self, token: int, has_text: bool, last: bool, is_stop_token: bool = False) -> list[int]:
        """Add the reply's next token, and return the tokens that turn out to be the answer's."""
        if self.phase is Phase.START:
            return self._add_at_start(token, last)
        if self.phase is Phase.GAP:
            return self._add_in_gap(token)
        call = self._call
        if call is None:
            self._add_inside(token, has_text, last)
        elif is_stop_token and call.complete:
            # Calls count only if the reply stops right after them.
            self._text.append(self._pending_bytes, final=True)
            self.phase = Phase.ANSWER
            call_tokens = [held.token for held in call.release()]
            return [*call_tokens, token]
        else:
            self._hold_or_add_inside(call, token, has_text, last)
        return []

    def take_text(self) -> str:
        """Return the text that is new since the last call."""
        return self._text.take()

    def _add_at_start(self, token: int, last: bool) -> list[int]:
        """Look for the opening mark. If it cannot come any more, return the tokens so far."""
        is_lead = token in self._lead_ids
        self._lead_ids = []
        if is_lead and not last:
            return []

        opening = self._thinking.opening
        data = self._thinking.bytes_of(token)
        self._pending_bytes += data
        self._pending_tokens.append(token)
        if self._pending_bytes.startswith(opening):
            after_opening = self._pending_bytes.removeprefix(opening)
            self._pending_bytes = b""
            self._pending_tokens = []
            self.phase = Phase.INSIDE
            self._awaited_label = self._thinking.label
            self._add_bytes(after_opening, last)
            return []
        may_become_opening = bool(data) and opening.startswith(self._pending_bytes)
        if may_become_opening and not last and not self.grammar_waits:
            return []
        self.phase = Phase.ANSWER
        return self._pending_tokens

    def _add_in_gap(self, token: int) -> list[int]:
        """Drop a token that is part of the gap. Return any other, which starts the answer."""
        data = self._thinking.bytes_of(token)
        if self.grammar_waits:
            is_gap = token in self.optional_tokens
        else:
            is_gap = bool(data) and not data.strip(b"\n")
        if is_gap:
            self._remaining_gap = self._remaining_gap[len(data) :]
            return []
        self.phase = Phase.ANSWER
        return [token]

    def _hold_or_add_inside(
        self, call: CallInThought, token: int, has_text: bool, last: bool
    ) -> None:
        """Hold the token if it may be part of a call. Otherwise all held tokens are thought too."""
        num_tokens_if_added = self.num_tokens + len(call.held) + 1
        spends_budget = self._budget is not None and num_tokens_if_added >= self._budget
        closes = self._completes_closing(call, token)
        may_hold = not (last or spends_budget or closes or self._forced_tokens)
        if may_hold and call.hold(token, has_text):
            return
        released = call.release()
        for held in released:
            self._add_inside(held.token, held.has_text, last=False)
        # The token that broke off one call may open another.
        if released and may_hold and call.hold(token, has_text):
            return
        self._add_inside(token, has_text, last)

    def _completes_closing(self, call: CallInThought, token: int) -> bool:
        """Return whether the token completes the closing mark, after the tokens that are held."""
        closing = self._thinking.closing
        recent_tokens = [held.token for held in call.held[-len(closing) :]]
        recent_tokens.append(token)
        return closing in b"".join(map(self._thinking.bytes_of, recent_tokens))

    def _add_inside(self, token: int, has_text: bool, last: bool) -> None:
        if token == self.forced_token:
            del self._forced_tokens[0]
        else:
            self._pending_tokens.append(token)
        data = self._thinking.bytes_of(token)
        if token != self._thinking.closing_id:
            data = data.removeprefix(_MARK_TOKEN_PREFIX) if has_text else b""
        self._add_bytes(data, last)

    def _add_bytes(self, data: bytes, last: bool) -> None:
        """Add bytes inside the thought. Those that cannot be a mark or the label become text."""
        closing = self._thinking.closing
        pending = self._pending_bytes + data
        if self._awaited_label:
            pending = self._strip_label(pending)
        before_closing, found_closing, after_closing = pending.partition(closing)
        if found_closing:
            self._close(before_closing, after_closing)
            return

        if self._awaited_label:
            num_certain = 0
        elif last:
            num_certain = len(pending)
        else:
            num_certain = len(pending) - _partial_mark_length(pending, closing)
        self._pending_bytes = pending[num_certain:]
        if num_certain or not pending:
            self.num_tokens += len(self._pending_tokens)
            self._pending_tokens = []
        self._text.append(pending[:num_certain], final=last)
        self._force_closing_if_spent()

    def _strip_label(self, pending: bytes) -> bytes:
        """Return the bytes without the label. Stop awaiting it once it has come or cannot come."""
        label = self._awaited_label
        if pending.startswith(label):
            pending = pending.removeprefix(label)
            self._awaited_label = b""
            # The label's tokens do not count, except for one that goes on into the thought.
            self._pending_tokens = self._pending_tokens[-1:] if pending else []
        elif not label.startswith(pending):
            self._awaited_label = b""
        return pending

    def _close(self, before_closing: bytes, after_closing: bytes) -> None:
        """End the thought, given the pending bytes on each side of its closing mark."""
        self.phase = Phase.GAP
        if before_closing:
            self.num_tokens += 1
        self._text.append(before_closing, final=True)
        answer_start = after_closing.lstrip(b"\n")
        if answer_start and not self.grammar_waits:
            self.phase = Phase.ANSWER
            self.overrun = answer_start.decode(errors="replace")

    def _force_closing_if_spent(self) -> None:
        """Force the closing mark once the budget is spent, after the label if that is still due."""
        if self.phase is not Phase.INSIDE or self._budget is None or self.num_tokens < self._budget:
            return
        self._budget = None
        label_ids = self._thinking.label_ids if self._awaited_label else []
        self._forced_tokens = [*label_ids, *self._thinking.closing_ids]


class _ThoughtText:
    """Decodes a thought's bytes, and drops the line breaks at its start and at its end."""

    def __init__(self) -> None:
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._has_begun = False
        self._trailing_breaks = ""  # These are held back until more text follows.
        self._unread = ""

    def append(self, data: bytes, final: bool) -> None:
        text = self._decoder.decode(data, final)
        text = self._trailing_breaks + text if self._has_begun else text.lstrip("\n")
        if text:
            stripped = text.rstrip("\n")
            self._has_begun = True
            self._unread += stripped
            self._trailing_breaks = text[len(stripped) :]

    def take(self) -> str:
        text = self._unread
        self._unread = ""
        return text


def _mark_bytes(mark: str, token: int | None) -> bytes:
    """Return the bytes by which a mark is found. `token` is its id, if it is a single token."""
    if token is None:
        return mark.encode()
    return _MARK_TOKEN_PREFIX + mark.encode()


def _partial_mark_length(data: bytes, mark: bytes) -> int:
    """Return the length of the longest ending of `data` with which the mark starts."""
    for length in range(len(mark), 0, -1):
        if data.endswith(mark[:length]):
            return length
    return 0
