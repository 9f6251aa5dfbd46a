"""Runs steps on the CPU, where a tile takes seconds and a step ends before the next begins.

The scheduler thread, or a follower's main thread, computes each step with the ops' worker threads.
"""

from collections.abc import Callable

import numpy as np
import torch

from engine._api.settings import Settings
from engine._models.adapters.store import AdapterWeights
from engine._models.loader import Model
from engine._models.step import HostStep, Step
from engine._ops.device import DeviceOps
from engine._pooling.pooler import HiddenStateQuery
from engine._runner.adapter_updates import AdapterUpdates
from engine._runner.capacity import cpu_cache_bytes, encoder_cache_bytes, host_memory, kv_capacity
from engine._runner.encoder import EncoderQueue
from engine._runner.protocol import ReadQueries, ReadSamples
from engine._runner.queries import read_queries
from engine._sampling.sampler import Sample, Sampler

# On two cores, a step of eight rows takes about twice as long as one of a single row.
_FIXED_ROWS = 8
_FIXED_ROWS_WITH_EXPERTS = 1


class CpuRunner:
    """The `Runner` of a CPU. `count_free_threads` says how many cores no media worker is using."""

    asynchronous = False
    max_image_tokens: int | None = None
    _hidden_states: torch.Tensor  # These are from the last step that was not `drafting`.

    def __init__(
        self,
        model: Model,
        ops: DeviceOps,
        settings: Settings,
        count_free_threads: Callable[[], int],
    ) -> None:
        self._ops = ops
        self._count_free_threads = count_free_threads
        self._adapters = model.adapter_store
        self._adapter_updates = AdapterUpdates(model.adapter_store, ops.ranks)
        self.layout = model.layout

        kv_cache_bytes = ops.ranks.all_min(cpu_cache_bytes(model, settings))
        self.num_blocks, self.max_model_len = kv_capacity(model, settings, kv_cache_bytes)
        free_bytes, _ = host_memory()
        cache_bytes = encoder_cache_bytes(model, settings, ops.dtype.itemsize, free_bytes)
        self.encoder = EncoderQueue(model, ops, cache_bytes)

        decoder = model.decoder
        self.has_draft_head = bool(decoder and decoder.draft_head)
        has_experts = bool(decoder and decoder.is_moe)
        self.fixed_rows: float = _FIXED_ROWS_WITH_EXPERTS if has_experts else _FIXED_ROWS
        if decoder is not None:
            self._decoder = decoder
            self._kv_caches = decoder.allocate_cache(self.num_blocks)

    def close(self) -> None:
        """Cancel the pending tiles, and free the KV cache."""
        self.encoder.close()
        self._kv_caches = []

    def add_adapter(self, number: int, weights: AdapterWeights) -> None:
        """Put a LoRA adapter on the device."""
        self._adapter_updates.add(number, weights)

    def remove_adapter(self, number: int) -> None:
        """Free a LoRA adapter."""
        self._adapter_updates.remove(number)

    def execute(self, step: HostStep) -> None:
        """Compute the whole step, and keep its hidden states and logits."""
        # A short kernel cannot wait for a thread that shares its core with a media worker.
        self._ops.use_threads(self._count_free_threads())
        inputs = Step.from_arrays(map(torch.from_numpy, step.arrays()), step.embeddings)
        if self._adapters:
            self._adapters.select_for_step(self._adapters.numbers_in(step.adapters))
        if step.drafting:
            hidden_states = self._decoder.draft(inputs, self._kv_caches, self._hidden_states)
        else:
            hidden_states = self._decoder.forward(inputs, self._kv_caches, step.queried)
            self._hidden_states = hidden_states

        num_outputs = len(step.output_rows)
        if num_outputs and self._ops.ranks.rank == 0:  # Only rank 0 has the LM head.
            if num_outputs != len(hidden_states):
                hidden_states = hidden_states[inputs.output_rows]
            self._logits = self._decoder.logits(hidden_states).numpy()
            # This is done once here, because a step with drafts is sampled many times.
            self._argmax_tokens = self._logits.argmax(1)
        self._ops.use_threads(None)

    def query(self, queries: list[HiddenStateQuery]) -> ReadQueries:
        """Answer the queries from the hidden states of the last step."""
        return read_queries(self._decoder, self._ops, self._hidden_states, queries)

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        """Choose each output row's token. A row keeps its argmax unless its sampler needs more."""
        logits = self._logits
        argmax_tokens = self._argmax_tokens
        max_logits = logits[np.arange(len(argmax_tokens)), argmax_tokens]
        is_finite = np.isfinite(max_logits).tolist()
        samples: list[Sample | Exception] = list(map(Sample, argmax_tokens.tolist()))
        for row, sampler in enumerate(samplers):
            if sampler is None or (sampler.is_argmax and is_finite[row]):
                continue
            try:
                samples[row] = sampler.choose(logits[row])
            except Exception as error:
                samples[row] = error
        return lambda: samples
