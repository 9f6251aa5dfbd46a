"""Runs the towers in slices between steps, on the scheduler thread or a follower's main thread.

A batch of tiles is encoded in a greenlet. The tower's layers call `pause`, which switches back to
`poll`, so the thread can run a step and later resume the tower where it stopped.
"""

import math
import traceback
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from greenlet import greenlet
from torch import Tensor

from engine._api.errors import InvalidRequestError
from engine._models.families.encoder import MultimodalEncoder
from engine._models.loader import Model
from engine._models.step import Embeddings, Tile
from engine._ops.device import DeviceOps
from engine._runner.protocol import TileResults


class EncoderQueue:
    """An `Encoder` in which each poll runs the first batch to its next pause."""

    token_budget = 0  # The scheduler then submits one tile at a time.
    num_towers = 1

    def __init__(self, model: Model, ops: DeviceOps, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._family = model.family
        self._max_magnitude = model.largest_embedding
        self._ops = ops
        self._adapters = model.adapter_store
        self._batches: list[list[Tile]] = []
        self._tower: greenlet | None = None  # It is set while the first batch is under way.

    @property
    def _encoder(self) -> MultimodalEncoder:
        assert self._family.encoder is not None  # A model without one has no tiles.
        return self._family.encoder

    def pending(self) -> list[str]:
        """Return the hashes of the tiles in all the queued batches."""
        return [tile.mm_hash for batch in self._batches for tile in batch]

    def submit(self, tiles: list[Tile]) -> None:
        """Queue the tiles as one batch for each LoRA adapter that changes their tower."""
        batches: dict[int, list[Tile]] = {}
        for tile in tiles:
            batches.setdefault(tile.adapter, []).append(tile)
        self._batches += batches.values()

    def cancel(self, mm_hash: str) -> None:
        """Drop a tile. If its batch is under way, the rest of that batch starts again."""
        if self._tower is not None and any(tile.mm_hash == mm_hash for tile in self._batches[0]):
            self._tower.throw()  # This unwinds the greenlet's stack.
            self._tower = None
        remaining_batches = []
        for batch in self._batches:
            remaining_tiles = [tile for tile in batch if tile.mm_hash != mm_hash]
            if remaining_tiles:
                remaining_batches.append(remaining_tiles)
        self._batches = remaining_batches

    def close(self) -> None:
        """Cancel all the pending tiles."""
        for mm_hash in self.pending():
            self.cancel(mm_hash)

    def poll(self) -> TileResults | None:
        """Run a slice of the first batch, and return its results if that was the last slice."""
        tiles = self._batches[0]
        if self._tower is None:
            if self._adapters:
                self._adapters.select_for_towers(tiles[0].adapter)
            self._tower = greenlet(partial(self._encode, tiles))
        try:
            results: TileResults = self._run_slice(self._tower)
            if not self._tower.dead:
                return {}
        except torch.AcceleratorError:  # After one of these, nothing on the device can be trusted.
            self._tower = None
            raise
        except Exception as error:
            self._drop_first_batch()
            if len(tiles) > 1:
                # The tiles are encoded again one by one, to find which of them is at fault.
                self._batches = [[tile] for tile in tiles] + self._batches
                return {}
            traceback.clear_frames(error.__traceback__)  # They would keep the tower's memory.
            return {tiles[0].mm_hash: error}
        self._drop_first_batch()
        return results

    def _drop_first_batch(self) -> None:
        self._tower = None
        del self._batches[0]

    def _run_slice(self, tower: greenlet) -> Any:
        """Resume the tower. If it ends, the return value is that of `_encode`."""
        return tower.switch()

    def _encode(self, tiles: list[Tile]) -> TileResults:
        """Encode a batch from start to end. This is the function that the greenlet runs."""
        embeddings = self._encoder.encode(*self._prepare_inputs(tiles))
        tile_embeddings, magnitudes = split_by_tile(embeddings, tiles, copy=len(tiles) > 1)
        return self._refuse_out_of_range(tiles, tile_embeddings, magnitudes)

    def _prepare_inputs(self, tiles: list[Tile]) -> list[Tensor]:
        """Send the tiles' tensors to the device, and batch them as the tower's arguments."""
        tensors_by_tile = []
        for tile in tiles:
            tensors = {name: self._place(name, tensor) for name, tensor in tile.tensors.items()}
            tensors_by_tile.append(tensors)
        return self._encoder.prepare(tensors_by_tile, self._ops.dtype)

    def _place(self, name: str, tensor: Tensor) -> Tensor:
        if self._encoder.stays_on_host(name, tensor):
            return tensor
        return self._ops.send(tensor)

    def _refuse_out_of_range(
        self, tiles: list[Tile], tile_embeddings: Sequence[Embeddings], magnitudes: Tensor
    ) -> TileResults:
        """Return each tile's embeddings, or an error if one of their values is too large or NaN."""
        results: dict[str, Embeddings | Exception] = {}
        for tile, embeddings, magnitude in zip(
            tiles, tile_embeddings, magnitudes.tolist(), strict=True
        ):
            if magnitude <= self._max_magnitude:
                results[tile.mm_hash] = embeddings
            else:
                message = "the tower's output for this media is out of range"
                results[tile.mm_hash] = InvalidRequestError(message)
        return results


def split_by_tile(embeddings: Tensor, tiles: list[Tile], copy: bool) -> tuple[list[Tensor], Tensor]:
    """Return each tile's rows of a batch's embeddings, and the largest magnitude in each tile.

    Without `copy` the rows are views, any one of which keeps the whole batch in memory.
    """
    views = embeddings.split([tile.tokens for tile in tiles])
    magnitudes = torch.stack([torch.linalg.vector_norm(view, math.inf) for view in views])
    if copy:
        return [view.clone() for view in views], magnitudes
    return list(views), magnitudes
