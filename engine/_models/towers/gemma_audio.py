"""Gemma 4's audio tower, a conformer in which each token attends to the few before it.

The scheduler thread runs it in slices.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import RmsNorm
from engine._models.towers.gemma_layers import ClippedLinear, Projector
from engine._models.towers.slices import SlicedLinear, pause

_FIXED_EPS = 1e-6  # Most of the norms use this, whatever the config says.


class _ClippedNorm:
    """An RMSNorm whose input is clamped first."""

    def __init__(self, weights: Weights, config: Any, eps: float = _FIXED_EPS) -> None:
        self._norm = RmsNorm(weights, config.hidden_size, eps)
        self._bound = min(config.gradient_clipping, torch.finfo(weights.ops.dtype).max)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(x.clamp(-self._bound, self._bound).contiguous())


class _FeedForward:
    """An MLP between two norms, whose output is weighted and added to its input."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        self._residual_weight = float(config.residual_weight)
        self._pre_norm = _ClippedNorm(weights / "pre_layer_norm", config)
        self._up = ClippedLinear(weights / "ffw_layer_1", config, width, 4 * width)
        self._activation = ACT2FN[config.hidden_act]
        self._down = ClippedLinear(weights / "ffw_layer_2", config, 4 * width, width)
        self._post_norm = _ClippedNorm(weights / "post_layer_norm", config)

    def __call__(self, x: Tensor) -> Tensor:
        inner = self._activation(self._up(self._pre_norm(x)))
        return x + self._residual_weight * self._post_norm(self._down(inner))


