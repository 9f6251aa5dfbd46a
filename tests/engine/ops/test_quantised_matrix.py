"""Cutting and joining quantised matrices changes no weight, and keeps them quantised."""

import pytest
import torch

from engine._ops.quantised_matrix import QuantisedMatrix, columns_of, dequantise, join, to_int4
from tests.engine.ops.matrices import random_fp4, random_int8


def test_fp4_codes_have_the_values_of_e2m1():
    one_and_a_half = torch.tensor([[0x3C]], dtype=torch.uint8)
    codes, scale = torch.arange(16).byte()[None], torch.tensor([[2.0]])
    matrix = QuantisedMatrix(codes, scale, None, 128, microscales=one_and_a_half)
    magnitudes = 3 * torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    assert dequantise(matrix)[0].equal(torch.cat([magnitudes, -magnitudes]))


@pytest.mark.parametrize(
    ("make", "start", "stays"),
    [(random_fp4, 48, True), (random_fp4, 40, False), (random_int8, 96, True)],
)
def test_a_shard_of_the_inputs_stays_quantised_unless_it_splits_a_group(make, start, stays):
    matrix = make(3, 5, 256)
    shard = columns_of(matrix, slice(start, 200))
    assert dequantise(shard).equal(dequantise(matrix)[..., start:200])
    assert (shard.code_type == matrix.code_type) if stays else torch.is_tensor(shard)


def test_integers_of_any_width_and_group_are_joined_as_integers_but_not_with_fp4():
    matrices = [to_int4(torch.randn(3, 192)), random_int8(2, 192, group=96), random_fp4(4, 192)]
    expected = torch.cat([dequantise(matrix) for matrix in matrices])
    integers = join(matrices[:2])
    assert integers.code_type == "int8" and dequantise(integers).equal(expected[:5])
    assert join(matrices).equal(expected)
