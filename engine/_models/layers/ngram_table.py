"""A table of hashed n-grams, which stays on the host, mapped from the checkpoint's files.

A published table has about 100 GB, of which a token reads a few rows. So it is never copied, and
the ranks of one machine share its pages. The scheduler thread reads it, as does each other rank.
"""

from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._api.errors import StartupError
from engine._models.checkpoint import Weights
from engine._ops.quantised_matrix import FP8

_DTYPES = MappingProxyType(
    {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F8_E4M3": FP8}
)


class NgramTable:
    """Embeds the n-grams that end at a token. Each length has several heads, with a row each."""

    def __init__(self, weights: Weights, config: Any) -> None:
        self._ops = weights.ops
        self._heads_per_length = config.heads_per_ngram
        eos = config.eos_token_id
        self.eos_token_id: int = eos[0] if isinstance(eos, list) else eos
        num_heads = (config.ngram_size - 1) * config.heads_per_ngram

        def take_integers(name: str, count: int) -> NDArray[np.int64]:
            integers = weights.take(name, count)
            if integers.is_floating_point():
                raise StartupError(f"model: {weights.prefix}{name} must hold integers")
            return integers.numpy().astype(np.int64)

        self._multipliers = take_integers("layer_multipliers", config.ngram_size)
        self._head_sizes = take_integers("ngram_heads_vocab_sizes", num_heads)
        self._head_starts = take_integers("ngram_heads_offsets", num_heads)
        self._load_shards(weights / "ngram_embedding", config.ple_embed_dim // num_heads)

    def _load_shards(self, weights: Weights, width: int) -> None:
        """Take the table, which is whole or in shards, and unquantised or FP8 with one scale."""
        names = ["weight"] if "weight" in weights else []
        while f"shard_{len(names)}.weight" in weights:
            names.append(f"shard_{len(names)}.weight")
        shards = [weights.take_mapped(name) for name in names]
        has_scale = "weight_scale" in weights
        scale = torch.ones(1)
        if has_scale:
            scale = weights.take("weight_scale", *weights.shape("weight_scale"))
        dtypes = {shard.dtype for shard in shards}
        dtype = _DTYPES.get(dtypes.pop()) if len(dtypes) == 1 else None
        has_right_scale = has_scale == (dtype is FP8) and scale.numel() == 1
        has_right_width = all(shard.shape[1:] == [width] for shard in shards)
        if dtype is None or not has_right_scale or not has_right_width:
            raise StartupError(
                f"model: the n-gram table {weights.prefix[:-1]} must have rows of {width} values, "
                "either unquantised or in FP8 with one weight_scale"
            )
        self._dtype = dtype
        self._scale = float(scale)
        # NumPy has neither bf16 nor FP8, so a row is its bytes.
        self._shards = [shard.data.reshape(-1, width * dtype.itemsize) for shard in shards]
        self._shard_starts = np.cumsum([0, *map(len, self._shards)])
        num_rows = self._shard_starts[-1]
        rows_needed = (self._head_starts + self._head_sizes).max()
        if num_rows < rows_needed:
            raise StartupError(
                f"model: the n-gram table {weights.prefix[:-1]} has {num_rows} rows, "
                f"and its heads need {rows_needed}"
            )

    def __call__(self, ngrams: Tensor) -> Tensor:
        """Return the embeddings for [tokens, ngram_size] ids: a token's, and then those before it.

        The host waits for a GPU here, as the newest id may be a sample of the step before.
        """
        rows = self._hash(self._ops.receive(ngrams).numpy().astype(np.int64)).ravel()
        shard_numbers = np.searchsorted(self._shard_starts, rows, side="right") - 1
        rows -= self._shard_starts[shard_numbers]
        found = np.empty((len(rows), self._shards[0].shape[1]), np.uint8)
        for number in np.unique(shard_numbers):
            is_in_shard = shard_numbers == number
            found[is_in_shard] = self._shards[number][rows[is_in_shard]]
        embeddings = self._ops.send(found).view(self._dtype).view(len(ngrams), -1)
        return embeddings.to(self._ops.dtype).mul_(self._scale)

    def _hash(self, ngrams: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return each token's row for each head. An n-gram does not reach back past an EOS."""
        earlier = ngrams[:, 1:]
        earlier[np.logical_or.accumulate(earlier == self.eos_token_id, axis=1)] = self.eos_token_id
        hashes = np.bitwise_xor.accumulate(ngrams * self._multipliers, axis=1)[:, 1:]
        head_hashes = hashes.repeat(self._heads_per_length, axis=1)
        rows: NDArray[np.int64] = head_hashes % self._head_sizes + self._head_starts
        return rows
