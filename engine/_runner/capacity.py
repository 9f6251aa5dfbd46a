"""How large the caches are, and how long a sequence may therefore be."""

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
from engine._ops.device import DeviceOps
from engine._ops.paging import BLOCK_SIZE

_LEAST_CPU_CACHE = 2 << 30
_MAX_BLOCKS = 1 << 18  # bounds the bookkeeping for a model whose blocks are tiny
_USUAL_SIDE = 1 << 12
_LONGEST_SIDE = 1 << 14
_CGROUP = Path("/sys/fs/cgroup")


def host_memory() -> tuple[int, int]:
    """What is free and what there is, within a container's limit."""
    memory = psutil.virtual_memory()
    free, total = memory.available, memory.total
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):  # no such cgroup version, or the limit is "max"
            total = min(total, int((_CGROUP / name).read_text()))
    return max(0, min(free, total - psutil.Process().memory_info().rss)), total


def cpu_cache_bytes(model: Model, settings: Settings) -> int:
    """Enough for one whole context and no less than 2 GiB, in up to half of the free memory."""
    free, total = host_memory()
    if (given := settings.kv_cache_memory_bytes) is not None:
        if given > total:
            raise StartupError(
                f"kv_cache_memory_bytes: {given / 2**30:.1f} GiB do not fit in "
                f"{total / 2**30:.1f} GiB of memory; lower it, or leave it out"
            )
        return given
    free //= settings.tensor_parallel_size // settings.nnodes
    whole = kv_bytes_needed(settings.max_model_len or model.info.max_model_len, model, settings)
    asked = min(whole, free) if settings.max_model_len else 0
    return max(asked, min(max(whole, _LEAST_CPU_CACHE), free // 2))


def copy_prefill_weights(ops: DeviceOps, settings: Settings, cache_bytes: int) -> None:
    """Copies of weights may take half of what the KV cache leaves. All ranks make them, or none."""
    free = host_memory()[0] // (settings.tensor_parallel_size // settings.nnodes) - cache_bytes
    needed = ops.prefill_weights.bytes_needed()
    if ops.ranks.all_min(int(0 < needed <= free // 2)):
        ops.prefill_weights.make_copies()
    elif needed:
        message = "Prompts stay in float32: bfloat16 needs %.1f GiB for a copy of the weights"
        logging.getLogger("foveal").warning(message, needed / 2**30)


def kv_bytes_needed(tokens: int, model: Model, settings: Settings) -> int:
    """Return the size of the KV cache that one sequence of that length needs."""
    step_tokens = settings.max_num_batched_tokens + model.family.bidirectional_tokens
    return model.layout.blocks_needed(tokens, step_tokens) * model.layout.block_bytes


def _blocks(model: Model, cache_bytes: int) -> int:
    return min(cache_bytes // model.layout.block_bytes, _MAX_BLOCKS)


def longest_context(model: Model, settings: Settings, cache_bytes: int) -> int:
    """Return the length of the longest sequence that a KV cache of that size holds."""
    blocks = _blocks(model, cache_bytes)
    lengths = range(1, blocks * BLOCK_SIZE + 1)
    size = blocks * model.layout.block_bytes
    return bisect_right(lengths, size, key=lambda tokens: kv_bytes_needed(tokens, model, settings))


def kv_capacity(model: Model, settings: Settings, cache_bytes: int) -> tuple[int, int]:
    """Blocks, and the context. A request must fit alone, or preemption could not free enough."""
    context, wanted = model.info.max_model_len, settings.max_model_len
    if model.decoder is None:
        return 0, wanted or context
    blocks = _blocks(model, cache_bytes)
    longest = longest_context(model, settings, cache_bytes)
    if wanted and wanted > context:
        raise StartupError(f"max_model_len: {wanted} is more than the model's {context}")
    if (wanted or BLOCK_SIZE) > longest:
        needed = kv_bytes_needed(wanted or BLOCK_SIZE, model, settings)
        raise StartupError(
            f"kv_cache_memory_bytes: {wanted or BLOCK_SIZE} tokens of context need {needed} "
            f"bytes, and "
            f"there are {cache_bytes}; raise it, or lower max_model_len"
        )
    if not wanted and longest < context:
        message = "The context is %d tokens, not the model's %d, as the KV cache holds no more"
        logging.getLogger("foveal").warning(message, longest, context)
    return blocks, wanted or min(context, longest)


def largest_image(
    model: Model, settings: Settings, most_tokens: int | None = None
) -> tuple[Cost, Any] | None:
    """Return the cost of the largest image that the engine's own options allow, and those options.

    It has at most `most_tokens`, or by default a context's, if any image has that few.
    """
    family = model.family
    images = family.image
    if images is None or "image" not in model.info.placeholder_token_ids:
        return None
    given = {k: v for k, v in settings.mm_processor_kwargs.items() if k in family.option_names}
    try:
        options = family.options(given, low_detail=False)
    except InvalidRequestError as error:
        raise StartupError(str(error)) from None

    def cost(side: int) -> Cost:
        return images.cost(side, side, options)

    # Most processors have reached their bound at the usual side, which is far quicker to process.
    side = _LONGEST_SIDE if cost(_LONGEST_SIDE).tokens > cost(_USUAL_SIDE).tokens else _USUAL_SIDE
    most_tokens = most_tokens or settings.max_model_len or model.info.max_model_len
    while cost(side).tokens > most_tokens and side > 1:
        side = side * 63 // 64
    return cost(side), options


def encoder_cache_bytes(model: Model, settings: Settings, itemsize: int, memory: int) -> int:
    """To hold `encoder_cache_items` it grows, up to a quarter of `memory`."""
    largest = largest_image(model, settings)
    item = largest[0].tokens * model.family.embedding_width * itemsize if largest else 0
    return max(settings.encoder_cache_bytes, min(settings.encoder_cache_items * item, memory // 4))
