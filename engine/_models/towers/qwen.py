"""The towers of Qwen2-VL, Qwen2.5-VL and Qwen3-VL, over images of any sizes at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers.activations import ACT2FN

from engine._models.checkpoint import Weights
from engine._models.layers.linear import Linear
from engine._models.layers.norms import LayerNorm, RmsNorm
from engine._models.towers.pixel_table import PixelTable
from engine._models.towers.slices import SlicedLinear, packed_attention

_EPS = 1e-6
_USUAL_IMAGES = 17  # up to this many, the inputs' shapes depend on the number of patches alone
_BAND = 256  # patches that a CPU normalises together, so that they stay in its cache
_MLP_ROWS = 8192  # patches that pass an MLP together, which bounds the memory of its wide middle
Norm = Callable[[Weights, int, float], Callable[[Tensor], Tensor]]


def _linear(weights: Weights, inputs: int, outputs: int, *names: str) -> SlicedLinear:
    return SlicedLinear(Linear(weights, dict.fromkeys(names, outputs), inputs, bias=True))


class _Block:
    """With three `names`, its MLP is gated."""

    def __init__(
        self,
        weights: Weights,
        config: Any,
        width: int,
        inner: int,
        norm: Norm,
        names: Sequence[str],
    ) -> None:
        self._ops, self._heads = weights.ops, config.num_heads
        self._attention_norm = norm(weights / "norm1", width, _EPS)
        self._qkv = _linear(weights, width, 3 * width, "attn.qkv")
        self._output = _linear(weights, width, width, "attn.proj")
        self._mlp_norm = norm(weights / "norm2", width, _EPS)
        self._up = _linear(weights / "mlp", width, inner, *names[:-1])
        self._down = _linear(weights / "mlp", inner, width, names[-1])
        self._gated, self._activation = len(names) == 3, ACT2FN[config.hidden_act]
        self._fused = config.hidden_act == "gelu_pytorch_tanh" and not self._gated

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, ends: Tensor, longest: int) -> None:
        """In place."""
        qkv = self._qkv(self._attention_norm(x)).view(len(x), 3, self._heads, -1)
        qkv = self._ops.kernels.rotate(qkv, cos, sin)
        self._output(packed_attention(self._ops, qkv, ends, longest), x)
        del qkv
        for rows in x.split(_MLP_ROWS):
            self._add_mlp(_clamp_overflow(rows))
        _clamp_overflow(x)

    def _add_mlp(self, x: Tensor) -> None:
        inner = self._up(self._mlp_norm(x), gelu=self._fused)
        if self._gated:
            gate, up = inner.chunk(2, dim=1)
            inner = _clamp_overflow(self._activation(gate) * up)
        elif not self._fused:
            inner = self._activation(inner)
        self._down(inner, x)


def _clamp_overflow(x: Tensor) -> Tensor:
    """In fp16, replace infinities in place by the largest finite values.

    The last blocks of Qwen2.5-VL-3B's tower overflow fp16, and the next norm would make NaN of it.
    """
    if x.dtype is torch.float16:
        largest = torch.finfo(x.dtype).max
        x.clamp_(-largest, largest)
    return x


class _Merger:
    """Makes a token of each square of patches. Its norm takes rows that are `normed` wide."""

    def __init__(
        self, weights: Weights, norm: Norm, names: Sequence[str], normed: int, inner: int, out: int
    ) -> None:
        self._norm, self._normed, self._inner = (
            norm(weights / names[0], normed, _EPS),
            normed,
            inner,
        )
        self._up = _linear(weights, inner, inner, names[1])
        self._down = _linear(weights, inner, out, names[2])

    def __call__(self, x: Tensor) -> Tensor:
        x = self._norm(x.view(-1, self._normed)).view(-1, self._inner)
        merged: Tensor = self._down(functional.gelu(self._up(x)))
        return merged


class QwenTower:
    """`prepare` does what depends on each image's size. The call itself can be replayed."""

    def __init__(self, weights: Weights, config: Any, kind: str) -> None:
        self._ops = ops = weights.ops
        self._patch, self._merge = config.patch_size, config.spatial_merge_size
        norm: Norm = RmsNorm if kind == "qwen2_5_vl" else LayerNorm
        merging = ("ln_q", "mlp.0", "mlp.2")
        if kind == "qwen2_vl":
            width, out = config.embed_dim, config.hidden_size
            inner, names = int(width * config.mlp_ratio), ["fc1", "fc2"]
        else:
            width, out, inner = config.hidden_size, config.out_hidden_size, config.intermediate_size
            names = ["gate_proj", "up_proj", "down_proj"]
        self._table = self._window = None
        self._whole = getattr(config, "fullatt_block_indexes", range(config.depth))
        if kind == "qwen2_5_vl":  # tokens along the side of a window, for the other blocks
            self._window = config.window_size // self._patch // self._merge
        elif kind == "qwen3_vl":
            names, merging = ["linear_fc1", "linear_fc2"], ("norm", "linear_fc1", "linear_fc2")
            self._table = weights.place("pos_embed.weight", config.num_position_embeddings, width)

        frames, patch = config.temporal_patch_size, self._patch
        kernel = weights.take("patch_embed.proj.weight", width, 3, frames, patch, patch)
        bias = weights.take("patch_embed.proj.bias", width) if kind == "qwen3_vl" else None
        kernel = kernel.movedim(1, -1)  # as pixels lie
        # By the number of frames. A still image stands for that many equal ones.
        kernels = {1: kernel.float().sum(1), frames: kernel}
        self._embed = {
            n: SlicedLinear(Linear.of(ops, k.flatten(1), bias)) for n, k in kernels.items()
        }

        blocks = (weights / f"blocks.{index}" for index in range(config.depth))
        self._blocks = [_Block(block, config, width, inner, norm, names) for block in blocks]
        merged = width * self._merge**2
        self._merger = _Merger(weights / "merger", norm, merging, width, merged, out)
        self._deepstack = {
            depth: _Merger(
                weights / f"deepstack_merger_list.{n}", norm, merging, merged, merged, out
            )
            for n, depth in enumerate(getattr(config, "deepstack_visual_indexes", ()))
        }
        theta = (getattr(config, "rope_parameters", None) or {}).get("rope_theta", 10000.0)
        half = width // config.num_heads // 2
        self._frequencies = (1.0 / theta ** (torch.arange(0, half, 2) / half)).to(ops.device)

    def prepare(self, images: Sequence[tuple[Tensor, PixelTable]]) -> list[Tensor]:
        """Each image is [frames, height, width, 3]."""
        embedded = [band for image in images for band in self._embedded(*image)]
        x, unit = torch.cat(embedded), self._merge**2
        grids = [[side // self._patch for side in pixels.shape[1:3]] for pixels, _ in images]
        places = np.concatenate([self._places(*grid) for grid in grids])
        arrays = [places, _ends([height * width for height, width in grids], _USUAL_IMAGES)]
        if self._window:
            # Windows are numbered through all images, and their tokens brought together.
            counts = [height * width // unit for height, width in grids]
            rows, columns = places[::unit, :2].T // (self._merge * self._window)
            windows = np.repeat(np.arange(len(grids)) << 40, counts) + (rows.astype(int) << 20)
            order = (windows + columns).argsort(kind="stable")
            sizes = np.unique(windows + columns, return_counts=True)[1] * unit
            arrays += [order, _ends(sizes.tolist(), len(order) // self._window + _USUAL_IMAGES)]
        return [x, *map(self._ops.send, arrays)]

    def _embedded(self, pixels: Tensor, pixel_table: PixelTable) -> list[Tensor]:
        frames, height, width, _ = pixels.shape
        patch, merge, ops = self._patch, self._merge, self._ops
        squares = pixels.reshape(
            frames, -1, merge, patch, width // patch // merge, merge, patch * 3
        )
        patches = squares.permute(1, 4, 2, 5, 0, 3, 6).reshape(height * width // patch**2, -1)
        if pixels.dtype is not torch.uint8:
            return [self._embed[frames](patches.to(ops.dtype))]
        black, step = ops.send(
            torch.stack([pixel_table.black, pixel_table.step]).repeat(1, frames * patch**2)
        )
        bands = patches.split(_BAND if pixels.is_cpu else len(patches))
        return [self._embed[frames](black.addcmul(band, step).to(ops.dtype)) for band in bands]

    def _places(self, height: int, width: int) -> np.ndarray:
        """For each patch, square by square: its row and column, and its image's last ones."""
        merge = self._merge
        places = np.empty((height // merge, width // merge, merge, merge, 4), np.int32)
        places[..., 0] = np.arange(height).reshape(-1, 1, merge, 1)
        places[..., 1] = np.arange(width).reshape(1, -1, 1, merge)
        places[..., 2:] = height - 1, width - 1
        return places.reshape(-1, 4)

    def __call__(self, x: Tensor, places: Tensor, ends: Tensor, *windows: Tensor) -> Tensor:
        """A row for each token: its embedding, and then what each of the first layers adds."""
        if self._table is not None:
            x = (x + _interpolated(self._table, places)).to(x.dtype)
        elif windows:
            x, places = (t.view(len(windows[0]), -1)[windows[0]].view(t.shape) for t in (x, places))
        else:
            x = x.clone()
        angles = (places[:, :2, None] * self._frequencies).flatten(1)
        cos, sin, deep = angles.cos(), angles.sin(), []
        for depth, block in enumerate(self._blocks):
            if self._window and depth not in self._whole:
                block(x, cos, sin, windows[1], (self._window * self._merge) ** 2)
            else:
                block(x, cos, sin, ends, len(x))
            if depth in self._deepstack:
                deep.append(self._deepstack[depth](x))
        merged = self._merger(x)
        if windows:
            merged = torch.empty_like(merged).index_copy_(0, windows[0], merged)
        return torch.cat([merged, *deep], dim=1) if deep else merged


def _ends(sizes: list[int], at_least: int) -> np.ndarray:
    return np.cumsum([0, *sizes, *[0] * (at_least - len(sizes))], dtype=np.int32)


def _interpolated(table: Tensor, places: Tensor) -> Tensor:
    """The square table of learnt positions, stretched bilinearly from corner to corner."""
    side = math.isqrt(len(table))
    exact = places[:, :2].float() * (side - 1) / places[:, 2:].clamp(min=1)
    low = exact.int()
    taps = (low.T, (low + 1).clamp(max=side - 1).T)
    shares = ((1 - (exact - low)).T[..., None], (exact - low).T[..., None])
    total = exact.new_zeros(len(places), table.shape[1])
    for row, column in ((0, 0), (0, 1), (1, 0), (1, 1)):
        corners = table.index_select(0, taps[row][0] * side + taps[column][1])
        total.addcmul_(corners, shares[row][0] * shares[column][1])
    return total
