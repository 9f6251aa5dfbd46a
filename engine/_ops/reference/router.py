"""A sigmoid router's choice of experts in torch. It reads nothing back, so a graph can hold it."""

import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.operands import SigmoidRouter


def choose_experts(logits: Tensor, router: SigmoidRouter) -> Tensor:
    """Compute `Kernels.route` from the router's fp32 logits."""
    merits = logits.sigmoid() + router.bias
    if router.top_groups < router.groups:
        by_group = merits.unflatten(1, (router.groups, -1))
        group_merits = by_group.topk(2).values.sum(-1)
        is_left_out = _outside_top(group_merits, router.top_groups)
        merits = by_group.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
    return functional.logsigmoid(logits).masked_fill_(_outside_top(merits, router.top), -torch.inf)


def _outside_top(values: Tensor, count: int) -> Tensor:
    """Return a mask that is false for the `count` largest values of each row."""
    largest = values.topk(count, sorted=False).indices
    return torch.ones_like(values, dtype=torch.bool).scatter_(1, largest, False)
