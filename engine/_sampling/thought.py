"""Follows the thought with which a reply may start, and says when it has to end."""

import codecs
from collections.abc import Sequence
from enum import Enum, auto

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams
from engine._grammars.grammar import Grammar
from engine._models.marks import ThoughtMarks
from engine._models.tokenizer import Tokenizer
from engine._sampling.call_in_thought import CallInThought

_TOKEN = b"\xff"  # no text has this byte, so a mark that is a token differs from its spelling
_TAIL = 32  # tokens of a prompt that are searched for a mark that is no token


class Phase(Enum):
    START = auto()  # the reply may open a thought
    INSIDE = auto()
    GAP = auto()  # the line breaks between the thought and the answer
    ANSWER = auto()


class Thinking:
    """A model's marks, in its tokens. A mark is one token, or else is found in the text."""

    def __init__(self, marks: ThoughtMarks, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._marks = tokenizer, marks
        self.opening_id, self.closing_id = map(tokenizer.mark_id, (marks.opening, marks.closing))
        self.opening = _TOKEN * (self.opening_id is not None) + marks.opening.encode()
        self.closing = _TOKEN * (self.closing_id is not None) + marks.closing.encode()
        self.label = marks.label.encode()
        self.label_ids = tokenizer.encode_inside(marks.label)
        self.closing_ids = tokenizer.encode_inside(marks.closing)
        if self.closing_id is not None:
            self.closing_ids = [self.closing_id]
        self.lead_ids = tokenizer.encode_inside(marks.lead)
        self._prose_ids = tokenizer.encode_inside(" and")
        self.gap = marks.gap.encode()
        starts = (marks.gap[:size] for size in range(1, len(marks.gap) + 1))
        self.gap_ids = {token for start in starts for token in tokenizer.encode_inside(start)}

    def bytes_of(self, token: int) -> bytes:
        marked = token in (self.opening_id, self.closing_id)
        return _TOKEN * marked + self._tokenizer.token_bytes(token)

    def follow(
        self,
        phase: Phase,
        params: SamplingParams,
        grammar: Grammar | None,
        call_opening: int | None,
    ) -> "Thought | None":
        """Return the thought of a reply that starts in that phase, or None if it is over.

        A regex or a Lark grammar that spells the closing mark describes the thought too.
        """
        if phase is Phase.ANSWER:
            return None
        spelt = self._marks.closing in (params.regex or params.grammar or "")
        covers = spelt and call_opening is None  # in the grammar of tools, it is part of a schema
        if covers and params.thinking_token_budget is not None:
            message = "cannot be combined with a grammar that holds the thought"
            raise InvalidRequestError(message, "thinking_token_budget")
        if (
            grammar
            and call_opening is not None
            and not grammar.matcher.validate_tokens([call_opening])
        ):
            call_opening = None
        waits = grammar is not None and not covers
        call = None
        if call_opening is not None:
            call = CallInThought(call_opening, grammar, self._prose_ids)
        return Thought(self, phase, params.thinking_token_budget, waits, call)

    def phase_after(self, prompt: Sequence[int]) -> Phase:
        """Return the phase in which the prompt's last turn ends. It starts at a special token."""
        tail = b"".join(map(self.bytes_of, prompt[-_TAIL:])).rstrip()
        if tail.endswith((self.opening, self.opening + self.label.rstrip())):
            return Phase.INSIDE
        if tail.endswith(self.closing):
            return Phase.ANSWER
        for token in reversed(prompt):
            if token in (self.opening_id, self.closing_id):
                return Phase.INSIDE if token == self.opening_id else Phase.ANSWER
            if token in self._tokenizer.special_ids:
                break
        return Phase.START


class Thought:
    """One reply's. Its text and its count of tokens leave out the marks."""

    def __init__(
        self,
        thinking: Thinking,
        phase: Phase,
        budget: int | None,
        grammar_waits: bool,
        call: CallInThought | None = None,
    ) -> None:
        """Models sometimes call a tool without closing the thought. `call` watches for that."""
        self._thinking = thinking
        self._budget = budget
        self._call = call
        self._lead_ids = thinking.lead_ids  # until one has come
        self.grammar_waits = grammar_waits
        # An opening of several tokens cannot be told from the start of what a grammar allows.
        unknowable = phase is Phase.START and grammar_waits and thinking.opening_id is None
        self.phase = Phase.ANSWER if unknowable else phase
        self.tokens = 0
        self._held = b""  # may be the start of a mark or of the label
        self._unsure: list[int] = []  # the tokens that brought it
        self._label = b""  # while it is awaited
        self._forced: list[int] = []
        self._gap = thinking.gap  # what is left of it
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._breaks: str | None = None  # held back. None until the text has begun
        self._text = ""
        self.overrun = ""  # the start of the answer, where a token has run past the closing mark
        self._check_budget()

    @property
    def forced(self) -> int | None:
        """The token that has to come next."""
        return self._forced[0] if self._forced and self.phase is Phase.INSIDE else None

    @property
    def optional(self) -> list[int]:
        """Tokens that may come next, whatever the grammar that waits would say."""
        thinking = self._thinking
        if self.phase is Phase.GAP:
            return [t for t in thinking.gap_ids if self._gap.startswith(thinking.bytes_of(t))]
        opening = thinking.opening_id
        if self.phase is Phase.START and opening is not None:
            return [opening, *self._lead_ids]
        return []

    @property
    def ends_in_calls(self) -> bool:
        """Whether the reply may end here, as the thought's last tokens are whole calls."""
        return self._call is not None and self._call.complete

    def add(self, token: int, has_text: bool, last: bool, stops: bool = False) -> list[int]:
        """Return the tokens that turn out to belong to the answer. A stop token `stops` it."""
        data = self._thinking.bytes_of(token)
        if self.phase is Phase.GAP:
            if token in self.optional if self.grammar_waits else data and not data.strip(b"\n"):
                self._gap = self._gap[len(data) :]
                return []
            self.phase = Phase.ANSWER
            return [token]
        if self.phase is Phase.START:
            return self._start(token, data, last)
        if self._call is None:
            self._add_inside(token, has_text, last)
            return []
        return self._add_beside_call(self._call, token, has_text, last, stops)

    def _add_beside_call(
        self, call: CallInThought, token: int, has_text: bool, last: bool, stops: bool
    ) -> list[int]:
        """Take a token inside the thought. Calls count only if the reply stops right after them."""
        if stops and call.complete:
            self._release(self._held, final=True)
            self.phase = Phase.ANSWER
            return [*(held for held, _ in call.release()), token]
        spent = self._budget is not None and self.tokens + len(call.held) + 1 >= self._budget
        closes = self._closes(call, token)
        may_hold = not (last or spent or closes or self._forced)
        if may_hold and call.hold(token, has_text):
            return []
        released = call.release()
        for held, held_has_text in released:
            self._add_inside(held, held_has_text, last=False)
        if released and may_hold and call.hold(token, has_text):  # another opening
            return []
        self._add_inside(token, has_text, last)
        return []

    def _closes(self, call: CallInThought, token: int) -> bool:
        """Return whether the token completes the closing mark, after the tokens that are held."""
        closing = self._thinking.closing
        recent = [*(held for held, _ in call.held[-len(closing) :]), token]
        return closing in b"".join(map(self._thinking.bytes_of, recent))

    def _add_inside(self, token: int, has_text: bool, last: bool) -> None:
        if token == self.forced:
            del self._forced[0]
        else:
            self._unsure.append(token)
        data = self._thinking.bytes_of(token)
        if token != self._thinking.closing_id:
            data = data.removeprefix(_TOKEN) if has_text else b""
        self._think(data, last)

    def read(self) -> str:
        """Its text that has not been read, without the line breaks around all of it."""
        text, self._text = self._text, ""
        return text

    def _start(self, token: int, data: bytes, last: bool) -> list[int]:
        opening = self._thinking.opening
        leads = token in self._lead_ids
        self._lead_ids = []
        if leads and not last:
            return []
        self._held += data
        self._unsure.append(token)
        if self._held.startswith(opening):
            rest, self._held, self._unsure = self._held.removeprefix(opening), b"", []
            self.phase, self._label = Phase.INSIDE, self._thinking.label
            self._think(rest, last)
        elif last or self.grammar_waits or not (data and opening.startswith(self._held)):
            self.phase = Phase.ANSWER
            return self._unsure
        return []

    def _think(self, data: bytes, last: bool) -> None:
        held, closing = self._held + data, self._thinking.closing
        if self._label and held.startswith(self._label):
            held, self._label = held.removeprefix(self._label), b""
            self._unsure = self._unsure[-1:] if held else []
        elif not self._label.startswith(held):
            self._label = b""
        before, closed, after = held.partition(closing)
        if closed:
            self.phase, self.tokens = Phase.GAP, self.tokens + bool(before)
            self._release(before, final=True)
            if not self.grammar_waits and (after := after.lstrip(b"\n")):
                self.phase, self.overrun = Phase.ANSWER, after.decode(errors="replace")
            return
        starts = (size for size in range(len(closing), -1, -1) if held.endswith(closing[:size]))
        sure = 0 if self._label else len(held) if last else len(held) - next(starts)
        self._held = held[sure:]
        if sure or not held:
            self.tokens, self._unsure = self.tokens + len(self._unsure), []
        self._release(held[:sure], last)
        self._check_budget()

    def _check_budget(self) -> None:
        if self.phase is Phase.INSIDE and self._budget is not None and self.tokens >= self._budget:
            label = self._thinking.label_ids if self._label else []
            self._budget, self._forced = None, [*label, *self._thinking.closing_ids]

    def _release(self, data: bytes, final: bool) -> None:
        text = self._decoder.decode(data, final)
        text = text.lstrip("\n") if self._breaks is None else self._breaks + text
        if text:
            kept = text.rstrip("\n")
            self._text, self._breaks = self._text + kept, text[len(kept) :]
