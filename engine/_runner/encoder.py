"""The encoder's queue, for towers that run on the scheduler thread."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from greenlet import greenlet
from torch import Tensor

from engine._api.errors import InvalidRequestError
from engine._models.loader import Model
from engine._models.step import Tile


class EncoderQueue:
    """An `Encoder`. A poll runs the first batch to its end, or if `sliced`, to its next pause."""

    def __init__(
        self, model: Model, send: Callable[[Tensor], Tensor], budget: int, sliced: bool
    ) -> None:
        self.budget = budget
        self._encode = partial(_encode, model, send)
        self._sliced = sliced
        self._batches: list[list[Tile]] = []
        self._tower: greenlet | None = None  # midway through the first batch

    def pending(self) -> list[str]:
        return [tile.key for batch in self._batches for tile in batch]

    def submit(self, tiles: list[Tile]) -> None:
        self._batches.append(tiles)

    def cancel(self, key: str) -> None:
        if self._tower is not None and any(tile.key == key for tile in self._batches[0]):
            self._tower.throw()  # unwinds it
            self._tower = None
        kept = ([tile for tile in batch if tile.key != key] for batch in self._batches)
        self._batches = [batch for batch in kept if batch]

    def poll(self) -> Mapping[str, Tensor | Exception]:
        tiles = self._batches[0]
        if self._tower is None:
            self._tower = greenlet(partial(self._encode, tiles))
        try:
            results = self._tower.switch()
            while not self._tower.dead:
                if self._sliced:
                    return {}
                results = self._tower.switch()
        except torch.AcceleratorError:  # after one of these, nothing on the device can be trusted
            raise
        except Exception as error:
            if len(tiles) > 1:  # again one by one, to find whose it was
                self._tower, self._batches[:1] = None, [[tile] for tile in tiles]
                return {}
            results = {tiles[0].key: error}
        self._tower, self._batches[:1] = None, []
        return dict(results)


def _encode(model: Model, send: Callable[[Tensor], Tensor], tiles: list[Tile]) -> dict[str, Tensor]:
    inputs = [{name: send(tensor) for name, tensor in tile.tensors.items()} for tile in tiles]
    # Kept on the host, where any number of waiting and running requests can hold them.
    embeddings, counts = model.family.encode(inputs).cpu(), [tile.tokens for tile in tiles]
    if len(embeddings) != sum(counts):
        raise ValueError("the tower's output is not of the expected length")
    if not embeddings.abs().max() <= model.largest_embedding:
        raise InvalidRequestError("the tower's output for this media is out of range")
    # Copies, or one cached tile would keep the memory of the whole batch.
    parts = [embeddings] if len(tiles) == 1 else [part.clone() for part in embeddings.split(counts)]
    return {tile.key: part for tile, part in zip(tiles, parts, strict=True)}
