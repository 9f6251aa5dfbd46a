"""Runs the towers on a CUDA stream of their own, beside the steps, and keeps their output there.

The scheduler thread, or a follower's main thread, launches their kernels between steps.
"""

import time
import weakref
from collections import deque
from typing import Any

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
from engine._runner.encoder import EncoderQueue, split_by_tile
from engine._runner.protocol import TileResults

_BUDGET = 2048  # A batch of several tiles, or a graph, has at most this many tokens.
# A slice ends once it has launched this many operations, or has taken the host this long.
_SLICE_OPERATIONS = 4e12
_SLICE_SECONDS = 0.002
# With two slices in flight the device stays busy, and a cancellation still takes effect soon.
_MAX_SLICES_IN_FLIGHT = 2


class DeviceEmbeddings:
    """A tile's `Embeddings`, which are on the device until they are offloaded to the host."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.nbytes = tensor.nbytes
        self.on_device = True
        self.used_at = time.monotonic()

    def __getitem__(self, rows: slice, /) -> Tensor:
        self.used_at = time.monotonic()
        return self.tensor[rows]


class StreamEncoder(EncoderQueue):
    """The `Encoder` of a GPU. It replays a usual batch as one graph, and slices a larger one.

    Sequences hold their embeddings in case they are preempted, beside those in the encoder cache.
    Once all of them exceed `device_bytes`, those least recently read move to the host.
    `size_encoder` sets that limit and `cache_bytes` at start-up.
    """

    def __init__(self, model: Model, ops: DeviceOps) -> None:
        super().__init__(model, ops, cache_bytes=0)
        self.device_bytes = 0
        self.graph_sizes: list[int] = []  # These are numbers of tokens, in ascending order.
        encoder = model.family.encoder
        if isinstance(encoder, CapturableEncoder):
            self.graph_sizes = [size for size in encoder.graph_sizes() if size <= _BUDGET]
        self.token_budget = max(self.graph_sizes, default=_BUDGET)
        self._stream = CudaStream(ops.device)
        self._graphs = Graphs[int]("the tower", ops, self._stream)
        # All graphs share their memory: each size has views of the largest one's buffers.
        self._input_buffers: dict[int, list[Tensor]] = {}
        self._output_buffers: dict[int, Tensor] = {}
        self._tracked_embeddings: list[weakref.ref[DeviceEmbeddings]] = []
        self._slices_in_flight: deque[CudaEvent] = deque()
        self._max_slices_in_flight = _MAX_SLICES_IN_FLIGHT

    def padding_tiles(self, num_tokens: int) -> list[Tile]:
        """Return tiles that have this many tokens together, to fill a batch to a graph's size."""
        assert isinstance(self._encoder, CapturableEncoder)  # No other has graph sizes.
        return self._encoder.padding_tiles(num_tokens)

    def check_kernels(self) -> None:
        """Compile and check the kernels of all the `graph_sizes`."""
        largest_first = self.graph_sizes[::-1]
        with self._stream.current():
            self._graphs.check_kernels(largest_first, self._forward, self._load_dummy_inputs)
        self._free_buffers()

    def capture(self, sizes: list[int]) -> None:
        """Capture a graph for each of these `graph_sizes`."""
        torch.cuda.empty_cache()  # Otherwise the buffers would pin large cached segments.
        can_capture = self._ops.kernels.can_capture("packed_attention")
        largest_first = sizes[::-1]
        with self._stream.current():
            self._graphs.capture(largest_first, self._forward, self._load_dummy_inputs, can_capture)

    def _load_dummy_inputs(self, size: int, seed: int) -> None:
        tiles = self.padding_tiles(size)
        generator = torch.Generator().manual_seed(seed)
        for tile in tiles:
            for pixels in tile.tensors.values():
                pixels.random_(generator=generator)
        inputs = self._prepare_inputs(tiles)
        if size not in self._input_buffers:
            self._add_buffers(size, inputs)
        self._load_inputs(size, inputs)

    def _add_buffers(self, size: int, inputs: list[Tensor]) -> None:
        """Give a size its static buffers. The largest size comes first, and allocates them."""
        if not self._input_buffers:
            self._input_buffers[size] = [tensor.new_empty(tensor.shape) for tensor in inputs]
            self._output_buffers[size] = torch.empty(
                size, self._family.embedding_width, dtype=self._ops.dtype, device=self._ops.device
            )
            return
        largest_size = max(self._input_buffers)
        self._input_buffers[size] = [
            buffer.view(-1)[: tensor.numel()].view(tensor.shape)
            for buffer, tensor in zip(self._input_buffers[largest_size], inputs, strict=True)
        ]
        self._output_buffers[size] = self._output_buffers[largest_size][:size]

    def _free_buffers(self) -> None:
        self._input_buffers = {}
        self._output_buffers = {}

    def _load_inputs(self, size: int, inputs: list[Tensor]) -> None:
        for buffer, tensor in zip(self._input_buffers[size], inputs, strict=True):
            buffer.copy_(tensor)

    def _forward(self, size: int) -> Tensor:
        """Run the tower on the static buffers of a size. This is the work that a graph captures."""
        embeddings = self._encoder.encode(*self._input_buffers[size])
        return self._output_buffers[size].copy_(embeddings)

    def dummy_run(self, tiles: list[Tile]) -> None:
        """Encode a batch as a request's would be, and drop the result."""
        if not tiles:
            return
        with self._stream.current():
            self._embeddings(tiles)
        self._stream.record_event().synchronize()

    def reserve(self, num_bytes: int) -> None:
        """Have torch cache one segment of that many bytes for this stream, after every capture.

        Images of all sizes are then cut from it, and their freed blocks merge again. Otherwise
        each larger image would leave segments of its own, until they outgrew the plan.
        """
        with self._stream.current():
            torch.empty(num_bytes, dtype=torch.uint8, device=self._ops.device)

    def close(self) -> None:
        """Free the graphs, the buffers, and even the embeddings that others still refer to."""
        super().close()
        self._graphs.clear()
        self._free_buffers()
        for embeddings in self._embeddings_on_device():
            embeddings.tensor = torch.empty(0)

    def poll(self) -> TileResults | None:
        """Launch the next slice, or return None if the stream has enough of them in flight."""
        while self._slices_in_flight and self._slices_in_flight[0].query():
            self._slices_in_flight.popleft()
        if len(self._slices_in_flight) >= self._max_slices_in_flight:
            return None
        return super().poll()

    def _run_slice(self, tower: greenlet) -> Any:
        """Resume the tower through as many pauses as make a slice, or until it ends."""
        num_operations = 0.0
        deadline = time.monotonic() + _SLICE_SECONDS
        with self._stream.current():
            while num_operations < _SLICE_OPERATIONS and time.monotonic() < deadline:
                result = tower.switch()
                if tower.dead:
                    return result
                num_operations += result  # A pause announces the operations that come next.
        self._slices_in_flight.append(self._stream.record_event())
        # A step waits for the kernel that is running, so no other is queued behind a long one.
        # `wait_for_device` announces infinitely many operations, and so drains the stream.
        must_drain = num_operations > 2 * _SLICE_OPERATIONS
        self._max_slices_in_flight = 1 if must_drain else _MAX_SLICES_IN_FLIGHT
        return None

    def _encode(self, tiles: list[Tile]) -> TileResults:
        self._offload_excess()
        tensors, magnitudes = self._embeddings(tiles)
        magnitudes = magnitudes.to("cpu", non_blocking=True)
        wait_for_device()  # After this, any stream may read the embeddings.
        tile_embeddings = [DeviceEmbeddings(tensor) for tensor in tensors]
        on_device = self._embeddings_on_device() + tile_embeddings
        self._tracked_embeddings = [weakref.ref(embeddings) for embeddings in on_device]
        return self._refuse_out_of_range(tiles, tile_embeddings, magnitudes)

    def _embeddings_on_device(self) -> list[DeviceEmbeddings]:
        """Return the embeddings that are still in use, and have not been offloaded."""
        on_device = []
        for reference in self._tracked_embeddings:
            embeddings = reference()
            if embeddings is not None and embeddings.on_device:
                on_device.append(embeddings)
        return on_device

    def _offload_excess(self) -> None:
        """Move embeddings to the host until those on the device are within `device_bytes`."""
        oldest_first = sorted(self._embeddings_on_device(), key=lambda entry: entry.used_at)
        excess_bytes = sum(embeddings.nbytes for embeddings in oldest_first) - self.device_bytes
        host_copies = {}
        for embeddings in oldest_first:
            if excess_bytes <= 0:
                break
            host_copies[embeddings] = embeddings.tensor.to("cpu", non_blocking=True)
            excess_bytes -= embeddings.nbytes
        if host_copies:
            wait_for_device()
        for embeddings, host_copy in host_copies.items():
            embeddings.tensor = host_copy
            embeddings.on_device = False

    def _embeddings(self, tiles: list[Tile]) -> tuple[list[Tensor], Tensor]:
        """Launch the tower, and return each tile's embeddings and their largest magnitude.

        The batch is padded to the smallest graph that holds it. It runs eagerly if there is none,
        if its inputs have other shapes than that graph's buffers, or if an adapter changes the
        tower, as the graphs hold only the model's own weights.
        """
        num_tokens = sum(tile.tokens for tile in tiles)
        input_buffers = {} if tiles[0].adapter else self._input_buffers
        fitting_sizes = [size for size in input_buffers if size >= num_tokens]
        size = min(fitting_sizes, default=num_tokens)
        is_padded = size > num_tokens
        batch = tiles
        if is_padded:
            batch = tiles + self.padding_tiles(size - num_tokens)
        inputs = self._prepare_inputs(batch)

        buffer_shapes = [buffer.shape for buffer in input_buffers.get(size, [])]
        if buffer_shapes and buffer_shapes == [tensor.shape for tensor in inputs]:
            self._load_inputs(size, inputs)
            embeddings = self._graphs.run(size, self._forward)
            must_copy = True  # The next batch overwrites the graph's output.
        else:
            embeddings = self._encoder.encode(*inputs)
            must_copy = len(tiles) > 1 or is_padded
        return split_by_tile(embeddings[:num_tokens], tiles, copy=must_copy)
