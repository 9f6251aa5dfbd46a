"""Picks a token from one row of logits.

In numpy: on a CPU its argmax, exp and partition are many times faster than torch's.
"""

from collections import Counter, deque
from collections.abc import Iterable, Sequence, Set
from functools import cached_property

import msgspec
import numpy as np
from numpy.typing import NDArray

from engine._api.params import SamplingParams
from engine._grammars.grammar import Grammar
from engine._sampling.bans import Bans
from engine._sampling.thought import Phase, Thought

Logits = NDArray[np.float32]
Bias = tuple[NDArray[np.intp], Logits]  # tokens, and what their logits gain
# Unlike a mask, a bias is sent to a GPU once, and lets a whole draft be sampled in one launch. It
# is finite, so that a grammar which allows no other token still gets its reply.
_SUPPRESSED = -1e9


class Sample(msgspec.Struct, frozen=True, gc=False):
    token: int
    logprobs: Sequence[tuple[int, float]] = ()  # the token's own, then the likeliest; if asked for


def bias_of(params: SamplingParams, suppressed: Iterable[int] = ()) -> Bias:
    """Return the request's `logit_bias`, with a bias that rules out each `suppressed` token."""
    bias = {**(params.logit_bias or {}), **dict.fromkeys(suppressed, _SUPPRESSED)}
    return np.array(list(bias), np.intp), np.array(list(bias.values()), np.float32)


def penalised_tokens(params: SamplingParams, prompt: Sequence[int]) -> NDArray[np.intp]:
    """Return the prompt's distinct tokens, if there is a repetition penalty to apply to them."""
    if params.repetition_penalty in (None, 1):
        return np.zeros(0, np.intp)
    return np.unique(prompt)


