"""A subscriber's copy of the prefix cache follows the real one, under random load."""

import random
from collections import Counter

import pytest

from engine import BlockRemoved
from engine._api.settings import Settings
from engine._inputs.sequence.routing import relate_tokens
from engine._ops.paging import BLOCK_SIZE
from engine._scheduler.core import EngineCore
from engine._scheduler.kv_cache.events import Subscriber
from tests.engine.scheduler.test_core import MODELS, random_sequence
from tests.engine.scheduler.toy_model import IMAGE_TOKENS, ToyRunner

PLACEHOLDER = 50


class RouterIndex:
    """The prefixes that a router believes to be cached."""

    def __init__(self):
        self.prefixes = {}
        self.num_removed = 0
        self._every_prefix = {None: ()}

    def apply(self, event):
        if isinstance(event, BlockRemoved):
            del self.prefixes[event.block_hash]
            self.num_removed += 1
            return
        assert len(event.token_ids) == BLOCK_SIZE
        prefix = self._every_prefix[event.parent_block_hash] + event.token_ids
        assert prefix not in self.prefixes.values()
        self.prefixes[event.block_hash] = prefix
        self._every_prefix[event.block_hash] = prefix


def as_routed(sequence, length):
    """Return the first tokens of a sequence, with a placeholder for each image that is whole."""
    token_ids = sequence.token_ids[:length]
    for span in reversed(sequence.spans):
        token_ids[span.start : span.end] = [PLACEHOLDER] if span.end <= length else []
    return tuple(token_ids)


def cached_prefix(sequence, pool):
    num_tokens = len(pool.find_cached(sequence.block_hashes)) * BLOCK_SIZE
    return as_routed(sequence, num_tokens)


def whole_blocks(token_ids):
    return {token_ids[:end] for end in range(BLOCK_SIZE, len(token_ids) + 1, BLOCK_SIZE)}


def run(model, asynchronous, seed):
    rng = random.Random(seed)
    layout, threshold = MODELS[model]
    num_blocks = layout.blocks_needed(125, 16 + IMAGE_TOKENS) + rng.choice([0, 10])
    runner = ToyRunner(
        layout, num_blocks, rng, asynchronous=asynchronous, has_draft_head=False, failure_rate=0
    )
    core = EngineCore(runner, Settings(max_num_batched_tokens=16), lambda seconds: None)
    kv_cache = core.scheduler.kv_cache
    ours = RouterIndex()
    theirs = RouterIndex()
    kv_cache.events.subscribers = (Subscriber("us", ours.apply), Subscriber("them", theirs.apply))

    sequences = []
    num_checked = 0
    while len(sequences) < 15 or not core.idle:
        if len(sequences) < 15 and rng.random() < 0.1:
            sequence = random_sequence(rng, layout, threshold, Counter())
            unexpanded_ids = as_routed(sequence, len(sequence.token_ids))
            sequence.routed_prompt = relate_tokens("us", unexpanded_ids, sequence.token_ids)
            sequence.arrival = len(sequences)
            core.scheduler.add(sequence)
            sequences.append(sequence)
        core.turn()
        core.outcomes.take_all()
        for sequence in core.scheduler.running:
            # Blocks between two images may be reported late, but not once both are computed.
            computed_length = sequence.num_computed_tokens // BLOCK_SIZE * BLOCK_SIZE
            computed = as_routed(sequence, computed_length)
            is_cached = len(cached_prefix(sequence, kv_cache.pool)) >= len(computed)
            if is_cached and computed_length >= sequence.media_end:
                assert whole_blocks(computed) <= set(ours.prefixes.values())
                num_checked += len(computed) // BLOCK_SIZE
    core.close()

    kv_cache.pool.allocate(num_blocks)  # This evicts everything.
    assert ours.prefixes == {}
    assert (theirs.prefixes, theirs.num_removed) == ({}, 0)
    return Counter(checked=num_checked, removed=ours.num_removed)


@pytest.mark.parametrize("asynchronous", [False, True], ids=["paced", "overlapped"])
@pytest.mark.parametrize("model", ["full attention", "window and state", "longrope"])
def test_each_cached_prefix_is_stored_once_in_the_routers_tokens_and_removed(model, asynchronous):
    counts = sum((run(model, asynchronous, seed) for seed in range(5)), Counter())
    assert counts["checked"] and counts["removed"]
