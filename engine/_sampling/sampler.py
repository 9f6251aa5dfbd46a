"""Picks a token from one row of logits. It runs on the scheduler thread.

It uses numpy, whose argmax, exp and partition are many times faster than torch's on a CPU.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence, Set
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine._api.params import SamplingParams
from engine._grammars.grammar import Grammar
from engine._grammars.token_mask import Mask, allow_tokens, mask_size
from engine._sampling.bans import Bans
from engine._sampling.thought import Phase, Thought

Logits = NDArray[np.float32]
Bias = tuple[NDArray[np.intp], Logits]  # It has tokens, and what is added to the logit of each.

# Unlike a mask, a bias is sent to a GPU once, and lets a whole draft be sampled in one launch. It
# is finite, so that a grammar which allows no other token still gets its reply.
_SUPPRESSING_BIAS = -1e9
_MAX_GREEDY_TEMPERATURE = 1e-5


class Sample(msgspec.Struct, frozen=True, gc=False):
    """Holds a sampled token.

    If the request asks for them, `logprobs` has pairs of a token and its log-probability: first
    the sampled token, and then the likeliest ones.
    """

    token: int
    logprobs: Sequence[tuple[int, float]] = ()


def bias_of(params: SamplingParams, suppressed: Iterable[int] = ()) -> Bias:
    """Return the request's `logit_bias`, with a bias that rules out each `suppressed` token."""
    bias = dict(params.logit_bias or {})
    for token in suppressed:
        bias[token] = _SUPPRESSING_BIAS
    tokens = np.array(list(bias), np.intp)
    values = np.array(list(bias.values()), np.float32)
    return tokens, values


def penalised_tokens(params: SamplingParams, prompt: Sequence[int]) -> NDArray[np.intp]:
    """Return the prompt's distinct tokens, if there is a repetition penalty to apply to them."""
    if params.repetition_penalty in (None, 1):
        return np.zeros(0, np.intp)
    return np.unique(prompt)


