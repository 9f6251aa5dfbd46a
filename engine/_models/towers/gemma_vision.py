"""Gemma 4's vision tower, for images of any sizes at once and without the processor's padding.

The scheduler thread runs it in slices.
"""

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
from engine._models.towers.slices import SlicedLinear, cumulative_lengths, packed_attention

# Up to this many images, the shapes of the inputs depend on the number of patches alone.
_PADDED_NUM_IMAGES = 33
# On a CPU this many patches pass an MLP together, so that its activations stay in the cache.
_CPU_MLP_ROWS = 240


class _Layer:
    """An encoder layer with a norm before and after both its attention and its MLP."""

    def __init__(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        eps = config.rms_norm_eps
        self._ops = weights.ops
        self._head_dim = config.head_dim
        self._eps = eps
        self._pre_attention_norm = RmsNorm(weights / "input_layernorm", width, eps)
        self._post_attention_norm = RmsNorm(weights / "post_attention_layernorm", width, eps)
        self._pre_mlp_norm = RmsNorm(weights / "pre_feedforward_layernorm", width, eps)
        self._post_mlp_norm = RmsNorm(weights / "post_feedforward_layernorm", width, eps)
        self._load_attention(weights / "self_attn", config)

        mlp = weights / "mlp"
        inner_width = config.intermediate_size
        self._gate = ClippedLinear(mlp / "gate_proj", config, width, inner_width)
        self._up = ClippedLinear(mlp / "up_proj", config, width, inner_width)
        self._down = ClippedLinear(mlp / "down_proj", config, inner_width, width)
        self._activation = ACT2FN[config.hidden_activation]

    def _load_attention(self, weights: Weights, config: Any) -> None:
        width = config.hidden_size
        head_dim = config.head_dim
        num_heads = config.num_attention_heads
        heads_width = num_heads * head_dim

        # Each half of a head rotates by itself, for the column or the row. With the middle quarters
        # swapped, it is ordinary RoPE, and reordering queries and keys alike changes no score.
        order = torch.arange(heads_width).view(num_heads, 2, 2, -1).transpose(1, 2).flatten()
        self._qkv = [
            ClippedLinear(weights / "q_proj", config, width, heads_width, order),
            ClippedLinear(weights / "k_proj", config, width, heads_width, order),
            ClippedLinear(weights / "v_proj", config, width, heads_width),
        ]
        head_order = order[:head_dim]
        query_norm = weights.take("q_norm.weight", head_dim)[head_order]
        key_norm = weights.take("k_norm.weight", head_dim)[head_order]
        value_norm = torch.ones(head_dim)
        # The model does not scale its scores, so this undoes the kernel's scaling.
        query_norm = query_norm.float() * head_dim**0.5
        self._head_norms = [weights.ops.place(norm) for norm in (query_norm, key_norm, value_norm)]
        self._output = ClippedLinear(weights / "o_proj", config, heads_width, width)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor) -> None:
        """Update the hidden states `x` in place."""
        qkv = self._project_heads(self._pre_attention_norm(x))
        qkv = self._ops.kernels.rotate(qkv, cos, sin)
        attended = packed_attention(self._ops, qkv, cu_seqlens, len(x))
        del qkv  # The MLP may need its memory.
        chunk_size = _CPU_MLP_ROWS if x.is_cpu else len(x)
        chunks = zip(x.split(chunk_size), attended.split(chunk_size), strict=True)
        for rows, attended_rows in chunks:
            self._post_attention_norm(self._output(attended_rows), add_to=rows)
            normed = self._pre_mlp_norm(rows)
            inner = self._activation(self._gate(normed)).mul_(self._up(normed))
            self._post_mlp_norm(self._down(inner), add_to=rows)

    def _project_heads(self, x: Tensor) -> Tensor:
        """Return the normalised queries, keys and values, as [patches, 3, heads, head_dim]."""
        rms_norm = self._ops.kernels.rms_norm
        qkv = [
            rms_norm(linear(x).view(-1, self._head_dim), norm_weight, self._eps)
            for linear, norm_weight in zip(self._qkv, self._head_norms, strict=True)
        ]
        return torch.stack([heads.view(len(x), -1, self._head_dim) for heads in qkv], dim=1)


