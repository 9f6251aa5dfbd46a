from array import array

import numpy as np

from engine._api.encoded import Grid
from engine._pooling.pooler import HiddenStateQuery, Pooler
from engine._scheduler.sequence import Held, Sequence, Span
from engine._scheduler.step_builder import build_queries, build_step


def test_a_step_names_each_token_of_streams_and_prompts():
    def with_picture(tokens, **fields):
        picture = Span("a", [1, 2, 3, 4], None, np.arange(4), Grid(2, 2))
        return Sequence(tokens, [picture], None, **fields)

    stream = with_picture([*range(17), -1], computed=17, held=Held(array("i", [8, 9])))
    midway = with_picture([*range(20, 30)], computed=3, held=Held(array("i", [5])))
    ending = Sequence([40, 41], [], None, held=Held(array("i", [7])))
    step, sampled = build_step([(stream, 1), (midway, 3), (ending, 2)], {})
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
    def result(start, end, computed):
        held = Held(array("i", [1]))
        return Sequence(
            [*range(9)], [], None, pooler=Rows(start, end), computed=computed, held=held
        )

    last, early, again = result(8, 9, 6), result(8, 9, 0), result(3, 8, 0)
    scheduled = [(last, 3), (early, 4), (again, 9)]
    assert build_step(scheduled, {})[1] == []
    assert build_queries(scheduled) == {
        last: HiddenStateQuery(range(2, 3)),
        again: HiddenStateQuery(range(10, 15)),
    }
    assert build_queries(scheduled) == {}
