"""Gemma 4's audio tower: a conformer, in which a token attends to the few before it."""

import math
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

_EPS = 1e-6  # of the norms that do not follow the config


class _Norm:
    """RMSNorm of values that are bounded first."""

    def __init__(self, weights: Weights, config: Any, eps: float = _EPS) -> None:
        self._norm = RmsNorm(weights, config.hidden_size, eps)
        self._bound = min(config.gradient_clipping, torch.finfo(weights.ops.dtype).max)

    def __call__(self, x: Tensor) -> Tensor:
        return self._norm(x.clamp(-self._bound, self._bound).contiguous())


class _FeedForward:
    def __init__(self, weights: Weights, config: Any) -> None:
        width, self._share = config.hidden_size, float(config.residual_weight)
        self._before = _Norm(weights / "pre_layer_norm", config)
        self._up = ClippedLinear(weights / "ffw_layer_1", config, width, 4 * width)
        self._activation = ACT2FN[config.hidden_act]
        self._down = ClippedLinear(weights / "ffw_layer_2", config, 4 * width, width)
        self._after = _Norm(weights / "post_layer_norm", config)

    def __call__(self, x: Tensor) -> Tensor:
        inner = self._activation(self._up(self._before(x)))
        return x + self._share * self._after(self._down(inner))


class _Attention:
    """Its scores are in fp32."""

    def __init__(self, weights: Weights, config: Any) -> None:
        own, width, device = weights / "self_attn", config.hidden_size, weights.ops.device
        self._heads, dim = config.num_attention_heads, width // config.num_attention_heads
        self._window, self._cap = config.attention_context_left - 1, config.attention_logit_cap
        self._before = _Norm(weights / "norm_pre_attn", config)
        self._qkv = [ClippedLinear(own / f"{part}_proj", config, width, width) for part in "qkv"]
        self._output = ClippedLinear(own / "post", config, width, width)
        self._after = _Norm(weights / "norm_post_attn", config)
        scale = functional.softplus(own.take("per_dim_scale", dim).float())
        self._query_scale = (scale * dim**-0.5 / math.log(2)).to(device)

        # What is added to a key at each distance, from the furthest to its own query's.
        rates = 1e4 ** -torch.linspace(0, 1, width // 2)
        angles = torch.arange(self._window - 1, -1, -1)[:, None] * rates
        waves = torch.cat([angles.sin(), angles.cos()], dim=1)
        relative = own.take("relative_k_proj.weight", width, width).float() @ waves.T
        self._relative = relative.view(self._heads, dim, -1).to(device)

    def __call__(self, x: Tensor) -> Tensor:
        normed = self._before(x)
        q, k, v = (linear(normed).float().view(len(x), self._heads, -1) for linear in self._qkv)
        keys = self._windows(k * math.log2(1 + math.e)) + self._relative
        scores = (q * self._query_scale)[:, :, None] @ keys
        heard = self._windows(x.new_ones(len(x), 1, 1, dtype=torch.bool))
        scores = torch.where(heard, self._cap * (scores / self._cap).tanh(), -math.inf)
        mixed = scores.softmax(-1) @ self._windows(v).mT
        return x + self._after(self._output(mixed.flatten(1).to(x.dtype)))

    def _windows(self, x: Tensor) -> Tensor:
        """From [tokens, heads, dim] to [tokens, heads, dim, window], padded with zeros."""
        return functional.pad(x, (0, 0, 0, 0, self._window - 1, 0)).unfold(0, self._window, 1)


class _Convolution:
    def __init__(self, weights: Weights, config: Any) -> None:
        width, eps, taps = config.hidden_size, config.rms_norm_eps, config.conv_kernel_size
        self._before = RmsNorm(weights / "pre_layer_norm", width, eps)
        self._start = ClippedLinear(weights / "linear_start", config, width, 2 * width)
        self._kernel = weights.place("depthwise_conv1d.weight", width, 1, taps)[:, 0]
        self._norm = _Norm(weights / "conv_norm", config, eps)
        self._activation = ACT2FN[config.hidden_act]
        self._end = ClippedLinear(weights / "linear_end", config, width, width)

    def __call__(self, x: Tensor) -> Tensor:
        gated, taps = functional.glu(self._start(self._before(x))), self._kernel.shape[1]
        windows = functional.pad(gated, (0, 0, taps - 1, 0)).unfold(0, taps, 1)
        return x + self._end(self._activation(self._norm((windows * self._kernel).sum(-1))))


class _Halving:
    """A convolution of 3 x 3 with a stride of 2, over [frames, bands, channels].

    It is a matmul, as cuDNN would plan anew for each length.
    """

    def __init__(self, weights: Weights, inputs: int, outputs: int, eps: float) -> None:
        self._linear = SlicedLinear(Linear(weights, {"conv": outputs}, inputs, 3, 3, bias=False))
        self._scale, self._eps = weights.place("norm.weight", outputs), eps

    def __call__(self, x: Tensor) -> Tensor:
        squares = functional.pad(x, (0, 0, 1, 1, 1, 1)).unfold(0, 3, 2).unfold(1, 3, 2)
        y = self._linear(squares.flatten(2))
        pause()
        return functional.layer_norm(y, self._scale.shape, self._scale, eps=self._eps).relu_()


class GemmaAudio:
    def __init__(self, weights: Weights, config: Any, outputs: int) -> None:
        reach = (config.attention_context_left - 1, config.attention_context_right)
        if reach != (config.attention_chunk_size, 0):
            raise StartupError("model: the audio tower must attend one chunk back, and not ahead")
        own, width, eps = weights / "audio_tower", config.hidden_size, config.rms_norm_eps
        inputs, (first, second) = (
            own / "subsample_conv_projection",
            config.subsampling_conv_channels,
        )
        self._halvings = [
            _Halving(inputs / "layer0", 1, first, eps),
            _Halving(inputs / "layer1", first, second, eps),
        ]
        embed = Linear(inputs, {"input_proj_linear": width}, first // 4 * second, bias=False)
        self._stages: list[Any] = [SlicedLinear(embed)]
        for layer in (own / f"layers.{n}" for n in range(config.num_hidden_layers)):
            self._stages += [
                _FeedForward(layer / "feed_forward1", config),
                _Attention(layer, config),
                _Convolution(layer / "lconv1d", config),
                _FeedForward(layer / "feed_forward2", config),
                _Norm(layer / "norm_out", config),
            ]
        inner = config.output_proj_dims
        self._stages += [
            SlicedLinear(Linear(own, {"output_proj": inner}, width, bias=True)),
            Projector(weights / "embed_audio", inner, outputs, eps),
        ]

    def __call__(self, features: Tensor) -> Tensor:
        """From one audio clip's [frames, bands, 1] to an embedding for every four frames."""
        x = self._halvings[1](self._halvings[0](features)).flatten(1)
        for stage in self._stages:
            x = stage(x)
        return x
