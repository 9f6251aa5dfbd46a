"""Shares a step's attention out among thread blocks, on the device, so that a graph can hold it.

A tile is one decode token, or neighbouring tokens of one prefill. A block that walks a long context
alone would hold up the whole step, so each tile's context is cut into splits by its own length.
The size of a split is the step's keys divided by a fixed budget of splits, so the number of work
items has a bound that depends on the step's size alone.

For example, take one decode at 32,000 tokens beside 63 at 300, and a budget of 128. The step has
50,900 keys, so a split is 398 of them. The long context gets 64 splits, which is the most, and
each short one stays whole. With 16 decodes at 2,000 tokens, each gets 8 splits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine._ops.operands import Batch

MAX_SPLITS = 64  # The merge kernel loads the log-sum-exps of all a tile's splits at once.


class Splitting(NamedTuple):
    """The limits on how finely one kind of tile is split."""

    blocks: int  # This many thread blocks, over all KV heads, fill a device.
    min_keys: int  # A split has at least this many keys.


DECODES = Splitting(blocks=1024, min_keys=64)
PREFILLS = Splitting(blocks=256, min_keys=512)
_MAX_CHECKED_SLOTS = 256  # This bounds the memory of a check.


class WorkItems(NamedTuple):
    """One launch of attention, in int32 tensors whose lengths follow from the step's size.

    A row of `items` has a tile's first row, the index of one of its splits, and its number of
    splits. The first `slots` items are for split tiles, and each writes the slot of its own index.
    An item that is not needed has the first row -1, as `merges` has for a merge that is not.
    """

    items: Tensor
    slots: int
    merges: Tensor  # This has the first slot of each tile that is split.


class AttentionPlan(NamedTuple):
    """The work items of a step. `prefills` is None if each row is a sequence."""

    decodes: WorkItems
    prefills: WorkItems | None
    ends: Tensor  # For each row, this has the row after the last of its sequence.


def plan_attention(
    batch: Batch, tile_tokens: int, kv_heads: int, checking: bool = False
) -> AttentionPlan:
    """Cut a step into tiles of at most `tile_tokens`, and their contexts into splits.

    The start-up's dummy steps are too short to be split. So for `checking` the kernels, the longer
    contexts of a step are split however short they are, and the shorter ones stay whole.
    """

    def work_items(first_rows: Tensor, last_rows: Tensor, splitting: Splitting) -> WorkItems:
        lengths = _lengths(batch, first_rows, last_rows)
        num_tiles = len(first_rows)
        if checking:
            return _split(first_rows, lengths, min(2 * num_tiles, _MAX_CHECKED_SLOTS), min_keys=1)
        slots = max(2, min(splitting.blocks // kv_heads, num_tiles * MAX_SPLITS))
        return _split(first_rows, lengths, slots, splitting.min_keys)

    sequences = batch.sequences.contiguous()
    max_sequences = len(batch.tables)
    rows = torch.arange(len(sequences), dtype=torch.int32, device=sequences.device)
    if len(rows) <= max_sequences:  # Each row is a sequence.
        return AttentionPlan(work_items(rows, rows, DECODES), None, rows + 1)

    starts = torch.searchsorted(sequences, sequences, out_int32=True)
    ends = torch.searchsorted(sequences, sequences, out_int32=True, right=True)
    is_decode = ends - starts == 1
    decodes = torch.where(is_decode, rows, -1).topk(max_sequences).values
    starts_tile = ~is_decode & ((rows - starts) % tile_tokens == 0)
    max_tiles = min(len(rows), len(rows) // tile_tokens + max_sequences)
    # The last tile comes first, so that the longest context is not left to run by itself.
    prefills = torch.where(starts_tile, rows, -1).topk(max_tiles).values
    last_rows = torch.minimum(prefills + tile_tokens, ends[prefills]) - 1
    decode_items = work_items(decodes, decodes, DECODES)
    prefill_items = work_items(prefills, last_rows, PREFILLS)
    return AttentionPlan(decode_items, prefill_items, ends)


def _lengths(batch: Batch, first_rows: Tensor, last_rows: Tensor) -> Tensor:
    """Return the number of keys that each tile reads, or 0 where its first row is -1."""
    last_visible = batch.positions if batch.last_visible is None else batch.last_visible
    lengths = last_visible[last_rows] + 1
    if batch.first_visible is not None:
        lengths = lengths - batch.first_visible[first_rows]
    return torch.where(first_rows >= 0, lengths, 0)


def _split(first_rows: Tensor, lengths: Tensor, slots: int, min_keys: int) -> WorkItems:
    """Share at most `slots` splits among the tiles, in proportion to their numbers of keys."""
    num_tiles = len(first_rows)
    split_keys = ((lengths.sum() + (slots - 1)) // slots).clamp(min=min_keys)
    splits = (lengths // split_keys).clamp(max=MAX_SPLITS).int()  # They sum to at most `slots`.
    is_split = splits > 1
    splits = torch.where(is_split, splits, 0)
    slot_ends = splits.cumsum(0, dtype=torch.int32)
    slot_starts = slot_ends - splits

    slot = torch.arange(slots, dtype=torch.int32, device=lengths.device)
    owner = torch.searchsorted(slot_ends, slot, right=True).clamp(max=num_tiles - 1)
    owner_rows = torch.where(slot < slot_ends[-1], first_rows[owner], -1)
    split_items = torch.stack([owner_rows, slot - slot_starts[owner], splits[owner]], dim=1)
    whole_rows = torch.where(is_split, -1, first_rows)
    whole_items = torch.stack(
        [whole_rows, torch.zeros_like(splits), torch.ones_like(splits)], dim=1
    )
    merges = torch.where(is_split, slot_starts, -1).topk(min(num_tiles, slots // 2)).values
    return WorkItems(torch.cat([split_items, whole_items]), slots, merges)
