"""The scheduler against a stand-in for the device, which checks every slot that would be read."""

import random
from collections import Counter

import numpy as np
import pytest

from engine._models.step import Tile
from engine._ops.paging import BLOCK
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Sequence, Span


def make(arrival, *pieces, salt=""):
    """A piece is a list of tokens, or the name of a tile of 20 tokens."""
    tokens, spans = [], []
    for piece in pieces:
        if isinstance(piece, str):
            places = list(range(len(tokens), len(tokens) + 20))
            spans.append(Span(salt + piece, places, Tile({}, 20, key=salt + piece)))
        tokens += [0] * 20 if isinstance(piece, str) else piece
    sequence = Sequence(tokens, spans, "root" + salt, arrival=arrival)
    sequence.extend_keys()
    return sequence


class Device:
    """A slot of its cache holds a digest of all that the true keys and values depend on."""

    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.slots = {}
        self.encoded = []

    def encode(self):
        for tile in self.scheduler.next_tiles(0):
            self.encoded.append(tile.key)
            self.scheduler.finish_tile(tile.key, np.array([tile.key], "U10"))

    def step(self, limit=1000):
        work = self.scheduler.schedule(limit)
        for sequence, count in work:
            assert 0 < count <= sequence.uncomputed
            start, digest = sequence.computed, sequence.root_key
            media = {at: span for span in sequence.spans for at in span.positions}
            for at, token in enumerate(sequence.tokens[: start + count]):
                digest = hash((digest, token, at in media and media[at].key))
                slot = (sequence.blocks[at // BLOCK], at % BLOCK)
                if at < start:
                    assert self.slots[slot] == digest
                else:
                    assert at not in media or media[at].embeddings[0] == media[at].key
                    self.slots[slot] = digest
            self.scheduler.kv_cache.advance(sequence, count)
            if not sequence.uncomputed:
                sequence.tokens.append(digest % 3 + 1)
        return dict(work)


@pytest.mark.parametrize("seed", range(40))
def test_random_arrivals_aborts_and_preemptions_leave_everything_accounted_for(seed):
    rng = random.Random(seed)
    max_seqs, budget = rng.choice([1, 3, 8]), rng.choice([1, 2, 5, 64])
    scheduler = Scheduler(rng.choice([9, 12, 40]), max_seqs, budget, rng.choice([0, 80, 10**6]))
    device, ends = Device(scheduler), {}
    pieces = ["a", "b", "c", [1] * 16, [2] * 7, [3] * 25, [1]]
    for turn in range(20_000):
        if turn < 300 and rng.random() < 0.15:
            sequence = make(turn, *rng.choices(pieces, k=rng.randint(1, 4)), salt=rng.choice("xxy"))
            ends[sequence] = len(sequence.tokens) + rng.randint(1, 40)
            scheduler.add(sequence)
        if rng.random() < 0.4:
            device.encode()
        assert sum(device.step(rng.choice([3, 100])).values()) <= budget
        for sequence, end in list(ends.items()):
            if len(sequence.tokens) >= end or rng.random() < 0.001:
                scheduler.remove(sequence)
                del ends[sequence]
        queued = scheduler.encoding + scheduler.waiting + scheduler.running
        assert Counter(queued) == Counter(list(ends))
        assert len(scheduler.running) <= max_seqs
        assert not any(s.blocks for s in scheduler.encoding + scheduler.waiting)
        assert scheduler.kv_cache.pool.in_use == len(
            {b for s in scheduler.running for b in s.blocks}
        )
        if turn > 300 and scheduler.idle:
            break
    assert scheduler.idle
    capacity = scheduler.kv_cache.pool.capacity
    assert sorted(scheduler.kv_cache.pool.take([], capacity)) == list(range(capacity))
    assert scheduler.kv_cache.pool.cached == 0


def start(*sequences, blocks=1000, max_seqs=100, budget=100):
    device = Device(Scheduler(blocks, max_seqs, budget, 10**6))
    for sequence in sequences:
        device.scheduler.add(sequence)
    return device


def test_streams_go_first_and_a_question_overtakes_a_book():
    stream, book, question = make(0, [1]), make(1, [2] * 900), make(2, [3] * 10)
    assert start(stream, book, question).step(40) == {stream: 1, book: 30, question: 10}


@pytest.mark.parametrize("budget", [1, 2, 8])
def test_a_budget_under_the_number_of_streams_starves_nobody(budget):
    sequences = [make(n, [n]) for n in range(12)] + [make(12, [1] * 30)]
    device = start(*sequences, budget=budget)
    for _ in range(150):
        device.step()
    assert all(sequence.computed >= 5 for sequence in sequences)
    assert sequences[-1].computed >= 30


def test_tiles_are_encoded_in_arrival_order_and_once():
    device = start(make(2, "c", "a", [1]), make(0, "a", "b", "a", [1]), make(1, "d", [1]))
    for _ in range(9):
        device.encode()
    assert device.encoded == ["a", "b", "d", "c"]


def test_requests_waiting_for_a_tower_do_not_hold_up_text():
    text = make(1, [1, 2])
    assert start(make(0, [1], "a", [1]), text, max_seqs=1).step() == {text: 2}


def test_simultaneous_requests_compute_a_shared_prefix_once():
    sequences = [make(n, [9] * 64, [n, n]) for n in range(8)]
    device, computed = start(*sequences, budget=20), 0
    while any(sequence.computed < 66 for sequence in sequences):
        work = device.step()
        computed += sum(n for sequence, n in work.items() if sequence.computed <= 66)
    assert computed == 64 + 8 * 2


def test_a_follower_goes_on_when_its_leader_is_aborted():
    leader, follower = make(0, [9] * 64), make(1, [9] * 64)
    device = start(leader, follower)
    assert device.step(20) == {leader: 20}
    device.scheduler.remove(leader)
    assert device.step() == {follower: 48}


def test_the_youngest_is_preempted():
    old, young = make(0, [1] * 16), make(1, [2] * 16)
    device = start(old, young, blocks=2)
    assert device.step() == {old: 16, young: 16}
    assert device.step() == {old: 1}
    assert (device.scheduler.preemptions, device.scheduler.waiting) == (1, [young])


def test_the_encoder_need_not_run_far_ahead_of_sequences_that_cannot_start():
    device = Device(Scheduler(1000, 1, 100, encoder_bytes=50))
    for arrival, name in enumerate("abc"):
        device.scheduler.add(make(arrival, name, [1]))
    enough = [device.encode() or device.scheduler.has_encoded_enough() for _ in range(2)]
    device.step()
    assert [*enough, device.scheduler.has_encoded_enough()] == [False, True, False]
