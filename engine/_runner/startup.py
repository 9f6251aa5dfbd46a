"""Loads the model, and picks the runner for its device."""

import threading
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch

from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.loader import Model, load_model
from engine._ops.fastest import fastest_ops
from engine._ops.paging import BLOCK
from engine._ops.reference import Ops
from engine._runner.cpu import CpuRunner
from engine._runner.cuda.runner import CudaRunner
from engine._runner.protocol import Runner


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
        runner: Runner
        if _is_gpu(ops):
            runner = CudaRunner(model, ops, settings)
        else:
            runner = CpuRunner(model, ops, settings, lambda: threads - busy_workers())
        try:
            yield runner, model, _describe(model, ops, runner)
        finally:
            for key in runner.encoder.pending():
                runner.encoder.cancel(key)


def _describe(model: Model, ops: Ops, runner: Runner) -> ModelInfo:
    family = model.family
    return ModelInfo(
        folder=model.identity,
        model_type=family.config.model_type,
        architectures=tuple(family.config.architectures or ()),
        vocab_size=model.vocabulary,
        max_model_len=runner.max_model_len,
        eos_token_ids=tuple(sorted(model.eos)),
        bos_token_id=family.tokenizer.bos_token_id,
        pad_token_id=family.tokenizer.pad_token_id,
        placeholder_token_ids=dict(family.embedding_tokens),
        sampling=dict(model.sampling),
        tool_call_format=model.tool_call_format,
        device=ops.device.type,
        dtype=str(ops.dtype).removeprefix("torch."),
        kernels=ops.name,
        kv_cache_tokens=runner.blocks * BLOCK,
    )
