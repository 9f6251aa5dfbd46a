"""Sets a reply up for its model's marks and its kind of prompt."""

from collections.abc import Sequence

import msgspec

from engine._api.params import SamplingParams
from engine._models.loader import Model
from engine._sampling.bans import Bans
from engine._sampling.drafter import as_text
from engine._sampling.grammar import Grammar
from engine._sampling.reply import Reply
from engine._sampling.thought import Thinking

# Of a prediction, which is tokenised once and searched in every step.
_MOST_CHARACTERS, _MOST_TOKENS = 1 << 18, 1 << 16


class Manner(msgspec.Struct, frozen=True):
    """What a prompt means for its reply."""

    raw: bool = False  # the reply goes on from its text, and all of it is text
    chat: bool = True  # so the reply may start with a thought
    calls: bool = False  # it shows tools
    continues: bool = False  # its last message is left open


class Replies:
    def __init__(self, model: Model) -> None:
        self._tokenizer, self._info = model.tokenizer, model.info
        thought, calls = model.marks.thought, model.marks.calls
        self._thinking = Thinking(thought, model.tokenizer) if thought else None
        self._call_opening = model.tokenizer.mark_id(calls.tokens[0]) if calls else None

    def bans(self, params: SamplingParams) -> Bans | None:
        if not (params.bad_words or params.allowed_token_ids):
            return None
        return Bans(params, self._tokenizer, self._info.vocab_size)

    def prediction(self, params: SamplingParams) -> str:
        """As a `Drafter` takes it. It may hold special tokens, as the model has the last word."""
        if not params.prediction:
            return ""
        text = params.prediction[:_MOST_CHARACTERS].encode(errors="replace").decode()
        tokens = self._tokenizer.encode(text)[:_MOST_TOKENS]
        return as_text(token for token in tokens if token < self._info.vocab_size)

    def new(
        self,
        prompt: Sequence[int],
        manner: Manner,
        params: SamplingParams,
        grammar: Grammar | None,
        bans: Bans | None = None,
        prediction: str = "",
    ) -> Reply:
        """It gets a copy of `grammar`."""
        grammar, thought = grammar and grammar.copy(), None
        if self._thinking and (manner.chat or params.thinking_token_budget is not None):
            call_opening = self._call_opening if manner.calls else None
            thought = self._thinking.follow(prompt, params, grammar, call_opening)
        return Reply(
            params,
            prompt,
            self._tokenizer,
            self._info.eos_token_ids,
            grammar,
            continues=manner.raw or manner.continues,
            bans=bans,
            prediction=prediction,
            thought=thought,
            inline=manner.raw,
            shown=frozenset(self._info.tool_call_tokens.values() if manner.calls else ()),
        )
