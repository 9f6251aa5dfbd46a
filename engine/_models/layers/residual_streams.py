"""Several residual streams with learnt gates, which are also called hyper-connections.

A token's streams lie side by side in one row. The scheduler thread runs these layers, as does each
other rank, which has all of their weights. They compute with torch.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear


class StreamNorm:
    """An RMSNorm of each stream by itself. The checkpoint stores the weight less 1."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        self._kernels = weights.ops.kernels
        self._eps = config.rms_norm_eps
        self._ones = weights.ops.place(torch.ones(width), full_precision=True)
        self._weight = weights.place("weight", config.hc_count * width, full_precision=True) + 1

    def __call__(self, streams: Tensor) -> Tensor:
        by_stream = streams.view(-1, len(self._ones))
        normalised = self._kernels.rms_norm(by_stream, self._ones, self._eps)
        return normalised.view(streams.shape).mul_(self._weight)


class StreamReader:
    """Mixes a token's streams into one vector, with a gate for each of their values."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._num_streams = config.hc_count
        width = config.hc_count * config.hidden_size
        rank = config.hc_lowrank
        self._norm = StreamNorm(weights / "hc_norm", config)
        self._down = Linear(weights, {"input_mix_weight_down": rank}, width, quantise=False)
        self._up = Linear(weights, {"input_mix_weight_up": width}, rank, quantise=False)

    def __call__(self, streams: Tensor) -> Tensor:
        return self._mix(self._norm(streams))

    def _mix(self, normalised: Tensor) -> Tensor:
        inner = functional.silu(self._down(normalised).div_(self._num_streams))
        gated = self._up(inner).sigmoid_().mul_(normalised)
        return gated.view(len(gated), self._num_streams, -1).mean(1)


class GatedResidual(StreamReader):
    """Gives a mixer or an MLP its input from the streams, and adds its output to each of them."""

    def __init__(self, weights: Weights, config: Any) -> None:
        super().__init__(weights, config)
        outputs = {"block_inject_weight": config.hc_count}
        self._gates = Linear(weights, outputs, config.hc_count * config.hidden_size, quantise=False)

    def read(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        """Return the input, and the gates that `write` takes."""
        normalised = self._norm(streams)
        gates = self._gates(normalised).div_(self._num_streams).sigmoid_()
        return self._mix(normalised), gates

    def write(self, streams: Tensor, output: Tensor, gates: Tensor) -> None:
        """Add the output to each stream in place, times twice that stream's gate."""
        by_stream = streams.view(len(streams), self._num_streams, -1)
        by_stream.addcmul_(output[:, None], gates[:, :, None], value=2)
