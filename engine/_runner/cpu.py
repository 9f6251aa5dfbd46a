"""Runs steps on the CPU, where a tile takes seconds and a step ends before the next begins."""

from collections.abc import Callable

import numpy as np
import torch

from engine._api.settings import Settings
from engine._models.loader import Model
from engine._models.step import HostStep, Step
from engine._ops.device import DeviceOps
from engine._pooling.pooler import HiddenStateQuery
from engine._runner.capacity import (
    copy_prefill_weights,
    cpu_cache_bytes,
    encoder_cache_bytes,
    host_memory,
    kv_capacity,
)
from engine._runner.encoder import EncoderQueue
from engine._runner.protocol import ReadQueries, ReadSamples
from engine._runner.queries import read_queries
from engine._sampling.sampler import Sample, Sampler

# On two cores, a step of eight rows takes about twice as long as one of a single row.
_FIXED_ROWS, _FIXED_ROWS_WITH_EXPERTS = 8, 1


def _max_prefill_rows(step: HostStep) -> int:
    if len(step.output_rows) == len(step.sequences):
        return 0
    return int(np.bincount(np.delete(step.sequences, step.output_rows)).max())


class CpuRunner:
    """A `Runner`. `free_threads` says how many cores no media worker is using."""

    asynchronous = False
    max_image_tokens: int | None = None
    _states: torch.Tensor  # of the last step

    def __init__(
        self, model: Model, ops: DeviceOps, settings: Settings, free_threads: Callable[[], int]
    ):
        size = ops.ranks.all_min(cpu_cache_bytes(model, settings))
        self.num_blocks, self.context = kv_capacity(model, settings, size)
        self.layout = model.layout
        cache_bytes = encoder_cache_bytes(model, settings, ops.dtype.itemsize, host_memory()[0])
        self.encoder = EncoderQueue(model, ops, cache_bytes)
        copy_prefill_weights(ops, settings, self.num_blocks * self.layout.block_bytes)
        self._ops = ops
        self._free_threads = free_threads
        self.min_prefill_tokens = ops.prefill_weights.min_prefill_tokens
        decoder = model.decoder
        self.has_draft_head = bool(decoder and decoder.draft_head)
        self.fixed_rows: float = (
            _FIXED_ROWS_WITH_EXPERTS if decoder and decoder.routed else _FIXED_ROWS
        )
        if decoder is not None:
            self._decoder, self._caches = decoder, decoder.allocate_cache(self.num_blocks)

    def close(self) -> None:
        self.encoder.close()
        self._caches = []

    def execute(self, step: HostStep) -> None:
        # A short kernel cannot wait for a thread that shares its core with a media worker.
        self._ops.use_threads(self._free_threads())
        self._ops.prefill_weights.begin_step(len(step.token_ids), _max_prefill_rows(step))
        tensors = Step.from_arrays(map(torch.from_numpy, step.arrays()), step.embeddings)
        if step.drafting:
            states = self._decoder.draft(tensors, self._caches, self._states)
        else:
            self._states = states = self._decoder.forward(tensors, self._caches, step.queried)
        if (wanted := len(step.output_rows)) and not self._ops.ranks.rank:
            hidden = states if wanted == len(states) else states[tensors.output_rows]
            self._logits = self._decoder.logits(hidden).numpy()
            self._best = self._logits.argmax(1)  # once, as a draft is sampled many times
        self._ops.use_threads(None)

    def query(self, queries: list[HiddenStateQuery]) -> ReadQueries:
        return read_queries(self._decoder, self._ops, self._states, queries)

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        logits, best = self._logits, self._best
        finite = np.isfinite(logits[np.arange(len(best)), best]).tolist()
        samples: list[Sample | Exception] = list(map(Sample, best.tolist()))
        for row, sampler in enumerate(samplers):
            if sampler and not (sampler.is_argmax and finite[row]):
                try:
                    samples[row] = sampler.choose(logits[row])
                except Exception as error:
                    samples[row] = error
        return lambda: samples
