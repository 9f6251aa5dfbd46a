"""Builds one request's reply token by token, and decides when it is over."""

from collections.abc import Sequence, Set

from engine._detokenizer import Detokenizer
from engine._params import SamplingParams
from engine._results import FinishReason, Logprob, Output, Usage
from engine._sampling import Logits, Sampler, log_probabilities
from engine._tokenizer import Tokenizer


class Reply:
    """Runs on the scheduler thread, so that a stop string ends the work at its very token."""

    def __init__(
        self, params: SamplingParams, prompt: Sequence[int], tokenizer: Tokenizer, eos: Set[int]
    ) -> None:
        self._params = params
        self._tokenizer = tokenizer
        self._sampler = Sampler(params, prompt)
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._text = Detokenizer(tokenizer.decode, stops)
        self._stop_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else eos)}
        self._prompt_tokens = len(prompt)
        self._generated = 0

    def next(self, logits: Logits, cached_tokens: int) -> Output:
        token = self._sampler.sample(logits)
        self._generated += 1
        ended, full = token in self._stop_tokens, self._generated == self._params.max_tokens
        text = self._text.add(None if ended else token, last=ended or full)
        reason: FinishReason | None = (
            "stop" if ended or self._text.stopped else "length" if full else None
        )
        logprobs = None
        if self._params.logprobs is not None:
            chosen, *top = log_probabilities(logits, token, self._params.logprobs)
            logprobs = [self._logprob(*chosen, tuple(self._logprob(*other) for other in top))]
        usage = Usage(self._prompt_tokens, self._generated, cached_tokens)
        return Output(text, [token], usage, reason, logprobs)

    def _logprob(self, token: int, value: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._tokenizer.token_bytes(token)
        return Logprob(token, data.decode(errors="replace"), data, value, top)
