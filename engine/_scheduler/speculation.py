"""Decides which guesses join a step as drafts, by their chances and by how full the step is."""

from engine._api.settings import Settings
from engine._drafting.drafter import DraftToken
from engine._runner.protocol import Runner, most_outputs
from engine._scheduler.kv_cache import KVCache
from engine._scheduler.scheduler import Scheduled
from engine._scheduler.sequence import Sequence

Drafts = dict[Sequence, list[DraftToken]]

_MARGIN = 1.1  # as a longer step is also a longer wait for everything else
_LEAST_CHANCE = 0.2
_LEAST_WITH_STATES = 0.5  # as a rejection also costs the next step its draft
_HEAD_COST = 1.25  # beside a guess that comes free, as its own takes a pass over the vocabulary
_MOST_ASYNCHRONOUS = 32  # streams, beyond which the host has no time to guess


class Speculation:
    """A step takes as long as its rows and the runner's `fixed_rows`. So a guess pays if it is
    likelier to give a token than the average one of all those."""

    def __init__(self, runner: Runner, cache: KVCache, settings: Settings) -> None:
        self._cache, self._fixed_rows = cache, runner.fixed_rows
        self._asynchronous, self._short_context = runner.asynchronous, runner.layout.short_context
        self._most, self._most_rows = (
            settings.num_speculative_tokens,
            settings.max_num_batched_tokens,
        )
        self._most_outputs = most_outputs(settings)

    def plan(self, scheduled: Scheduled) -> Drafts:
        """Each has room in the cache, and `KVCache.advance` can stop short of any of them."""
        if not self._may_draft(len(scheduled)):
            return {}
        rows = sum(count for _, count in scheduled)
        room = min(self._most_rows - rows, self._most_outputs - len(scheduled))
        offers = [(guess, each) for each, _ in scheduled for guess in self._guesses(each)]
        offers.sort(key=lambda offer: -offer[0].chance)  # stable, so each one's stay in order
        drafts: Drafts = {}
        gain = 0.0
        for taken, (guess, sequence) in enumerate(offers[: max(0, room)]):
            if guess.chance < self._price(rows + gain, rows + taken):
                break
            drafts.setdefault(sequence, []).append(guess)
            gain += guess.chance
        if not self._worth_waiting(gain, len(scheduled)):
            return {}
        fitted = {s: draft[: self._cache.extend(s, len(draft))] for s, draft in drafts.items()}
        return {sequence: draft for sequence, draft in fitted.items() if draft}

    def wanting_head(self, sequences: list[Sequence]) -> list[Sequence]:
        """Of those that a step has just given a token: whom the model's own guess would serve."""
        if not self._may_draft(count := len(sequences)):
            return []
        least = _HEAD_COST * self._price(count, count)
        rates = {s: s.reply.drafter.head_rate for s in sequences if s.reply and _is_stream(s)}
        wanting = [sequence for sequence, rate in rates.items() if rate >= least]
        return wanting if self._worth_waiting(sum(map(rates.__getitem__, wanting)), count) else []

    def _price(self, tokens: float, rows: int) -> float:
        """The least chance that pays for one more row, in a step that is likely to give so many."""
        price = _MARGIN * tokens / (self._fixed_rows + rows)
        if self._cache.state_size:  # after a rejection, the accepted rows are computed again
            return max(_LEAST_WITH_STATES, 2 * price / (1 + price))
        return max(_LEAST_CHANCE, price)

    def _may_draft(self, sequences: int) -> bool:
        return bool(self._most) and not (self._asynchronous and sequences > _MOST_ASYNCHRONOUS)

    def _worth_waiting(self, gain: float, sequences: int) -> bool:
        """The host cannot prepare the next step before it knows how much of a draft was right."""
        idle_share = 0.25 + sequences / (2 * _MOST_ASYNCHRONOUS)
        return not self._asynchronous or gain > idle_share * sequences

    def _guesses(self, sequence: Sequence) -> list[DraftToken]:
        if (reply := sequence.reply) is None or not _is_stream(sequence):
            return []
        tokens = sequence.tokens
        if len(tokens) <= reply.prompt_tokens:
            return []
        most = min(self._most, reply.longest - 1 - len(tokens))
        if self._short_context and not sequence.long:
            most = min(most, self._short_context - len(tokens))
        if most <= 0:
            return []
        unread = tokens[-1] < 0  # then the first guess is of that one
        return reply.drafter.guess(tokens, most + unread, reply.sampler.only_grammar)[unread:]


def _is_stream(sequence: Sequence) -> bool:
    return sequence.uncomputed == 1 and not sequence.finished