class Sampler:
    """Holds one reply's random state, penalties and constraints, and samples its tokens.

    A seed gives the same tokens in any batch. `prompt` comes from `penalised_tokens`. A request's
    choices share it and `bias`.

    These flags tell a runner and the scheduler how much work a token takes:

    - `greedy`: the largest logit wins, so no random number is needed.
    - `penalised`: a penalty depends on the tokens so far, which `generated` counts.
    - `biased`: `bias` is not empty.
    - `constrained`: `allowed` has to be asked which tokens may come next.
    - `is_argmax`: the token is the argmax of the raw logits, and no logprobs are wanted.
    - `can_sample_ahead`: it can sample several positions before it has accepted the first.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt: NDArray[np.intp],
        stop_tokens: Set[int] = frozenset(),
        grammar: Grammar | None = None,
        thought: Thought | None = None,
        bans: Bans | None = None,
        bias: Bias | None = None,
    ) -> None:
        self.params = params
        self.prompt = prompt
        self.grammar = grammar
        self.bias = bias or bias_of(params)
        self.generated: Counter[int] = Counter()
        self._stop_tokens = stop_tokens
        self._thought = thought
        self._bans = bans
        self._repetition_penalty = params.repetition_penalty or 1
        self._tokens_until_min = params.min_tokens
        # These numbers were drawn for the next token and for the draft positions after it.
        self._random_numbers = deque[float]()
        self._num_used_numbers = 0

        temperature = params.temperature
        self.greedy = temperature is not None and temperature <= _MAX_GREEDY_TEMPERATURE
        self.penalised = bool(
            self._repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
        )
        biased_tokens, _ = self.bias
        self.biased = len(biased_tokens) > 0
        has_thinking_budget = thought is not None and params.thinking_token_budget is not None
        self.constrained = bool(grammar or params.min_tokens or has_thinking_budget or bans)
        self._adjusts_logits = self.penalised or self.constrained or self.biased
        self.is_argmax = self.greedy and not self._adjusts_logits and params.logprobs is None
        self.can_sample_ahead = not (self.penalised or self.constrained)

    @cached_property
    def _generator(self) -> np.random.Generator:
        seed = self.params.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def random(self) -> float:
        """Return the random number of the next token, and on further calls those of later tokens.

        `accept` starts again from the first position that is still open. So each position keeps
        its number, whether or not a draft was rejected there.
        """
        index = self._num_used_numbers
        if index == len(self._random_numbers):
            self._random_numbers.append(self._generator.random())
        self._num_used_numbers = index + 1
        return self._random_numbers[index]

    @property
    def only_grammar(self) -> Grammar | None:
        """Return the grammar if nothing else bears on which tokens are allowed, or else None."""
        if self._tokens_until_min > 0 or self._bans:
            return None
        if self._thought and self._thought.phase is not Phase.ANSWER:
            return None
        return self.grammar

    def allowed(self, vocab_size: int) -> Mask:
        """Return the mask of the tokens that may come next."""
        thought = self._thought
        may_stop = self._tokens_until_min <= 0
        if thought is None:
            mask = self._grammar_mask(vocab_size)
        elif thought.forced_token is not None:
            mask = np.zeros(mask_size(vocab_size), np.uint8)
            allow_tokens(mask, [thought.forced_token])
            return mask
        elif thought.grammar_waits and thought.phase is Phase.INSIDE:
            # While the grammar waits, any token may come but one that would leave it unanswered.
            mask = np.full(mask_size(vocab_size), 0xFF, np.uint8)
            may_stop = may_stop and thought.ends_in_calls
        else:
            mask = self._grammar_mask(vocab_size)
            if self.grammar and thought.grammar_waits and thought.optional_tokens:
                mask = mask.copy()
                allow_tokens(mask, thought.optional_tokens)

        if self._bans:
            mask = self._bans.apply(mask)
        if may_stop:
            return mask
        return self._without_stop_tokens(mask, vocab_size)

    def choose(self, raw_logits: Logits) -> Sample:
        """Sample a token, and leave the logits unchanged. Logprobs are those of the raw logits."""
        logits = raw_logits
        if self._adjusts_logits:
            logits = raw_logits.copy()
            self._adjust_in_place(logits)
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):  # An argmax points at a NaN if there is one.
            raise non_finite_logits_error()
        if not self.greedy:
            temperature = np.float32(self.params.temperature or 1)
            weights = np.exp((logits - logits[token]) / temperature)
            token = self._draw(weights)
        if self.params.logprobs is None:
            return Sample(token)
        return Sample(token, log_probabilities(raw_logits, token, self.params.logprobs))

    def accept(self, token: int, advance_grammar: bool = True) -> bool:
        """Record the token as the reply's next, and return whether it completes the grammar."""
        self._tokens_until_min -= 1
        self._num_used_numbers = 0
        if self._random_numbers:
            self._random_numbers.popleft()
        if self._bans:
            self._bans.accept(token)
        if self.penalised:
            self.generated[token] += 1
        if self.grammar is None or not advance_grammar:
            return False
        self.grammar.accept(token)
        return self.grammar.complete

    def _grammar_mask(self, vocab_size: int) -> Mask:
        """Return the grammar's mask, or one that allows every token if there is no grammar."""
        if self.grammar:
            return self.grammar.allowed()
        return np.full(mask_size(vocab_size), 0xFF, np.uint8)

    def _without_stop_tokens(self, mask: Mask, vocab_size: int) -> Mask:
        is_allowed = np.unpackbits(mask, count=vocab_size, bitorder="little")
        is_allowed[list(self._stop_tokens)] = 0
        if not is_allowed.any():  # A grammar may allow nothing but the end.
            return mask
        return np.packbits(is_allowed, bitorder="little")

    def _adjust_in_place(self, logits: Logits) -> None:
        """Apply the bias, then the penalties, and then the mask."""
        params = self.params
        biased_tokens, bias_values = self.bias
        logits[biased_tokens] += bias_values

        generated_tokens = np.fromiter(self.generated, int)
        penalty = self._repetition_penalty
        if penalty != 1:
            seen_tokens = np.union1d(self.prompt, generated_tokens)
            scores = logits[seen_tokens]
            logits[seen_tokens] = scores.clip(min=0) / penalty + scores.clip(max=0) * penalty
        counts = np.fromiter(self.generated.values(), np.float32)
        logits[generated_tokens] -= params.presence_penalty + params.frequency_penalty * counts

        if self.constrained:
            vocab_size = len(logits)
            banned_mask = ~self.allowed(vocab_size)
            is_banned = np.unpackbits(banned_mask, count=vocab_size, bitorder="little")
            logits[is_banned.view(bool)] = -np.inf

    def _draw(self, weights: Logits) -> int:
        """Draw a token in proportion to its weight. The largest weight must be 1.

        Top-k, top-p and min-p apply in that order, as in `transformers`. Each comes down to a
        minimum weight that a token must have.
        """
        params = self.params
        min_weight = 0.0
        if params.top_k and 0 < params.top_k < len(weights):
            min_weight = np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p is not None and params.top_p < 1:
            top_k_weights = weights[weights >= min_weight] if min_weight else weights
            min_weight = _top_p_min_weight(top_k_weights, params.top_p)
        min_weight = max(min_weight, params.min_p or 0)

        if not min_weight:
            return self._draw_index(weights)
        candidates = np.flatnonzero(weights >= min_weight)
        return int(candidates[self._draw_index(weights[candidates])])

    def _draw_index(self, weights: Logits) -> int:
        cumulative = weights.cumsum(dtype=np.float64)
        return int(np.searchsorted(cumulative, self.random() * cumulative[-1], side="right"))


def _top_p_min_weight(weights: Logits, top_p: float) -> float:
    """Return the smallest of the largest weights that together make up `top_p` of the total."""
    total = weights.sum(dtype=np.float64)
    # The weights under this bound add up to less than the tail, so they need no sorting.
    bound = min(1, (1 - top_p) * total / len(weights)) / 2
    descending = np.sort(weights[weights >= bound])[::-1]
    last_index = np.searchsorted(descending.cumsum(dtype=np.float64), top_p * total)
    min_weight: float = descending[min(last_index, len(descending) - 1)]
    return min_weight


def non_finite_logits_error() -> FloatingPointError:
    """Return the error for a model whose output has a NaN or an infinity."""
    return FloatingPointError(
        "the model's logits are not finite; if it runs in float16, set dtype to bfloat16 or float32"
    )


def log_probabilities(logits: Logits, token: int, num_top: int) -> list[tuple[int, float]]:
    """Return `token` and then the `num_top` likeliest tokens, each with its log-probability."""
    shifted = logits - logits.max()
    log_total = np.log(np.exp(shifted).sum())
    num_top = min(num_top, len(logits))
    top_tokens: list[int] = []
    if num_top:
        top_tokens = np.argpartition(logits, -num_top)[-num_top:].tolist()
        top_tokens.sort(key=lambda candidate: (-logits[candidate], candidate))
    tokens = [token, *top_tokens]
    return [(candidate, float(shifted[candidate] - log_total)) for candidate in tokens]