class Sampler:
    """One reply's random state and penalties. A seed gives the same tokens in any batch.

    `prompt` comes from `penalised_tokens`. A request's choices share it and `bias`.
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
        self.greedy = params.temperature is not None and params.temperature <= 1e-5
        self._repetition = params.repetition_penalty or 1
        self.penalised = bool(
            self._repetition != 1 or params.presence_penalty or params.frequency_penalty
        )
        self._thought, bounded = thought, thought and params.thinking_token_budget is not None
        # Whether to ask what is `allowed`.
        self.constrained = bool(grammar or params.min_tokens or bounded or bans)
        self._bans = bans
        self.bias = bias or bias_of(params)
        self.biased = len(self.bias[0]) > 0
        self._adjusts = self.penalised or self.constrained or self.biased
        self.plain = self.greedy and not self._adjusts and params.logprobs is None  # an argmax
        # Whether it can choose for several positions before it has accepted the first.
        self.foreseeable = not (self.penalised or self.constrained)
        self._numbers, self._used = deque[float](), 0
        self.prompt = prompt
        self.generated: Counter[int] = Counter()  # if it is penalised
        self.grammar = grammar
        self._stop_tokens = stop_tokens
        self._owed = params.min_tokens

    @cached_property
    def _generator(self) -> np.random.Generator:
        seed = self.params.seed
        return np.random.default_rng(None if seed is None else seed % 2**64)

    def random(self) -> float:
        """The next token's number, and then each later one's, until a token is accepted."""
        if self._used == len(self._numbers):
            self._numbers.append(self._generator.random())
        self._used += 1
        return self._numbers[self._used - 1]

    @property
    def only_grammar(self) -> Grammar | None:
        """Its grammar, if nothing else bears on what is allowed."""
        thinking = self._thought and self._thought.phase is not Phase.ANSWER
        return self.grammar if self._owed <= 0 and not (thinking or self._bans) else None

    def allowed(self, vocabulary: int) -> NDArray[np.uint8]:
        """A bit for each token, the lowest first: whether it may come next."""
        grammar, thought, size = self.grammar, self._thought, -(-vocabulary // 8)
        if thought and thought.forced is not None:
            return _with(np.zeros(size, np.uint8), thought.forced)
        # While a grammar waits, any token may come but one that would leave it unanswered.
        waits = thought and thought.grammar_waits and thought.phase is Phase.INSIDE
        bits = grammar.allowed() if grammar and not waits else np.full(size, 255, np.uint8)
        if grammar and thought and thought.grammar_waits and thought.optional:
            bits = _with(bits.copy(), *thought.optional)
        if self._bans:
            bits = self._bans.apply(bits)
        unanswered = waits and not (thought and thought.ends_in_calls)
        if self._owed <= 0 and not unanswered:
            return bits
        others = np.unpackbits(bits, count=vocabulary, bitorder="little")
        others[list(self._stop_tokens)] = 0
        # A grammar may allow nothing but the end.
        return np.packbits(others, bitorder="little") if others.any() else bits

    def choose(self, raw: Logits) -> Sample:
        logits = self._adjusted(raw.copy()) if self._adjusts else raw
        token = int(logits.argmax())
        if not np.isfinite(logits[token]):  # argmax points at a NaN if there is one
            raise not_finite()
        if not self.greedy:
            temperature = np.float32(self.params.temperature or 1)
            token = self._draw(np.exp((logits - logits[token]) / temperature))
        count = self.params.logprobs
        return Sample(token, () if count is None else log_probabilities(raw, token, count))

    def accept(self, token: int, parsed: bool = True) -> bool:
        """Whether the token completes the grammar, which sees it only if it is `parsed`."""
        self._owed, self._used = self._owed - 1, 0
        if self._numbers:
            self._numbers.popleft()
        if self._bans:
            self._bans.accept(token)
        if self.penalised:
            self.generated[token] += 1
        if self.grammar is None or not parsed:
            return False
        self.grammar.accept(token)
        return self.grammar.complete

    def _adjusted(self, logits: Logits) -> Logits:
        params, generated = self.params, np.fromiter(self.generated, int)
        logits[self.bias[0]] += self.bias[1]
        if (repetition := self._repetition) != 1:
            seen = np.union1d(self.prompt, generated)
            scores = logits[seen]
            logits[seen] = scores.clip(min=0) / repetition + scores.clip(max=0) * repetition
        counts = np.fromiter(self.generated.values(), np.float32)
        logits[generated] -= params.presence_penalty + params.frequency_penalty * counts
        if self.constrained:
            banned = np.unpackbits(~self.allowed(len(logits)), count=len(logits), bitorder="little")
            logits[banned.view(bool)] = -np.inf
        return logits

    def _draw(self, weights: Logits) -> int:
        """Top-k, then top-p, then min-p, as in `transformers`. The largest weight is 1."""
        params = self.params
        floor = 0.0
        if params.top_k and 0 < params.top_k < len(weights):
            floor = np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p is not None and params.top_p < 1:
            kept = weights[weights >= floor] if floor else weights
            total = kept.sum(dtype=np.float64)
            # Those under this bound add up to less than the tail, so they need no sorting.
            bound = min(1, (1 - params.top_p) * total / len(kept)) / 2
            ordered = np.sort(kept[kept >= bound])[::-1]
            last = np.searchsorted(ordered.cumsum(dtype=np.float64), params.top_p * total)
            floor = ordered[min(last, len(ordered) - 1)]
        floor = max(floor, params.min_p or 0)
        tokens = np.flatnonzero(weights >= floor) if floor else None
        sums = (weights if tokens is None else weights[tokens]).cumsum(dtype=np.float64)
        index = np.searchsorted(sums, self.random() * sums[-1], side="right")
        return int(index if tokens is None else tokens[index])


def _with(bits: NDArray[np.uint8], *tokens: int) -> NDArray[np.uint8]:
    for token in tokens:
        bits[token // 8] |= 1 << token % 8
    return bits


def not_finite() -> FloatingPointError:
    return FloatingPointError(
        "the model's logits are not finite; if it runs in float16, set dtype to bfloat16 or float32"
    )


def log_probabilities(logits: Logits, token: int, count: int) -> list[tuple[int, float]]:
    """The chosen token and then the `count` likeliest, each with its log-probability."""
    shifted = logits - logits.max()
    scale = np.log(np.exp(shifted).sum())
    count = min(count, len(logits))
    top = np.argpartition(logits, -count)[-count:].tolist() if count else []
    top.sort(key=lambda candidate: (-logits[candidate], candidate))
    return [(candidate, float(shifted[candidate] - scale)) for candidate in (token, *top)]
