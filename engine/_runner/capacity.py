"""How many KV blocks there are, and how long a context they allow."""

import logging

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.loader import Model
from engine._ops.paging import BLOCK, blocks_for

_MAX_BLOCKS = 1 << 18  # bounds the bookkeeping for a model whose blocks are tiny


def capacity(model: Model, settings: Settings, cache_bytes: int) -> tuple[int, int]:
    """Any one request must fit the cache alone, or preemption could not make room for it."""
    context, wanted = model.context, settings.max_model_len
    if model.decoder is None:
        return 0, wanted or context
    blocks = min(cache_bytes // model.decoder.block_bytes, _MAX_BLOCKS)
    room = blocks * BLOCK
    if wanted and wanted > context:
        raise StartupError(f"max_model_len: {wanted} is more than the model's {context}")
    if (wanted or BLOCK) > room:
        needed = blocks_for(wanted or BLOCK) * model.decoder.block_bytes
        raise StartupError(
            f"kv_cache_memory_bytes: {wanted or BLOCK} tokens of context need {needed} bytes"
        )
    if not wanted and room < context:
        message = "The context is %d tokens, not the model's %d. See kv_cache_memory_bytes."
        logging.getLogger("foveal").warning(message, room, context)
    return blocks, wanted or min(context, room)
