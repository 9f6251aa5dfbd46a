"""Turns what a step has computed into its sequences' tokens, poolers and errors."""

import logging
from typing import TypeAlias

from engine._api.errors import EngineError, summarise
from engine._api.results import Output
from engine._drafting.drafter import DraftToken
from engine._runner.protocol import ReadQueries, ReadSamples, Runner
from engine._sampling.sampler import Sample, Sampler
from engine._scheduler.masks import MaskScheduler
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence
from engine._scheduler.speculation import Drafts

# None says that a sequence which asked for no reply has its embeddings, or its pooler.
Outcomes: TypeAlias = list[tuple[Sequence, Output | EngineError | None]]


def _sampler(sequence: Sequence | None) -> Sampler | None:
    if sequence is None or sequence.finished or sequence.reply is None:
        return None
    return sequence.reply.sampler


class Collector:
    """An error of a single request becomes that one's outcome."""

    def __init__(self, runner: Runner, scheduler: Scheduler, masks: MaskScheduler) -> None:
        self._runner = runner
        self._scheduler = scheduler
        self._masks = masks
        self._unread: tuple[list[Sequence | None], ReadSamples] | None = None  # of the last step
        self.queried: tuple[list[Sequence], ReadQueries] | None = None
        self._outcomes: Outcomes = []
        self.generated = self.drafts = self.drafted = self.accepted = 0

    @property
    def waiting(self) -> bool:
        return bool(self._unread or self.queried)

    def sample(self, sequences: list[Sequence | None]) -> None:
        """Sample the row of each sequence. A row that has None is left unused.

        `read` puts each sample in place of its sequence's last token.
        """
        if sequences:
            self._unread = sequences, self._runner.sample(list(map(_sampler, sequences)))

    def read(self) -> bool:
        """Whether there was anything to wait for."""
        return self._read_queries() | self._read_samples()  # a first token comes with its pooler

    def verify(self, sequences: list[Sequence], drafts: Drafts, delayed: set[Sequence]) -> None:
        """Samples and reads each one's rows in turn, for as long as they agree with its draft.

        So each token is chosen from the logits, and in the state, that it would have had without.
        The `delayed` sequences have no mask yet, and get no token.
        """
        self._read_queries()
        left, total = dict[Sequence, range](), 0
        for sequence in sequences:
            left[sequence] = range(total, total := total + 1 + len(drafts.get(sequence, ())))
        self.drafts += len(drafts)
        self.drafted += total - len(sequences)
        left = {each: rows for each, rows in left.items() if each not in delayed}
        while left := {each: rows for each, rows in left.items() if rows and not each.finished}:
            samplers: list[Sampler | None] = [None] * total
            for sequence, rows in left.items():
                sampler = _sampler(sequence)
                for row in rows if sampler and self._goes_ahead(sampler) else rows[:1]:
                    samplers[row] = sampler
            samples = self._runner.sample(samplers)()
            for sequence, rows in left.items():
                draft = drafts.get(sequence, [])
                while rows and samplers[rows[0]]:
                    agrees = self._take_drafted(sequence, samples[rows[0]], draft, len(rows) - 1)
                    rows = rows[1:] if agrees else range(0)
                left[sequence] = rows
            for sequence in self._masks.prepare(each for each, rows in left.items() if rows):
                del left[sequence]  # The rest of its draft counts as rejected.

    def _goes_ahead(self, sampler: Sampler) -> bool:
        """On a GPU a wait costs more than a row sampled in vain, and on a CPU less."""
        return sampler.plain or (sampler.foreseeable and self._runner.asynchronous)

    def _take_drafted(
        self, sequence: Sequence, sample: Sample | Exception, draft: list[DraftToken], left: int
    ) -> bool:
        """Whether to go on to the next row. The last `left` tokens of the draft are undecided."""
        cache, reply, agrees = self._scheduler.kv_cache, sequence.reply, False
        if reply and isinstance(sample, Sample):
            agrees = reply.agrees(sample.token, draft[len(draft) - left :])
        if draft and not cache.state_size:
            cache.advance(sequence, 1)
        elif draft and not left:  # or the next step computes those that were accepted again
            cache.advance(sequence, 1 + len(draft))
        sequence.tokens.append(-1)
        self._take(sequence, sample)
        self.accepted += agrees
        return agrees and not sequence.finished

    def _read_queries(self) -> bool:
        if self.queried is None:
            return False
        (sequences, read), self.queried = self.queried, None
        for sequence, result in zip(sequences, read(), strict=True):
            assert sequence.pooler is not None
            # The choices of a request share a pooler, so it takes a finished one's rows too.
            try:
                if isinstance(result, Exception):
                    raise result
                complete = sequence.pooler.take(result)
            except Exception as error:
                if not sequence.finished:
                    self.fail([sequence], error)
                continue
            if complete and sequence.reply is None and not sequence.finished:
                self._scheduler.remove(sequence)
                self._outcomes.append((sequence, None))
        return True

    def _read_samples(self) -> bool:
        if self._unread is None:
            return False
        (sequences, read), self._unread = self._unread, None
        for sequence, sample in zip(sequences, read(), strict=True):
            if sequence:
                self._take(sequence, sample)
        return True

    def _take(self, sequence: Sequence, sample: Sample | Exception) -> None:
        """In place of its last token, which stands for this one."""
        if sequence.finished or sequence.reply is None:
            return
        try:
            if isinstance(sample, Exception):
                raise sample
            output = sequence.reply.next(sample, sequence.cached or 0)
        except Exception as error:
            self.fail([sequence], error)
            return
        sequence.tokens[-1] = sample.token
        self.generated += 1
        self._outcomes.append((sequence, output))
        if output.finish_reason:
            self._scheduler.remove(sequence)

    def fail(self, sequences: list[Sequence], error: Exception) -> None:
        if not isinstance(error, EngineError):
            logging.getLogger("foveal").error("A request failed on the device", exc_info=error)
        for sequence in sequences:
            self._scheduler.remove(sequence)
            told = error if isinstance(error, EngineError) else EngineError(summarise(error))
            self._outcomes.append((sequence, told))

    def take_outcomes(self) -> Outcomes:
        outcomes, self._outcomes = self._outcomes, []
        outcomes += [(sequence, None) for sequence in self._scheduler.encoded]
        self._scheduler.encoded.clear()
        return outcomes
