"""Attention in which an indexer chooses the keys that each token reads, in torch on any device.

The scheduler thread runs it, as does each other rank.

The indexer has one small key for each group of adjacent tokens. A token scores the complete groups
up to itself, and attends to the best of them and to its own incomplete group. For example, take
groups of 4 and a budget of 8 tokens. The token at position 17 scores the groups 0 to 3. If 0 and 2
are best, it attends to the positions 0 to 3, 8 to 11, 16 and 17.

The work is shaped by the lengths of the sequences, so a CUDA graph cannot hold it.
"""

from itertools import groupby
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.operands import Batch, BlockTensors, HeadNorm
from engine._ops.paging import BLOCK_SIZE, BlockTensorsSpec, blocks_for
from engine._ops.reference.attention import apply_rope

# A temporary tensor has about this many values at most, on each type of device.
_MAX_VALUES = {"cpu": 1 << 20, "cuda": 1 << 25}
# Decodes share a run up to this many tokens of context, whose groups' keys are copied together.
_MAX_RUN_TOKENS = {"cpu": 1 << 16, "cuda": 1 << 18}
# Up to this many budgets of context, a prefill is faster with a mask than with copies of its keys.
_MAX_MASKED_BUDGETS = 4


class Indexer(msgspec.Struct, frozen=True):
    """The sizes and the norms of an indexer."""

    head_dim: int
    group_size: int  # This many tokens share a key. It divides `BLOCK_SIZE`.
    budget: int  # A token chooses this many tokens, in whole groups.
    norm: HeadNorm


class _Run(NamedTuple):
    """Adjacent rows that are computed together: those of one sequence, or several decodes."""

    rows: slice
    tables: Tensor  # [sequences, blocks], in which every entry names a block
    length: int  # This is the longest of the contexts.


