"""Runs the towers on a stream of their own, beside the steps, and keeps their output there."""

import time
from collections import deque
from typing import Any
from weakref import ref

import torch
from greenlet import greenlet
from torch import Tensor

from engine._models.families.encoder import CapturableEncoder
from engine._models.loader import Model
from engine._models.step import Tile
from engine._models.towers.slices import wait_for_device
from engine._ops.device import DeviceOps
from engine._runner.cuda.graphs import Graphs
from engine._runner.cuda.streams import CudaEvent, CudaStream
from engine._runner.encoder import EncoderQueue, Results, split

_BUDGET = 2048
# A slice ends at either. With two in flight the device stays fed, and a cancel is felt soon.
_SLICE_OPERATIONS, _SLICE_SECONDS = 4e12, 0.002


class DeviceEmbeddings:
    """`Embeddings` on the device, unless they have been offloaded to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.nbytes, self.on_device = tensor, tensor.nbytes, True
        self.used_at = time.monotonic()

    def __getitem__(self, rows: slice, /) -> Tensor:
        self.used_at = time.monotonic()
        return self.tensor[rows]


class StreamEncoder(EncoderQueue):
    """A batch of a usual size is one graph. A larger one is launched in slices.

    Sequences hold their embeddings in case they are preempted, beside those in the cache. Once
    all that passes `device_bytes`, those least recently read move to the host. `size_encoder` sets
    that limit and `cache_bytes` at start-up.
    """

    def __init__(self, model: Model, ops: DeviceOps) -> None:
        super().__init__(model, ops, cache_bytes=0)
        self.device_bytes = 0
        encoder = model.family.encoder
        sizes = encoder.graph_sizes() if isinstance(encoder, CapturableEncoder) else []
        self.graph_sizes = [size for size in sizes if size <= _BUDGET]
        self.budget = max(self.graph_sizes, default=_BUDGET)
        self._stream = CudaStream(ops.device)
        self._graphs = Graphs[int]("the tower", ops, self._stream)
        # All graphs share their memory: each size has views of the largest one's buffers.
        self._inputs: dict[int, list[Tensor]] = {}
        self._outputs: dict[int, Tensor] = {}
        self._tracked: list[ref[DeviceEmbeddings]] = []  # those on the device
        self._slices: deque[CudaEvent] = deque()  # launched, and not yet seen to have ended
        self._draining = False

    def padding_tiles(self, num_tokens: int) -> list[Tile]:
        assert isinstance(self._encoder, CapturableEncoder)  # Only such a one has graph sizes.
        return self._encoder.padding_tiles(num_tokens)

    def check_kernels(self) -> None:
        with self._stream.current():
            self._graphs.check_kernels(
                self.graph_sizes[::-1], self._forward, self._load_dummy_inputs
            )
        self._free_buffers()

    def capture(self, sizes: list[int]) -> None:
        """Capture a graph for each of these `graph_sizes`."""
        torch.cuda.empty_cache()  # or the buffers would keep large cached segments from release
        possible = self._ops.kernels.can_capture("packed_attention")
        with self._stream.current():
            self._graphs.capture(sizes[::-1], self._forward, self._load_dummy_inputs, possible)

    def _load_dummy_inputs(self, size: int, seed: int) -> None:
        tiles, random = self.padding_tiles(size), torch.Generator().manual_seed(seed)
        for tile in tiles:
            for pixels in tile.tensors.values():
                pixels.random_(generator=random)
        inputs = self._prepare(tiles)
        if size not in self._inputs:
            self._add_buffers(size, inputs)
        self._load(size, inputs)

    def _add_buffers(self, size: int, inputs: list[Tensor]) -> None:
        """Give a size its static buffers. The largest size comes first, and allocates them."""
        if not self._inputs:
            width = self._family.embedding_width
            self._inputs[size] = [each.new_empty(each.shape) for each in inputs]
            self._outputs[size] = torch.empty(
                size, width, dtype=self._ops.dtype, device=self._ops.device
            )
            return
        largest = max(self._inputs)
        self._inputs[size] = [
            buffer.view(-1)[: each.numel()].view(each.shape)
            for buffer, each in zip(self._inputs[largest], inputs, strict=True)
        ]
        self._outputs[size] = self._outputs[largest][:size]

    def _free_buffers(self) -> None:
        self._inputs = {}
        self._outputs = {}

    def _load(self, size: int, inputs: list[Tensor]) -> None:
        for buffer, given in zip(self._inputs[size], inputs, strict=True):
            buffer.copy_(given)

    def _forward(self, size: int) -> Tensor:
        return self._outputs[size].copy_(self._encoder.encode(*self._inputs[size]))

    def dummy_run(self, tiles: list[Tile]) -> None:
        """Encode a batch as a request's would be, and drop the result."""
        if tiles:
            with self._stream.current():
                self._embeddings(tiles)
            self._stream.record_event().synchronize()

    def reserve(self, size: int) -> None:
        """Have torch cache one segment of that many bytes for this stream, after every capture.

        Images of all sizes are then cut from it, and their freed blocks merge again. Otherwise
        each larger image would leave segments of its own, until they outgrew the plan.
        """
        with self._stream.current():
            torch.empty(size, dtype=torch.uint8, device=self._ops.device)

    def close(self) -> None:
        super().close()
        self._graphs.clear()
        self._free_buffers()
        for entry in self._on_device():
            entry.tensor = torch.empty(0)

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
        self._slices.append(self._stream.record_event())
        # A step waits for the kernel that runs, so a long one gets no other queued behind it.
        self._draining = operations > 2 * _SLICE_OPERATIONS
        return None

    def _encode(self, tiles: list[Tile]) -> Results:
        self._offload_excess()
        parts, peaks = self._embeddings(tiles)
        peaks = peaks.to("cpu", non_blocking=True)
        wait_for_device()  # so that any stream may read the embeddings
        embeddings = list(map(DeviceEmbeddings, parts))
        self._tracked = list(map(ref, self._on_device() + embeddings))
        return self._judged(tiles, embeddings, peaks)

    def _on_device(self) -> list[DeviceEmbeddings]:
        return [each for weak in self._tracked if (each := weak()) and each.on_device]

    def _offload_excess(self) -> None:
        """Move embeddings to the host until those on the device are within `device_bytes`."""
        held = sorted(self._on_device(), key=lambda entry: entry.used_at)
        excess = sum(each.nbytes for each in held) - self.device_bytes
        copies = {}
        for entry in held:
            if excess <= 0:
                break
            copies[entry] = entry.tensor.to("cpu", non_blocking=True)
            excess -= entry.nbytes
        if copies:
            wait_for_device()
        for entry, copy in copies.items():
            entry.tensor = copy
            entry.on_device = False

    def _embeddings(self, tiles: list[Tile]) -> tuple[list[Tensor], Tensor]:
        tokens = sum(tile.tokens for tile in tiles)
        size = min((size for size in self._inputs if size >= tokens), default=tokens)
        inputs = self._prepare(tiles + (self.padding_tiles(size - tokens) if size > tokens else []))
        buffers = self._inputs.get(size, [])
        if not buffers or [each.shape for each in inputs] != [each.shape for each in buffers]:
            return split(
                self._encoder.encode(*inputs)[:tokens], tiles, len(tiles) > 1 or size > tokens
            )
        self._load(size, inputs)
        return split(self._graphs.run(size, self._forward)[:tokens], tiles, copy=True)
