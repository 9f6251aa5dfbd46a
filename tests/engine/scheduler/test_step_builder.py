from array import array

import numpy as np

from engine._api.encoded import Grid
from engine._inputs.sequence.build import build_sequence
from engine._pooling.pooler import HiddenStateQuery, Pooler
from engine._scheduler.plan import StepPlan
from engine._scheduler.sequence import Span
from engine._scheduler.step_builder import build_step, take_queries


def running(token_ids, spans, num_computed_tokens, block_table):
    sequence = build_sequence(token_ids, spans, None, ())
    sequence.num_computed_tokens = num_computed_tokens
    sequence.blocks.block_table = array("i", block_table)
    return sequence


def test_a_step_names_each_token_of_decodes_and_prefills():
    image = Span("a", [1, 2, 3, 4], None, np.arange(4), Grid(2, 2))
    stream = running([*range(17)], [image], 17, [8, 9])
    stream.num_pending_tokens = 1
    midway = running([*range(20, 30)], [image], 3, [5])
    ending = running([40, 41], [], 0, [7])
    step, sampled = build_step(StepPlan({stream: 1, midway: 3, ending: 2}), {stream: 0})
    assert {array.dtype for array in step.arrays()} == {np.dtype(np.int32)}
    assert step.token_ids.tolist() == [-1, 23, 24, 25, 40, 41]
    assert step.positions.tolist() == [17, 3, 4, 5, 0, 1]
    assert step.rope_positions.tolist() == [
        [15, 1, 1, 3, 0, 1],
        [15, 2, 2, 3, 0, 1],
        [15, 1, 2, 3, 0, 1],
    ]
    assert step.sequences.tolist() == [0, 1, 1, 1, 2, 2]
    assert step.block_tables.tolist() == [[8, 9], [5, 0], [7, 0]]
    assert (step.output_rows.tolist(), sampled) == ([0, 5], [stream, ending])
    assert step.media_rows.tolist() == [-1, 0, 1, -1, -1, -1]
    assert np.concatenate(step.embeddings).tolist() == [2, 3]


class Rows(Pooler):
    def query(self, rows):
        return HiddenStateQuery(rows)

    def take(self, result):
        return True


def test_a_pooler_gets_each_of_its_rows_once_and_no_sample():
    def pooled(start, end, num_computed_tokens):
        sequence = running([*range(9)], [], num_computed_tokens, [1])
        sequence.pooler = Rows(start, end)
        return sequence

    last, early, again = pooled(8, 9, 6), pooled(8, 9, 0), pooled(3, 8, 0)
    plan = StepPlan({last: 3, early: 4, again: 9})
    assert build_step(plan, {})[1] == []
    assert take_queries(plan) == {
        last: HiddenStateQuery(range(2, 3)),
        again: HiddenStateQuery(range(10, 15)),
    }
    assert take_queries(plan) == {}
