"""Chooses the draft tokens that are worth a row of the next step. It runs on the scheduler thread.

A step costs as much as its rows plus the runner's `fixed_rows`. So a draft token pays if its chance
of being accepted beats the step's average yield for a row. For example, with 8 fixed rows, one
decode yields 1 token for 9 rows, and a draft token pays from the minimum chance of 0.2 on. With 16
decodes the yield is 16 for 24, and with the margin it needs a chance of 0.73.
"""

from engine._api.settings import Settings
from engine._drafting.drafter import DraftToken
from engine._runner.protocol import Runner, max_output_rows
from engine._scheduler.kv_cache.coordinator import KVCacheCoordinator
from engine._scheduler.plan import Drafts
from engine._scheduler.sequence import Sequence

_MARGIN = 1.1  # A longer step is also a longer wait for everything else.
_MIN_CHANCE = 0.2
_MIN_CHANCE_IF_RECURRENT = 0.5  # A rejection also costs the next step its draft.
_MTP_HEAD_COST = 1.25  # Its draft token takes a pass over the vocabulary, where others are free.
_MAX_OVERLAPPED_SEQUENCES = 32  # With more, the GPU's host has no time to draft.


class DraftPlanner:
    """Gives a step's spare rows to the likeliest draft tokens of all its sequences."""

    def __init__(self, runner: Runner, kv_cache: KVCacheCoordinator, settings: Settings) -> None:
        self._kv_cache = kv_cache
        self._fixed_rows = runner.fixed_rows
        self._overlapped = runner.asynchronous
        self._max_draft_tokens = settings.num_speculative_tokens
        self._max_rows = settings.max_num_batched_tokens
        self._max_output_rows = max_output_rows(settings)

    def plan(self, num_scheduled_tokens: dict[Sequence, int]) -> Drafts:
        """Return the drafts to add to a step. Their slots in the KV cache have been allocated."""
        num_sequences = len(num_scheduled_tokens)
        if not self._may_draft(num_sequences):
            return {}
        candidates = []
        for sequence in num_scheduled_tokens:
            candidates += [(token, sequence) for token in self._propose(sequence)]
        # Chances fall along a draft and the sort is stable, so each draft stays in order.
        candidates.sort(key=lambda candidate: -candidate[0].chance)

        num_rows = sum(num_scheduled_tokens.values())
        num_spare_rows = min(self._max_rows - num_rows, self._max_output_rows - num_sequences)
        drafts: Drafts = {}
        expected_gain = 0.0
        for num_taken, (token, sequence) in enumerate(candidates[: max(0, num_spare_rows)]):
            if token.chance < self._min_chance(num_rows + expected_gain, num_rows + num_taken):
                break
            drafts.setdefault(sequence, []).append(token)
            expected_gain += token.chance
        if not self._is_worth_a_stall(expected_gain, num_sequences):
            return {}
        return self._fit_in_kv_cache(drafts)

    def choose_for_mtp_head(self, sequences: list[Sequence]) -> list[Sequence]:
        """Return those of a step's sampled sequences for which the MTP head should draft."""
        num_sequences = len(sequences)
        if not self._may_draft(num_sequences):
            return []
        min_rate = _MTP_HEAD_COST * self._min_chance(num_sequences, num_sequences)
        chosen = []
        expected_gain = 0.0
        for sequence in sequences:
            if sequence.reply is None or sequence.finished or not sequence.is_decoding:
                continue
            acceptance_rate = sequence.reply.drafter.head_rate
            if acceptance_rate >= min_rate:
                chosen.append(sequence)
                expected_gain += acceptance_rate
        if not self._is_worth_a_stall(expected_gain, num_sequences):
            return []
        return chosen

    def _propose(self, sequence: Sequence) -> list[DraftToken]:
        """Return the draft tokens that may follow a decoding sequence's last token."""
        reply = sequence.reply
        if (
            reply is None
            or not sequence.is_decoding
            or sequence.num_tokens <= reply.num_prompt_tokens
        ):
            return []
        # The step gives one token more than its draft has, and no row may outgrow the valid KV.
        max_length = min(reply.max_sequence_length - 1, sequence.recompute_past_length)
        max_tokens = min(self._max_draft_tokens, max_length - sequence.num_tokens)
        if max_tokens <= 0:
            return []
        # The drafter has not seen a pending token, so its first proposal stands for that one.
        num_pending = sequence.num_pending_tokens
        grammar = reply.sampler.only_grammar
        proposed = reply.drafter.propose(sequence.token_ids, num_pending + max_tokens, grammar)
        return proposed[num_pending:]

    def _fit_in_kv_cache(self, drafts: Drafts) -> Drafts:
        fitted = {}
        for sequence, draft in drafts.items():
            num_tokens = self._kv_cache.allocate_draft_slots(sequence, len(draft))
            if num_tokens > 0:
                fitted[sequence] = draft[:num_tokens]
        return fitted

    def _min_chance(self, expected_tokens: float, num_rows: int) -> float:
        """Return the least chance that pays for one more row in a step with this yield."""
        chance = _MARGIN * expected_tokens / (self._fixed_rows + num_rows)
        if self._kv_cache.can_roll_back:
            return max(_MIN_CHANCE, chance)
        # After a rejection, the accepted rows are computed a second time.
        return max(_MIN_CHANCE_IF_RECURRENT, 2 * chance / (1 + chance))

    def _may_draft(self, num_sequences: int) -> bool:
        if self._overlapped and num_sequences > _MAX_OVERLAPPED_SEQUENCES:
            return False
        return self._max_draft_tokens > 0

    def _is_worth_a_stall(self, expected_gain: float, num_sequences: int) -> bool:
        """Return whether the gain outweighs the time for which a GPU would idle.

        The host cannot plan the next step before it knows how much of each draft was accepted.
        """
        if not self._overlapped:
            return True
        idle_share = 0.25 + num_sequences / (2 * _MAX_OVERLAPPED_SEQUENCES)
        return expected_gain > idle_share * num_sequences
