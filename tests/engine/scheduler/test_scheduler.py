"""The scheduler against a stand-in for the device, which checks every slot that would be read."""

import random
from collections import Counter

import numpy as np
import pytest

from engine._inputs.sequence.build import build_sequence
from engine._models.step import Tile
from engine._ops.paging import BLOCK_SIZE, KVCacheLayout
from engine._scheduler.plan import StepPlan
from engine._scheduler.scheduler import Scheduler
from engine._scheduler.sequence import Span
from engine._scheduler.step_builder import build_step

PLAIN = KVCacheLayout(1)
WINDOWED = KVCacheLayout(1, window=24, window_blocks=2)
RECURRENT = KVCacheLayout(1, state_blocks=3)
LAYOUTS = [PLAIN, WINDOWED, RECURRENT, KVCacheLayout(1, 9, 1, 1)]
TURN_END = 99


def make(arrival, *pieces, salt=""):
    """A piece is a list of tokens, or the name of a tile of 20. A capital one attends both ways."""
    tokens, spans = [], []
    for piece in pieces:
        if isinstance(piece, str):
            places, tile = (
                list(range(len(tokens), len(tokens) + 20)),
                Tile({}, 20, mm_hash=salt + piece),
            )
            spans.append(
                Span(salt + piece, places, tile, bidirectional=piece.isupper(), ends_item=True)
            )
        tokens += [0] * 20 if isinstance(piece, str) else piece
    sequence = build_sequence(tokens, spans, "root" + salt, {TURN_END})
    sequence.arrival = arrival
    return sequence


