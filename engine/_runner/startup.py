"""Loads the model, and makes the runner for its device.

The thread that will launch the steps runs this: the scheduler thread, or a follower's main thread.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy

import torch
from msgspec.structs import replace

from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.loader import Model, load_model, prefers_bf16, read_config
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
    # torch sets up each thread lazily. If that came after the count is set, it would undo it.
    torch.get_num_threads()
    torch.set_num_threads(count)
    default_setter = threading.Thread(target=torch.set_num_threads, args=(default,))
    default_setter.start()
    default_setter.join()


def _is_gpu(ops: DeviceOps) -> bool:
    return ops.device.type == "cuda"


@contextmanager
def open_runner(
    settings: Settings,
    num_threads: int,
    count_busy_workers: Callable[[], int],
    check_stopping: Callable[[], None],
    ranks: Ranks | None = None,
    connect: Callable[[Model, DeviceOps], None] | None = None,
) -> Iterator[tuple[Runner, Model, ModelInfo]]:
    """Load the model and yield its runner, for use on this thread. Free both on exit.

    `count_busy_workers` says how many of the `num_threads` cores are busy with media.
    `check_stopping` is called before each weight is loaded, and may raise to end the start-up.
    If this is one of several `ranks`, `connect` is called once the weights are loaded.
    """
    use_torch_threads(num_threads, default=num_threads)
    with torch.inference_mode(), ExitStack() as stack:
        config = read_config(settings)
        ops = fastest_ops(settings, num_threads, ranks, prefers_bf16(settings, config))
        stack.callback(ops.close)
        with explaining_out_of_memory(settings, "its weights", remedies=[]):
            model = load_model(settings, config, ops, check_stopping)
        if model.family.encoder is not None:
            stack.callback(model.family.encoder.unload)
        if model.decoder is not None:
            stack.callback(model.decoder.unload)
        if model.adapter_store is not None:
            stack.callback(model.adapter_store.unload)
        if connect is not None:
            connect(model, ops)

        runner: Runner
        if _is_gpu(ops):
            # The host only makes small copies, for which torch's threads would only spin.
            use_torch_threads(1, default=num_threads)
            runner = CudaRunner(model, ops, settings)
        else:
            runner = CpuRunner(model, ops, settings, lambda: num_threads - count_busy_workers())
        stack.callback(runner.close)

        info = replace(
            model.info,
            max_model_len=runner.max_model_len,
            kv_cache_tokens=runner.num_blocks * BLOCK_SIZE,
            max_image_tokens=runner.max_image_tokens,
        )
        yield runner, model, deepcopy(info)  # The caller gets a copy, because it may change it.
