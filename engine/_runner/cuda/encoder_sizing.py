"""Fits the towers into the GPU memory that the KV cache's floor leaves.

The graphs of usual batches come first, as they make most images fast. Then comes the largest
image, which is made smaller until a dummy run of it fits. The encoder cache may have half of the
rest. The scheduler thread runs this at start-up, as does each follower.
"""

import itertools
from functools import partial

import torch
from PIL import Image

from engine._api.settings import Settings
from engine._models.loader import Model
from engine._models.step import Tile
from engine._ops.device import DeviceOps
from engine._runner.capacity import encoder_cache_bytes, largest_image
from engine._runner.cuda.encoder import StreamEncoder
from engine._runner.cuda.memory import GpuMemory
from engine._runner.cuda.memory_plan import EncoderPlan

_MIN_IMAGE_TOKENS = 2048  # Images are never limited to fewer. A full-HD screenshot has 2,040.
_MAX_SCALE = 0.95  # Each dummy image shrinks at least to this share, so that the search ends soon.


def size_encoder(
    encoder: StreamEncoder,
    *,
    model: Model,
    ops: DeviceOps,
    settings: Settings,
    memory: GpuMemory,
    budget_bytes: int,
) -> EncoderPlan:
    """Capture the encoder's graphs and set its limits, within `budget_bytes` if possible."""
    if not model.info.placeholder_token_ids:
        return EncoderPlan()
    spare_bytes = memory.spare_bytes()
    max_cache_bytes = encoder_cache_bytes(model, settings, ops.dtype.itemsize, max(0, spare_bytes))
    # A size that the user has given comes with `encoder_cache_items=0`, and is kept.
    min_cache_bytes = 0 if settings.encoder_cache_items else max_cache_bytes
    _capture_graphs(encoder, settings, memory, budget_bytes - min_cache_bytes)
    graph_bytes = max(0, spare_bytes - memory.spare_bytes())
    budget_bytes -= graph_bytes

    def measure(image_tiles: list[Tile]) -> tuple[int, int]:
        """Return the bytes of activations and of embeddings that such images need."""
        batch = _largest_batch(image_tiles, encoder.token_budget)
        activation_bytes = memory.needed_by(partial(encoder.dummy_run, batch))
        image_bytes = _count_tokens(image_tiles) * model.family.embedding_width * ops.dtype.itemsize
        return activation_bytes, max(image_bytes, min_cache_bytes)

    image_tiles = _largest_image_tiles(model, settings, max_tokens=None)
    unlimited_tile_tokens = _max_tile_tokens(image_tiles)
    token_limit = unlimited_tile_tokens
    while True:
        is_last_try = token_limit <= _MIN_IMAGE_TOKENS
        try:
            activation_bytes, embedding_bytes = measure(image_tiles)
        except torch.OutOfMemoryError:
            if is_last_try:
                raise
            scale = 0.5
        else:
            needed_bytes = activation_bytes + embedding_bytes
            if is_last_try or needed_bytes <= budget_bytes:
                break
            scale = min(_MAX_SCALE, budget_bytes / max(1, needed_bytes))
        token_limit = max(_MIN_IMAGE_TOKENS, int(token_limit * scale))
        image_tiles = _largest_image_tiles(model, settings, token_limit)

    remaining_bytes = max(0, budget_bytes - needed_bytes)
    encoder.cache_bytes = min(max_cache_bytes, embedding_bytes + remaining_bytes // 2)
    encoder.device_bytes = max(encoder.cache_bytes, embedding_bytes)
    # A tower whose tiles have a fixed size gets no limit, as scaling an image would not meet it.
    is_limited = _max_tile_tokens(image_tiles) <= token_limit < unlimited_tile_tokens
    return EncoderPlan(
        graphs=graph_bytes,
        activations=activation_bytes,
        embeddings=encoder.device_bytes,
        image_tokens=_count_tokens(image_tiles),
        max_image_tokens=token_limit if is_limited else None,
    )


def _capture_graphs(
    encoder: StreamEncoder, settings: Settings, memory: GpuMemory, budget_bytes: int
) -> None:
    """Capture the sizes that take at most half of what `_MIN_IMAGE_TOKENS` leave of the budget."""
    if not encoder.graph_sizes:
        return
    encoder.check_kernels()
    largest_size = encoder.graph_sizes[-1]
    batch = encoder.padding_tiles(largest_size)
    activation_bytes = memory.needed_by(partial(encoder.dummy_run, batch))
    if settings.enforce_eager:
        return
    # Doubling covers the static buffers, which take less than the activations.
    bytes_per_token = 2 * activation_bytes / largest_size
    graph_budget = (budget_bytes - bytes_per_token * _MIN_IMAGE_TOKENS) / 2
    sizes = [size for size in encoder.graph_sizes if size * bytes_per_token <= graph_budget]
    encoder.capture(sizes)


def _largest_image_tiles(model: Model, settings: Settings, max_tokens: int | None) -> list[Tile]:
    """Return the tiles of the largest image, within that many tokens if it can be that small."""
    largest = largest_image(model, settings, max_tokens)
    if largest is None or model.family.image is None:
        return []
    cost, options = largest
    processed = model.family.image.process(Image.new("RGB", cost.size), options)
    return model.family.image.split(processed.tensors)


def _largest_batch(image_tiles: list[Tile], token_budget: int) -> list[Tile]:
    """Return the largest batch that the scheduler would make of such images."""
    batch: list[Tile] = []
    for tile in itertools.cycle(image_tiles):
        if batch and _count_tokens(batch) + tile.tokens > token_budget:
            break
        batch.append(tile)
    return batch


def _count_tokens(tiles: list[Tile]) -> int:
    return sum(tile.tokens for tile in tiles)


def _max_tile_tokens(tiles: list[Tile]) -> int:
    return max((tile.tokens for tile in tiles), default=0)