class Device:
    """A slot of its cache holds a digest of all that the true keys and values depend on."""

    def __init__(self, scheduler, layout):
        self.scheduler, self.layout = scheduler, layout
        self.blocks = {}
        self.encoded = []

    def encode(self):
        for tile in self.scheduler.schedule_tiles(0):
            self.encoded.append(tile.mm_hash)
            self.scheduler.finish_tile(tile.mm_hash, np.array([tile.mm_hash] * 20, "U1"))

    def step(self, limit=1000):
        work = self.scheduler.schedule(limit)
        if not work:
            return {}
        step, _ = build_step(StepPlan(work), {})
        lasts = [self.compute(step, row, *each) for row, each in enumerate(work.items())]
        for (sequence, count), last in zip(work.items(), lasts, strict=True):
            self.scheduler.kv_cache.advance(sequence, count)
            if not sequence.num_uncomputed_tokens:
                sequence.token_ids.append(last % 3 + 1)
        return work

    def compute(self, step, row, sequence, count):
        assert 0 < count <= sequence.num_uncomputed_tokens
        start, end, digest = (
            sequence.num_computed_tokens,
            sequence.num_computed_tokens + count,
            sequence.root_hash,
        )
        assert step.last_visible[step.sequences == row].max() == end - 1
        media = {at: span for span in sequence.spans for at in span.positions}
        window, size = self.layout.window, self.layout.window_blocks
        written, read = np.split(step.state_tables[row], 2)
        for at, token in enumerate(sequence.token_ids[:end]):
            digest = hash((digest, token, at in media and media[at].mm_hash))
            places = [(step.block_tables[row, at // BLOCK_SIZE], "all")]
            if window and at > start - window:
                column = (at - step.window_starts[row]) // BLOCK_SIZE * size
                assert column >= 0
                places += [(step.window_tables[row, column + n], n) for n in range(size)]
            for block, part in places:
                slots = self.blocks.setdefault(block, {})
                if at < start:
                    assert slots[at % BLOCK_SIZE] == (digest, part)
                else:
                    assert at not in media or media[at].embeddings[0] == media[at].mm_hash[0]
                    slots[at % BLOCK_SIZE] = (digest, part)
            if at == start - 1:
                assert all(self.blocks[b].get(0) == (digest, -n) for n, b in enumerate(read))
        self.blocks |= {block: {0: (digest, -n)} for n, block in enumerate(written)}
        return digest


def blocks_of(sequence):
    blocks = sequence.blocks
    return {*blocks.block_table, *blocks.window_table, *blocks.state, *(blocks.saved_state or ())}


@pytest.mark.parametrize("seed", range(48))
def test_random_arrivals_aborts_and_preemptions_leave_everything_accounted_for(seed):
    rng, layout = random.Random(seed), LAYOUTS[seed % 4]
    max_seqs, budget = rng.choice([1, 3, 8]), rng.choice([1, 2, 5, 64])
    blocks = layout.blocks_needed(140, budget + 20) + rng.choice([0, 3, 30])
    scheduler = Scheduler(blocks, layout, max_seqs, budget, rng.choice([0, 160, 10**6]))
    device, ends, pool = Device(scheduler, layout), {}, scheduler.kv_cache.pool
    pieces = ["a", "b", "C" if layout.window else "c", [1] * 16, [2] * 7, [3] * 25, [TURN_END]]
    for turn in range(20_000):
        if turn < 150 and rng.random() < 0.15:
            sequence = make(turn, *rng.choices(pieces, k=rng.randint(1, 4)), salt=rng.choice("xxy"))
            ends[sequence] = len(sequence.token_ids) + rng.randint(1, 40)
            scheduler.add(sequence)
        if rng.random() < 0.4:
            device.encode()
        assert sum(device.step(rng.choice([3, 100])).values()) <= budget + 19 * bool(layout.window)
        for sequence, end in list(ends.items()):
            if len(sequence.token_ids) >= end or rng.random() < 0.001:
                scheduler.remove(sequence)
                del ends[sequence]
        queued = scheduler.encoding + scheduler.waiting + scheduler.running
        assert Counter(queued) == Counter(list(ends))
        assert len(scheduler.running) <= max_seqs
        assert not any(map(blocks_of, scheduler.encoding + scheduler.waiting))
        assert pool.num_used_blocks == len(set().union(*map(blocks_of, scheduler.running)))
        if turn > 150 and scheduler.idle:
            break
    assert scheduler.idle
    assert sorted(pool.allocate(blocks)) == list(range(blocks))
    assert pool.num_evictable_blocks == 0


def start(*sequences, blocks=1000, max_seqs=100, budget=100, layout=PLAIN):
    device = Device(Scheduler(blocks, layout, max_seqs, budget, 10**6), layout)
    for sequence in sequences:
        device.scheduler.add(sequence)
    return device


def answer(device, sequence, length=1):
    """How many of its tokens were found in the cache."""
    end = len(sequence.token_ids) + length
    device.scheduler.add(sequence)
    while len(sequence.token_ids) < end:
        device.encode(), device.step()
    device.scheduler.remove(sequence)
    return sequence.num_cached_tokens


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_chat_resumes_wherever_it_is_likely_to_fork(layout):
    device, picture = start(layout=layout), ([1] * 50, "a")
    first = make(0, *picture, [2] * 100, [TURN_END], [3] * 20)
    assert answer(device, first, 40) == 0
    assert answer(device, make(1, *picture, [4] * 9)) == 64
    assert answer(device, make(2, *picture, "b", [4] * 9)) == 64
    assert answer(device, make(3, *picture, [2] * 100, [TURN_END], [5] * 20)) == 160
    assert answer(device, make(4, *picture, first.token_ids[70:], [6] * 30)) == 224


def test_a_state_is_saved_where_a_prompt_has_once_forked():
    device = start(layout=RECURRENT)
    assert [answer(device, make(n, [1] * 70, [n + 2] * 50)) for n in range(3)] == [0, 0, 64]


def test_a_long_reply_and_many_images_save_few_states():
    device = start(layout=RECURRENT)
    answer(device, make(0, *"abcdefghijklmnopqrst", [1] * 20), 160)
    # The first image, five of the later ones, the prompt and the reply.
    assert (
        device.scheduler.kv_cache.pool.num_evictable_blocks
        == 579 // BLOCK_SIZE + 8 * RECURRENT.state_blocks
    )


def test_a_window_keeps_its_size_however_long_the_sequence():
    sequence = make(0, [1] * 800)
    device, held = start(sequence, layout=WINDOWED, budget=40), []
    while len(sequence.token_ids) < 900:
        device.step()
        held.append(len(sequence.blocks.window_table) // WINDOWED.window_blocks)
    assert (max(held), max(held[-90:])) == (5, 3)


def test_streams_go_first_and_a_question_overtakes_a_book():
    stream, book, question = make(0, [1]), make(1, [2] * 900), make(2, [3] * 10)
    assert start(stream, book, question).step(40) == {stream: 1, book: 30, question: 10}


@pytest.mark.parametrize("budget", [1, 2, 8])
def test_a_budget_under_the_number_of_streams_starves_nobody(budget):
    sequences = [make(n, [n]) for n in range(12)] + [make(12, [1] * 30)]
    device = start(*sequences, budget=budget)
    for _ in range(150):
        device.step()
    assert all(sequence.num_computed_tokens >= 5 for sequence in sequences)
    assert sequences[-1].num_computed_tokens >= 30


def test_tiles_are_encoded_in_arrival_order_and_once():
    device = start(make(2, "c", "a", [1]), make(0, "a", "b", "a", [1]), make(1, "d", [1]))
    for _ in range(9):
        device.encode()
    assert device.encoded == ["a", "b", "d", "c"]


def test_requests_waiting_for_a_tower_do_not_hold_up_text():
    text = make(1, [1, 2])
    assert start(make(0, [1], "a", [1]), text, max_seqs=1).step() == {text: 2}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_simultaneous_requests_compute_a_shared_prefix_once(layout):
    sequences = [make(n, [9] * 64, [n] * 20) for n in range(8)]
    device, computed = start(*sequences, budget=20, layout=layout), 0
    while any(sequence.num_computed_tokens < 84 for sequence in sequences):
        work = device.step()
        computed += sum(n for sequence, n in work.items() if sequence.num_computed_tokens <= 84)
    assert computed == 64 + 8 * 20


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
    assert (device.scheduler.num_preemptions, device.scheduler.waiting) == (1, [young])


def test_no_choice_is_preempted_for_a_sequence_that_waits_for_its_prefix():
    choices = [make(number, [number + 1]) for number in range(3)]
    for choice in choices:
        choice.request = "one request"
    producer, waiting = make(3, [9] * 200), make(4, [9] * 200)
    device = start(*choices, producer, max_seqs=4)
    device.step(20)
    device.scheduler.add(waiting)
    while producer.num_computed_tokens < 180:
        device.step(20)
    assert device.scheduler.num_preemptions == 0
    device.step(20), device.step(20)
    assert (waiting.num_cached_tokens, device.scheduler.waiting) == (192, choices[2:])


def test_the_encoder_need_not_run_far_ahead_of_sequences_that_cannot_start():
    device = Device(Scheduler(1000, PLAIN, 1, 100, encoder_cache_bytes=100), PLAIN)
    for arrival, name in enumerate("abc"):
        device.scheduler.add(make(arrival, name, [1]))
    enough = [device.encode() or device.scheduler.encoder_is_too_far_ahead() for _ in range(2)]
    device.step()
    assert [*enough, device.scheduler.encoder_is_too_far_ahead()] == [False, True, False]
