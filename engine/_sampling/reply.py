"""Builds one request's reply token by token, and decides when it is over."""

from collections.abc import Sequence

from engine._api.params import SamplingParams
from engine._api.results import FinishReason, Logprob, Output, Usage
from engine._models.tokenizer import Tokenizer
from engine._sampling.detokenizer import Detokenizer
from engine._sampling.grammar import Grammar
from engine._sampling.repetition import Repetition
from engine._sampling.sampler import Sample, Sampler


class Reply:
    """Runs on the scheduler thread, so that a stop string ends the work at its very token.

    If it `continues` the prompt's text, and is no message of its own, it keeps its first space.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        eos: Sequence[int],
        grammar: Grammar | None = None,
        continues: bool = False,
    ) -> None:
        self._params = params
        self._tokenizer = tokenizer
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        shown = () if params.skip_special_tokens else tokenizer.special_ids
        before = prompt if continues else ()
        self._text = Detokenizer(tokenizer, stops, before, shown, params.include_stop_str_in_output)
        loops = params.repetition_detection
        self._repetition = Repetition(loops) if loops and loops.max_pattern_size else None
        self._stop_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else eos)}
        self.sampler = Sampler(params, prompt, self._stop_tokens, grammar)
        self._prompt_tokens = len(prompt)
        self._generated = 0

    def next(self, sample: Sample, cached_tokens: int) -> Output:
        params, token = self._params, sample.token
        complete = self.sampler.accept(token)
        self._generated += 1
        ended, full = token in self._stop_tokens, self._generated == params.max_tokens
        may_stop = self._generated >= params.min_tokens
        loops = self._repetition is not None and self._repetition.loops_with(token) and may_stop
        written = None if ended and not params.include_stop_str_in_output else token
        text = self._text.add(written, ended or full or complete or loops, may_stop)
        stop = self._text.stop or (token if token in params.stop_token_ids else None)
        reason: FinishReason | None = (
            "stop" if ended or complete or self._text.stop else "length" if full else None
        )
        if loops and not reason:
            reason, stop = "repetition", "repetition_detected"
        logprobs = None
        if sample.logprobs:
            chosen, *top = sample.logprobs
            logprobs = [self._logprob(*chosen, tuple(self._logprob(*other) for other in top))]
        usage = Usage(self._prompt_tokens, self._generated, cached_tokens)
        return Output(text, [token], usage, reason, logprobs, stop)

    def _logprob(self, token: int, value: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._tokenizer.token_bytes(token)
        return Logprob(token, data.decode(errors="replace"), data, value, top)
