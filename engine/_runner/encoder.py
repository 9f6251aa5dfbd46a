"""The encoder's queue, for towers that run on the scheduler thread."""

import math
import traceback
from collections.abc import Mapping, Sequence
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

Results = Mapping[str, Embeddings | Exception]


class EncoderQueue:
    """An `Encoder`. A poll runs the first batch to its next pause."""

    budget, towers = 0, 1

    def __init__(self, model: Model, ops: DeviceOps, cache_bytes: int) -> None:
        self.cache_bytes = cache_bytes
        self._family, self._largest, self._ops = model.family, model.largest_embedding, ops
        self._batches: list[list[Tile]] = []
        self._tower: greenlet | None = None  # midway through the first batch

    @property
    def _encoder(self) -> MultimodalEncoder:
        assert self._family.encoder is not None  # A model without one has no tiles.
        return self._family.encoder

    def pending(self) -> list[str]:
        return [tile.mm_hash for batch in self._batches for tile in batch]

    def submit(self, tiles: list[Tile]) -> None:
        self._batches.append(tiles)

    def cancel(self, key: str) -> None:
        if self._tower is not None and any(tile.mm_hash == key for tile in self._batches[0]):
            self._tower.throw()  # unwinds it
            self._tower = None
        kept = ([tile for tile in batch if tile.mm_hash != key] for batch in self._batches)
        self._batches = [batch for batch in kept if batch]

    def close(self) -> None:
        for key in self.pending():
            self.cancel(key)

    def poll(self) -> Results | None:
        tiles = self._batches[0]
        if self._tower is None:
            self._tower = greenlet(partial(self._encode, tiles))
        try:
            results: Results = self._advance(self._tower)
            if not self._tower.dead:
                return {}
        except torch.AcceleratorError:  # after one of these, nothing on the device can be trusted
            self._tower = None
            raise
        except Exception as error:
            if len(tiles) > 1:  # again one by one, to find whose it was
                self._tower, self._batches[:1] = None, [[tile] for tile in tiles]
                return {}
            traceback.clear_frames(error.__traceback__)  # or it would keep the tower's memory
            self._tower, self._batches[:1] = None, []
            return {tiles[0].mm_hash: error}
        self._tower, self._batches[:1] = None, []
        return results

    def _advance(self, tower: greenlet) -> Any:
        return tower.switch()

    def _encode(self, tiles: list[Tile]) -> Results:
        parts, peaks = split(self._encoder.encode(*self._prepare(tiles)), tiles, len(tiles) > 1)
        return self._judged(tiles, parts, peaks)

    def _prepare(self, tiles: list[Tile]) -> list[Tensor]:
        def placed(name: str, tensor: Tensor) -> Tensor:
            return tensor if self._encoder.stays_on_host(name, tensor) else self._ops.send(tensor)

        sent = [{name: placed(name, each) for name, each in tile.tensors.items()} for tile in tiles]
        return self._encoder.prepare(sent, self._ops.dtype)

    def _judged(self, tiles: list[Tile], parts: Sequence[Embeddings], peaks: Tensor) -> Results:
        message = "the tower's output for this media is out of range"
        return {
            tile.mm_hash: part if peak <= self._largest else InvalidRequestError(message)
            for tile, part, peak in zip(tiles, parts, peaks.tolist(), strict=True)
        }


def split(embeddings: Tensor, tiles: list[Tile], copy: bool) -> tuple[list[Tensor], Tensor]:
    """Each tile's rows, and their largest magnitude. A view would keep the whole batch."""
    parts = embeddings.split([tile.tokens for tile in tiles])
    peaks = torch.stack([torch.linalg.vector_norm(part, math.inf) for part in parts])
    return [part.clone() if copy else part for part in parts], peaks
