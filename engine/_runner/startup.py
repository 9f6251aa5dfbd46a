"""Loads the model, sizes its KV cache, and picks the runner for its device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from copy import deepcopy

import torch
from msgspec.structs import replace

from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.loader import Model, load_model
from engine._ops.device import DeviceOps
from engine._ops.fastest import fastest_ops
from engine._ops.paging import BLOCK_SIZE
from engine._ops.ranks import Ranks
from engine._runner.cpu import CpuRunner
from engine._runner.cuda.memory_plan import explaining_out_of_memory
from engine._runner.cuda.runner import CudaRunner
from engine._runner.protocol import Runner


def use_torch_threads(count: int, default: int) -> None:
    """Set torch's thread count for this thread, leaving `default` for threads yet to start."""
    torch.get_num_threads()  # or torch's lazy set-up of this thread would undo the next line
    torch.set_num_threads(count)
    other = threading.Thread(target=torch.set_num_threads, args=(default,))
    other.start()
    other.join()


def _is_gpu(ops: DeviceOps) -> bool:
    return ops.device.type == "cuda"


@contextmanager
def open_runner(
    settings: Settings,
    threads: int,
    busy_workers: Callable[[], int],
    tick: Callable[[], None],
    ranks: Ranks | None = None,
    connect: Callable[[Model, DeviceOps], None] | None = None,
) -> Iterator[tuple[Runner, Model, ModelInfo]]:
    """On this thread. `tick` is called before each weight is loaded, and may raise.

    As one of several `ranks`, it calls `connect` once the weights are loaded.
    """
    use_torch_threads(threads, default=threads)
    with torch.inference_mode(), ExitStack() as stack:
        ops = stack.enter_context(closing(fastest_ops(settings, threads, ranks)))
        with explaining_out_of_memory(settings, "its weights", cures=[]):
            model = load_model(settings, ops, tick)
        if model.family.encoder is not None:
            stack.callback(model.family.encoder.unload)
        if model.decoder is not None:
            stack.callback(model.decoder.unload)
        if connect:
            connect(model, ops)
        runner: Runner
        if _is_gpu(ops):
            # The host's share is small copies, for which torch's threads would only spin.
            use_torch_threads(1, default=threads)
            runner = CudaRunner(model, ops, settings)
        else:
            runner = CpuRunner(model, ops, settings, lambda: threads - busy_workers())
        stack.callback(runner.close)
        info = replace(
            model.info,
            max_model_len=runner.context,
            kv_cache_tokens=runner.num_blocks * BLOCK_SIZE,
            max_image_tokens=runner.max_image_tokens,
        )
        yield runner, model, deepcopy(info)  # a caller may change it
