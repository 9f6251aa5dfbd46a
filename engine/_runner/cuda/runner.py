"""Launches a step without waiting for it, so that the host prepares the next meanwhile.

A step is two graphs: the decoder, and then sampling. While the first runs, the host reads the
tokens of the step before and makes the grammars' masks, so no request stops it working ahead.
"""

import logging
import sys
from collections import deque
from contextlib import ExitStack
from functools import partial

import torch
from msgspec.structs import replace

from engine._api.errors import summarise
from engine._api.settings import Settings
from engine._models.decoder import Decoder
from engine._models.loader import Model
from engine._models.step import HostStep
from engine._ops.device import DeviceOps
from engine._ops.paging import BLOCK_SIZE
from engine._pooling.pooler import HiddenStateQuery, QueryResult
from engine._runner.capacity import kv_capacity
from engine._runner.cuda.encoder import StreamEncoder
from engine._runner.cuda.encoder_sizing import size_encoder
from engine._runner.cuda.memory import GpuMemory
from engine._runner.cuda.memory_plan import (
    MemoryPlan,
    check_kv_cache,
    explaining_out_of_memory,
    kv_cache_floor,
)
from engine._runner.cuda.sampling import DeviceSampler
from engine._runner.cuda.steps import Steps
from engine._runner.cuda.streams import CudaEvent, CudaStream
from engine._runner.protocol import ReadQueries, ReadSamples, max_output_rows
from engine._runner.queries import read_queries
from engine._sampling.sampler import Sampler

log = logging.getLogger("foveal")

# An H100 reads a 16-bit weight in the time of 260 multiplies. Attention takes its share too.
_FIXED_ROWS, _FIXED_ROWS_WITH_EXPERTS = 128, 16


