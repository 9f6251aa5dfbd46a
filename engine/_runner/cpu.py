"""Runs steps on the CPU, where a tile takes seconds and a step ends before the next begins."""

from collections.abc import Callable

import torch

from engine._models.loader import Model
from engine._models.step import HostStep, Step
from engine._ops.reference import Ops
from engine._runner.encoder import EncoderQueue
from engine._runner.protocol import Encoder, ReadSamples
from engine._sampling.sampler import Sample, Sampler


class CpuRunner:
    """A `Runner`. `free_threads` says how many cores no media worker is using."""

    asynchronous = False

    def __init__(self, model: Model, ops: Ops, blocks: int, free_threads: Callable[[], int]):
        self.encoder: Encoder = EncoderQueue(model, torch.as_tensor, budget=0, sliced=True)
        self.blocks, self._ops, self._free_threads = blocks, ops, free_threads
        if model.decoder is not None:
            self._decoder, self._caches = model.decoder, model.decoder.allocate_cache(blocks)

    def execute(self, step: HostStep) -> None:
        # A short kernel cannot wait for a thread that shares its core with a media worker.
        self._ops.use_threads(self._free_threads())
        tensors = Step.from_arrays(map(torch.from_numpy, step.arrays()), step.embeddings)
        if len(hidden := self._decoder.forward(tensors, self._caches)):
            self._logits = self._decoder.logits(hidden).numpy()
        self._ops.use_threads(None)

    def sample(self, samplers: list[Sampler]) -> ReadSamples:
        samples: list[Sample | Exception] = []
        for sampler, logits in zip(samplers, self._logits, strict=True):
            try:
                samples.append(sampler.choose(logits))
            except Exception as error:
                samples.append(error)
        return lambda: samples
