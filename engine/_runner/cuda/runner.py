"""Launches a step on a GPU without waiting for it, so that the host prepares the next meanwhile.

A step is two CUDA graphs: the decoder, and then sampling. While the first runs, the host reads the
tokens of the step before and makes the grammars' masks, so no request stops it working ahead.

The scheduler thread runs this. So does each follower's main thread, which never samples.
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
from engine._models.adapters.store import AdapterWeights
from engine._models.decoder import Decoder
from engine._models.loader import Model
from engine._models.step import HostStep
from engine._ops.device import DeviceOps
from engine._ops.paging import BLOCK_SIZE
from engine._pooling.pooler import HiddenStateQuery, QueryResult
from engine._runner.adapter_updates import AdapterUpdates
from engine._runner.capacity import kv_capacity
from engine._runner.cuda.encoder import StreamEncoder
from engine._runner.cuda.encoder_sizing import size_encoder
from engine._runner.cuda.memory import GpuMemory
from engine._runner.cuda.memory_plan import (
    MemoryPlan,
    advice_for_larger_images,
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
_FIXED_ROWS = 128
_FIXED_ROWS_WITH_EXPERTS = 16
_NO_IMAGE_LIMIT = sys.maxsize


class CudaRunner:
    """The `Runner` of a GPU. At start-up it measures dummy runs, and plans the memory by them."""

    asynchronous = True

    def __init__(self, model: Model, ops: DeviceOps, settings: Settings) -> None:
        self._ops = ops
        self._stream = CudaStream(ops.device, high_priority=True)
        self._has_lm_head = ops.ranks.rank == 0
        # On CPU tensors, the C kernels work in the state cells that all padding rows share.
        ops.use_threads(1)
        self._adapter_updates = AdapterUpdates(model.adapter_store, ops.ranks)
        self.layout = model.layout
        decoder = model.decoder
        self.has_draft_head = bool(decoder and decoder.draft_head)
        has_experts = bool(decoder and decoder.is_moe)
        self.fixed_rows: float = _FIXED_ROWS_WITH_EXPERTS if has_experts else _FIXED_ROWS
        # These mark the ends of the last two steps. A step that will be sampled has None instead.
        self._step_events: deque[CudaEvent | None] = deque([None, None], maxlen=2)

        with ExitStack() as stack:
            stack.enter_context(self._stream.current())
            remedies = ["lower max_num_batched_tokens or max_num_seqs"]
            what = "a dummy run beside the weights"
            with explaining_out_of_memory(settings, what, remedies, decoder):
                plan = self._profile(model, settings, stack)
            self._set_limits(model, settings, plan)
            remedies = ["lower gpu_memory_utilization or kv_cache_memory_bytes"]
            what = "the KV cache beside its graphs"
            with explaining_out_of_memory(settings, what, remedies, decoder):
                self._allocate(model, settings, plan)
            self._exit_stack = stack.pop_all()

    def _profile(self, model: Model, settings: Settings, stack: ExitStack) -> MemoryPlan:
        """Set up the decoder and the encoder, and measure their memory on dummy runs."""
        ops = self._ops
        # As in vLLM, a KV cache of a given size is not held to `gpu_memory_utilization`.
        utilization = 1 if settings.kv_cache_memory_bytes else settings.gpu_memory_utilization
        memory = GpuMemory(ops.device, utilization, settings.engines_per_device)
        spare_bytes = memory.spare_bytes()
        weight_bytes = memory.reserved_by_torch()
        plan = MemoryPlan(
            total=memory.total_bytes,
            unused=memory.unused_bytes,
            external=memory.total_bytes - memory.unused_bytes - spare_bytes - weight_bytes,
            weights=weight_bytes,
        )
        if model.decoder is not None:
            self._set_up_decoder(model, model.decoder, settings, stack)
            activation_bytes = self._steps.profile(memory)
            buffer_bytes = max(0, spare_bytes - memory.spare_bytes())
            plan = replace(plan, step_buffers=buffer_bytes, step_activations=activation_bytes)

        self.encoder = StreamEncoder(model, ops)
        stack.callback(self.encoder.close)
        encoder_plan = size_encoder(
            self.encoder,
            model=model,
            ops=ops,
            settings=settings,
            memory=memory,
            budget_bytes=plan.available - kv_cache_floor(model, settings),
        )
        return replace(plan, encoder=encoder_plan)

    def _set_limits(self, model: Model, settings: Settings, plan: MemoryPlan) -> None:
        """Choose the largest image and the KV cache's size that all ranks have memory for."""
        ranks = self._ops.ranks
        image_limit = ranks.all_min(plan.encoder.max_image_tokens or _NO_IMAGE_LIMIT)
        self.max_image_tokens = None if image_limit == _NO_IMAGE_LIMIT else image_limit

        available_bytes = ranks.all_min(plan.available)
        if model.decoder is not None:
            check_kv_cache(model, settings, plan, available_bytes)
        cache_bytes = ranks.all_min(settings.kv_cache_memory_bytes or available_bytes)
        self.num_blocks, self.max_model_len = kv_capacity(model, settings, cache_bytes)
        table = plan.table(
            kv_cache_bytes=self.num_blocks * self.layout.block_bytes,
            kv_cache_tokens=self.num_blocks * BLOCK_SIZE,
        )
        log.info("%s", table)
        if self.max_image_tokens and ranks.rank == 0:
            log.warning(
                "Images are scaled down to %d tokens, which is what the GPU has memory for. To "
                "leave them more, %s.",
                self.max_image_tokens,
                advice_for_larger_images(model, settings),
            )

    def _allocate(self, model: Model, settings: Settings, plan: MemoryPlan) -> None:
        """Take the planned memory, and capture the steps' graphs on the KV cache."""
        torch.cuda.empty_cache()  # It still holds the memory of the dummy runs.
        if model.decoder is not None:
            self._steps.allocate(self.num_blocks)
            if not settings.enforce_eager:
                self._steps.capture()
        self.encoder.reserve(plan.encoder.activations + plan.encoder.embeddings)

    def _set_up_decoder(
        self, model: Model, decoder: Decoder, settings: Settings, stack: ExitStack
    ) -> None:
        """Make the steps and the sampler, and the two buffers that pass data between them."""
        ops = self._ops
        max_rows = max_output_rows(settings)
        output_states = ops.place(torch.randn(max_rows, decoder.width, generator=torch.Generator()))
        sampled_tokens = output_states.new_zeros(max_rows, dtype=torch.int32)

        def compute_logits(num_rows: int) -> torch.Tensor:
            return decoder.logits(output_states[:num_rows])

        if self._has_lm_head:
            self._sampler = DeviceSampler(
                ops, self._stream, compute_logits, max_rows=max_rows, vocab_size=decoder.vocabulary
            )
            sampled_tokens = self._sampler.tokens
        takes_media = bool(model.info.placeholder_token_ids)
        self._steps = Steps(
            decoder,
            ops,
            self._stream,
            sampled_tokens=sampled_tokens,
            output_states=output_states,
            # A bidirectional image is never cut, so it may take a step over the token budget.
            max_tokens=settings.max_num_batched_tokens + model.family.bidirectional_tokens,
            max_model_len=settings.max_model_len or model.info.max_model_len,
            media_width=model.family.embedding_width if takes_media else 0,
            adapters=model.adapter_store,
            has_graphs=not settings.enforce_eager and ops.device.type == "cuda",
        )
        self._read_queries = partial(read_queries, decoder, ops, self._steps.hidden_states)
        if self._has_lm_head:
            stack.callback(self._free_decoder)  # The other ranks free theirs when they exit.
            self._sampler.warm_up(
                may_resample=settings.num_speculative_tokens > 0, capture=not settings.enforce_eager
            )

    def _free_decoder(self) -> None:
        self._steps.close()
        self._sampler.close()
        del self._steps, self._sampler, self._read_queries

    def close(self) -> None:
        """Free the graphs, the buffers and the KV cache, and leave the runner's stream."""
        self._exit_stack.close()

    def add_adapter(self, number: int, weights: AdapterWeights) -> None:
        """Put a LoRA adapter on the device."""
        self._adapter_updates.add(number, weights)

    def remove_adapter(self, number: int) -> None:
        """Free a LoRA adapter."""
        self._adapter_updates.remove(number)

    def execute(self, step: HostStep) -> None:
        """Launch the step's forward pass, once the step before last has ended."""
        # If that step was sampled, the scheduler has waited for it by reading its samples.
        step_before_last = self._step_events[0]
        if step_before_last is not None:
            step_before_last.synchronize()
        try:
            self._steps.run(step)
        except torch.OutOfMemoryError as error:
            self._stream.record_event().synchronize()
            raise MemoryError(summarise(error)) from None
        self._needs_logits = True
        if len(step.output_rows) and self._has_lm_head:
            self._step_events.append(None)
        else:
            self._step_events.append(self._stream.record_event())

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        """Queue the sampling of the last step. If memory runs out, every row gets that error."""
        needs_logits = self._needs_logits
        self._needs_logits = False
        try:
            return self._sampler.sample(samplers, needs_logits)
        except torch.OutOfMemoryError as error:
            self._stream.record_event().synchronize()
            memory_error = MemoryError(summarise(error))
            return lambda: [memory_error] * len(samplers)

    def query(self, queries: list[HiddenStateQuery]) -> ReadQueries:
        """Queue the queries of the last step. If memory runs out, every query gets that error."""
        try:
            read_results = self._read_queries(queries)
            done = self._stream.record_event()
        except torch.OutOfMemoryError as error:
            memory_error = MemoryError(summarise(error))
            return lambda: [memory_error] * len(queries)

        def wait_and_read() -> list[QueryResult]:
            done.synchronize()
            return read_results()

        return wait_and_read
