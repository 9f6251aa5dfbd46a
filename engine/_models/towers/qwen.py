"""The vision towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, for images of any sizes at once.

The scheduler thread runs them in slices. A tower merges each square of patches into one token, and
the patches of a token are adjacent throughout.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import LayerNorm, RmsNorm
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.slices import SlicedLinear, cumulative_lengths, packed_attention

_EPS = 1e-6
# Up to this many images, the shapes of the inputs depend on the number of patches alone.
_PADDED_NUM_IMAGES = 17
_CPU_PIXEL_ROWS = 256  # A CPU normalises this many patches together, so they stay in its cache.
_MLP_ROWS = 8192  # This many patches pass an MLP together, which bounds its activations' memory.
_CPU_MLP_ROWS = 288  # So few keep those activations in a CPU's cache.


class _Architecture(NamedTuple):
    """The sizes and module names in which the three generations differ."""

    width: int
    inner_width: int
    embedding_width: int
    norm: type[RmsNorm] | type[LayerNorm]
    up_modules: tuple[str, ...]  # A gated MLP has two.
    down_module: str
    merger_modules: tuple[str, str, str] = ("ln_q", "mlp.0", "mlp.2")  # These are norm, up, down.


def _architecture(config: Any, tower_type: str) -> _Architecture:
    if tower_type == "qwen2_vl":
        return _Architecture(
            width=config.embed_dim,
            inner_width=int(config.embed_dim * config.mlp_ratio),
            embedding_width=config.hidden_size,
            norm=LayerNorm,
            up_modules=("fc1",),
            down_module="fc2",
        )
    if tower_type == "qwen2_5_vl":
        return _Architecture(
            width=config.hidden_size,
            inner_width=config.intermediate_size,
            embedding_width=config.out_hidden_size,
            norm=RmsNorm,
            up_modules=("gate_proj", "up_proj"),
            down_module="down_proj",
        )
    assert tower_type == "qwen3_vl"
    return _Architecture(
        width=config.hidden_size,
        inner_width=config.intermediate_size,
        embedding_width=config.out_hidden_size,
        norm=LayerNorm,
        up_modules=("linear_fc1",),
        down_module="linear_fc2",
        merger_modules=("norm", "linear_fc1", "linear_fc2"),
    )


def _linear(weights: Weights, num_inputs: int, num_outputs: int, *modules: str) -> SlicedLinear:
    """Load these modules as one matmul. Each has `num_outputs` outputs and a bias."""
    return SlicedLinear(Linear(weights, dict.fromkeys(modules, num_outputs), num_inputs, bias=True))


class _Block:
    """A pre-norm encoder layer, with attention and then an MLP."""

    def __init__(self, weights: Weights, config: Any, architecture: _Architecture) -> None:
        width = architecture.width
        inner_width = architecture.inner_width
        self._ops = weights.ops
        self._num_heads = config.num_heads
        self._attention_norm = architecture.norm(weights / "norm1", width, _EPS)
        self._qkv = _linear(weights, width, 3 * width, "attn.qkv")
        self._output = _linear(weights, width, width, "attn.proj")
        self._mlp_norm = architecture.norm(weights / "norm2", width, _EPS)
        self._up = _linear(weights / "mlp", width, inner_width, *architecture.up_modules)
        self._down = _linear(weights / "mlp", inner_width, width, architecture.down_module)
        self._is_gated = len(architecture.up_modules) == 2
        self._activation: Callable[[Tensor], Tensor] = ACT2FN[config.hidden_act]
        self._fuses_gelu = config.hidden_act == "gelu_pytorch_tanh" and not self._is_gated

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, cu_seqlens: Tensor, max_seqlen: int
    ) -> None:
        """Update the hidden states `x` in place."""
        qkv = self._qkv(self._attention_norm(x)).view(len(x), 3, self._num_heads, -1)
        qkv = self._ops.kernels.rotate(qkv, cos, sin)
        self._output(packed_attention(self._ops, qkv, cu_seqlens, max_seqlen), add_to=x)
        del qkv  # The MLP may need its memory.
        for rows in x.split(_CPU_MLP_ROWS if x.is_cpu else _MLP_ROWS):
            _clamp_overflow(rows)
            self._add_mlp(rows)
        _clamp_overflow(x)

    def _add_mlp(self, x: Tensor) -> None:
        inner = self._up(self._mlp_norm(x), gelu=self._fuses_gelu)
        if self._is_gated:
            gate, up = inner.chunk(2, dim=1)
            inner = self._activation(gate) * up
            _clamp_overflow(inner)
        elif not self._fuses_gelu:
            inner = self._activation(inner)
        self._down(inner, add_to=x)


def _clamp_overflow(x: Tensor) -> None:
    """In fp16, replace infinities in place by the largest finite values.

    The last blocks of Qwen2.5-VL-3B's tower overflow fp16, and the next norm would make NaN of it.
    """
    if x.dtype is torch.float16:
        largest = torch.finfo(x.dtype).max
        x.clamp_(-largest, largest)


class _Merger:
    """Merges each square of patches into a token.

    `norm_width` is the width of a patch or of a token, by which of them the norm takes.
    """

    def __init__(
        self, weights: Weights, architecture: _Architecture, norm_width: int, merged_width: int
    ) -> None:
        norm_module, up_module, down_module = architecture.merger_modules
        self._norm_width = norm_width
        self._merged_width = merged_width
        self._norm = architecture.norm(weights / norm_module, norm_width, _EPS)
        self._up = _linear(weights, merged_width, merged_width, up_module)
        self._down = _linear(weights, merged_width, architecture.embedding_width, down_module)

    def __call__(self, x: Tensor) -> Tensor:
        x = self._norm(x.view(-1, self._norm_width)).view(-1, self._merged_width)
        merged: Tensor = self._down(functional.gelu(self._up(x)))
        return merged


class QwenTower:
    """The vision tower together with its mergers.

    `prepare` does all that depends on each image's size, so a graph can replay the call itself.
    """

    def __init__(self, weights: Weights, config: Any, tower_type: str) -> None:
        architecture = _architecture(config, tower_type)
        width = architecture.width
        self._ops = weights.ops
        self._patch_size = config.patch_size
        self._merge_size = config.spatial_merge_size

        # In Qwen2.5-VL, the other blocks attend within square windows of this many tokens a side.
        self._full_attention_blocks = getattr(config, "fullatt_block_indexes", range(config.depth))
        self._window_side = 0
        if tower_type == "qwen2_5_vl":
            self._window_side = config.window_size // self._patch_size // self._merge_size
        self._position_table = None
        if tower_type == "qwen3_vl":
            num_positions = config.num_position_embeddings
            self._position_table = weights.place("pos_embed.weight", num_positions, width)

        self._patch_embeds = _load_patch_embeds(
            weights / "patch_embed.proj", config, width, has_bias=tower_type == "qwen3_vl"
        )
        self._blocks = [
            _Block(weights / f"blocks.{index}", config, architecture)
            for index in range(config.depth)
        ]
        merged_width = width * self._merge_size**2
        self._merger = _Merger(weights / "merger", architecture, width, merged_width)
        self._deepstack_mergers: dict[int, _Merger] = {}  # Each follows the block of its key.
        for index, block_index in enumerate(getattr(config, "deepstack_visual_indexes", ())):
            merger_weights = weights / f"deepstack_merger_list.{index}"
            merger = _Merger(merger_weights, architecture, merged_width, merged_width)
            self._deepstack_mergers[block_index] = merger

        rope_parameters = getattr(config, "rope_parameters", None) or {}
        theta = rope_parameters.get("rope_theta", 10000.0)
        axis_dim = width // config.num_heads // 2
        exponents = torch.arange(0, axis_dim, 2) / axis_dim
        self._frequencies = (1.0 / theta**exponents).to(self._ops.device)

    def prepare(self, images: Sequence[tuple[Tensor, PixelTable]]) -> list[Tensor]:
        """Return the arguments of a call, for images of [frames, height, width, 3]."""
        embedded_chunks = []
        patch_grids = []
        for pixels, pixel_table in images:
            embedded_chunks += self._embed_patches(pixels, pixel_table)
            _, height, width, _ = pixels.shape
            patch_grids.append((height // self._patch_size, width // self._patch_size))
        x = torch.cat(embedded_chunks)
        positions = np.concatenate(
            [self._patch_positions(rows, columns) for rows, columns in patch_grids]
        )
        num_patches = [rows * columns for rows, columns in patch_grids]
        arrays = [positions, cumulative_lengths(num_patches, pad_to=_PADDED_NUM_IMAGES)]
        if self._window_side:
            arrays += self._plan_windows(positions, num_patches)
        return [x] + [self._ops.send(array) for array in arrays]

    def _plan_windows(self, positions: np.ndarray, num_patches: list[int]) -> list[np.ndarray]:
        """Return the order that makes each window's tokens adjacent, and the windows' `cu_seqlens`.

        For example, with windows of 2 x 2 tokens, the image

            0 1 2
            3 4 5

        has the order [0, 1, 3, 4, 2, 5]. With 4 patches in a token, its windows end at 16 and 24.
        """
        patches_per_token = self._merge_size**2
        num_tokens = [count // patches_per_token for count in num_patches]
        first_patches = positions[::patches_per_token, :2]
        window_rows, window_columns = first_patches.T // (self._merge_size * self._window_side)
        image_indices = np.repeat(np.arange(len(num_patches)), num_tokens)
        # These sort by the image, then by the window's row, and then by its column.
        window_ids = (image_indices << 40) + (window_rows.astype(int) << 20) + window_columns
        token_order = window_ids.argsort(kind="stable")
        _, tokens_per_window = np.unique(window_ids, return_counts=True)
        patches_per_window = (tokens_per_window * patches_per_token).tolist()
        padded_num_windows = len(token_order) // self._window_side + _PADDED_NUM_IMAGES
        return [token_order, cumulative_lengths(patches_per_window, pad_to=padded_num_windows)]

    def _embed_patches(self, pixels: Tensor, pixel_table: PixelTable) -> list[Tensor]:
        """Return the embeddings of one image's patches, token by token, in one chunk or several."""
        num_frames, height, width, _ = pixels.shape
        patch_size = self._patch_size
        merge_size = self._merge_size
        dtype = self._ops.dtype
        patch_embed = self._patch_embeds[num_frames]
        token_columns = width // patch_size // merge_size
        grid = pixels.reshape(
            num_frames, -1, merge_size, patch_size, token_columns, merge_size, patch_size * 3
        )
        # The axes become: the token, the patch in it, the frame, the pixel, and the colour.
        patches = grid.permute(1, 4, 2, 5, 0, 3, 6).reshape(height * width // patch_size**2, -1)
        if pixels.dtype is not torch.uint8:
            return [patch_embed(patches.to(dtype))]

        normalisation = torch.stack([pixel_table.offset, pixel_table.scale])
        offsets, scales = self._ops.send(normalisation.repeat(1, num_frames * patch_size**2))
        chunks = patches.split(_CPU_PIXEL_ROWS if pixels.is_cpu else len(patches))
        return [patch_embed(offsets.addcmul(chunk, scales).to(dtype)) for chunk in chunks]

    def _patch_positions(self, num_rows: int, num_columns: int) -> np.ndarray:
        """Return each patch's row and column, and its image's last row and last column."""
        merge_size = self._merge_size
        shape = (num_rows // merge_size, num_columns // merge_size, merge_size, merge_size, 4)
        positions = np.empty(shape, np.int32)
        positions[..., 0] = np.arange(num_rows).reshape(-1, 1, merge_size, 1)
        positions[..., 1] = np.arange(num_columns).reshape(1, -1, 1, merge_size)
        positions[..., 2] = num_rows - 1
        positions[..., 3] = num_columns - 1
        return positions.reshape(-1, 4)

    def __call__(
        self,
        x: Tensor,
        positions: Tensor,
        cu_seqlens: Tensor,
        window_order: Tensor | None = None,
        window_cu_seqlens: Tensor | None = None,
    ) -> Tensor:
        """Return a row for each token, from the tensors that `prepare` gave.

        A row has the token's embedding, and then its deepstack features for the decoder's first
        layers.
        """
        # Each branch copies `x`, as the blocks work in place.
        if self._position_table is not None:
            x = (x + _interpolate_positions(self._position_table, positions)).to(x.dtype)
        elif window_order is not None:
            x = _reorder_tokens(x, window_order)
            positions = _reorder_tokens(positions, window_order)
        else:
            x = x.clone()
        angles = (positions[:, :2, None] * self._frequencies).flatten(1)
        cos = angles.cos()
        sin = angles.sin()

        max_window_patches = (self._window_side * self._merge_size) ** 2
        deepstack = []
        for index, block in enumerate(self._blocks):
            if window_cu_seqlens is not None and index not in self._full_attention_blocks:
                block(x, cos, sin, window_cu_seqlens, max_window_patches)
            else:
                block(x, cos, sin, cu_seqlens, len(x))
            if index in self._deepstack_mergers:
                deepstack.append(self._deepstack_mergers[index](x))

        embeddings = self._merger(x)
        if window_order is not None:  # This puts the tokens back in the images' order.
            embeddings = torch.empty_like(embeddings).index_copy_(0, window_order, embeddings)
        return torch.cat([embeddings, *deepstack], dim=1) if deepstack else embeddings


def _load_patch_embeds(
    weights: Weights, config: Any, width: int, has_bias: bool
) -> dict[int, SlicedLinear]:
    """Return the patch embedding as a matmul, by the number of frames in its input.

    A still image stands for several equal frames, so its matrix is the sum over the frames.
    """
    num_frames = config.temporal_patch_size
    patch_size = config.patch_size
    kernel = weights.take("weight", width, 3, num_frames, patch_size, patch_size)
    bias = weights.take("bias", width) if has_bias else None
    kernel = kernel.movedim(1, -1)  # The colour comes last, as it does in the pixels.
    kernels = {1: kernel.float().sum(1), num_frames: kernel}
    return {
        frames: SlicedLinear(Linear.of(weights.ops, matrix.flatten(1), bias))
        for frames, matrix in kernels.items()
    }


def _reorder_tokens(patch_rows: Tensor, token_order: Tensor) -> Tensor:
    """Reorder a tensor that has a row for each patch. Each token's patches stay together."""
    token_rows = patch_rows.view(len(token_order), -1)
    return token_rows[token_order].view(patch_rows.shape)


def _interpolate_positions(table: Tensor, positions: Tensor) -> Tensor:
    """Return each patch's learnt position embedding, in fp32.

    The square table is stretched bilinearly over the patch's image, from corner to corner.
    """
    side = math.isqrt(len(table))
    coordinates = positions[:, :2].float() * (side - 1) / positions[:, 2:].clamp(min=1)
    floors = coordinates.int()
    ceilings = (floors + 1).clamp(max=side - 1)
    fractions = coordinates - floors
    remainders = 1 - fractions
    # Each neighbour in the table is an index and the weight that it gets.
    row_neighbours = [(floors[:, 0], remainders[:, :1]), (ceilings[:, 0], fractions[:, :1])]
    column_neighbours = [(floors[:, 1], remainders[:, 1:]), (ceilings[:, 1], fractions[:, 1:])]
    embeddings = coordinates.new_zeros(len(positions), table.shape[1])
    for rows, row_weights in row_neighbours:
        for columns, column_weights in column_neighbours:
            corners = table.index_select(0, rows * side + columns)
            embeddings.addcmul_(corners, row_weights * column_weights)
    return embeddings
