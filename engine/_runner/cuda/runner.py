"""Launches a step without waiting for it, so that the host prepares the next meanwhile.

A step is two graphs: the decoder, and then sampling. While the first runs, the host reads the
tokens of the step before and makes the grammars' masks, so no request stops it working ahead.
"""

from collections import deque
from contextlib import ExitStack
from functools import partial

import torch
from PIL import Image

from engine._api.errors import StartupError, summarise
from engine._api.settings import Settings
from engine._models.decoder import Decoder
from engine._models.loader import Model
from engine._models.step import HostStep, Tile
from engine._ops.reference import Ops
from engine._runner.capacity import encoder_cache_bytes, kv_capacity, largest_picture, too_large
from engine._runner.cuda.encoder import StreamEncoder
from engine._runner.cuda.memory import peak_bytes, spare_bytes
from engine._runner.cuda.sampling import DeviceSampler
from engine._runner.cuda.steps import Steps
from engine._runner.cuda.streams import Mark, Stream
from engine._runner.probes import read_probes
from engine._runner.protocol import ReadProbes, ReadSamples, most_outputs
from engine._sampling.readout import Probe, Reading
from engine._sampling.sampler import Sampler

_UNMEASURED = 512 << 20  # the graphs themselves, log-probabilities, and gaps between blocks
# An H100 reads a 16-bit weight in the time of 260 products with it. Attention takes its share too.
_FIXED_ROWS, _FIXED_ROWS_WITH_EXPERTS = 128, 16


class CudaRunner:
    """A `Runner`. It sizes the KV cache by what is left after its largest picture and step."""

    asynchronous = True

    def __init__(self, model: Model, ops: Ops, settings: Settings) -> None:
        self._ops, self._stream = ops, Stream(ops.device, urgent=True)
        ops.graphs = not settings.enforce_eager
        ops.use_threads(1)  # on CPU tensors: C kernels work in the cells that padding shares
        self.layout, self.least_prompt, decoder = model.layout, ops.least_prompt, model.decoder
        self.has_draft_head = bool(decoder and decoder.draft_head)
        self.fixed_rows: float = (
            _FIXED_ROWS_WITH_EXPERTS if decoder and decoder.routed else _FIXED_ROWS
        )
        self._launched: deque[Mark | None] = deque([None, None], maxlen=2)
        try:
            with ExitStack() as stack:
                stack.enter_context(self._stream.current())
                self._start(model, settings, stack)
                self._stack = stack.pop_all()
        except torch.OutOfMemoryError as error:
            raise StartupError(
                "model: the GPU has too little memory beside its weights; lower max_num_seqs, "
                f"max_num_batched_tokens or gpu_memory_utilization ({summarise(error)})"
            ) from None

    def _start(self, model: Model, settings: Settings, stack: ExitStack) -> None:
        ops, family, share = self._ops, model.family, settings.gpu_memory_utilization
        torch.cuda.empty_cache()  # of what loading left
        largest = _largest_tiles(model, settings)
        item_bytes = (
            sum(tile.tokens for tile in largest) * family.embedding_width * ops.dtype.itemsize
        )
        spare = spare_bytes(ops.device, share)
        cache_bytes = encoder_cache_bytes(model, settings, ops.dtype.itemsize, spare)
        self.encoder = StreamEncoder(model, ops, cache_bytes, item_bytes)
        stack.callback(self.encoder.close)
        self.encoder.capture()
        if (decoder := model.decoder) is None:
            self.blocks, self.context = kv_capacity(model, settings, 0)
            return
        self._start_decoder(model, decoder, settings, stack)
        # Checks against torch's ops take more than a step, but are over before graphs are recorded.
        checked = peak_bytes(ops.device, self._steps.try_largest)
        torch.cuda.empty_cache()
        # These two come after the captures above, each of which frees what torch has reserved.
        if largest:
            self.encoder.try_tiles(largest)
        step = peak_bytes(ops.device, self._steps.try_largest)
        kept = max(step, checked - step)  # one step's is reserved; the graphs' pool takes another
        kept += _UNMEASURED + (self.encoder.device_bytes if family.placeholders else 0)
        kept -= self._steps.cache_bytes  # the trial's, which makes way
        size = settings.kv_cache_memory_bytes or max(0, spare_bytes(ops.device, share) - kept)
        self.blocks, self.context = kv_capacity(model, settings, ops.ranks.least(size))
        try:
            self._steps.allocate(self.blocks)
        except torch.OutOfMemoryError:
            raise too_large(size, spare) from None
        self._steps.capture()

    def _start_decoder(
        self, model: Model, decoder: Decoder, settings: Settings, stack: ExitStack
    ) -> None:
        ops, stream, tokens = self._ops, self._stream, settings.max_num_batched_tokens
        rows = most_outputs(settings)
        hidden = ops.place(torch.randn(rows, decoder.width, generator=torch.Generator()))
        sampled = hidden.new_zeros(rows, dtype=torch.int32)
        if not ops.ranks.rank:  # which alone has the head
            self._sampler = DeviceSampler(
                ops, stream, lambda count: decoder.logits(hidden[:count]), rows, decoder.vocabulary
            )
            sampled = self._sampler.tokens
        context = settings.max_model_len or model.info.max_model_len
        width = model.family.embedding_width if model.family.placeholders else 0
        tokens += model.family.two_way_tokens  # a picture that attends both ways is never cut
        self._steps = Steps(decoder, ops, stream, sampled, hidden, tokens, context, width)
        self._read_probes = partial(read_probes, decoder, ops, self._steps.states)
        if not ops.ranks.rank:  # the others end with their processes
            stack.callback(self._unload)
            self._sampler.capture(again=settings.num_speculative_tokens > 0)

    def _unload(self) -> None:
        self._steps.close()
        self._sampler.close()
        del self._steps, self._sampler, self._read_probes

    def close(self) -> None:
        self._stack.close()

    def execute(self, step: HostStep) -> None:
        # The step before last has ended: its samples were read, or it had none and left a mark.
        if mark := self._launched[0]:
            mark.synchronize()
        try:
            self._steps.run(step)
        except torch.OutOfMemoryError as error:
            self._stream.mark().synchronize()
            raise MemoryError(summarise(error)) from None
        self._new_logits = True
        sampled = len(step.output_rows) and not self._ops.ranks.rank
        self._launched.append(None if sampled else self._stream.mark())

    def sample(self, samplers: list[Sampler | None]) -> ReadSamples:
        new, self._new_logits = self._new_logits, False
        try:
            return self._sampler.sample(samplers, new)
        except torch.OutOfMemoryError as error:
            self._stream.mark().synchronize()
            cause = MemoryError(summarise(error))
            return lambda: [cause] * len(samplers)

    def probe(self, probes: list[Probe]) -> ReadProbes:
        try:
            fetched, done = self._read_probes(probes), self._stream.mark()
        except torch.OutOfMemoryError as error:
            cause = MemoryError(summarise(error))
            return lambda: [cause] * len(probes)

        def read() -> list[Reading]:
            done.synchronize()
            return fetched()

        return read


def _largest_tiles(model: Model, settings: Settings) -> list[Tile]:
    if (picture := largest_picture(model, settings)) is None:
        return []
    processed = model.family.process_image(Image.new("RGB", picture[0].size), picture[1])
    return model.family.split("image", processed.tensors)