def cache_spec(
    indexer: Indexer, num_kv_heads: int, head_dim: int, rotary_dim: int
) -> BlockTensorsSpec:
    """Return what a layer keeps in a block.

    That is the keys, the values, each token's indexer key with its cosines and sines, and each
    group's key. One more group takes the writes of the tokens that complete none.
    """
    kv_shape = (BLOCK_SIZE, num_kv_heads, head_dim)
    token_keys_shape = (BLOCK_SIZE, indexer.head_dim + rotary_dim)
    group_keys_shape = (BLOCK_SIZE // indexer.group_size + 1, indexer.head_dim)
    return BlockTensorsSpec((kv_shape, kv_shape, token_keys_shape, group_keys_shape))


def indexed_attention(
    qkv: Tensor,
    index_qk: Tensor,
    cache: BlockTensors,
    batch: Batch,
    norm: HeadNorm,
    indexer: Indexer,
) -> Tensor:
    """Cache a step's keys and values, attend to the chosen ones, and apply the output gates.

    A row of `qkv` has the queries, keys, values and gates. A row of `index_qk` has the indexer's
    queries, and then its one key. `plan_runs` must have seen the batch.
    """
    keys, values, token_keys, group_keys = cache.tensors
    _, _, num_kv_heads, head_dim = keys.shape
    heads = qkv.float().unflatten(1, (-1, head_dim))
    num_heads = heads.shape[1] // 2 - num_kv_heads
    q, k, v, gates = heads.split([num_heads, num_kv_heads, num_kv_heads, num_heads], dim=1)
    q = _normalise_and_rotate(q, norm.query, norm.eps, batch.cos, batch.sin).to(qkv.dtype)
    k = _normalise_and_rotate(k, norm.key, norm.eps, batch.cos, batch.sin)
    index_heads = index_qk.float().unflatten(1, (-1, indexer.head_dim))
    index_q = _normalise_and_rotate(
        index_heads[:, :-1], indexer.norm.query, indexer.norm.eps, batch.cos, batch.sin
    )

    blocks = batch.tables[batch.sequences, batch.positions // BLOCK_SIZE]
    slots = batch.positions % BLOCK_SIZE
    keys[blocks, slots] = k.to(keys.dtype)
    values[blocks, slots] = v.to(values.dtype)
    keys_with_angles = torch.cat([index_heads[:, -1], batch.cos, batch.sin], dim=1)
    token_keys[blocks, slots] = keys_with_angles.to(token_keys.dtype)
    _store_group_keys(token_keys, group_keys, blocks, slots, indexer)

    outputs = []
    for run in batch.plans["runs"]:
        positions = batch.positions[run.rows]
        groups = _choose_groups(index_q[run.rows], positions, group_keys, run, indexer)
        outputs += _attend(q[run.rows], positions, groups, cache, run, indexer)
    return torch.cat(outputs).mul_(gates.sigmoid()).flatten(1)


def _normalise_and_rotate(
    heads: Tensor, weight: Tensor, eps: float, cos: Tensor, sin: Tensor
) -> Tensor:
    return apply_rope(functional.rms_norm(heads, weight.shape, weight, eps), cos, sin)


def _store_group_keys(
    token_keys: Tensor, group_keys: Tensor, blocks: Tensor, slots: Tensor, indexer: Indexer
) -> None:
    """Cache the key of each group that the step completes.

    That is the mean of its tokens' keys, normalised, and rotated as its first token is.
    """
    size = indexer.group_size
    groups = slots // size
    members = token_keys.unflatten(1, (-1, size))[blocks, groups].float()
    means = members[:, :, : indexer.head_dim].mean(1, keepdim=True)
    cos, sin = members[:, 0, indexer.head_dim :].chunk(2, dim=1)
    new_keys = _normalise_and_rotate(means, indexer.norm.key, indexer.norm.eps, cos, sin)
    spare_group = BLOCK_SIZE // size
    groups = groups.masked_fill(slots % size != size - 1, spare_group)
    group_keys[blocks, groups] = new_keys[:, 0].to(group_keys.dtype)


def plan_runs(batch: Batch, sequences: list[int], positions: list[int]) -> None:
    """Split a step's rows into runs, from the host's copy of their sequences and positions.

    Adjacent decodes share a run while their contexts, padded to the longest, are few tokens.
    """
    max_tokens = _MAX_RUN_TOKENS[batch.positions.device.type]
    bounds: list[tuple[int, int, int]] = []  # Each has a run's first row, end and length.
    follows_decode = False
    end = 0
    for _, rows in groupby(sequences):
        start = end
        end += len(list(rows))
        length = positions[end - 1] + 1
        is_decode = end - start == 1
        if is_decode and follows_decode:
            run_start, _, run_length = bounds[-1]
            if (end - run_start) * max(length, run_length) <= max_tokens:
                bounds.pop()
                start = run_start
                length = max(length, run_length)
        bounds.append((start, end, length))
        follows_decode = is_decode

    runs = []
    for start, end, length in bounds:
        tables = batch.tables[sequences[start] : sequences[end - 1] + 1, : blocks_for(length)]
        if len(tables) > 1:  # Past the end of a shorter sequence, its table may hold anything.
            last_columns = batch.positions[start:end, None] // BLOCK_SIZE
            columns = torch.arange(tables.shape[1], device=tables.device)
            tables = tables.where(columns <= last_columns, tables[:, :1])
        runs.append(_Run(slice(start, end), tables.long(), length))
    batch.plans["runs"] = runs


def _choose_groups(
    queries: Tensor, positions: Tensor, group_keys: Tensor, run: _Run, indexer: Indexer
) -> Tensor:
    """Return each row's best groups in ascending order, [rows, groups].

    A row with fewer complete groups than the budget gets later groups too, which it must ignore.
    """
    num_groups = run.length // indexer.group_size
    num_chosen = indexer.budget // indexer.group_size
    groups = torch.arange(num_groups, device=queries.device)
    if num_groups <= num_chosen:
        return groups.expand(len(queries), -1)

    num_sequences = len(run.tables)
    keys = group_keys[:, :-1].index_select(0, run.tables.flatten())
    keys = keys.view(num_sequences, -1, indexer.head_dim)[:, :num_groups].float()
    queries = queries.unflatten(0, (num_sequences, -1))
    num_complete = (positions.view(num_sequences, -1, 1) + 1) // indexer.group_size
    num_heads = queries.shape[2]
    chunk_size = max(1, _MAX_VALUES[queries.device.type] // (num_heads * num_groups))
    chosen = []
    for start in range(0, queries.shape[1], chunk_size):
        rows = slice(start, start + chunk_size)
        head_scores = (queries[:, rows].flatten(1, 2) @ keys.mT).relu_()
        scores = head_scores.unflatten(1, (-1, num_heads)).sum(2)
        # Scores of 0 are common, and `topk` would choose among them by the shape of the step.
        scores = scores.where(scores > 0, -groups)
        scores.masked_fill_(groups >= num_complete[:, rows], -torch.inf)
        chosen.append(scores.topk(num_chosen, sorted=False).indices.sort().values)
    return torch.cat(chosen, dim=1).flatten(0, 1)


def _attend(
    queries: Tensor,
    positions: Tensor,
    groups: Tensor,
    cache: BlockTensors,
    run: _Run,
    indexer: Indexer,
) -> list[Tensor]:
    """Attend to the chosen groups, and return chunks of outputs of [rows, heads, head_dim]."""
    size = indexer.group_size
    own_groups = (positions[:, None] + 1) // size
    offsets = torch.arange(size, device=queries.device)
    chosen_tokens = (groups[:, :, None] * size + offsets).flatten(1)
    own_tokens = own_groups * size + offsets[:-1]
    tokens = torch.cat([chosen_tokens, own_tokens], dim=1)
    is_visible = torch.cat(
        [chosen_tokens < own_groups * size, own_tokens <= positions[:, None]], dim=1
    )
    is_short = run.length <= _MAX_MASKED_BUDGETS * indexer.budget
    rereads_context = len(queries) > len(run.tables) and tokens.numel() > run.length
    if is_short and rereads_context:
        return _attend_with_mask(queries, tokens, is_visible, cache, run)
    return _attend_to_copies(queries, tokens, is_visible, cache, run)


def _attend_to_copies(
    queries: Tensor, tokens: Tensor, is_visible: Tensor, cache: BlockTensors, run: _Run
) -> list[Tensor]:
    """Copy out each row's keys and values, so that the rest of the context is never read."""
    keys, values, _, _ = cache.tensors
    _, _, num_kv_heads, head_dim = keys.shape
    tokens = tokens * is_visible  # An unwritten slot may hold NaN, which a mask does not hide.
    blocks = run.tables.expand(len(tokens), -1).gather(1, tokens // BLOCK_SIZE)
    slots = tokens % BLOCK_SIZE
    # The heads that share a KV head take the place of a sequence's tokens.
    queries = queries.unflatten(1, (num_kv_heads, -1))
    values_per_row = tokens.shape[1] * num_kv_heads * head_dim
    chunk_size = max(1, _MAX_VALUES[queries.device.type] // values_per_row)
    outputs = []
    for start in range(0, len(queries), chunk_size):
        rows = slice(start, start + chunk_size)
        output = functional.scaled_dot_product_attention(
            queries[rows],
            _read_tokens(keys, blocks[rows], slots[rows]).to(queries.dtype).transpose(1, 2),
            _read_tokens(values, blocks[rows], slots[rows]).to(queries.dtype).transpose(1, 2),
            is_visible[rows, None, None],
        )
        outputs.append(output.flatten(1, 2))
    return outputs


def _read_tokens(paged: Tensor, blocks: Tensor, slots: Tensor) -> Tensor:
    """Return `paged[blocks, slots]`.

    A CPU indexes one element at a time, so it is several times faster with the widest elements.
    """
    widest = torch.complex128
    if paged.is_cuda or paged.shape[-1] * paged.itemsize % widest.itemsize:
        return paged[blocks, slots]
    return paged.view(widest)[blocks, slots].view(paged.dtype)


def _attend_with_mask(
    queries: Tensor, tokens: Tensor, is_visible: Tensor, cache: BlockTensors, run: _Run
) -> list[Tensor]:
    """Read one sequence's context once for all its rows, and hide what a row has not chosen."""

    def read_context(paged: Tensor) -> Tensor:
        context = paged.index_select(0, run.tables[0]).flatten(0, 1)[: run.length]
        return context.to(queries.dtype).transpose(0, 1)[None]

    keys, values = map(read_context, cache.tensors[:2])
    mask = is_visible.new_zeros(len(queries), run.length + 1)
    mask.scatter_(1, tokens.masked_fill(~is_visible, run.length), True)
    chunk_size = max(1, _MAX_VALUES[queries.device.type] // run.length)
    if queries.is_cuda:  # With a mask and grouped heads, torch may keep the scores of every head.
        chunk_size = max(1, chunk_size // queries.shape[1])
    outputs = []
    for start in range(0, len(queries), chunk_size):
        rows = slice(start, start + chunk_size)
        output = functional.scaled_dot_product_attention(
            queries[rows].transpose(0, 1)[None], keys, values, mask[rows, :-1], enable_gqa=True
        )
        outputs.append(output[0].transpose(0, 1))
    return outputs
