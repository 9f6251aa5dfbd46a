"""Loads the model, sizes its KV cache, and picks the runner for its device."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from copy import deepcopy

import torch
from msgspec.structs import replace

from engine._api.errors import StartupError
from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.loader import Model, load_model
from engine._ops.fastest import fastest_ops
from engine._ops.paging import BLOCK, blocks_for
from engine._ops.reference import Ops
from engine._runner.cpu import CpuRunner
from engine._runner.cuda.runner import CudaRunner, spare_bytes
from engine._runner.protocol import Runner

_CPU_CACHE_BYTES = 2 << 30
_MAX_BLOCKS = 1 << 18  # bounds the bookkeeping for a model whose blocks are tiny


def use_torch_threads(count: int, default: int) -> None:
    """Set torch's thread count for this thread, leaving `default` for threads yet to start."""
    torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
    torch.set_num_threads(count)
    other = threading.Thread(target=torch.set_num_threads, args=(default,))
    other.start()
    other.join()


def _is_gpu(ops: Ops) -> bool:
    return ops.device.type == "cuda"


@contextmanager
def open_runner(
    settings: Settings, threads: int, busy_workers: Callable[[], int], tick: Callable[[], None]
) -> Iterator[tuple[Runner, Model, ModelInfo]]:
    """On this thread. `tick` is called before each weight is loaded, and may raise."""
    use_torch_threads(threads, default=threads)
    with torch.inference_mode(), closing(fastest_ops(settings, threads)) as ops:
        model = load_model(settings, ops, tick)
        gpu, size = _is_gpu(ops), settings.kv_cache_memory_bytes
        size = size or (spare_bytes(model, settings) if gpu else _CPU_CACHE_BYTES)
        blocks, context = _capacity(model, settings, size)
        runner: Runner = (
            CudaRunner(model, ops, blocks, context, settings)
            if gpu
            else CpuRunner(model, ops, blocks, lambda: threads - busy_workers())
        )
        info = replace(model.info, max_model_len=context, kv_cache_tokens=blocks * BLOCK)
        try:
            yield runner, model, deepcopy(info)  # a caller may change its mappings
        finally:
            for key in runner.encoder.pending():
                runner.encoder.cancel(key)


def _capacity(model: Model, settings: Settings, cache_bytes: int) -> tuple[int, int]:
    """Blocks, and the context. A request must fit alone, or preemption could not make room."""
    context, wanted = model.info.max_model_len, settings.max_model_len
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
