"""Gemma 4's tower of images, over any sizes at once and without the processor's padding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.activations import ACT2FN

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import RmsNorm
from engine._models.towers.gemma_layers import ClippedLinear, Projector
from engine._models.towers.slices import SlicedLinear, packed_attention

_USUAL_IMAGES = 33  # up to this many, the inputs' shapes depend on the number of patches alone
_BAND = 240  # patches that pass an MLP together on a CPU, so that its middle stays in the cache
_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


class _Layer:
    def __init__(self, weights: Weights, config: Any) -> None:
        width, inner, dim = config.hidden_size, config.intermediate_size, config.head_dim
        self._ops, self._dim, self._eps = weights.ops, dim, config.rms_norm_eps
        self._norms = [RmsNorm(weights / f"{name}_layernorm", width, self._eps) for name in _NORMS]
        attention, mlp, heads = weights / "self_attn", weights / "mlp", config.num_attention_heads

        # Each half of a head rotates by itself, for the column or the row. With the middle quarters
        # swapped, it is ordinary rope, and reordering queries and keys alike changes no score.
        order = torch.arange(heads * dim).view(heads, 2, 2, -1).transpose(1, 2).flatten()
        self._qkv = [
            ClippedLinear(attention / f"{part}_proj", config, width, heads * dim, its_order)
            for part, its_order in (("q", order), ("k", order), ("v", None))
        ]
        query, key = (attention.take(f"{part}_norm.weight", dim)[order[:dim]] for part in "qk")
        # The scores are not scaled, so this undoes what the op does.
        scales = (query.float() * dim**0.5, key, torch.ones(dim))
        self._head_norms = list(map(weights.ops.place, scales))
        self._output = ClippedLinear(attention / "o_proj", config, heads * dim, width)

        self._gate = ClippedLinear(mlp / "gate_proj", config, width, inner)
        self._up = ClippedLinear(mlp / "up_proj", config, width, inner)
        self._down = ClippedLinear(mlp / "down_proj", config, inner, width)
        self._activation = ACT2FN[config.hidden_activation]

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, ends: Tensor) -> None:
        """In place."""
        before_attention, after_attention, before_mlp, after_mlp = self._norms
        qkv = self._ops.kernels.rotate(self._heads(before_attention(x)), cos, sin)
        mixed = packed_attention(self._ops, qkv, ends, len(x))
        del qkv
        band = _BAND if x.is_cpu else len(x)
        for rows, attended in zip(x.split(band), mixed.split(band), strict=True):
            rows += after_attention(self._output(attended))
            normed = before_mlp(rows)
            inner = self._activation(self._gate(normed)).mul_(self._up(normed))
            rows += after_mlp(self._down(inner))

    def _heads(self, x: Tensor) -> Tensor:
        """[patches, 3, heads, head_dim]"""
        parts = [
            self._ops.kernels.rms_norm(linear(x).view(-1, self._dim), scale, self._eps)
            for linear, scale in zip(self._qkv, self._head_norms, strict=True)
        ]
        return torch.stack([part.view(len(x), -1, self._dim) for part in parts], dim=1)


class GemmaVision:
    """`prepare` does what depends on each image's size. The call itself can be replayed."""

    def __init__(self, weights: Weights, config: Any, outputs: int) -> None:
        own, width, half = weights / "vision_tower", config.hidden_size, config.head_dim // 2
        self._ops, self._patch = weights.ops, config.patch_size
        self._pool: int = config.pooling_kernel_size
        inputs, places = own / "patch_embedder", config.position_embedding_size
        embed = Linear(inputs, {"input_proj": width}, 3 * self._patch**2, bias=False)
        self._embed = SlicedLinear(embed)
        self._columns, self._rows = inputs.place("position_embedding_table", 2, places, width)
        theta = config.rope_parameters["rope_theta"]
        self._frequencies = (1.0 / theta ** (torch.arange(0, half, 2) / half)).to(self._ops.device)
        depth = config.num_hidden_layers
        self._layers = [_Layer(own / f"encoder.layers.{n}", config) for n in range(depth)]
        self._standard = [  # in fp32, as the pooled values may be too large for fp16
            own.take(name, width).to(self._ops.device, torch.float32, copy=True)
            for name in (("std_bias", "std_scale") if config.standardize else ())
        ]
        self._projector = Projector(weights / "embed_vision", width, outputs, config.rms_norm_eps)

    def prepare(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Each is [3, height, width], from 0 to 1. The patches of a token are brought together."""
        pool, patch, patches, places = self._pool, self._patch, [], []
        for pixels in images:
            rows, columns = (side // patch // pool for side in pixels.shape[1:])
            squares = pixels.reshape(3, rows, pool, patch, columns, pool, patch)
            values = squares.permute(1, 4, 2, 5, 3, 6, 0).reshape(-1, 3 * patch**2)
            patches.append(self._embed((2 * values - 1).to(self._ops.dtype)))
            y, x, dy, dx = np.indices((rows, columns, pool, pool), np.int32).reshape(4, -1)
            places.append(np.stack([x * pool + dx, y * pool + dy], axis=1))
        sizes = [0, *map(len, places), *[0] * (_USUAL_IMAGES - len(places))]
        arrays = (np.concatenate(places), np.cumsum(sizes, dtype=np.int32))
        return [torch.cat(patches), *map(self._ops.send, arrays)]

    def __call__(self, x: Tensor, places: Tensor, ends: Tensor) -> Tensor:
        x = x + (self._columns[places[:, 0]] + self._rows[places[:, 1]])
        angles = (places[:, :, None] * self._frequencies).flatten(1)
        cos, sin, width = angles.cos(), angles.sin(), x.shape[1]
        for layer in self._layers:
            layer(x, cos, sin, ends)
        pooled = x.view(-1, self._pool**2, width).mean(1, dtype=torch.float32) * width**0.5
        if self._standard:
            pooled = (pooled - self._standard[0]) * self._standard[1]
        return self._projector(pooled)
