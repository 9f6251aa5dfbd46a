"""Each kernel, in each variant that this processor runs, against the torch reference."""

import itertools

import psutil
import pytest
import torch
from msgspec.structs import replace

from engine._ops.cpu.device import CpuOps
from engine._ops.cpu.variants import supported_variants
from engine._ops.device import DeviceOps
from engine._ops.operands import (
    DeltaWeights,
    ExpertWeights,
    LoraRows,
    LoraTable,
    LoraWeights,
    SigmoidRouter,
)
from engine._ops.paging import KVSpec, StateSpec
from engine._ops.quantised_matrix import QuantisedMatrix, dequantise
from tests.engine.ops.matrices import random_fp4, random_int8
from tests.engine.ops.paged import mixed_steps, unwritten_cache

REFERENCE = DeviceOps()
VARIANTS = [variant for variant in supported_variants() if variant.dtype is torch.float32]


@pytest.fixture(params=VARIANTS, ids=lambda variant: variant.name)
def ops(request):
    torch.manual_seed(0)
    ops = CpuOps(threads=3, variant=request.param)
    yield ops
    ops.close()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear_and_embed(ops, dtype):
    shapes = [(1, 1), (7, 3), (65, 33), (128, 64), (301, 257)]
    for (outputs, inputs), rows in itertools.product(shapes, [*range(1, 15), 25, 48, 49, 193]):
        matrix, x = torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs)
        bias = torch.randn(outputs) if rows % 2 else None
        ours, theirs = ops.packer.pack(matrix, bias), REFERENCE.packer.pack(matrix, bias)
        expected = REFERENCE.kernels.linear(x, theirs)
        assert_close(ops.kernels.linear(x, ours), expected)
        residual = torch.randn(rows, outputs)
        assert_close(ops.kernels.linear(x, ours, add_to=residual.clone()), residual + expected)
        ids = torch.randint(outputs, (rows,))
        assert torch.equal(ops.kernels.embed(ids, ours), matrix[ids].float())


@pytest.mark.parametrize(
    ("size", "extreme", "inputs"),
    [
        *[(size, 1e9, 1000) for size in (1e-25, 1e-8, 1e8, 1e25)],
        *[(0.02, 1e25, inputs) for inputs in (1000, 3072, 14336)],
    ],
)
def test_a_matmul_keeps_its_digits_whatever_the_sizes(ops, size, extreme, inputs):
    matrix, x = (torch.randn(200, inputs) + 0.5) * size, torch.randn(7, inputs)
    x[1] /= extreme
    x[2] *= extreme
    x[3] += 5
    x[4, 3] = 1e4
    x[5, 3:5] = 1e4
    x[6] = x[6].relu()
    exact = x.double() @ matrix.double().T
    errors = (ops.kernels.linear(x, ops.packer.pack(matrix)) - exact).norm(dim=1) / exact.norm(
        dim=1
    )
    assert errors.max() < (3e-5 if inputs == 1000 else 1e-4)


