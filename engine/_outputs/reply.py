"""Builds one request's reply token by token, and decides when it is over."""

from collections.abc import Container, Sequence
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from engine._api.errors import EngineError
from engine._api.params import SamplingParams
from engine._api.results import FinishReason, Logprob, Output, Usage
from engine._drafting.drafter import Drafter, DraftToken, Source
from engine._grammars.grammar import Grammar
from engine._models.tokenizer import Tokenizer
from engine._outputs.detokenizer import Detokenizer
from engine._outputs.repetition import Repetition
from engine._pooling.prompt_logprobs import PromptLogprobs
from engine._sampling.bans import Bans
from engine._sampling.sampler import Bias, Sample, Sampler, penalised_tokens
from engine._sampling.thought import Phase, Thought


class SharedPrompt(NamedTuple):
    """Holds what all of a prompt's choices derive from it, so that it exists once."""

    penalised: NDArray[np.intp]
    token_ids: list[int] | None = None  # if they are to be returned
    logprobs: PromptLogprobs | None = None  # Whichever choice reaches a token first scores it.


class Reply:
    """Runs on the scheduler thread, so that a stop string ends the work at its very token.

    If it `continues` the prompt's text, and is no message of its own, it keeps its first space.
    The special tokens in `shown` are part of its text. So is its `thought`, if that is `inline`.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: Sequence[int],
        tokenizer: Tokenizer,
        eos: Sequence[int],
        grammar: Grammar | None = None,
        continues: bool = False,
        thought: Thought | None = None,
        inline: bool = False,
        shown: Container[int] = (),
        bans: Bans | None = None,
        bias: Bias | None = None,
        prediction: str = "",
        shared: SharedPrompt | None = None,
    ) -> None:
        self._params = params
        self._tokenizer = tokenizer
        stops = [params.stop] if isinstance(params.stop, str) else params.stop
        self._shown = shown = shown if params.skip_special_tokens else tokenizer.special_ids
        before = prompt if continues else ()
        self._text = Detokenizer(tokenizer, stops, before, shown, params.include_stop_str_in_output)
        self._thought = thought
        self._inline = Detokenizer(tokenizer, (), before, shown) if thought and inline else None
        self._unplaced: list[int] = []  # tokens that may yet open the thought
        loops = params.repetition_detection
        self._repetition = Repetition(loops) if loops and loops.max_pattern_size else None
        self._stop_tokens = {*params.stop_token_ids, *(() if params.ignore_eos else eos)}
        self._shared = shared = shared or SharedPrompt(penalised_tokens(params, prompt))
        self.sampler = Sampler(
            params, shared.penalised, self._stop_tokens, grammar, thought, bans, bias
        )
        self.pooler = shared.logprobs
        self.prompt_tokens = len(prompt)
        self.longest = len(prompt) + (params.max_tokens or 0)  # that its sequence can become
        self.drafter = Drafter(prediction)
        self._generated = self._accepted = self._rejected = 0

    def agrees(self, token: int, draft: Sequence[DraftToken]) -> bool:
        """Whether the draft starts with the token that is about to be `next`."""
        if draft and draft[0].token == token:
            self._accepted += draft[0].source is Source.PREDICTION
            return True
        self._rejected += sum(guess.source is Source.PREDICTION for guess in draft)
        return False

    def next(self, sample: Sample, cached_tokens: int) -> Output:
        params, token = self._params, sample.token
        self._generated += 1
        ended, full = token in self._stop_tokens, self._generated == params.max_tokens
        may_stop = self._generated >= params.min_tokens
        loops = self._repetition is not None and self._repetition.loops_with(token) and may_stop
        written = None if ended and not params.include_stop_str_in_output else token
        last, thought, reasoning = ended or full or loops, self._thought, ""
        if thought and thought.phase is not Phase.ANSWER:
            text, complete = self._think(thought, token, written, last, may_stop)
            reasoning = thought.read()
        else:
            complete = self.sampler.accept(token)
            text = self._text.add(written, last or complete, may_stop)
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
        thoughts = thought.tokens if thought else 0
        counts = (self._generated, cached_tokens, thoughts, self._accepted, self._rejected)
        usage = Usage(self.prompt_tokens, *counts)
        reasoning = "" if self._inline else reasoning
        output = Output(text, [token], usage, reason, logprobs, stop, reasoning)
        return self._with_prompt(output) if self._generated == 1 else output

    def _with_prompt(self, output: Output) -> Output:
        """Add what the first output tells of the prompt."""
        logprobs = self.pooler.logprobs if self.pooler else None
        if logprobs is not None and len(logprobs) != self.prompt_tokens:
            raise EngineError("another choice failed while it scored the prompt")
        return replace(output, prompt_token_ids=self._shared.token_ids, prompt_logprobs=logprobs)

    def _think(
        self, thought: Thought, token: int, written: int | None, last: bool, may_stop: bool
    ) -> tuple[str, bool]:
        """Takes a token before the answer has begun. The text, and whether the grammar is done."""
        complete = not thought.grammar_waits and self.sampler.accept(token)
        has_text = written is not None and self._tokenizer.has_text(token, self._shown)
        answer = thought.add(token, has_text, last or complete, token in self._stop_tokens)
        if thought.grammar_waits:
            # Calls that end a thought come all at once, and a copy of the grammar has seen them.
            complete = self.sampler.accept(token, parsed=len(answer) == 1)
        last, text, lead = last or complete, "", thought.overrun
        if self._inline:
            self._unplaced.append(token)
            lead = ""
            if thought.phase is not Phase.START:
                own, self._unplaced = self._unplaced[: len(self._unplaced) - len(answer)], []
                for each in own[:-1] if written is None and not answer else own:
                    text += self._inline.add(each, False)
                if last or thought.phase is Phase.ANSWER:
                    text += self._inline.add(None, True)
        for each in answer[:-1]:
            text += "" if self._text.stop else self._text.add(each, False, may_stop)
        if (answer or lead) and not self._text.stop:
            text += self._text.add(written if answer else None, last, may_stop, lead)
        return text, complete

    def _logprob(self, token: int, value: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._tokenizer.token_bytes(token)
        return Logprob(token, data.decode(errors="replace"), data, value, top)
