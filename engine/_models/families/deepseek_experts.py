"""DeepSeek's mixture of experts, which GLM-4.5V has too, with a router of its own.

The scheduler thread loads and runs it, as does each other rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.layers.mlp import Experts, Mlp


class DeepseekMoe:
    """Routed experts, which `router` scores, and ungated shared ones that every token takes."""

    def __init__(
        self,
        weights: Weights,
        config: Any,
        router: Callable[[Tensor], Tensor],
        softmax_over_all: bool = False,
    ) -> None:
        width = config.hidden_size
        inner_width = config.moe_intermediate_size
        num_experts = config.n_routed_experts
        scales = torch.full([num_experts], float(config.routed_scaling_factor))
        self._router = router
        self._experts = Experts(
            weights / "experts",
            num_experts,
            config.num_experts_per_tok,
            width,
            inner_width,
            config.hidden_act,
            scales=weights.ops.place(scales, full_precision=True),
            softmax_over_all=softmax_over_all,
        )
        shared_width = inner_width * config.n_shared_experts
        self._shared = Mlp(weights / "shared_experts", width, shared_width, config.hidden_act)

    def __call__(self, x: Tensor, add_to: Tensor) -> Tensor:
        add_to = self._shared(x, add_to)
        return self._experts(x, self._router(x), add_to)
