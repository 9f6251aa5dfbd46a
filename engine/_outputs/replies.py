"""Sets up the replies to a request, and does once what they share. It runs in a worker."""

from collections.abc import Sequence

import msgspec

from engine._api.errors import InvalidRequestError
from engine._api.params import SamplingParams, for_choice, with_changes
from engine._drafting.drafter import as_text
from engine._grammars.grammar import Grammar
from engine._models.chat_formats import ChatFormat
from engine._models.loader import Model
from engine._outputs.reply import Reply, SharedPrompt, stop_strings
from engine._pooling.prompt_logprobs import PromptLogprobs
from engine._sampling.bans import Bans, BanTables
from engine._sampling.ngrams import PromptNgrams
from engine._sampling.sampler import Bias, bias_of, penalised_tokens
from engine._sampling.thought import Thinking

# A prediction is tokenised once and searched in every step, so it is cut to these lengths.
_MAX_PREDICTION_CHARACTERS = 1 << 18
_MAX_PREDICTION_TOKENS = 1 << 16
_MAX_STOP_STRINGS = 64  # `SamplingParams` takes no more than this.


class OutputMode(msgspec.Struct, frozen=True):
    """Says what a prompt means for its reply."""

    raw: bool = False  # The reply continues the prompt's text, and all of it is text.
    chat: bool = True  # The prompt is a chat, so the reply may start with a thought.
    calls: bool = False  # The prompt shows tools, so the reply may call them.
    continues: bool = False  # The prompt's last message is left open.


class _Tables(msgspec.Struct, frozen=True):
    """Holds what follows from the sampling parameters alone."""

    bans: BanTables
    bias: Bias
    prediction: str


class ReplyFactory:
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
        self.chat_format = chat_format
        self._tokenizer = model.tokenizer
        self._info = model.info
        self._rules = model.rules
        self._thinking = thinking
        self._call_opening: int | None = None  # This token opens a tool call.
        call_marks = chat_format.marks.calls
        if call_marks:
            self._call_opening = model.tokenizer.added_token_id(call_marks.tokens[0])
        self._tables: _Tables | None = None

    def make_replies(
        self, prompt: Sequence[int], output_mode: OutputMode, params: SamplingParams, n: int
    ) -> list[Reply]:
        """Return `n` replies to the prompt. `params` are the request's, with defaults filled in."""
        if self._tables is None:
            self._tables = self._make_tables()
        tables = self._tables
        params = self._with_model_rules(params)
        ngrams = None
        if params.no_repeat_ngram_size:
            window = params.no_repeat_ngram_window_size or 0
            ngrams = PromptNgrams(prompt, params.no_repeat_ngram_size, window)
        shared = self._share_prompt(prompt, params)

        thinking = self._thinking
        if not output_mode.chat and params.thinking_token_budget is None:
            thinking = None
        phase = thinking.phase_after(prompt) if thinking else None
        call_opening = None
        shown: frozenset[int] = frozenset()
        if output_mode.calls:
            call_opening = self._call_opening
            shown = frozenset(self._info.tool_call_tokens.values())

        replies = []
        for index in range(n):
            grammar = self.grammar.copy() if self.grammar else None
            thought = None
            if thinking and phase:
                thought = thinking.follow(phase, params, grammar, call_opening)
            bans = None
            if ngrams or not tables.bans.is_empty:
                bans = Bans(tables.bans, prompt, ngrams)
            reply = Reply(
                for_choice(params, index),
                prompt,
                self._tokenizer,
                eos=self.chat_format.eos_token_ids,
                grammar=grammar,
                continues=output_mode.raw or output_mode.continues,
                thought=thought,
                inline=output_mode.raw,
                shown=shown,
                bans=bans,
                bias=tables.bias,
                prediction=tables.prediction,
                shared=shared,
            )
            replies.append(reply)
        return replies

    def _share_prompt(self, prompt: Sequence[int], params: SamplingParams) -> SharedPrompt:
        logprobs = None
        if params.prompt_logprobs is not None:
            logprobs = PromptLogprobs(prompt, params.prompt_logprobs, self._tokenizer)
        token_ids = list(prompt) if params.return_token_ids else None
        return SharedPrompt(penalised_tokens(params, prompt), token_ids, logprobs)

    def _make_tables(self) -> _Tables:
        """Check the request's token ids against the vocabulary, and build its tables."""
        params = self.params
        vocab_size = self._info.vocab_size
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            token_ids = getattr(params, name)
            if token_ids and max(token_ids) >= vocab_size:
                raise InvalidRequestError(f"token ids must be under {vocab_size}", name)
        return _Tables(
            bans=BanTables(params, self._rules, self._tokenizer, vocab_size),
            bias=bias_of(params, self._suppressed_tokens()),
            prediction=self._prediction(),
        )

    def _suppressed_tokens(self) -> list[int]:
        """Return the tokens that the model never writes. An end token is never a bad word."""
        single_tokens = {run[0] for run in self._rules.bad_words_ids if len(run) == 1}
        single_tokens -= set(self.chat_format.eos_token_ids)
        tokens = single_tokens.union(self._rules.suppress_tokens)
        return [token for token in tokens if token < self._info.vocab_size]

    def _with_model_rules(self, params: SamplingParams) -> SamplingParams:
        """Add the model's stop strings, and its minimum length unless the request has its own."""
        rules = self._rules
        if rules.min_new_tokens and not params.min_tokens:
            params = with_changes(params, min_tokens=rules.min_new_tokens)
        if rules.stop_strings and not params.ignore_eos:
            stops = [*stop_strings(params), *rules.stop_strings]
            params = with_changes(params, stop=stops[:_MAX_STOP_STRINGS])
        return params

    def _prediction(self) -> str:
        """Return the prediction as a `Drafter` takes it. It may hold special tokens."""
        if not self.params.prediction:
            return ""
        text = self.params.prediction[:_MAX_PREDICTION_CHARACTERS]
        text = text.encode(errors="replace").decode()  # This replaces lone surrogates.
        try:
            tokens = self._tokenizer.encode(text, most=_MAX_PREDICTION_TOKENS)
        except InvalidRequestError:  # A prediction changes no reply, so it may be left out.
            return ""
        tokens = tokens[:_MAX_PREDICTION_TOKENS]
        return as_text(token for token in tokens if token < self._info.vocab_size)
