"""Quantised weights and an FP8 cache against the reference: on a GPU, or in the interpreter."""

from itertools import repeat

import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional

pytest.importorskip("triton")

from engine._ops.cuda import quantised_matmul
from engine._ops.cuda.device import CudaOps
from engine._ops.device import DeviceOps
from engine._ops.operands import ExpertWeights
from engine._ops.paging import KVSpec, StateSpec
from engine._ops.quantised_matrix import FP8, QuantisedMatrix, dequantise
from tests.engine.ops.cuda.test_cuda import (
    DEVICE,
    FULL,
    HALF,
    REFERENCE,
    assert_close,
    random,
    steps,
)
from tests.engine.ops.matrices import random_fp4, random_int8
from tests.engine.ops.paged import unwritten_cache


def kernel_ops(dtype, capability=80, cache_dtype=None):
    torch.manual_seed(0)
    ops = CudaOps(DEVICE, dtype, cache_dtype=cache_dtype)
    ops.kernels.capability = (
        min(capability, ops.kernels.capability) if DEVICE == "cuda" else capability
    )
    return ops


def quantised(bits, group, *shape, ordered=False):
    groups = (*shape[:-1], -(-shape[-1] // group))
    scales = (torch.rand(groups) + 0.5) * shape[-1] ** -0.5
    if bits == 8:
        return QuantisedMatrix(
            (torch.randn(shape) * 50).to(FP8).view(torch.uint8), scales / 50, None, group
        )
    codes, zeros = (torch.randint(16, each, dtype=torch.uint8) for each in (shape, groups))
    return QuantisedMatrix(
        codes, scales / 6, zeros, group, torch.randperm(shape[-1]) if ordered else None
    )


@pytest.mark.parametrize(
    ("dtype", "capability", "bits", "group", "inputs"),
    [
        (HALF, 80, 8, 128, 256),
        (HALF, 90, 8, 96, 200),
        (FULL, 80, 8, 128, 37),
        (HALF, 80, 4, 32, 161),
        (HALF, 80, 4, 128, 200),
        (FULL, 80, 4, 192, 384),
    ],
)
def test_a_matmul_is_that_of_the_dequantised_matrix(
    monkeypatch, dtype, capability, bits, group, inputs
):
    monkeypatch.setattr(quantised_matmul, "MAX_FUSED_ROWS", 65)
    ops, matrix = (
        kernel_ops(dtype, capability),
        quantised(bits, group, 70, inputs, ordered=group < 128),
    )
    dense, bias = dequantise(matrix).to(DEVICE), random(ops, 70)
    weight = ops.packer.pack(matrix)
    assert weight.data.nbytes <= 70 * (inputs + 127) * bits / 8
    for rows, extras in ((18, bits == 4), (65, bits == 8), (66, True)):
        x, residual = random(ops, inputs, rows).T, random(ops, rows, 70)
        own = replace(weight, bias=bias if extras else None)
        given = (REFERENCE.packer.pack(dense, own.bias), residual.float().clone(), extras)
        expected = REFERENCE.kernels.linear(x.float(), *given)
        assert ops.kernels.linear(x, own, residual, extras) is residual
        assert_close(residual, expected)
    assert_close(
        DeviceOps(DEVICE, dtype).kernels.linear(x, weight), x.float() @ dense.T
    )  # the way back


@pytest.mark.parametrize(("dtype", "bits", "group"), [(HALF, 4, 32), (FULL, 8, 128)])
def test_quantised_experts(dtype, bits, group):
    ops = kernel_ops(dtype)
    matrices = (quantised(bits, group, 3, 2 * 40, 130), quantised(bits, group, 3, 130, 40))
    x, scores = random(ops, 3, 130), random(ops, 3, 3)
    theirs = ExpertWeights(*(REFERENCE.packer.pack(dequantise(each)) for each in matrices), 2)
    out = ops.kernels.experts(x, scores, ExpertWeights(*map(ops.packer.pack, matrices), 2))
    assert_close(out, REFERENCE.kernels.experts(x.float(), scores, theirs))


@pytest.mark.parametrize(
    ("dtype", "capability", "make"),
    [(FULL, 80, random_fp4), (HALF, 90, random_fp4), (HALF, 90, random_int8)],
)
def test_fp4_and_int8_in_each_kernel(monkeypatch, dtype, capability, make):
    monkeypatch.setattr(quantised_matmul, "MAX_FUSED_ROWS", 3)
    ops = kernel_ops(dtype, capability)
    matrix = make(40, 208)
    weight, dense = ops.packer.pack(matrix), dequantise(matrix).to(DEVICE)
    for rows in (3, 4):
        x = random(ops, rows, 208)
        assert_close(ops.kernels.linear(x, weight), x.float() @ dense.T)

    matrices = (make(2, 2 * 16, 48), make(2, 48, 16))
    x, scores = random(ops, 2, 48), random(ops, 2, 2)
    theirs = ExpertWeights(*(REFERENCE.packer.pack(dequantise(each)) for each in matrices), 2)
    out = ops.kernels.experts(x, scores, ExpertWeights(*map(ops.packer.pack, matrices), 2))
    assert_close(out, REFERENCE.kernels.experts(x.float(), scores, theirs))


def test_int8_is_never_taken_for_fp8():
    ops = kernel_ops(torch.bfloat16, 90)
    weight = ops.packer.pack(random_int8(16, 128, group=128))
    assert not quantised_matmul.suits_fp8_matmul(random(ops, 17, 128), weight, 90)


def scaled_mm(a, b, a_scales, a_kind, b_scales, b_kind, output_dtype, use_fast_accum):
    """What torch's matmul demands on a GPU, and gives."""
    assert a.is_contiguous() and b.T.is_contiguous() and a.dtype is b.dtype is FP8
    (m, k), n = a.shape, b.shape[1]
    if a_kind == b_kind == functional.ScalingType.RowWise:
        assert a_scales.shape == (m, 1)
        assert b_scales.shape == (1, n) and b_scales.is_contiguous() and a_scales.is_contiguous()
    else:
        assert (a_kind.name, b_kind.name) == ("BlockWise1x128", "BlockWise128x128")
        assert (a_scales.stride(), b_scales.stride()) == ((1, m), (1, k // 128))
        assert not (m % 4 or k % 512 or use_fast_accum)
        a_scales = a_scales.repeat_interleave(128, 1)
        b_scales = b_scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return ((a.float() * a_scales) @ (b.float() * b_scales)).to(output_dtype)


@pytest.mark.parametrize("group", [128, 512])
def test_torchs_fp8_matmul_passes_its_check_where_it_applies(monkeypatch, group):
    ops, matrix = kernel_ops(torch.bfloat16, 90), quantised(8, group, 128, 512)
    if DEVICE == "cpu":
        monkeypatch.setattr(functional, "scaled_mm", scaled_mm)
    elif ops.kernels.capability < 90:
        pytest.skip("this GPU has no such matmul")
    x = random(ops, 17, 512)
    assert quantised_matmul.suits_fp8_matmul(x, ops.packer.pack(matrix), 90) == (
        group == 512
    )  # these are no blocks
    weight = ops.packer.pack(replace(matrix, scales=matrix.scales[:1].expand(128, -1)))
    assert not quantised_matmul.suits_fp8_matmul(
        x, weight, 80
    ) and not quantised_matmul.suits_fp8_matmul(x[:1], weight, 90)
    with ops.kernels.checking():
        ops.kernels.linear(x, weight)
    [((name, _), error)] = ops.kernels.errors.items()
    assert name == "fp8_linear" and 0.01 < error < 0.035 and ops.kernels.has_fp8_matmul


def test_the_kernel_takes_over_from_an_fp8_matmul_that_fails(monkeypatch, caplog):
    monkeypatch.setattr(quantised_matmul, "suits_fp8_matmul", lambda *_: True)
    monkeypatch.setattr(functional, "scaled_mm", None)
    ops, matrix = kernel_ops(HALF), quantised(8, 128, 16, 32)
    x, weight = random(ops, 1, 32), ops.packer.pack(matrix)
    with ops.kernels.checking():
        for _ in range(2):
            assert_close(ops.kernels.linear(x, weight), x.float() @ dequantise(matrix).T.to(DEVICE))
    assert [name for name, _ in ops.kernels.errors] == ["quantised_linear"]
    assert "FP8 matmul is off" in caplog.text


@pytest.mark.parametrize(("dtype", "capability"), [(FULL, 80), (HALF, 90)])
def test_attention_on_an_fp8_cache(dtype, capability):
    ops, reference = kernel_ops(dtype, capability, FP8), DeviceOps(DEVICE, cache_dtype=FP8)
    specs = [StateSpec(1, 9), KVSpec(1, 24)]
    (state, ours), (_, theirs) = (unwritten_cache(each, specs, 4) for each in (ops, reference))
    assert ours.values.itemsize == 1 and state.cells.dtype is torch.float32
    for batch in steps([(1, 18), (1, 1)], repeat(torch.randperm(4).view(2, 2)), 8):
        qkv = random(ops, len(batch.positions), 4 * 24)
        expected = reference.kernels.attention(qkv.float().clone(), theirs, batch)
        assert_close(ops.kernels.attention(qkv, ours, batch), expected)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("kind", [CudaOps, DeviceOps])
def test_an_fp8_cache_rounds_to_even_saturates_and_holds_no_nan(kind):
    codes = torch.arange(127, dtype=torch.uint8).view(FP8).float()
    ties = (codes[1:] + codes[:-1]) / 2
    exact = torch.cat([codes, -ties, ties * 1.001, ties * -0.999])
    wild = torch.tensor([449, 465, -1e30, torch.inf, -torch.inf, torch.nan, 1e-30])
    expected = torch.cat([exact.to(FP8).float(), torch.tensor([448, 448, -448, 448, -448, 0, 0])])
    ops, values = kind(DEVICE), torch.cat([exact, wild])
    [cache] = ops.allocate_cache([KVSpec(2, 256)], 1, FP8)
    [batch] = steps([(1,)], repeat(torch.zeros(1, 1)), 1)
    qkv = ops.place(torch.cat([torch.zeros(512), values * 100, values]))[None]
    assert ops.kernels.attention(qkv, cache, batch)[0].cpu().equal(expected)
    assert cache.keys[0, :, :, 0].float().isfinite().all()
