"""The real core loop under random load, on a model that checks every value that it reads."""

import logging
import random
from collections import Counter

import pytest

from engine._api.errors import EngineError
from engine._api.results import Output
from engine._api.settings import Settings
from engine._inputs.sequence.build import build_sequence
from engine._models.step import NO_LONGROPE
from engine._ops.paging import KVCacheLayout
from engine._scheduler.core import EngineCore
from engine._scheduler.kv_cache.coordinator import KVCacheCoordinator
from tests.engine.scheduler.toy_model import (
    IMAGE_TOKENS,
    ModelError,
    Text,
    ToyGrammar,
    ToyPooler,
    ToyReply,
    ToyRunner,
)

TURN_END = 99
SEEDS = range(40)
# Each kind of model has the layout of its cache, and its LongRoPE threshold.
MODELS = {
    "full attention": (KVCacheLayout(1), 0),
    "sliding window": (KVCacheLayout(1, window=24, window_blocks=2), 0),
    "reference window": (KVCacheLayout(1, reference_window=6), 0),
    "recurrent": (KVCacheLayout(1, state_blocks=3), 0),
    "window and state": (KVCacheLayout(1, window=9, window_blocks=1, state_blocks=1), 0),
    "longrope": (KVCacheLayout(1), 48),
    "longrope and window": (KVCacheLayout(1, window=24, window_blocks=1), 48),
}


@pytest.fixture(autouse=True)
def quiet(caplog):
    caplog.set_level(logging.CRITICAL, "foveal")


def random_sequence(rng, layout, threshold, counts):
    pieces = [[1] * 16, [2] * 7, [3] * 17, [TURN_END]]
    if not threshold:
        pieces += ["a", "b", "C" if layout.window else "c"]
    chosen = [*rng.choices(pieces, k=rng.randint(1, 4)), [rng.randint(1, 2)]]
    text = Text(chosen, threshold, layout.reference_window)
    sequence = build_sequence(
        list(text.token_ids), text.spans, "root", {TURN_END}, threshold or NO_LONGROPE
    )
    sequence.priority = rng.choice([0, 0, -1, 1])
    sequence.request = rng.choice(["one request", "another", None])
    if rng.random() < 0.15:
        sequence.pooler = ToyPooler(text, rng.randrange(len(text.token_ids)))
    else:
        if rng.random() < 0.15:
            sequence.grammar = ToyGrammar(rng.random(), counts)
        sequence.reply = ToyReply(text, rng.randint(1, 40), rng, counts, sequence.grammar)
    return sequence


def run(model, asynchronous, seed):
    """Add and abort sequences at random, until all have ended. Return counts of what happened."""
    rng = random.Random(seed)
    layout, threshold = MODELS[model]
    budget = rng.choice([2, 5, 16, 64])
    blocks = layout.blocks_needed(125, budget + IMAGE_TOKENS) + rng.choice([0, 3, 30])
    failure_rate = rng.choice([0, 0.02])
    runner = ToyRunner(
        layout,
        blocks,
        rng,
        asynchronous=asynchronous,
        has_draft_head=rng.random() < 0.3 and not layout.reference_window,
        failure_rate=failure_rate,
    )
    settings = Settings(max_num_seqs=rng.choice([1, 3, 8]), max_num_batched_tokens=budget)
    core = EngineCore(runner, settings, lambda seconds: None)
    counts = Counter()
    live = []
    for turn in range(5000):
        if turn < 60 and rng.random() < 0.15:
            sequence = random_sequence(rng, layout, threshold, counts)
            sequence.arrival = turn
            core.scheduler.add(sequence)
            live.append(sequence)
        for sequence in [each for each in live if rng.random() < 0.003]:
            core.scheduler.remove(sequence)
            live.remove(sequence)
            counts["aborted"] += 1
        core.turn()
        core.scheduler.check_invariants()
        for sequence, outcome in core.outcomes.take_all():
            if isinstance(outcome, EngineError):
                assert failure_rate, outcome
                counts["failed"] += 1
            elif outcome is None:
                counts["pooled"] += 1
            if not isinstance(outcome, Output) or outcome.finish_reason:
                live.remove(sequence)
        if turn > 60 and core.idle:
            break
    stats = core.stats()
    core.close()
    assert core.idle and not live
    assert stats.kv_blocks_in_use == 0
    counts["preempted"] = stats.preemptions_total
    counts["cached"] = stats.cached_tokens_total
    counts["accepted"] = stats.accepted_tokens_total
    counts["rejected"] = stats.draft_tokens_total - stats.accepted_tokens_total
    counts["encoded"] = stats.encoder_tiles_total
    return counts


@pytest.mark.parametrize("asynchronous", [False, True], ids=["paced", "overlapped"])
@pytest.mark.parametrize("model", MODELS)
def test_every_token_is_the_models_own_and_no_block_is_lost(model, asynchronous):
    counts = sum((run(model, asynchronous, seed) for seed in SEEDS), Counter())
    expected = {
        "aborted",
        "failed",
        "pooled",
        "preempted",
        "cached",
        "accepted",
        "rejected",
        "head",
        "late mask",
    }
    if "longrope" not in model:
        expected.add("encoded")
    if model == "reference window":
        expected.remove("head")
    assert set(counts) == expected


def test_a_planted_bug_is_found(monkeypatch):
    monkeypatch.setattr(
        KVCacheCoordinator, "_num_resumable_blocks", lambda self, sequence, num_blocks: num_blocks
    )
    with pytest.raises((ModelError, KeyError)):
        for seed in SEEDS:
            run("recurrent", False, seed)
