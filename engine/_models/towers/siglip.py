"""SigLIP's vision tower for whole square tiles, on fused kernels."""

from typing import Any

from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import LayerNorm
from engine._models.towers.slices import SlicedLinear, pause

_BAND = 240  # patches that pass an MLP together, so that its wide middle stays in the cache


def _linear(weights: Weights, outputs: dict[str, int], *inputs: int) -> SlicedLinear:
    return SlicedLinear(Linear(weights, outputs, *inputs, bias=True))


class _Layer:
    def __init__(self, weights: Weights, config: Any) -> None:
        width, inner, eps = config.hidden_size, config.intermediate_size, config.layer_norm_eps
        self.attention_norm = LayerNorm(weights / "layer_norm1", width, eps)
        self.qkv = _linear(weights, {f"self_attn.{part}_proj": width for part in "qkv"}, width)
        self.output = _linear(weights, {"self_attn.out_proj": width}, width)
        self.mlp_norm = LayerNorm(weights / "layer_norm2", width, eps)
        self.up = _linear(weights, {"mlp.fc1": inner}, width)
        self.down = _linear(weights, {"mlp.fc2": width}, inner)


class Siglip:
    def __init__(self, weights: Weights, config: Any) -> None:
        if config.hidden_act != "gelu_pytorch_tanh":
            raise StartupError(f"model: the activation {config.hidden_act!r} is not supported")
        self._ops = weights.ops
        self._heads: int = config.num_attention_heads
        self._patch: int = config.patch_size
        self._side: int = config.image_size // config.patch_size
        inputs, depth, width = weights / "embeddings", config.num_hidden_layers, config.hidden_size
        self._embed = _linear(inputs, {"patch_embedding": width}, 3, self._patch, self._patch)
        self._positions = inputs.place("position_embedding.weight", self._side**2, width)
        self._layers = [_Layer(weights / f"encoder.layers.{n}", config) for n in range(depth)]
        self._norm = LayerNorm(weights / "post_layernorm", width, config.layer_norm_eps)

    def __call__(self, pixels: Tensor) -> Tensor:
        """From [tiles, 3, edge, edge] to [tiles, patches, width]."""
        tiles, side, patch = len(pixels), self._side, self._patch
        grid = pixels[..., : side * patch, : side * patch].reshape(tiles, 3, side, patch, side, -1)
        patches = grid.permute(0, 2, 4, 1, 3, 5).reshape(tiles * side**2, -1)
        x = self._embed(patches, self._positions.repeat(tiles, 1))
        band = _BAND if x.is_cpu else len(x)
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(x))
            pause(4 * x.numel() * side**2)
            mixed = self._ops.kernels.dense_attention(qkv, tiles, self._heads)
            del qkv
            for rows, attended in zip(x.split(band), mixed.split(band), strict=True):
                layer.output(attended, rows)
                layer.down(layer.up(layer.mlp_norm(rows), gelu=True), rows)
        return self._norm(x).view(tiles, side**2, -1)