class _Attention:
    """Sliding-window attention with relative positions. Its scores are in fp32."""

    def __init__(self, weights: Weights, config: Any) -> None:
        attention = weights / "self_attn"
        width = config.hidden_size
        device = weights.ops.device
        head_dim = width // config.num_attention_heads
        self._num_heads = config.num_attention_heads
        self._window = config.attention_context_left - 1
        self._soft_cap = config.attention_logit_cap
        self._pre_norm = _ClippedNorm(weights / "norm_pre_attn", config)
        self._qkv = [
            ClippedLinear(attention / name, config, width, width)
            for name in ("q_proj", "k_proj", "v_proj")
        ]
        self._output = ClippedLinear(attention / "post", config, width, width)
        self._post_norm = _ClippedNorm(weights / "norm_post_attn", config)
        per_dim_scale = functional.softplus(attention.take("per_dim_scale", head_dim).float())
        self._query_scale = (per_dim_scale * head_dim**-0.5 / math.log(2)).to(device)

        # A key gets a term for its distance from the query. The furthest distance comes first.
        frequencies = 1e4 ** -torch.linspace(0, 1, width // 2)
        distances = torch.arange(self._window - 1, -1, -1)
        angles = distances[:, None] * frequencies
        sinusoids = torch.cat([angles.sin(), angles.cos()], dim=1)
        self._sinusoids = weights.ops.place(sinusoids)
        projection = Linear(attention, {"relative_k_proj": width}, width, bias=False)
        self._project_distances = SlicedLinear(projection)

    def __call__(self, x: Tensor) -> Tensor:
        normed = self._pre_norm(x)
        query, key, value = (
            linear(normed).float().view(len(x), self._num_heads, -1) for linear in self._qkv
        )
        relative_keys = self._project_distances(self._sinusoids).float()
        relative_keys = relative_keys.T.unflatten(0, (self._num_heads, -1))
        key_windows = self._windows(key * math.log2(1 + math.e)) + relative_keys
        scores = (query * self._query_scale)[:, :, None] @ key_windows
        # The windows of the first tokens reach back into the padding.
        is_visible = self._windows(x.new_ones(len(x), 1, 1, dtype=torch.bool))
        scores = self._soft_cap * (scores / self._soft_cap).tanh()
        scores = torch.where(is_visible, scores, -math.inf)
        attended = scores.softmax(-1) @ self._windows(value).mT
        return x + self._post_norm(self._output(attended.flatten(1).to(x.dtype)))

    def _windows(self, x: Tensor) -> Tensor:
        """Turn [tokens, heads, dim] into [tokens, heads, dim, window], padded with zeros."""
        padded = functional.pad(x, (0, 0, 0, 0, self._window - 1, 0))
        return padded.unfold(0, self._window, 1)


class _Convolution:
    """A gated, causal, depthwise convolution over time, whose output is added to its input."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        self._num_taps = config.conv_kernel_size
        self._pre_norm = RmsNorm(weights / "pre_layer_norm", width, eps)
        self._input = ClippedLinear(weights / "linear_start", config, width, 2 * width)
        self._taps = weights.place("depthwise_conv1d.weight", width, 1, self._num_taps)[:, 0]
        self._norm = _ClippedNorm(weights / "conv_norm", config, eps)
        self._activation = ACT2FN[config.hidden_act]
        self._output = ClippedLinear(weights / "linear_end", config, width, width)

    def __call__(self, x: Tensor) -> Tensor:
        gated = functional.glu(self._input(self._pre_norm(x)))
        padded = functional.pad(gated, (0, 0, self._num_taps - 1, 0))
        windows = padded.unfold(0, self._num_taps, 1)
        normed = self._norm((windows * self._taps).sum(-1))
        return x + self._output(self._activation(normed))


class _Subsampling:
    """A convolution of 3 x 3 with a stride of 2, over [frames, mel bins, channels].

    It runs as a matmul, as cuDNN would plan anew for each length.
    """

    def __init__(self, weights: Weights, in_channels: int, out_channels: int, eps: float) -> None:
        linear = Linear(weights, {"conv": out_channels}, in_channels, 3, 3, bias=False)
        self._linear = SlicedLinear(linear)
        self._norm_weight = weights.place("norm.weight", out_channels)
        self._eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        padded = functional.pad(x, (0, 0, 1, 1, 1, 1))
        squares = padded.unfold(0, size=3, step=2).unfold(1, size=3, step=2)
        y = self._linear(squares.flatten(2))
        pause()
        normed = functional.layer_norm(y, self._norm_weight.shape, self._norm_weight, eps=self._eps)
        return normed.relu_()


class GemmaAudio:
    """The audio tower together with its projector."""

    def __init__(self, weights: Weights, config: Any, embedding_width: int) -> None:
        attends_one_chunk_back = config.attention_context_left - 1 == config.attention_chunk_size
        if not attends_one_chunk_back or config.attention_context_right != 0:
            raise StartupError("model: the audio tower must attend one chunk back, and not ahead")
        tower = weights / "audio_tower"
        width = config.hidden_size
        eps = config.rms_norm_eps

        subsampling = tower / "subsample_conv_projection"
        first_channels, second_channels = config.subsampling_conv_channels
        self._subsamplings = [
            _Subsampling(subsampling / "layer0", 1, first_channels, eps),
            _Subsampling(subsampling / "layer1", first_channels, second_channels, eps),
        ]
        subsampled_width = first_channels // 4 * second_channels
        embed = Linear(subsampling, {"input_proj_linear": width}, subsampled_width, bias=False)

        self._stages: list[Callable[[Tensor], Tensor]] = [SlicedLinear(embed)]
        for index in range(config.num_hidden_layers):
            layer = tower / f"layers.{index}"
            self._stages += [
                _FeedForward(layer / "feed_forward1", config),
                _Attention(layer, config),
                _Convolution(layer / "lconv1d", config),
                _FeedForward(layer / "feed_forward2", config),
                _ClippedNorm(layer / "norm_out", config),
            ]
        output_width = config.output_proj_dims
        self._stages += [
            SlicedLinear(Linear(tower, {"output_proj": output_width}, width, bias=True)),
            Projector(weights / "embed_audio", output_width, embedding_width, eps),
        ]

    def __call__(self, features: Tensor) -> Tensor:
        """Return an embedding for every four frames of one clip's [frames, mel bins, 1]."""
        x = features
        for subsampling in self._subsamplings:
            x = subsampling(x)
        x = x.flatten(1)
        for stage in self._stages:
            x = stage(x)
        return x
