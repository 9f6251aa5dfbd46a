"""Random quantised matrices in FP4 and int8, whose weights are about `inputs ** -0.5` in size."""

import torch

from engine._ops.quantised_matrix import FP8, QuantisedMatrix, per_channel_group_size


def random_fp4(*shape):
    *rows, inputs = shape
    microscales = (torch.rand(*rows, -(-inputs // 16)) * 448).to(FP8).view(torch.uint8)
    microscales[..., 0, 0] = 3  # a subnormal
    scales = (torch.rand(*rows, 1) + 0.5) * inputs**-0.5 / 750
    codes = torch.randint(16, shape, dtype=torch.uint8)
    group = per_channel_group_size(inputs)
    return QuantisedMatrix(codes, scales, None, group, microscales=microscales)


def random_int8(*shape, group=64):
    groups = (*shape[:-1], -(-shape[-1] // group))
    scales = (torch.randn(groups) * shape[-1] ** -0.5 / 100).half().float()
    codes, zeros = (torch.randint(256, each, dtype=torch.uint8) for each in (shape, groups))
    return QuantisedMatrix(codes, scales, zeros, group, is_int8=True)
