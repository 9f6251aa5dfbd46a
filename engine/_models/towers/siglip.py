"""The vision towers of SigLIP and SigLIP 2, on fused kernels.

The scheduler thread runs them in slices.
"""

import math
from typing import Any

from torch import Tensor
from torch.nn import functional

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import LayerNorm
from engine._models.towers.slices import SlicedLinear, pause

# On a CPU this many patches pass an MLP together, so that its activations stay in the cache.
_CPU_MLP_ROWS = 240


def _linear(weights: Weights, outputs: dict[str, int], *input_shape: int) -> SlicedLinear:
    return SlicedLinear(Linear(weights, outputs, *input_shape, bias=True))


class _Layer:
    """The modules of one encoder layer, which `_Encoder` calls."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        inner_width = config.intermediate_size
        eps = config.layer_norm_eps
        self.attention_norm = LayerNorm(weights / "layer_norm1", width, eps)
        attention = weights / "self_attn"
        self.qkv = _linear(attention, {"q_proj": width, "k_proj": width, "v_proj": width}, width)
        self.output = _linear(attention, {"out_proj": width}, width)
        self.mlp_norm = LayerNorm(weights / "layer_norm2", width, eps)
        self.up = _linear(weights, {"mlp.fc1": inner_width}, width)
        self.down = _linear(weights, {"mlp.fc2": width}, inner_width)


class _Encoder:
    """The layers and the last norm, without a pooling head. Attention stays within each tile."""

    def __init__(self, weights: Weights, config: Any) -> None:
        if config.hidden_act != "gelu_pytorch_tanh":
            raise StartupError(f"model: the activation {config.hidden_act!r} is not supported")
        self._ops = weights.ops
        self._num_heads: int = config.num_attention_heads
        self._layers = [
            _Layer(weights / f"encoder.layers.{index}", config)
            for index in range(config.num_hidden_layers)
        ]
        width = config.hidden_size
        self._norm = LayerNorm(weights / "post_layernorm", width, config.layer_norm_eps)

    def __call__(self, x: Tensor, num_tiles: int) -> Tensor:
        """Return [tiles, patches, width] for the rows of equal tiles, which it overwrites."""
        patches_per_tile = len(x) // num_tiles
        chunk_size = _CPU_MLP_ROWS if x.is_cpu else len(x)
        for layer in self._layers:
            qkv = layer.qkv(layer.attention_norm(x))
            pause(4 * x.numel() * patches_per_tile)
            attended = self._ops.kernels.dense_attention(qkv, num_tiles, self._num_heads)
            del qkv  # The MLP may need its memory.
            chunks = zip(x.split(chunk_size), attended.split(chunk_size), strict=True)
            for rows, attended_rows in chunks:
                layer.output(attended_rows, add_to=rows)
                layer.down(layer.up(layer.mlp_norm(rows), gelu=True), add_to=rows)
        return self._norm(x).view(num_tiles, patches_per_tile, -1)


class Siglip:
    """SigLIP, whose tiles are squares of one size."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        patch_size = config.patch_size
        self._patch_size: int = patch_size
        self._patches_per_side: int = config.image_size // patch_size

        embedder = weights / "embeddings"
        self._patch_embed = _linear(embedder, {"patch_embedding": width}, 3, patch_size, patch_size)
        self._position_embeddings = embedder.place(
            "position_embedding.weight", self._patches_per_side**2, width
        )
        self._encoder = _Encoder(weights, config)

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return features of [tiles, patches, width], for pixels of [tiles, 3, edge, edge]."""
        num_tiles = len(pixels)
        patches = self._cut_into_patches(pixels)
        x = self._patch_embed(patches, add_to=self._position_embeddings.repeat(num_tiles, 1))
        return self._encoder(x, num_tiles)

    def _cut_into_patches(self, pixels: Tensor) -> Tensor:
        """Return a row of pixels for each patch. Pixels past the last whole patch are dropped."""
        num_tiles = len(pixels)
        side = self._patches_per_side
        edge = side * self._patch_size
        grid = pixels[..., :edge, :edge].reshape(num_tiles, 3, side, self._patch_size, side, -1)
        # The axes become: the tile, the patch in it, the colour, and the pixel in the patch.
        return grid.permute(0, 2, 4, 1, 3, 5).reshape(num_tiles * side**2, -1)


class Siglip2:
    """SigLIP 2 in its NaFlex form, which resizes its position embeddings to each tile's shape."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        self._patch_size: int = config.patch_size
        embedder = weights / "embeddings"
        self._patch_embed = _linear(embedder, {"patch_embedding": width}, 3 * self._patch_size**2)
        table = embedder.place(
            "position_embedding.weight", config.num_patches, width, full_precision=True
        )
        side = math.isqrt(config.num_patches)
        self._position_grid = table.view(1, side, side, width).permute(0, 3, 1, 2)
        self._encoder = _Encoder(weights, config)
        weights.skip("head")

    def __call__(self, pixels: Tensor) -> Tensor:
        """Return [tiles, rows, columns, width], for pixels of [tiles, 3, height, width]."""
        num_tiles, _, height, width = pixels.shape
        rows = height // self._patch_size
        columns = width // self._patch_size
        grid = pixels.reshape(num_tiles, 3, rows, self._patch_size, columns, -1)
        # The axes become: the tile, the patch in it, the pixel in the patch, and the colour.
        patches = grid.permute(0, 2, 4, 3, 5, 1).reshape(num_tiles * rows * columns, -1)
        resized = functional.interpolate(
            self._position_grid, (rows, columns), mode="bilinear", antialias=True
        )
        positions = resized[0].flatten(1).T.to(pixels.dtype)
        x = self._patch_embed(patches, add_to=positions.repeat(num_tiles, 1))
        return self._encoder(x, num_tiles).view(num_tiles, rows, columns, -1)
