"""Each context is split by its own length, in launches whose size is fixed by the step's."""

from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from engine._ops.cuda.attention_plan import MAX_SPLITS, plan_attention
from engine._ops.operands import Batch

KV_HEADS, TILE_TOKENS = 8, 32  # Qwen3-VL-8B's


def plan(sequences, window=0, kv_heads=KV_HEADS):
    """Each sequence is its length, and its tokens in the step."""
    positions = torch.cat([torch.arange(length - count, length) for length, count in sequences])
    counts = torch.tensor([count for _, count in sequences])
    owners = torch.arange(len(sequences)).repeat_interleave(counts).int()
    first = (positions - window + 1).clamp(min=0).int() if window else None
    tables, no_rope = torch.zeros(len(sequences), 1), torch.zeros(0)
    batch = Batch(positions.int(), owners, tables, no_rope, no_rope, first_visible=first)
    return plan_attention(batch, TILE_TOKENS, kv_heads)


def splits_by_row(work):
    return Counter(row for row, _, _ in work.items.tolist() if row >= 0)


@pytest.mark.parametrize("others", [[], [(300, 1)] * 63, [(300, 1)] * 255, [(1900, 1900)]])
def test_a_long_decode_is_split_in_every_kind_of_step_and_short_ones_are_not(others):
    splits = splits_by_row(plan([(32768, 1), *others]).decodes)
    assert splits.pop(0) >= 32 and set(splits.values()) <= {1}


def test_a_short_question_after_a_long_cached_prefix_is_split():
    splits = splits_by_row(plan([(32768, 10), (1000, 1000), *[(300, 1)] * 63]).prefills)
    assert splits.pop(0) >= 16 and set(splits.values()) == {1}


def test_a_step_that_fills_the_device_is_not_split():
    assert set(splits_by_row(plan([(32768, 2048)]).prefills).values()) == {1}
    assert set(splits_by_row(plan([(2000, 1)] * 256).decodes).values()) == {1}


def test_only_a_window_counts():
    assert splits_by_row(plan([(32768, 1)], window=512).decodes) == {0: 8}


@given(
    st.lists(st.tuples(st.integers(0, 300_000), st.sampled_from([1, 1, 2, 33, 70])), min_size=1),
    st.sampled_from([1, 8, 96, 2000]),
)
def test_every_split_of_every_tile_has_one_item_and_every_split_tile_one_merge(steps, kv_heads):
    sequences = [(cached + count, count) for cached, count in steps]
    planned, tiles, row = plan(sequences, kv_heads=kv_heads), set(), 0
    for _, count in sequences:
        tiles |= set(range(row, row + count, TILE_TOKENS))
        row += count
    found = set()
    for work in filter(None, (planned.decodes, planned.prefills)):
        assert work.items.dtype == work.merges.dtype == torch.int32
        items, splits = work.items.tolist(), splits_by_row(work)
        found |= splits.keys()
        used = sorted(item for item in items if item[0] >= 0)
        assert used == [[r, n, count] for r, count in sorted(splits.items()) for n in range(count)]
        merged = []
        for slot in work.merges[work.merges >= 0].tolist():
            first, _, count = items[slot]
            assert slot + count <= work.slots and count <= MAX_SPLITS
            assert items[slot : slot + count] == [[first, n, count] for n in range(count)]
            merged.append(first)
        assert sorted(merged) == sorted(first for first, count in splits.items() if count > 1)
    assert found == tiles
