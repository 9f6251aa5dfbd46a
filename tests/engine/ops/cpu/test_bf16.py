"""The bf16 variant of the kernels, against the torch reference on operands rounded in advance."""

import itertools

import pytest
import torch

from engine._ops.cpu.device import CpuOps
from engine._ops.cpu.variants import fastest_variant, supported_variants
from engine._ops.device import DeviceOps
from engine._ops.operands import ExpertWeights
from engine._ops.quantised_matrix import dequantise, to_fp8, to_int4
from tests.engine.ops.matrices import random_fp4, random_int8

REFERENCE = DeviceOps()
FASTEST = fastest_variant(allows_bf16=True)
ROWS = [*range(1, 15), 25, 96, 97, 193]


@pytest.fixture
def ops():
    if FASTEST.dtype is not torch.bfloat16:
        pytest.skip("needs AVX512-BF16")
    torch.manual_seed(0)
    ops = CpuOps(threads=3, variant=FASTEST)
    yield ops
    ops.close()


def rounded(tensor):
    return tensor.bfloat16().float()


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_a_matmuls_operands_are_rounded(ops, dtype):
    shapes = [(1, 1), (7, 3), (65, 33), (128, 64), (301, 257)]
    for (outputs, inputs), rows in itertools.product(shapes, ROWS):
        matrix = torch.randn(outputs, inputs).to(dtype)
        x, bias, residual = (
            torch.randn(rows, inputs),
            torch.randn(outputs),
            torch.randn(rows, outputs),
        )
        weight = ops.packer.pack(matrix, bias)
        expected = rounded(x) @ rounded(matrix).T + bias
        assert weight.data.dtype is torch.bfloat16
        assert_close(ops.kernels.linear(x, weight, add_to=residual.clone()), residual + expected)
        ids = torch.randint(outputs, (rows,))
        assert torch.equal(ops.kernels.embed(ids, weight), rounded(matrix[ids]))


def test_a_matrix_that_is_a_view_of_another_is_packed(ops):
    whole, x = torch.randn(65, 67).bfloat16(), torch.randn(3, 32)
    for matrix in (whole[:32, 1:33], whole.T[:32, :32], whole.flatten()[1:1025].view(32, 32)):
        assert_close(ops.kernels.linear(x, ops.packer.pack(matrix)), rounded(x) @ matrix.float().T)


@pytest.mark.parametrize("kind", ["bf16", "int8", "int4", "fp8", "fp4", "int8 with zeros"])
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (97, 333), (70, 640)])
def test_a_weight_is_rounded_at_most_once_and_a_row_is_the_same_in_any_batch(
    ops, kind, outputs, inputs
):
    matrix, x = torch.randn(outputs, inputs), torch.randn(ROWS[-1], inputs)
    if kind in ("int4", "fp8"):
        matrix = to_int4(matrix) if kind == "int4" else to_fp8(matrix)
        exact = dequantise(matrix)
    elif kind in ("fp4", "int8 with zeros"):
        matrix = (random_fp4 if kind == "fp4" else random_int8)(outputs, inputs)
        exact = dequantise(matrix)
    else:
        exact = REFERENCE.packer.pack(matrix, int8=kind == "int8").data
    weight = ops.packer.pack(matrix, int8=kind == "int8")
    expected = exact if kind in ("int4", "fp4") else rounded(exact)
    assert torch.equal(ops.kernels.linear(torch.eye(inputs), weight), expected.T)
    whole = ops.kernels.linear(x, weight)
    assert_close(whole, rounded(x) @ expected.T)
    for rows in ROWS:
        ops.use_threads(rows % 4)
        assert torch.equal(ops.kernels.linear(x[:rows], weight), whole[:rows])


def test_columns_that_are_sorted_by_group_meet_their_own_inputs(ops):
    matrix, x = to_int4(torch.randn(40, 333)), torch.randn(14, 333)
    matrix = type(matrix)(matrix.codes, matrix.scales, matrix.zeros, 64, torch.randperm(333))
    expected = rounded(x) @ dequantise(matrix).T
    assert_close(ops.kernels.linear(x, ops.packer.pack(matrix)), expected)


def test_skipping_a_banded_matrixs_zeros_changes_no_bit(ops):
    parts = [torch.randn(70, 20), torch.zeros(80, 3), torch.randn(65, 50), torch.randn(9, 8)]
    matrix = torch.block_diag(*parts)
    banded, whole = ops.packer.pack_banded(matrix), ops.packer.pack(matrix)
    for rows in (1, 2, 5, 60):
        x = torch.randn(rows, 81)
        assert torch.equal(ops.kernels.linear(x, banded), ops.kernels.linear(x, whole))


@pytest.mark.parametrize("rows", [1, 50])
def test_experts(ops, rows):
    matrices = (rounded(torch.randn(9, 2 * 21, 37) / 6), rounded(torch.randn(9, 37, 21) / 4))
    x, scores = rounded(torch.randn(rows, 37)), torch.randn(rows, 9)
    ours, theirs = (ExpertWeights(*map(each.packer.pack, matrices), 2) for each in (ops, REFERENCE))
    expected = REFERENCE.kernels.experts(x, scores, theirs)
    torch.testing.assert_close(ops.kernels.experts(x, scores, ours), expected, rtol=0, atol=0.02)


def test_keeping_torch_to_avx2_keeps_the_kernels_to_it(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    assert {variant.name for variant in supported_variants()} <= {"avx2", "generic"}
