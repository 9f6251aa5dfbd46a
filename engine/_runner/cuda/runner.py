"""Launches a step without waiting for it, so that the host prepares the next meanwhile."""

from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._api.settings import Settings
from engine._models.decoder import Decoder
from engine._models.loader import Model
from engine._models.step import HostStep, Step
from engine._ops.paging import BLOCK, blocks_for
from engine._ops.reference import LayerCache, Ops
from engine._runner.cuda.graphs import Graphs, capture_graph, dummy_step, graph_sizes
from engine._runner.cuda.sampling import Draw
from engine._runner.encoder import EncoderQueue
from engine._runner.protocol import Encoder, ReadSamples
from engine._sampling.sampler import Sampler

_ENCODER_BUDGET = 2048


class CudaRunner:
    """A `Runner`."""

    asynchronous = True

    def __init__(self, model: Model, ops: Ops, blocks: int, context: int, settings: Settings):
        self.blocks = blocks
        self._device = device = ops.device
        self._send_step = partial(_send_step, device)
        send = partial(_send_input, ops)
        self.encoder: Encoder = EncoderQueue(model, send, _ENCODER_BUDGET, sliced=False)
        if (decoder := model.decoder) is None:
            return
        caches = decoder.allocate_cache(blocks + 1)  # the last is for padding
        self._sampled = torch.zeros(settings.max_num_seqs, dtype=torch.int32, device=device)
        self._forward = partial(_logits, decoder, caches, self._sampled)
        longest = min(settings.max_num_batched_tokens, context)
        self._warm_up(min(longest, 512))
        static = decoder.static and ops.capturable
        sizes = graph_sizes(min(settings.max_num_seqs, longest)) if static else []
        tables = self._sampled.new_zeros(max(sizes, default=0), blocks_for(context))
        self._graphs = Graphs(self._forward, self._send_step, tables, sizes, blocks)
        self._graphs.capture(capture_graph(device), model.info.vocab_size)

    def _warm_up(self, most: int) -> None:
        """Compiles each form of the kernels now, so that no request waits for that."""
        for count in sorted({1, min(BLOCK, most), most}):
            self._forward(self._send_step(dummy_step([0] * count, sequences=1)))

    def execute(self, step: HostStep) -> None:
        if self._graphs.holds(step):
            self._logits = self._graphs.replay(step)
        else:
            self._logits = self._forward(self._send_step(step))

    def sample(self, samplers: list[Sampler]) -> ReadSamples:
        draw = Draw(self._logits, samplers, partial(_send, self._device))
        self._sampled[: len(samplers)] = draw.tokens
        return draw.read


def _logits(
    decoder: Decoder, caches: list[LayerCache], sampled: Tensor, step: Step[Tensor]
) -> Tensor:
    ids = step.token_ids
    ids.copy_(torch.where(ids < 0, sampled[(-1 - ids).clamp(min=0)], ids))
    hidden = decoder.forward(step, caches)
    return decoder.logits(hidden) if len(hidden) else hidden


def _send_input(ops: Ops, tensor: Tensor) -> Tensor:
    tensor = _send(ops.device, tensor)
    return tensor.to(ops.dtype) if tensor.is_floating_point() else tensor


def spare_bytes(model: Model, settings: Settings) -> int:
    """What is left of our share once the weights are loaded, less room to work in."""
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    logits = settings.max_num_seqs * model.info.vocab_size * 48  # sorted and summed
    return max(0, free - int(total * (1 - settings.gpu_memory_utilization)) - logits - total // 16)


def _send(device: torch.device, data: Tensor | NDArray[Any]) -> Tensor:
    """Through pinned memory, which torch does not reuse until the copy is done."""
    tensor = torch.as_tensor(data)
    if tensor.device.type == device.type:
        return tensor
    return tensor.pin_memory().to(device, non_blocking=True)


def _send_step(device: torch.device, step: HostStep) -> Step[Tensor]:
    """All of its arrays travel in one copy."""
    arrays = step.arrays()
    joined = _send(device, np.concatenate([array.ravel() for array in arrays]))
    parts = zip(joined.split([array.size for array in arrays]), arrays, strict=True)
    embeddings = [_send(device, each) for each in step.embeddings]
    return Step.from_arrays((part.view(array.shape) for part, array in parts), embeddings)