class CudaRunner:
    """A `Runner`. At start-up it measures dummy runs, and shares out the memory by them."""

    asynchronous = True

    def __init__(self, model: Model, ops: DeviceOps, settings: Settings) -> None:
        self._ops, self._stream = ops, CudaStream(ops.device, urgent=True)
        ops.use_threads(1)  # on CPU tensors: C kernels work in the cells that padding shares
        self.layout = model.layout
        self.min_prefill_tokens = ops.prefill_weights.min_prefill_tokens
        decoder = model.decoder
        self.has_draft_head = bool(decoder and decoder.draft_head)
        self.fixed_rows: float = (
            _FIXED_ROWS_WITH_EXPERTS if decoder and decoder.routed else _FIXED_ROWS
        )
        self._launched: deque[CudaEvent | None] = deque([None, None], maxlen=2)
        with ExitStack() as stack:
            stack.enter_context(self._stream.current())
            cures = ["lower max_num_batched_tokens or max_num_seqs"]
            with explaining_out_of_memory(settings, "a dummy run beside the weights", cures):
                plan = self._profile(model, settings, stack)
            self._set_limits(model, settings, plan)
            cures = ["lower gpu_memory_utilization or kv_cache_memory_bytes"]
            with explaining_out_of_memory(settings, "the KV cache beside its graphs", cures):
                self._allocate(model, settings, plan)
            self._stack = stack.pop_all()

    def _profile(self, model: Model, settings: Settings, stack: ExitStack) -> MemoryPlan:
        """Set up the decoder and the encoder, and measure their memory on dummy runs."""
        ops = self._ops
        # As in vLLM, a KV cache of a given size is not held to `gpu_memory_utilization`.
        utilization = 1 if settings.kv_cache_memory_bytes else settings.gpu_memory_utilization
        memory = GpuMemory(ops.device, utilization)
        spare = memory.spare()
        weights = memory.held_by_torch()
        others = memory.total - memory.unused - spare - weights
        plan = MemoryPlan(memory.total, memory.unused, others, weights)
        if model.decoder is not None:
            self._start_decoder(model, model.decoder, settings, stack)
            activations = self._steps.profile(memory)
            buffers = max(0, spare - memory.spare())
            plan = replace(plan, step_buffers=buffers, step_activations=activations)

        self.encoder = StreamEncoder(model, ops)
        stack.callback(self.encoder.close)
        encoder_budget = plan.left - kv_cache_floor(model, settings)
        encoder_plan = size_encoder(self.encoder, model, ops, settings, memory, encoder_budget)
        return replace(plan, encoder=encoder_plan)

    def _set_limits(self, model: Model, settings: Settings, plan: MemoryPlan) -> None:
        """Choose the largest image and the KV cache's size that all ranks have memory for."""
        ops = self._ops
        image_limit = ops.ranks.all_min(plan.encoder.max_image_tokens or sys.maxsize)
        self.max_image_tokens = image_limit if image_limit < sys.maxsize else None

        available = ops.ranks.all_min(plan.left)
        if model.decoder is not None:
            check_kv_cache(model, settings, plan, available)
        size = ops.ranks.all_min(settings.kv_cache_memory_bytes or available)
        self.num_blocks, self.context = kv_capacity(model, settings, size)
        log.info(
            "%s",
            plan.table(self.num_blocks * self.layout.block_bytes, self.num_blocks * BLOCK_SIZE),
        )
        if self.max_image_tokens and not ops.ranks.rank:
            log.warning(
                "Images are scaled down to %d tokens, which is what the GPU has memory for. To "
                "leave them more, raise gpu_memory_utilization, or set kv_cache_dtype=fp8 or a "
                "smaller kv_cache_memory_bytes.",
                self.max_image_tokens,
            )

    def _allocate(self, model: Model, settings: Settings, plan: MemoryPlan) -> None:
        """Take the planned memory, and capture the steps' graphs on the KV cache."""
        torch.cuda.empty_cache()  # of the dummy runs
        if model.decoder is not None:
            self._steps.allocate(self.num_blocks)
            if not settings.enforce_eager:
                self._steps.capture()
        self.encoder.reserve(plan.encoder.activations + plan.encoder.embeddings)

    def _start_decoder(
        self, model: Model, decoder: Decoder, settings: Settings, stack: ExitStack
    ) -> None:
        ops, stream, tokens = self._ops, self._stream, settings.max_num_batched_tokens
        rows = max_output_rows(settings)
        hidden = ops.place(torch.randn(rows, decoder.width, generator=torch.Generator()))
        sampled = hidden.new_zeros(rows, dtype=torch.int32)
        if not ops.ranks.rank:  # which alone has the head
            self._sampler = DeviceSampler(
                ops, stream, lambda count: decoder.logits(hidden[:count]), rows, decoder.vocabulary
            )
            sampled = self._sampler.tokens
        context = settings.max_model_len or model.info.max_model_len
        width = model.family.embedding_width if model.info.placeholder_token_ids else 0
        tokens += model.family.bidirectional_tokens  # a bidirectional image is never cut
        self._steps = Steps(decoder, ops, stream, sampled, hidden, tokens, context, width)
        self._read_queries = partial(read_queries, decoder, ops, self._steps.states)
        if not ops.ranks.rank:  # the others end with their processes
            stack.callback(self._unload)
            self._sampler.warm_up(
                again=settings.num_speculative_tokens > 0, capture=not settings.enforce_eager
            )

    def _unload(self) -> None:
        self._steps.close()
        self._sampler.close()
        del self._steps, self._sampler, self._read_queries

    def close(self) -> None:
        self._stack.close()

    def execute(self, step: HostStep) -> None:
        # The step before last has ended: its samples were read, or it had none and left an event.
        if event := self._launched[0]:
            event.synchronize()
        try:
            self._steps.run(step)
        except torch.OutOfMemoryError as error:
            self._stream.record_event().synchronize()
            raise MemoryError(summarise(error)) from None
        self._new_logits = True
        sampled = len(step.output_rows) and not self._ops.ranks.rank
        self._launched.append(None if sampled else self._stream.record_event())

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        new, self._new_logits = self._new_logits, False
        try:
            return self._sampler.sample(samplers, new)
        except torch.OutOfMemoryError as error:
            self._stream.record_event().synchronize()
            cause = MemoryError(summarise(error))
            return lambda: [cause] * len(samplers)

    def query(self, queries: list[HiddenStateQuery]) -> ReadQueries:
        try:
            fetched, done = self._read_queries(queries), self._stream.record_event()
        except torch.OutOfMemoryError as error:
            cause = MemoryError(summarise(error))
            return lambda: [cause] * len(queries)

        def read() -> list[QueryResult]:
            done.synchronize()
            return fetched()

        return read
