"""Builds one reply token by token, and decides when it is over.

It runs on the scheduler thread, so that a stop string ends the work at its very token.
"""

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
from engine._outputs.repetition import RepetitionDetector
from engine._pooling.prompt_logprobs import PromptLogprobs
from engine._sampling.bans import Bans
from engine._sampling.sampler import Bias, Sample, Sampler, penalised_tokens
from engine._sampling.thought import Phase, Thought


class SharedPrompt(NamedTuple):
    """Holds what all of a prompt's choices derive from it, so that it exists once."""

    penalised: NDArray[np.intp]  # The repetition penalty applies to these tokens.
    token_ids: list[int] | None = None  # This is set if the request asks to have them back.
    logprobs: PromptLogprobs | None = None  # Whichever choice reaches a token first scores it.


def stop_strings(params: SamplingParams) -> Sequence[str]:
    """Return the request's stop strings, whether it gives one or a list."""
    return [params.stop] if isinstance(params.stop, str) else params.stop


class Reply:
    """Turns the sampled tokens of one sequence into its outputs, one for each token.

    If the reply `continues` the prompt's text, and is no message of its own, it keeps its first
    space. The special tokens in `shown` are part of its text. So is its `thought`, if that is
    `inline`; otherwise the thought goes to the outputs' `reasoning`.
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
        self._thought = thought
        self._shared = shared or SharedPrompt(penalised_tokens(params, prompt))
        self._shown = shown if params.skip_special_tokens else tokenizer.special_ids

        preceding = prompt if continues else ()
        self._detokenizer = Detokenizer(
            tokenizer,
            stop_strings(params),
            preceding=preceding,
            shown=self._shown,
            keep_stop=params.include_stop_str_in_output,
        )
        # Stop strings do not apply to a thought, so an inline one has a detokenizer of its own.
        self._inline_detokenizer: Detokenizer | None = None
        if thought and inline:
            self._inline_detokenizer = Detokenizer(tokenizer, (), preceding, self._shown)
        self._undecided_tokens: list[int] = []  # These may yet open an inline thought.

        self._repetition_detector: RepetitionDetector | None = None
        if params.repetition_detection and params.repetition_detection.max_pattern_size:
            self._repetition_detector = RepetitionDetector(params.repetition_detection)
        self._stop_tokens = set(params.stop_token_ids)
        if not params.ignore_eos:
            self._stop_tokens.update(eos)

        self.sampler = Sampler(
            params,
            self._shared.penalised,
            stop_tokens=self._stop_tokens,
            grammar=grammar,
            thought=thought,
            bans=bans,
            bias=bias,
        )
        self.pooler = self._shared.logprobs
        self.drafter = Drafter(prediction)
        self.num_prompt_tokens = len(prompt)
        # The sequence, with its prompt, can grow to this many tokens.
        self.max_sequence_length = len(prompt) + (params.max_tokens or 0)
        self._num_generated_tokens = 0
        self._num_accepted_prediction_tokens = 0
        self._num_rejected_prediction_tokens = 0

    @property
    def params(self) -> SamplingParams:
        """Return the parameters in effect, which include the checkpoint's defaults."""
        return self._params

    def agrees(self, token: int, draft: Sequence[DraftToken]) -> bool:
        """Return whether the draft starts with the token, which is about to be passed to `next`.

        Draft tokens that came from the request's prediction are counted for its usage.
        """
        if draft and draft[0].token == token:
            if draft[0].source is Source.PREDICTION:
                self._num_accepted_prediction_tokens += 1
            return True
        for draft_token in draft:
            if draft_token.source is Source.PREDICTION:
                self._num_rejected_prediction_tokens += 1
        return False

    def next(self, sample: Sample, cached_tokens: int) -> Output:
        """Append the sampled token, and return its output. The last output has a finish reason."""
        params = self._params
        thought = self._thought
        token = sample.token
        self._num_generated_tokens += 1

        is_stop_token = token in self._stop_tokens
        at_max_tokens = self._num_generated_tokens == params.max_tokens
        may_stop = self._num_generated_tokens >= params.min_tokens
        is_looping = False
        if self._repetition_detector is not None:
            ends_in_loop = self._repetition_detector.loops_with(token)
            is_looping = ends_in_loop and may_stop
        last = is_stop_token or at_max_tokens or is_looping
        visible_token: int | None = token
        if is_stop_token and not params.include_stop_str_in_output:
            visible_token = None

        reasoning = ""
        if thought and thought.phase is not Phase.ANSWER:
            text, grammar_complete = self._add_before_answer(
                thought, token, visible_token, last=last, may_stop=may_stop
            )
            thought_text = thought.take_text()
            if self._inline_detokenizer is None:
                reasoning = thought_text
        else:
            grammar_complete = self.sampler.accept(token)
            text = self._detokenizer.add(visible_token, last or grammar_complete, may_stop)

        stop_string = self._detokenizer.stop
        stop_reason: str | int | None = stop_string
        if not stop_string and token in params.stop_token_ids:
            stop_reason = token
        finish_reason: FinishReason | None = None
        if is_stop_token or grammar_complete or stop_string:
            finish_reason = "stop"
        elif at_max_tokens:
            finish_reason = "length"
        elif is_looping:
            finish_reason = "repetition"
            stop_reason = "repetition_detected"

        usage = Usage(
            prompt_tokens=self.num_prompt_tokens,
            completion_tokens=self._num_generated_tokens,
            cached_tokens=cached_tokens,
            reasoning_tokens=thought.num_tokens if thought else 0,
            accepted_prediction_tokens=self._num_accepted_prediction_tokens,
            rejected_prediction_tokens=self._num_rejected_prediction_tokens,
        )
        output = Output(
            text=text,
            token_ids=[token],
            usage=usage,
            finish_reason=finish_reason,
            logprobs=self._sample_logprobs(sample) if sample.logprobs else None,
            stop_reason=stop_reason,
            reasoning=reasoning,
        )
        if self._num_generated_tokens == 1:
            return self._with_prompt_fields(output)
        return output

    def _with_prompt_fields(self, output: Output) -> Output:
        """Return the first output, with the prompt's token ids and logprobs if they are wanted."""
        logprobs = self.pooler.logprobs if self.pooler else None
        if logprobs is not None and len(logprobs) != self.num_prompt_tokens:
            raise EngineError("another choice failed while it scored the prompt")
        return replace(output, prompt_token_ids=self._shared.token_ids, prompt_logprobs=logprobs)

    def _add_before_answer(
        self, thought: Thought, token: int, visible_token: int | None, *, last: bool, may_stop: bool
    ) -> tuple[str, bool]:
        """Add a token that comes while the answer has not begun.

        Return the output's text, and whether the grammar is complete. `visible_token` is None for
        a stop token that is left out of the text.
        """
        grammar_complete = False
        if not thought.grammar_waits:
            grammar_complete = self.sampler.accept(token)
        has_text = visible_token is not None and self._tokenizer.has_text(token, self._shown)
        answer_tokens = thought.add(
            token, has_text, last or grammar_complete, is_stop_token=token in self._stop_tokens
        )
        if thought.grammar_waits:
            # The grammar sees only the answer. Tool calls that end a thought come all at once, and
            # a copy of the grammar has already seen those.
            grammar_complete = self.sampler.accept(token, advance_grammar=len(answer_tokens) == 1)
        last = last or grammar_complete

        if self._inline_detokenizer is None:
            text = ""
            overrun = thought.overrun
        else:
            thought_tokens = self._decide_inline_tokens(thought, token, len(answer_tokens))
            if visible_token is None and not answer_tokens:
                thought_tokens = thought_tokens[:-1]
            text = _decode_inline(self._inline_detokenizer, thought, thought_tokens, last)
            overrun = ""  # The inline text already has all of the token that closed the thought.

        detokenizer = self._detokenizer
        for answer_token in answer_tokens[:-1]:
            if not detokenizer.stop:
                text += detokenizer.add(answer_token, last=False, may_stop=may_stop)
        if (answer_tokens or overrun) and not detokenizer.stop:
            final_token = visible_token if answer_tokens else None
            text += detokenizer.add(final_token, last, may_stop, prefix=overrun)
        return text, grammar_complete

    def _decide_inline_tokens(
        self, thought: Thought, token: int, num_answer_tokens: int
    ) -> list[int]:
        """Return the tokens that are now known to belong to the inline thought or its marks."""
        self._undecided_tokens.append(token)
        if thought.phase is Phase.START:
            return []
        tokens = self._undecided_tokens
        self._undecided_tokens = []
        return tokens[: len(tokens) - num_answer_tokens]

    def _sample_logprobs(self, sample: Sample) -> list[Logprob]:
        (token, logprob), *alternatives = sample.logprobs
        top = tuple(self._logprob(other, other_logprob) for other, other_logprob in alternatives)
        return [self._logprob(token, logprob, top)]

    def _logprob(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self._tokenizer.token_bytes(token)
        text = data.decode(errors="replace")
        return Logprob(token_id=token, token=text, bytes=data, logprob=logprob, top=top)


def _decode_inline(
    detokenizer: Detokenizer, thought: Thought, tokens: list[int], last: bool
) -> str:
    """Return the text of these tokens of an inline thought. Once it is over, hold nothing back."""
    if thought.phase is Phase.START:
        return ""
    text = ""
    for token in tokens:
        text += detokenizer.add(token, last=False)
    if last or thought.phase is Phase.ANSWER:
        text += detokenizer.add(None, last=True)
    return text
