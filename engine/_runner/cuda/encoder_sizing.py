"""Fits the towers into the GPU memory that the KV cache's floor leaves. The scheduler thread.

The graphs of usual batches come first, as they make most images fast. Then comes the largest
image, which is made smaller until a dummy run of it fits. The encoder cache may have half of the
rest.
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

_LEAST_IMAGE_TOKENS = 2048  # images are never limited to less; a full-HD screenshot has 2,040
_LARGEST_SCALE = 0.95  # from one dummy image to the next, so that the search ends soon


def size_encoder(
    encoder: StreamEncoder,
    model: Model,
    ops: DeviceOps,
    settings: Settings,
    memory: GpuMemory,
    memory_budget: int,
) -> EncoderPlan:
    """Capture the encoder's graphs and set its limits, within `memory_budget` bytes if possible."""
    if not model.info.placeholder_token_ids:
        return EncoderPlan()
    spare = memory.spare()
    wanted_cache = encoder_cache_bytes(model, settings, ops.dtype.itemsize, max(0, spare))
    # A size that the user has given comes with `encoder_cache_items=0`, and is kept.
    least_cache = 0 if settings.encoder_cache_items else wanted_cache
    _capture_graphs(encoder, model, settings, memory, memory_budget - least_cache)
    graphs = max(0, spare - memory.spare())
    memory_budget -= graphs

    def measure(image: list[Tile]) -> tuple[int, int]:
        """Return the bytes of activations and of embeddings that such images need."""
        activations = memory.needed_by(partial(encoder.dummy_run, _batch(image, encoder.budget)))
        embeddings = _tokens(image) * model.family.embedding_width * ops.dtype.itemsize
        return activations, max(embeddings, least_cache)

    largest = image = _image_tiles(model, settings, None)
    limit = _largest_tile(largest)
    while True:
        is_last_try = limit <= _LEAST_IMAGE_TOKENS
        try:
            activations, embeddings = measure(image)
        except torch.OutOfMemoryError:
            if is_last_try:
                raise
            scale = 0.5
        else:
            if is_last_try or activations + embeddings <= memory_budget:
                break
            scale = min(_LARGEST_SCALE, memory_budget / max(1, activations + embeddings))
        limit = max(_LEAST_IMAGE_TOKENS, int(limit * scale))
        image = _image_tiles(model, settings, limit)

    rest = max(0, memory_budget - activations - embeddings)
    encoder.cache_bytes = min(wanted_cache, embeddings + rest // 2)
    encoder.device_bytes = max(encoder.cache_bytes, embeddings)
    # A tower whose tiles have a fixed size gets no limit, as scaling an image would not meet it.
    is_limited = _largest_tile(image) <= limit < _largest_tile(largest)
    return EncoderPlan(
        graphs=graphs,
        activations=activations,
        embeddings=encoder.device_bytes,
        image_tokens=_tokens(image),
        max_image_tokens=limit if is_limited else None,
    )


def _capture_graphs(
    encoder: StreamEncoder, model: Model, settings: Settings, memory: GpuMemory, memory_budget: int
) -> None:
    """Capture the sizes that take at most half of what the least image leaves of the budget."""
    if not encoder.graph_sizes:
        return
    encoder.check_kernels()
    largest = encoder.graph_sizes[-1]
    activations = memory.needed_by(partial(encoder.dummy_run, encoder.padding_tiles(largest)))
    if settings.enforce_eager:
        return
    token_bytes = 2 * activations / largest  # the static buffers take less than the activations
    for_graphs = (memory_budget - token_bytes * _LEAST_IMAGE_TOKENS) / 2
    encoder.capture([size for size in encoder.graph_sizes if size * token_bytes <= for_graphs])


def _image_tiles(model: Model, settings: Settings, most_tokens: int | None) -> list[Tile]:
    """Return the tiles of the largest image, within that many tokens if it can be that small."""
    largest = largest_image(model, settings, most_tokens)
    if largest is None or model.family.image is None:
        return []
    cost, options = largest
    processed = model.family.image.process(Image.new("RGB", cost.size), options)
    return model.family.image.split(processed.tensors)


def _batch(tiles: list[Tile], budget: int) -> list[Tile]:
    """Return the largest batch that the scheduler would make of such images."""
    batch: list[Tile] = []
    for tile in itertools.cycle(tiles):
        if batch and _tokens(batch) + tile.tokens > budget:
            break
        batch.append(tile)
    return batch


def _tokens(tiles: list[Tile]) -> int:
    return sum(tile.tokens for tile in tiles)


def _largest_tile(tiles: list[Tile]) -> int:
    return max((tile.tokens for tile in tiles), default=0)
