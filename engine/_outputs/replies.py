"""Sets up the replies to a request, doing once what they share. Runs in a worker."""

from collections.abc import Sequence

import msgspec

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams, for_choice, with_changes
from engine._drafting.drafter import as_text
from engine._grammars.grammar import Grammar
from engine._models.chat_formats import ChatFormat
from engine._models.loader import Model
from engine._outputs.reply import Reply, SharedPrompt
from engine._pooling.prompt_logprobs import PromptLogprobs
from engine._sampling.bans import Bans, BanTables
from engine._sampling.ngrams import PromptNgrams
from engine._sampling.sampler import Bias, bias_of, penalised_tokens
from engine._sampling.thought import Thinking

# Of a prediction, which is tokenised once and searched in every step.
_MOST_CHARACTERS, _MOST_TOKENS = 1 << 18, 1 << 16
_MOST_STOPS = 64  # that `SamplingParams` takes


class OutputMode(msgspec.Struct, frozen=True):
    """What a prompt means for its reply."""

    raw: bool = False  # the reply goes on from its text, and all of it is text
    chat: bool = True  # so the reply may start with a thought
    calls: bool = False  # it shows tools
    continues: bool = False  # its last message is left open


class _Tables(msgspec.Struct, frozen=True):
    """Holds what follows from the sampling parameters alone."""

    bans: BanTables
    bias: Bias
    prediction: str


class Replies:
    """Makes the replies that one `SamplingParams` asks for, to any number of prompts."""

    def __init__(
        self,
        model: Model,
        chat_format: ChatFormat,
        thinking: Thinking | None,
        params: SamplingParams,
        grammar: Grammar | None,
    ) -> None:
        self.params = params
        self.grammar = grammar
        self._tokenizer = model.tokenizer
        self._info = model.info
        self._rules = model.rules
        self.chat_format = chat_format
        self._thinking = thinking
        calls = chat_format.marks.calls
        self._call_opening = model.tokenizer.mark_id(calls.tokens[0]) if calls else None
        self._tables: _Tables | None = None

    def to_prompt(
        self, prompt: Sequence[int], output_mode: OutputMode, params: SamplingParams, n: int
    ) -> list[Reply]:
        """Return `n` replies. `params` are the request's, with the defaults filled in."""
        if self._tables is None:
            self._tables = self._make_tables()
        params = self._with_rules(params)
        ngrams = None
        if params.no_repeat_ngram_size:
            ngrams = PromptNgrams(prompt, params.no_repeat_ngram_size)
        pooler = None
        if params.prompt_logprobs is not None:
            pooler = PromptLogprobs(prompt, params.prompt_logprobs, self._tokenizer)
        token_ids = list(prompt) if params.return_token_ids else None
        shared = SharedPrompt(penalised_tokens(params, prompt), token_ids, pooler)
        thinking = self._thinking
        if not output_mode.chat and params.thinking_token_budget is None:
            thinking = None
        phase = thinking.phase_after(prompt) if thinking else None
        call_opening = self._call_opening if output_mode.calls else None
        shown = frozenset(self._info.tool_call_tokens.values() if output_mode.calls else ())

        replies = []
        for index in range(n):
            grammar = self.grammar.copy() if self.grammar else None
            thought = None
            if thinking and phase:
                thought = thinking.follow(phase, params, grammar, call_opening)
            bans = None
            if ngrams or not self._tables.bans.is_empty:
                bans = Bans(self._tables.bans, prompt, ngrams)
            reply = Reply(
                for_choice(params, index),
                prompt,
                self._tokenizer,
                self.chat_format.eos_token_ids,
                grammar,
                continues=output_mode.raw or output_mode.continues,
                thought=thought,
                inline=output_mode.raw,
                shown=shown,
                bans=bans,
                bias=self._tables.bias,
                prediction=self._tables.prediction,
                shared=shared,
            )
            replies.append(reply)
        return replies

    def _make_tables(self) -> _Tables:
        params = self.params
        vocab_size = self._info.vocab_size
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            if max(getattr(params, name) or [0]) >= vocab_size:
                raise InvalidRequestError(f"token ids must be under {vocab_size}", name)
        bans = BanTables(params, self._rules, self._tokenizer, vocab_size)
        return _Tables(bans, bias_of(params, self._suppressed()), self._prediction())

    def _suppressed(self) -> list[int]:
        """Return the tokens that the model never writes. An end token is never a bad word."""
        singles = {run[0] for run in self._rules.bad_words_ids if len(run) == 1}
        singles -= set(self.chat_format.eos_token_ids)
        tokens = singles.union(self._rules.suppress_tokens)
        return [token for token in tokens if token < self._info.vocab_size]

    def _with_rules(self, params: SamplingParams) -> SamplingParams:
        """Add the model's stop strings, and its least length unless the request has its own."""
        rules = self._rules
        if rules.min_new_tokens and not params.min_tokens:
            params = with_changes(params, min_tokens=rules.min_new_tokens)
        if rules.stop_strings and not params.ignore_eos:
            own = [params.stop] if isinstance(params.stop, str) else params.stop
            params = with_changes(params, stop=[*own, *rules.stop_strings][:_MOST_STOPS])
        return params

    def _prediction(self) -> str:
        """Return the prediction as a `Drafter` takes it. It may hold special tokens."""
        if not self.params.prediction:
            return ""
        text = self.params.prediction[:_MOST_CHARACTERS].encode(errors="replace").decode()
        try:
            tokens = self._tokenizer.encode(text, most=_MOST_TOKENS)[:_MOST_TOKENS]
        except InvalidRequestError:  # A prediction changes no reply, so it may be left out.
            return ""
        return as_text(token for token in tokens if token < self._info.vocab_size)