def test_zeros_give_zero_and_a_nan_stays_in_its_row(ops):
    matrix, x = torch.randn(70, 130), torch.randn(4, 130)
    assert not ops.kernels.linear(x, ops.packer.pack(matrix * 0)).any()
    x[0], x[1, 4] = 0, torch.nan
    zero, broken, *rest = ops.kernels.linear(x, ops.packer.pack(matrix))
    assert not zero.any() and broken.isnan().all()
    assert_close(torch.stack(rest), x[2:] @ matrix.T)


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize(
    ("outputs", "inputs", "group"), [(1, 1, 32), (97, 333, 64), (70, 640, 256)]
)
def test_four_bits_and_fp8_are_dequantised_exactly(ops, bits, outputs, inputs, group):
    groups, codes = -(-inputs // group), torch.randint(2**bits, (outputs, inputs)).byte()
    codes[codes & 127 == 127] = 0  # NaN
    zeros = torch.randint(16, (outputs, groups)).byte() if bits == 4 else None
    order = torch.randperm(inputs) if group == 64 else None
    matrix = QuantisedMatrix(
        codes, (torch.randn(outputs, groups) / 99).half().float(), zeros, group, order
    )
    weight, x = ops.packer.pack(matrix), torch.randn(50, inputs)
    assert torch.equal(ops.kernels.linear(torch.eye(inputs), weight), dequantise(matrix).T)
    whole = ops.kernels.linear(x, weight)
    assert_close(whole, REFERENCE.kernels.linear(x, REFERENCE.packer.pack(matrix)))
    for rows in (1, 2, 3, 13):
        assert torch.equal(ops.kernels.linear(x[:rows], weight), whole[:rows])


@pytest.mark.parametrize("make", [random_fp4, random_int8])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (97, 336), (70, 640)])
def test_fp4_and_int8_are_dequantised_exactly(ops, make, outputs, inputs):
    matrix, x = make(outputs, inputs), torch.randn(50, inputs)
    weight = ops.packer.pack(matrix)
    assert torch.equal(ops.kernels.linear(torch.eye(inputs), weight), dequantise(matrix).T)
    whole = ops.kernels.linear(x, weight)
    assert_close(whole, REFERENCE.kernels.linear(x, REFERENCE.packer.pack(matrix)))
    for rows in (1, 2, 3, 13):
        assert torch.equal(ops.kernels.linear(x[:rows], weight), whole[:rows])


def test_fp4_takes_under_five_bits_a_weight(ops):
    assert ops.packer.pack(random_fp4(64, 256)).data.nbytes * 8 == 4.75 * 64 * 256


def test_skipping_a_banded_matrixs_zeros_changes_no_bit(ops):
    parts = [torch.randn(70, 20), torch.zeros(80, 3), torch.randn(65, 40), torch.randn(9, 7)]
    matrix = torch.block_diag(*parts)
    for rows in (1, 2, 5, 60):
        x = torch.randn(rows, 70)
        assert torch.equal(
            ops.kernels.linear(x, ops.packer.pack_banded(matrix)),
            ops.kernels.linear(x, ops.packer.pack(matrix)),
        )


def test_each_row_gets_its_own_adapter_whatever_shares_its_batch(ops):
    pairs = {
        1: (torch.randn(3, 37), torch.randn(70, 3)),
        5: (torch.randn(90, 37), torch.randn(70, 90)),
    }
    packer = ops.packer
    table = LoraTable(
        {n: LoraWeights(packer.pack(a), packer.pack_banded(b)) for n, (a, b) in pairs.items()}
    )
    adapters = torch.tensor([1, 0, 5, 2] * 15 + [5] * 60 + [1], dtype=torch.int32)
    x, base = torch.randn(121, 37) / 9, torch.randn(121, 70)
    whole = ops.kernels.lora(x, table, LoraRows(adapters, (1, 2, 5)), base.clone())
    for row, number in enumerate(adapters.tolist()):
        a, b = pairs.get(number, (torch.zeros(1, 37), torch.zeros(70, 1)))
        assert_close(whole[row], base[row] + b @ (a @ x[row]))
        rows = LoraRows(adapters[row, None], (number,))
        alone = ops.kernels.lora(x[row, None], table, rows, base[row, None].clone())
        assert torch.equal(alone[0], whole[row])


