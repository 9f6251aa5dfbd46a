"""Gathers what the event loop must hear of each sequence. It runs on the scheduler thread."""

import logging
from typing import TypeAlias

from engine._api.errors import EngineError, summarise
from engine._api.results import Output
from engine._pooling.pooler import QueryResult
from engine._sampling.sampler import Sample
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence

# None says that a sequence which wants no reply has its embeddings, or its pooler's result.
Outcomes: TypeAlias = list[tuple[Sequence, Output | EngineError | None]]


class OutcomeQueue:
    """Turns the device's results into outcomes. An error in one fails that sequence alone."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.num_generated_tokens = 0
        self._scheduler = scheduler
        self._outcomes: Outcomes = []

    def add_sample(self, sequence: Sequence, sample: Sample | Exception) -> Output | None:
        """Give a sampled token to the sequence's reply, and return what the reply makes of it.

        Return None if that fails, in which case the sequence has been removed.
        """
        assert sequence.reply is not None
        try:
            if isinstance(sample, Exception):
                raise sample
            output = sequence.reply.next(sample, sequence.num_cached_tokens)
        except Exception as error:
            self.fail([sequence], error)
            return None
        if sequence.stages.current == "prefill" and output.finish_reason is None:
            sequence.stages.enter("decode")
        self.num_generated_tokens += 1
        self._outcomes.append((sequence, output))
        return output

    def add_query_result(self, sequence: Sequence, result: QueryResult | Exception) -> None:
        """Give hidden states to the sequence's pooler. Its last ones end a sequence with no reply.

        The choices of a request share a pooler, so it takes a finished choice's results too.
        """
        assert sequence.pooler is not None
        try:
            if isinstance(result, Exception):
                raise result
            is_complete = sequence.pooler.take(result)
        except Exception as error:
            if not sequence.finished:
                self.fail([sequence], error)
            return
        if is_complete and sequence.reply is None and not sequence.finished:
            self._scheduler.remove(sequence)
            self._outcomes.append((sequence, None))

    def fail(self, sequences: list[Sequence], error: Exception) -> None:
        """Remove these sequences, with the error as their outcome."""
        if not isinstance(error, EngineError):
            logging.getLogger("foveal").error("A request failed on the device", exc_info=error)
        for sequence in sequences:
            self._scheduler.remove(sequence)
            if isinstance(error, EngineError):
                self._outcomes.append((sequence, error))
            else:
                self._outcomes.append((sequence, EngineError(summarise(error))))

    def take_all(self) -> Outcomes:
        """Return the outcomes since the last call."""
        outcomes = self._outcomes
        self._outcomes = []
        outcomes += [(sequence, None) for sequence in self._scheduler.encoded]
        self._scheduler.encoded.clear()
        return outcomes
