"""Decides how large the caches are, and how long a sequence may therefore be.

The scheduler thread runs this at start-up, as does each follower.
"""

import logging
from bisect import bisect_right
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from engine._api.errors import InvalidRequestError, StartupError
from engine._api.settings import Settings
from engine._models.families.processors import Cost
from engine._models.loader import Model
from engine._ops.paging import BLOCK_SIZE

log = logging.getLogger("foveal")

_MIN_CPU_CACHE_BYTES = 2 << 30
_MAX_BLOCKS = 1 << 18  # This bounds the bookkeeping for a model whose blocks are tiny.
_USUAL_IMAGE_SIDE = 1 << 12
_MAX_IMAGE_SIDE = 1 << 14
_CGROUP = Path("/sys/fs/cgroup")


def host_memory() -> tuple[int, int]:
    """Return the free and the total bytes of the host's memory, within a container's limit."""
    memory = psutil.virtual_memory()
    total_bytes = memory.total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        # The file of the other cgroup version is missing, and without a limit a file says "max".
        with suppress(OSError, ValueError):
            limit = int((_CGROUP / name).read_text())
            total_bytes = min(total_bytes, limit)
    resident_bytes = psutil.Process().memory_info().rss
    free_bytes = min(memory.available, total_bytes - resident_bytes)
    return max(0, free_bytes), total_bytes


def _num_local_ranks(settings: Settings) -> int:
    return settings.tensor_parallel_size // settings.nnodes


def cpu_cache_bytes(model: Model, settings: Settings) -> int:
    """Return the size of the KV cache on a CPU.

    By default it holds one whole context and is at least 2 GiB, as far as half of this rank's free
    memory allows. A `max_model_len` that the user has set may take all of the free memory.
    """
    free_bytes, total_bytes = host_memory()
    requested_bytes = settings.kv_cache_memory_bytes
    if requested_bytes is not None:
        if requested_bytes > total_bytes:
            raise StartupError(
                f"kv_cache_memory_bytes: {requested_bytes / 2**30:.1f} GiB do not fit in "
                f"{total_bytes / 2**30:.1f} GiB of memory; lower it, or leave it out"
            )
        return requested_bytes
    free_bytes //= _num_local_ranks(settings) * settings.engines_per_device
    max_model_len = settings.max_model_len or model.info.max_model_len
    context_bytes = kv_bytes_needed(max_model_len, model, settings)
    default_bytes = min(max(context_bytes, _MIN_CPU_CACHE_BYTES), free_bytes // 2)
    if settings.max_model_len:
        return max(default_bytes, min(context_bytes, free_bytes))
    return default_bytes


def kv_bytes_needed(num_tokens: int, model: Model, settings: Settings) -> int:
    """Return the size of the KV cache that one sequence of that length needs."""
    max_step_tokens = settings.max_num_batched_tokens + model.family.bidirectional_tokens
    return model.layout.blocks_needed(num_tokens, max_step_tokens) * model.layout.block_bytes


def _count_blocks(model: Model, cache_bytes: int) -> int:
    return min(cache_bytes // model.layout.block_bytes, _MAX_BLOCKS)


def longest_context(model: Model, settings: Settings, cache_bytes: int) -> int:
    """Return the length of the longest sequence that a KV cache of that size holds."""
    num_blocks = _count_blocks(model, cache_bytes)
    usable_bytes = num_blocks * model.layout.block_bytes
    # The lengths start at 1, so the number of those that fit is also the longest of them.
    lengths = range(1, num_blocks * BLOCK_SIZE + 1)
    return bisect_right(
        lengths, usable_bytes, key=lambda length: kv_bytes_needed(length, model, settings)
    )


def kv_capacity(model: Model, settings: Settings, cache_bytes: int) -> tuple[int, int]:
    """Return the number of blocks in a KV cache of that size, and the longest sequence allowed.

    A sequence must fit in the cache by itself, or preemption could not free enough blocks for it.
    """
    model_len = model.info.max_model_len
    requested_len = settings.max_model_len
    if model.decoder is None:
        return 0, requested_len or model_len
    if requested_len and requested_len > model_len:
        raise StartupError(f"max_model_len: {requested_len} is more than the model's {model_len}")

    num_blocks = _count_blocks(model, cache_bytes)
    fitting_len = longest_context(model, settings, cache_bytes)
    required_len = requested_len or BLOCK_SIZE
    if required_len > fitting_len:
        needed_bytes = kv_bytes_needed(required_len, model, settings)
        raise StartupError(
            f"kv_cache_memory_bytes: {required_len} tokens of context need {needed_bytes} bytes, "
            f"and there are {cache_bytes}; raise it, or lower max_model_len"
        )
    if requested_len:
        return num_blocks, requested_len
    if fitting_len < model_len:
        log.warning(
            "The context is %d tokens, not the model's %d, as the KV cache holds no more",
            fitting_len,
            model_len,
        )
    return num_blocks, min(model_len, fitting_len)


def largest_image(
    model: Model, settings: Settings, max_tokens: int | None = None
) -> tuple[Cost, Any] | None:
    """Return the cost of the largest image that the engine's own options allow, and those options.

    The image has at most `max_tokens`, or by default a whole context, if any image is that small.
    The result is None if the model takes no images.
    """
    family = model.family
    processor = family.image
    if processor is None or "image" not in model.info.placeholder_token_ids:
        return None
    processor_kwargs = {
        name: value
        for name, value in settings.mm_processor_kwargs.items()
        if name in family.option_names
    }
    try:
        options = family.options(processor_kwargs, low_detail=False)
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None

    def square_cost(side: int) -> Cost:
        return processor.cost(side, side, options)

    # Most processors have reached their bound at the usual side, which is far quicker to process.
    side = _USUAL_IMAGE_SIDE
    if square_cost(_MAX_IMAGE_SIDE).tokens > square_cost(_USUAL_IMAGE_SIDE).tokens:
        side = _MAX_IMAGE_SIDE
    max_tokens = max_tokens or settings.max_model_len or model.info.max_model_len
    while square_cost(side).tokens > max_tokens and side > 1:
        side = side * 63 // 64
    return square_cost(side), options


def encoder_cache_bytes(model: Model, settings: Settings, itemsize: int, free_bytes: int) -> int:
    """Return the size of the encoder cache, which is at least the setting of that name.

    It grows to hold `encoder_cache_items` of the largest images, up to a quarter of `free_bytes`.
    """
    image_bytes = 0
    largest = largest_image(model, settings)
    if largest is not None:
        cost, _ = largest
        image_bytes = cost.tokens * model.family.embedding_width * itemsize
    bytes_for_items = min(settings.encoder_cache_items * image_bytes, free_bytes // 4)
    return max(settings.encoder_cache_bytes, bytes_for_items)
