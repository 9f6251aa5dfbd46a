"""SigLIP's vision tower for whole square tiles, on fused ops."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.towers.builder import Linear, TowerBuilder

_BAND = 240  # patches that pass an MLP together, so that its wide middle stays in the cache


class _Layer(NamedTuple):
    attention_norm: Callable[[Tensor], Tensor]
    qkv: Linear
    output: Linear
    mlp_norm: Callable[[Tensor], Tensor]
    up: Linear
    down: Linear


class Siglip:
    def __init__(self, config: Any, towers: TowerBuilder, prefix: str) -> None:
        if config.hidden_act != "gelu_pytorch_tanh":
            raise StartupError(f"model: the activation {config.hidden_act!r} is not supported")
        self._ops, self._pause = ops, _ = towers.ops, towers.pause
        self._heads: int = config.num_attention_heads
        self._patch: int = config.patch_size
        self._side: int = config.image_size // config.patch_size
        width, inner = config.hidden_size, config.intermediate_size

        def linear(outputs: int, inputs: tuple[int, ...], *names: str) -> Linear:
            matrices = [towers.take(f"{prefix}{name}.weight", outputs, *inputs) for name in names]
            biases = [towers.take(f"{prefix}{name}.bias", outputs) for name in names]
            return towers.linear(torch.cat(matrices).flatten(1), torch.cat(biases))

        def norm(name: str) -> Callable[[Tensor], Tensor]:
            weight, bias = (
                ops.place(towers.take(f"{prefix}{name}.{part}", width))
                for part in ("weight", "bias")
            )
            return lambda x: ops.layer_norm(x, weight, bias, config.layer_norm_eps)

        def layer(name: str) -> _Layer:
            return _Layer(
                norm(f"{name}.layer_norm1"),
                linear(width, (width,), *(f"{name}.self_attn.{part}_proj" for part in "qkv")),
                linear(width, (width,), f"{name}.self_attn.out_proj"),
                norm(f"{name}.layer_norm2"),
                linear(inner, (width,), f"{name}.mlp.fc1"),
                linear(width, (inner,), f"{name}.mlp.fc2"),
            )

        self._embed = linear(width, (3, self._patch, self._patch), "embeddings.patch_embedding")
        name = f"{prefix}embeddings.position_embedding.weight"
        self._positions = ops.place(towers.take(name, self._side**2, width))
        self._layers = [layer(f"encoder.layers.{n}") for n in range(config.num_hidden_layers)]
        self._norm = norm("post_layernorm")

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [tiles, 3, edge, edge] to [tiles, patches, width]."""
        tiles, side, patch = len(pixels), self._side, self._patch
        grid = pixels[..., : side * patch, : side * patch].reshape(tiles, 3, side, patch, side, -1)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(tiles * side**2, -1)
        x = self._embed(patches, self._positions.repeat(tiles, 1))
        band = _BAND if x.is_cpu else len(x)
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(x))
            self._pause()
            mixed = self._ops.dense_attention(qkv, tiles, self._heads)
            del qkv
            for rows, attended in zip(x.split(band), mixed.split(band), strict=True):
                layer.output(attended, rows)
                layer.down(layer.up(layer.mlp_norm(rows), gelu=True), rows)
        return self._norm(x).view(tiles, side**2, -1)