class GemmaVision:
    """The vision tower together with its projector. It pools each square of patches into a token.

    `prepare` does all that depends on each image's size, so a graph can replay the call itself.
    """

    def __init__(self, weights: Weights, config: Any, embedding_width: int) -> None:
        tower = weights / "vision_tower"
        width = config.hidden_size
        device = weights.ops.device
        self._ops = weights.ops
        self._patch_size = config.patch_size
        self._pool_size: int = config.pooling_kernel_size

        embedder = tower / "patch_embedder"
        patch_embed = Linear(embedder, {"input_proj": width}, 3 * self._patch_size**2, bias=False)
        self._patch_embed = SlicedLinear(patch_embed)
        num_positions = config.position_embedding_size
        position_tables = embedder.place("position_embedding_table", 2, num_positions, width)
        self._column_embeddings, self._row_embeddings = position_tables
        theta = config.rope_parameters["rope_theta"]
        axis_dim = config.head_dim // 2
        exponents = torch.arange(0, axis_dim, 2) / axis_dim
        self._frequencies = (1.0 / theta**exponents).to(device)

        self._layers = [
            _Layer(tower / f"encoder.layers.{index}", config)
            for index in range(config.num_hidden_layers)
        ]
        self._standardisation: tuple[Tensor, Tensor] | None = None
        if config.standardize:
            # These are in fp32, as the pooled values may be too large for fp16.
            bias = tower.place("std_bias", width, full_precision=True)
            scale = tower.place("std_scale", width, full_precision=True)
            self._standardisation = (bias, scale)
        eps = config.rms_norm_eps
        self._projector = Projector(weights / "embed_vision", width, embedding_width, eps)

    def prepare(self, images: Sequence[Tensor]) -> list[Tensor]:
        """Return the arguments of a call, for images of [3, height, width] with values from 0 to 1.

        The patches that are pooled into one token become adjacent.
        """
        pool_size = self._pool_size
        patch_size = self._patch_size
        patch_embeddings = []
        positions = []
        for pixels in images:
            _, height, width = pixels.shape
            num_rows = height // patch_size // pool_size
            num_columns = width // patch_size // pool_size
            grid = pixels.reshape(
                3, num_rows, pool_size, patch_size, num_columns, pool_size, patch_size
            )
            # The axes become: the token, the patch in it, the pixel in that, and the colour.
            patches = grid.permute(1, 4, 2, 5, 3, 6, 0).reshape(-1, 3 * patch_size**2)
            patch_embeddings.append(self._patch_embed((2 * patches - 1).to(self._ops.dtype)))
            positions.append(self._patch_positions(num_rows, num_columns))
        num_patches = [len(image_positions) for image_positions in positions]
        cu_seqlens = cumulative_lengths(num_patches, pad_to=_PADDED_NUM_IMAGES)
        x = torch.cat(patch_embeddings)
        return [x, self._ops.send(np.concatenate(positions)), self._ops.send(cu_seqlens)]

    def _patch_positions(self, num_rows: int, num_columns: int) -> np.ndarray:
        """Return the column and the row of each patch, for an image with this grid of tokens."""
        pool_size = self._pool_size
        indices = np.indices((num_rows, num_columns, pool_size, pool_size), np.int32)
        token_row, token_column, row_in_token, column_in_token = indices.reshape(4, -1)
        columns = token_column * pool_size + column_in_token
        rows = token_row * pool_size + row_in_token
        return np.stack([columns, rows], axis=1)

    def __call__(self, x: Tensor, positions: Tensor, cu_seqlens: Tensor) -> Tensor:
        """Return an embedding for each token, from the tensors that `prepare` gave."""
        width = x.shape[1]
        x = x + (self._column_embeddings[positions[:, 0]] + self._row_embeddings[positions[:, 1]])
        angles = (positions[:, :, None] * self._frequencies).flatten(1)
        cos = angles.cos()
        sin = angles.sin()
        for layer in self._layers:
            layer(x, cos, sin, cu_seqlens)
        patches_by_token = x.view(-1, self._pool_size**2, width)
        pooled = patches_by_token.mean(1, dtype=torch.float32) * width**0.5
        if self._standardisation:
            bias, scale = self._standardisation
            pooled = (pooled - bias) * scale
        return self._projector(pooled)
