"""Attention in each variant that this processor runs, against the torch reference."""

import pytest
import torch
from msgspec.structs import replace

from engine._ops.cpu.device import CpuOps
from engine._ops.cpu.variants import supported_variants
from engine._ops.device import DeviceOps
from engine._ops.operands import Batch, HeadNorm
from engine._ops.paging import BLOCK_SIZE, KVSpec
from tests.engine.ops.paged import mixed_steps, unwritten_cache

REFERENCE = DeviceOps()


@pytest.fixture(params=supported_variants(), ids=lambda variant: variant.name)
def ops(request):
    torch.manual_seed(0)
    ops = CpuOps(threads=3, variant=request.param)
    yield ops
    ops.close()


def assert_close(ops, actual, expected):
    if ops.cache_dtype is torch.float32:
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
    else:
        row_errors = (actual - expected).norm(dim=1) / expected.norm(dim=1).mean()
        assert row_errors.mean() < 0.015 and row_errors.max() < 0.1


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim"),
    [(1, 1, 2), (9, 3, 64), (7, 1, 10), (4, 4, 38), (10, 2, 128), (50, 1, 72)],
)
@pytest.mark.parametrize("head_norm", [False, True])
def test_attention_over_mixed_steps(ops, heads, kv_heads, dim, head_norm):
    specs = [KVSpec(3, 6), KVSpec(kv_heads, dim), KVSpec(1, 4)]
    ours, theirs = (unwritten_cache(each, specs, 120)[1] for each in (ops, REFERENCE))
    norm = HeadNorm(torch.randn(dim), torch.randn(dim), 1e-6) if head_norm else None
    for batch in mixed_steps(torch.randperm(120).view(3, 40), dim // 2):
        qkv = torch.randn(len(batch.positions), (heads + 2 * kv_heads) * dim) * 2
        expected = REFERENCE.kernels.attention(qkv, theirs, batch, norm)
        assert_close(ops, ops.kernels.attention(qkv, ours, batch, norm), expected)


def test_attention_with_two_angles_and_the_norm_after_them(ops):
    ours, theirs = (unwritten_cache(each, [KVSpec(2, 38)], 120)[0] for each in (ops, REFERENCE))
    norm = HeadNorm(torch.randn(38), torch.randn(38), 1e-6, after_rope=True)
    for batch in mixed_steps(torch.randperm(120).view(3, 40), 17):
        angles = torch.rand_like(batch.cos) * 7
        batch = replace(batch, second_cos=angles.cos(), second_sin=angles.sin())
        qkv = torch.randn(len(angles), 8 * 38)
        expected = REFERENCE.kernels.attention(qkv, theirs, batch, norm)
        assert_close(ops, ops.kernels.attention(qkv, ours, batch, norm), expected)


@pytest.mark.parametrize(("dim", "rotated", "window"), [(10, 2, 5), (256, 32, 270), (512, 256, 40)])
def test_attention_with_every_option(ops, dim, rotated, window):
    specs = [KVSpec(1, 4), KVSpec(1, dim, window), KVSpec(1, dim, window), 2]
    ours, theirs = (unwritten_cache(each, specs, 240) for each in (ops, REFERENCE))
    norm = HeadNorm(torch.randn(dim), torch.randn(dim), 1e-6, values=True)
    for batch in mixed_steps(torch.randperm(240).view(3, 80), rotated):
        rows, positions = len(batch.positions), batch.positions
        ends = positions[torch.searchsorted(batch.sequences, batch.sequences, right=True) - 1]
        seen = ((positions - window + 1).clamp(min=0), (positions | 7).minimum(ends))
        batch = replace(batch, first_visible=seen[0], last_visible=seen[1])
        batch = replace(batch, query_scale=torch.rand(rows) + 0.5, cap=window % 2 * 2.5)
        for layer, heads, gated in ((1, 3 + 2, False), (2, 3 + 2 + 3, True), (3, 3, False)):
            qkv = torch.randn(rows, heads * dim)
            expected = REFERENCE.kernels.attention(qkv, theirs[layer], batch, norm, gated)
            assert_close(ops, ops.kernels.attention(qkv, ours[layer], batch, norm, gated), expected)


@pytest.mark.parametrize(("prompt_length", "window"), [(3, 1), (21, 40), (270, 5)])
def test_attention_skips_a_gap(ops, prompt_length, window):
    ours, theirs = (unwritten_cache(each, [KVSpec(1, 10)], 120)[0] for each in (ops, REFERENCE))
    for batch in mixed_steps(torch.randperm(120).view(3, 40), 5):
        gap_ends = batch.positions - window + 1
        gaps = torch.stack([torch.full_like(gap_ends, prompt_length), gap_ends], dim=1)
        batch = replace(batch, gaps=gaps)
        qkv = torch.randn(len(gaps), (3 + 2) * 10) * 2
        expected = REFERENCE.kernels.attention(qkv, theirs, batch)
        assert_close(ops, ops.kernels.attention(qkv, ours, batch), expected)


@pytest.mark.parametrize(
    ("rows", "heads", "dim"),
    [(1, 1, 1), (25, 3, 7), (50, 2, 72), (729, 2, 64), (2048, 1, 256), (2049, 1, 4), (9, 1, 257)],
)
def test_dense_attention(ops, rows, heads, dim):
    qkv = torch.randn(2 * rows, 3 * heads * dim) * 2
    assert_close(
        ops,
        ops.kernels.dense_attention(qkv, 2, heads),
        REFERENCE.kernels.dense_attention(qkv, 2, heads),
    )


@pytest.mark.parametrize(("tokens", "dim", "frequencies"), [(1, 2, 1), (50, 72, 36), (9, 64, 5)])
def test_rotate(ops, tokens, dim, frequencies):
    qkv, angles = torch.randn(tokens, 3, 4, dim), torch.rand(tokens, frequencies) * 7
    expected = REFERENCE.kernels.rotate(qkv.clone(), angles.cos(), angles.sin())
    torch.testing.assert_close(ops.kernels.rotate(qkv, angles.cos(), angles.sin()), expected)


def test_a_towers_attention_is_the_same_in_any_chunks(ops):
    qkv = torch.randn(301, 3, 2, 80)
    [whole] = ops.kernels.chunked_attention(qkv, 301)
    assert torch.equal(torch.cat(list(ops.kernels.chunked_attention(qkv, 50))), whole)


def test_a_faint_softmax_weight_is_accurate_or_zero_but_never_subnormal(ops):
    scores = torch.arange(-90, -20, 0.5)
    qkv = torch.zeros(len(scores), 2, 3, 4)  # Each item has two tokens, and one head of size 4.
    qkv[:, :, 0, 0] = 2
    qkv[:, 1, 1, 0] = scores  # The second key's weight is then the output.
    qkv[:, 1, 2, 0] = 1
    weights = ops.kernels.dense_attention(qkv.view(-1, 12), len(scores), 1)[::2, 0]
    tolerance = 6e-6 if ops.cache_dtype is torch.float32 else 4e-3
    torch.testing.assert_close(weights, scores.exp(), rtol=tolerance, atol=2e-38)
    assert weights[weights > 0].min() >= torch.finfo().tiny


@pytest.mark.parametrize("window", [5, 270, 700])
def test_no_bit_depends_on_the_chunks_or_on_where_a_windows_table_starts(ops, window):
    num_tokens, dim = 700, 38
    qkv = torch.randn(num_tokens, 5 * dim) * 2
    table = torch.randperm(44).int()[None]

    def attend(chunk_size, drops_blocks):
        [cache] = unwritten_cache(ops, [KVSpec(1, dim)], 44)
        outputs = []
        for positions in torch.arange(num_tokens).split(chunk_size):
            first = (positions - window + 1).clamp(min=0)
            num_dropped = int(first[0]) // BLOCK_SIZE if drops_blocks else 0
            shift = num_dropped * BLOCK_SIZE
            angles = torch.zeros(len(positions), 0)
            batch = Batch(
                positions=(positions - shift).int(),
                sequences=torch.zeros_like(positions).int(),
                tables=table[:, num_dropped:].clone(),
                cos=angles,
                sin=angles,
                first_visible=(first - shift).int(),
            )
            outputs.append(ops.kernels.attention(qkv[positions], cache, batch))
        return torch.cat(outputs)

    whole = attend(num_tokens, drops_blocks=False)
    for chunk_size in (1, 7, 101):
        assert torch.equal(attend(chunk_size, drops_blocks=True), whole)