def test_int8_and_gelu(ops):
    for (outputs, inputs), rows in itertools.product(
        [(1, 1), (65, 33), (1100, 96), (40, 1061)], [1, 2, 7, 16, 100]
    ):
        matrix, x = torch.randn(outputs, inputs), torch.randn(rows, inputs)
        matrix[0] = 0
        ours, theirs = (
            each.packer.pack(matrix, matrix[:, 0], int8=True) for each in (ops, REFERENCE)
        )
        assert ((theirs.data - matrix).abs() <= matrix.abs().amax(1, keepdim=True) / 250).all()
        for gelu in (False, True):
            assert_close(
                ops.kernels.linear(x, ours, gelu=gelu),
                REFERENCE.kernels.linear(x, theirs, gelu=gelu),
            )
        assert torch.equal(ops.kernels.linear(x[:1], ours), ops.kernels.linear(x, ours)[:1])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_normal_or_fp16_value_is_dequantised_exactly(ops, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    values = values[values.isfinite()]
    assert torch.equal(
        ops.kernels.linear(torch.ones(1, 1), ops.packer.pack(values[:, None]))[0], values.float()
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_weights_are_stored_in_16_bits_only_without_loss(ops, dtype):
    matrix = torch.randn(2050, 9).to(dtype).float()
    assert ops.packer.pack(matrix).data.dtype == dtype
    matrix[-1, -1] = 1 + 2**-20
    assert ops.packer.pack(matrix).data.dtype == torch.float32


def test_a_row_is_the_same_bits_in_any_batch(ops):
    weight, x = ops.packer.pack(torch.randn(70, 130).bfloat16()), torch.randn(100, 130)
    whole = ops.kernels.linear(x, weight)
    for rows, threads in itertools.product((1, 2, 3, 16), range(4)):
        ops.use_threads(threads)
        assert torch.equal(ops.kernels.linear(x[:rows], weight), whole[:rows])


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 7), (9, 33), (40, 577)])
def test_norms_and_swiglu(ops, rows, width):
    x, weight = torch.randn(rows, width) * 50, torch.randn(width)
    assert_close(ops.kernels.rms_norm(x, weight, 1e-5), REFERENCE.kernels.rms_norm(x, weight, 1e-5))
    given = (x + 100, weight, torch.randn(width), 1e-5)
    assert_close(ops.kernels.layer_norm(*given), REFERENCE.kernels.layer_norm(*given))
    x = torch.randn(rows, 2 * width) * 60  # reaches past the range of exp on both sides
    torch.testing.assert_close(
        ops.kernels.swiglu(x), REFERENCE.kernels.swiglu(x), rtol=2e-6, atol=1e-30
    )


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (9, 33), (40, 577)])
def test_what_joins_a_layers_parts(ops, rows, width):
    (x, y), weight, column = (
        torch.randn(2, rows, width) * 3,
        torch.randn(width),
        torch.randn(rows, 1),
    )
    for call in (
        lambda each: each.kernels.rms_norm(x, weight, 1e-5, y.clone(), 0.7),
        lambda each: each.kernels.swiglu(torch.cat([x, y], 1), True),
        lambda each: each.kernels.multiply(x.clone(), y),
        lambda each: each.kernels.multiply(x.clone(), column, True),
    ):
        assert_close(call(ops), call(REFERENCE))


@pytest.mark.parametrize(("key_heads", "heads", "key_dim", "dim"), [(1, 1, 3, 5), (2, 4, 128, 136)])
def test_the_delta_rule_over_mixed_steps(ops, key_heads, heads, key_dim, dim):
    spec, channels = (
        StateSpec(heads, key_dim * dim + 3 * (2 * key_dim + dim)),
        2 * key_heads * key_dim + heads * dim,
    )
    ours, theirs = (
        unwritten_cache(each, [KVSpec(1, 64), spec, spec], 48)[2] for each in (ops, REFERENCE)
    )
    learned = (torch.randn(4, channels), -torch.rand(heads), torch.randn(heads), torch.randn(dim))
    weights = DeltaWeights(*learned, 1e-6, key_heads, key_dim)
    one, other = torch.randperm(48)[: 6 * ours.blocks].int().view(2, 3, -1)
    moves = [(one, other), (one, one), (other, one), (other, other)]  # to where, and from where
    for batch, move in zip(mixed_steps(one, 0, longest=40), moves, strict=True):
        rows, batch = len(batch.positions), replace(batch, tables=torch.cat(move, 1))
        x, gates = torch.randn(rows, channels + heads * dim), torch.randn(rows, 2 * heads) * 9
        expected = REFERENCE.kernels.delta(x, gates, theirs, batch, weights)
        assert_close(ops.kernels.delta(x, gates, ours, batch, weights), expected)


