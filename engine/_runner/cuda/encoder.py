"""Runs the towers on a stream of their own, beside the steps, and keeps their output there."""

import logging
import math
import time
from collections import deque
from typing import Any
from weakref import ref

import torch
from greenlet import greenlet
from torch import Tensor

from engine._models.loader import Model
from engine._models.step import Tile
from engine._models.towers.slices import pause
from engine._ops.reference import Ops
from engine._runner.cuda.graphs import Graphs
from engine._runner.cuda.streams import Mark, Stream
from engine._runner.encoder import EncoderQueue, Results, split

_BUDGET = 2048
# A slice ends at either. With two in flight the device stays fed, and a cancel is felt soon.
_SLICE_OPERATIONS, _SLICE_SECONDS = 4e12, 0.002


class Resident:
    """`Embeddings` on the device, unless they have had to make room there."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.nbytes, self.on_device = tensor, tensor.nbytes, True
        self.used_at = time.monotonic()

    def __getitem__(self, rows: slice, /) -> Tensor:
        self.used_at = time.monotonic()
        return self.tensor[rows]


class StreamEncoder(EncoderQueue):
    """A batch of a usual size is one graph. A larger one is launched in slices.

    Sequences hold their embeddings in case they are preempted, beside those in the cache. Once
    all that passes `device_bytes`, those least recently read move to the host.
    """

    def __init__(self, model: Model, ops: Ops, cache_bytes: int, item_bytes: int) -> None:
        super().__init__(model, ops, cache_bytes)
        self.device_bytes = max(cache_bytes, item_bytes)
        self._stream = Stream(ops.device)
        self._sizes = [size for size in model.family.usual_tokens() if size <= _BUDGET]
        self.budget = max(self._sizes, default=_BUDGET)
        self._graphs = Graphs[int]("the tower", ops, self._stream)
        self._buffers: dict[int, list[Tensor]] = {}
        self._residents: list[ref[Resident]] = []  # those on the device
        self._slices: deque[Mark] = deque()  # launched, and not yet seen to have ended
        self._draining = False

    def capture(self) -> None:
        with self._stream.current():
            self._graphs.capture(
                self._sizes[::-1], self._forward, self._rehearse, self._can_capture
            )
        self._buffers = {n: each for n, each in self._buffers.items() if n in self._graphs}

    def _can_capture(self) -> bool:
        return self._ops.can_capture("packed_attention")

    def _rehearse(self, size: int, seed: int) -> None:
        tiles, random = self._family.blanks(size), torch.Generator().manual_seed(seed)
        for tile in tiles:
            for pixels in tile.tensors.values():
                pixels.random_(generator=random)
        inputs = self._prepare(tiles)
        for buffer, given in zip(self._buffers.setdefault(size, inputs), inputs, strict=True):
            buffer.copy_(given)

    def _forward(self, size: int) -> Tensor:
        return self._family.encode(*self._buffers[size])

    def try_tiles(self, tiles: list[Tile]) -> None:
        """Torch keeps the memory that they took, so the KV cache will leave room for it."""
        try:
            with self._stream.current():
                self._embeddings(tiles)
            self._stream.mark().synchronize()
        except torch.OutOfMemoryError:
            torch.cuda.empty_cache()
            message = "The largest pictures do not fit the GPU's memory. See mm_processor_kwargs."
            logging.getLogger("foveal").warning(message)

    def close(self) -> None:
        super().close()
        self._graphs.clear()
        self._buffers = {}
        for resident in self._on_device():
            resident.tensor = torch.empty(0)

    def poll(self) -> Results | None:
        while self._slices and self._slices[0].query():
            self._slices.popleft()
        if len(self._slices) >= (1 if self._draining else 2):
            return None
        return super().poll()

    def _advance(self, tower: greenlet) -> Any:
        operations, deadline = 0.0, time.monotonic() + _SLICE_SECONDS
        with self._stream.current():
            while operations < _SLICE_OPERATIONS and time.monotonic() < deadline:
                result = tower.switch()
                if tower.dead:
                    return result
                operations += result
        self._slices.append(self._stream.mark())
        # A step waits for the kernel that runs, so a long one gets no other queued behind it.
        self._draining = operations > 2 * _SLICE_OPERATIONS
        return None

    def _encode(self, tiles: list[Tile]) -> Results:
        leaving = self._make_room()
        parts, peaks = self._embeddings(tiles)
        peaks = peaks.to("cpu", non_blocking=True)
        pause(math.inf)  # until all that was launched has ended, so any stream may read it
        for resident, tensor in leaving.items():
            resident.tensor, resident.on_device = tensor, False
        residents = list(map(Resident, parts))
        self._residents = list(map(ref, self._on_device() + residents))
        return self._judged(tiles, residents, peaks)

    def _on_device(self) -> list[Resident]:
        return [each for weak in self._residents if (each := weak()) and each.on_device]

    def _make_room(self) -> dict[Resident, Tensor]:
        held = sorted(self._on_device(), key=lambda resident: resident.used_at)
        excess, leaving = sum(each.nbytes for each in held) - self.device_bytes, {}
        for resident in held:
            if excess <= 0:
                break
            leaving[resident] = resident.tensor.to("cpu", non_blocking=True)
            excess -= resident.nbytes
        return leaving

    def _embeddings(self, tiles: list[Tile]) -> tuple[list[Tensor], Tensor]:
        tokens = sum(tile.tokens for tile in tiles)
        size = min((size for size in self._buffers if size >= tokens), default=tokens)
        inputs = self._prepare(
            tiles + (self._family.blanks(size - tokens) if size > tokens else [])
        )
        buffers = self._buffers.get(size, [])
        if not buffers or [each.shape for each in inputs] != [each.shape for each in buffers]:
            return split(
                self._family.encode(*inputs)[:tokens], tiles, len(tiles) > 1 or size > tokens
            )
        for buffer, given in zip(buffers, inputs, strict=True):
            buffer.copy_(given)
        return split(self._graphs.run(size, self._forward)[:tokens], tiles, copy=True)