@pytest.mark.parametrize(("num_taps", "width"), [(2, 5), (3, 600), (7, 64)])
def test_the_gated_convolution_over_mixed_steps(ops, num_taps, width):
    spec = StateSpec(1, (num_taps - 1) * width)
    ours, theirs = (
        unwritten_cache(each, [KVSpec(1, 32), *[spec] * 4], 48)[4] for each in (ops, REFERENCE)
    )
    weights = (torch.randn(num_taps, width), torch.randn(width))
    one, other = torch.randperm(48)[: 6 * ours.blocks].int().view(2, 3, -1)
    moves = [(one, other), (one, one), (other, one), (other, other)]  # to where, and from where
    for batch, move in zip(mixed_steps(one, 0, longest=40), moves, strict=True):
        batch = replace(batch, tables=torch.cat(move, 1))
        x = torch.randn(len(batch.positions), 3 * width)
        expected = REFERENCE.kernels.gated_convolution(x, theirs, batch, *weights)
        assert_close(ops.kernels.gated_convolution(x, ours, batch, *weights), expected)


@pytest.mark.parametrize(("rows", "top", "int8"), [(1, 3, False), (50, 2, False), (7, 1, True)])
def test_experts(ops, rows, top, int8):
    matrices = (torch.randn(9, 2 * 21, 37) / 6, torch.randn(9, 37, 21) / 4)
    (x, residual), scores = torch.randn(2, rows, 37), torch.randn(rows, 9)
    scaled = {"gelu": True, "scales": torch.randn(9)}
    for options in ({}, {"weighs_inputs": True}, scaled, {"softmax_over_all": True}):
        ours, theirs = (
            ExpertWeights(*(each.packer.pack(m, int8=int8) for m in matrices), top, **options)
            for each in (ops, REFERENCE)
        )
        expected = REFERENCE.kernels.experts(x, scores, theirs)
        assert_close(ops.kernels.experts(x, scores.clone(), ours), expected)
        assert_close(
            ops.kernels.experts(x, scores.clone(), ours, residual.clone()), residual + expected
        )


@pytest.mark.parametrize(("count", "top", "groups", "top_groups"), [(128, 8, 1, 1), (15, 4, 5, 2)])
def test_a_sigmoid_router(ops, count, top, groups, top_groups):
    matrix, bias, x = torch.randn(count, 37) / 6, torch.randn(count) / 4, torch.randn(20, 37)
    x[-1] = torch.nan
    ours, theirs = (
        each.kernels.route(
            x, SigmoidRouter(each.packer.pack(matrix), bias, top, groups, top_groups)
        )
        for each in (ops, REFERENCE)
    )
    assert_close(ours[:-1], theirs[:-1])
    assert ours[:-1].isfinite().sum(1).eq(top).all() and ours[-1].isnan().any()


def test_an_expert_that_no_token_takes_has_no_effect_and_a_nan_stays_in_its_row(ops):
    matrices, x = (torch.randn(3, 8, 5), torch.randn(3, 5, 4)), torch.randn(2, 5)
    scores = torch.tensor([[1.0, 0, 2]] * 2)
    expected = REFERENCE.kernels.experts(
        x, scores, ExpertWeights(*map(REFERENCE.packer.pack, matrices), 2)
    )
    matrices[0][1], matrices[1][1], x[1], scores[1] = [torch.nan] * 4
    healthy, broken = ops.kernels.experts(
        x, scores, ExpertWeights(*map(ops.packer.pack, matrices), 2)
    )
    assert_close(healthy, expected[0])
    assert broken.isnan().all()


def test_a_tensor_of_the_wrong_layout_is_refused(ops):
    weight = ops.packer.pack(torch.randn(4, 4))
    for x in (torch.randn(4, 4).T, torch.randn(4, 4).half()):
        with pytest.raises(TypeError, match="contiguous"):
            ops.kernels.linear(x, weight)


def test_closing_ends_the_threads():
    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    before = threads()
    ops = CpuOps(threads=4, variant=VARIANTS[0])
    started = threads() - before
    ops.close()
    assert len(started) == 3
    while threads() & started:  # joined, but the kernel may list a thread a moment longer
        pass
