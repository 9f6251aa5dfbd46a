"""Samples a whole batch in one CUDA graph. The scheduler thread runs this, on rank 0 alone.

The kernel reads each row's sampling parameters from a table whose columns are `SamplingColumn`.
The host draws the random numbers, each from its request's own generator, so a seed gives the same
tokens as on the CPU.

A sampler with penalties or biases also has a slot, which is a row of the `LogitAdjustments` on the
device. The host fills the slot once, and the graph then counts each token that it samples.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine._ops.device import DeviceOps
from engine._ops.sampling import LogitAdjustments, SamplingColumn, mask_bytes
from engine._runner.cuda.graphs import Graphs, batch_sizes
from engine._runner.cuda.staging_buffer import StagingBuffer
from engine._runner.cuda.streams import CudaEvent, CudaStream
from engine._runner.protocol import ReadSamples
from engine._sampling.sampler import Sample, Sampler, non_finite_logits_error

_NO_SLOT = -1
_NO_MASK = -1


class _Distribution(NamedTuple):
    """The parameters that shape the distribution, in the order of their columns."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float


class _Penalties(NamedTuple):
    """The penalties on tokens that have occurred, in the order of their columns."""

    repetition: float
    presence: float
    frequency: float


# Only the best token has any weight, and the lowest id wins a tie.
_GREEDY = _Distribution(temperature=1e-6, top_k=1, top_p=1, min_p=0)
_NO_PENALTIES = _Penalties(repetition=1, presence=0, frequency=0)


def _pack_params(distribution: _Distribution, penalties: _Penalties, slot: int) -> bytes:
    """Return a row of the parameter table. Each step fills in its random number and its mask."""
    random_number = 0
    row = [*distribution, *penalties, random_number, slot, _NO_MASK]
    return np.array(row, np.float32).tobytes()


_ARGMAX_PARAMS = _pack_params(_GREEDY, _NO_PENALTIES, _NO_SLOT)


class Draw(NamedTuple):
    """Identifies one graph of sampling."""

    rows: int
    needs_logits: bool  # If it is false, the logits of the last draw are sampled again.


class DeviceSampler:
    """Samples the output rows of a step on the device.

    `compute_logits(n)` returns the logits of the first n output rows. `tokens` keeps the last draw
    for the next step to read, with -1 for a row whose logits were not finite.
    """

    def __init__(
        self,
        ops: DeviceOps,
        stream: CudaStream,
        compute_logits: Callable[[int], Tensor],
        max_rows: int,
        vocab_size: int,
    ) -> None:
        self._ops = ops
        self._stream = stream
        self._compute_logits = compute_logits
        self._vocab_size = vocab_size
        zeros = partial(torch.zeros, device=ops.device)
        self.tokens = zeros(max_rows, dtype=torch.int32)
        self._logits = zeros(max_rows, vocab_size, dtype=ops.dtype)
        # These rings have one entry, as a step's samples are read before the next is sampled.
        self._param_table = StagingBuffer(zeros(max_rows, len(SamplingColumn)))
        self._tables = LogitAdjustments(
            counts=zeros(max_rows + 1, vocab_size, dtype=torch.int32),
            biases=zeros(max_rows + 1, vocab_size),
            masks=~zeros(max_rows + 1, mask_bytes(vocab_size), dtype=torch.uint8),
        )
        self._staged_tokens = StagingBuffer(self.tokens)
        self._staged_masks = StagingBuffer(self._tables.masks)
        self._batch_sizes = batch_sizes(max_rows)
        self._graphs = Graphs[Draw]("sampling", ops, stream)
        self._packed_params = weakref.WeakKeyDictionary[Sampler, bytes]()
        # These are weak references, so a slot becomes free when its sampler is collected.
        self._slot_owners: list[Callable[[], Sampler | None]] = [lambda: None] * max_rows

    def warm_up(self, may_resample: bool, capture: bool) -> None:
        """Check the kernels, and with `capture`, capture their graphs.

        `may_resample` says whether a step may be sampled more than once.
        """
        draws = []
        for num_rows in reversed(self._batch_sizes):
            draws.append(Draw(num_rows, needs_logits=True))
            if may_resample:
                draws.append(Draw(num_rows, needs_logits=False))
        self._graphs.check_kernels(draws, self._draw, self._load_dummy_inputs)
        if capture:
            self._graphs.capture(draws, self._draw, self._load_dummy_inputs)

    def close(self) -> None:
        """Destroy the graphs."""
        self._graphs.clear()

    def _load_dummy_inputs(self, draw: Draw, seed: int) -> None:
        """Load parameters that take every branch of the kernels, with one slot and one mask."""
        random = np.random.default_rng(seed)
        vocab_size = self._vocab_size
        distributions = [
            _Distribution(temperature=0.7, top_k=min(20, vocab_size), top_p=0.8, min_p=0),
            _GREEDY,
            _Distribution(temperature=1, top_k=vocab_size, top_p=0.9, min_p=0),
            _Distribution(temperature=1, top_k=min(99, vocab_size), top_p=1, min_p=0.1),
        ]
        penalties = _Penalties(repetition=1.2, presence=0.5, frequency=0.5)
        packed = bytearray()
        for row in range(draw.rows):
            packed += _pack_params(distributions[row % len(distributions)], penalties, slot=0)
        param_table = np.frombuffer(packed, np.float32).reshape(-1, len(SamplingColumn))
        param_table[:, SamplingColumn.RANDOM] = random.random(draw.rows)
        param_table[::2, SamplingColumn.MASK] = 0
        counts = random.integers(4, size=vocab_size, dtype=np.int32)
        biases = random.standard_normal(vocab_size, np.float32)
        mask = random.integers(1, 256, mask_bytes(vocab_size), np.uint8)
        self._ops.send(param_table, self._param_table.buffer[: draw.rows])
        self._ops.send(counts, self._tables.counts[0])
        self._ops.send(biases, self._tables.biases[0])
        self._ops.send(mask, self._tables.masks[0])

    def _draw(self, draw: Draw) -> Tensor:
        """Sample from the static buffers. This is the work that a graph captures."""
        param_table = self._param_table.buffer[: draw.rows]
        logits = self._logits[: draw.rows]
        if draw.needs_logits:
            logits.copy_(self._compute_logits(draw.rows))
        tokens = self._ops.kernels.sample(logits, param_table, self._tables)
        valid_tokens = self.tokens[: draw.rows].copy_(tokens).clamp(min=0)

        # A generated token counts 2 in its row's slot. A row without a slot adds 0 to slot 0.
        slots = param_table[:, SamplingColumn.ADJUSTMENT_ROW].long()
        flat_counts = self._tables.counts.view(-1)
        count_indices = slots.clamp(min=0) * self._vocab_size + valid_tokens
        increments = (slots >= 0).int() * 2
        flat_counts.index_add_(0, count_indices, increments)
        return tokens

    def sample(self, samplers: Sequence[Sampler | None], needs_logits: bool = True) -> ReadSamples:
        """Queue the sampling without waiting. Reading the samples is the step's one wait."""
        num_rows = next(size for size in self._batch_sizes if size >= len(samplers))
        param_table = self._stage_params(samplers, num_rows)
        constrained_samplers: dict[int, Sampler] = {}
        num_top_logprobs: dict[int, int] = {}  # It has the rows that want log-probabilities.
        for row, sampler in enumerate(samplers):
            if sampler is None or sampler.is_argmax:
                continue
            if not sampler.greedy:
                param_table[row, SamplingColumn.RANDOM] = sampler.random()
            if sampler.params.logprobs is not None:
                num_top_logprobs[row] = sampler.params.logprobs
            if sampler.constrained:
                param_table[row, SamplingColumn.MASK] = len(constrained_samplers)
                constrained_samplers[row] = sampler
        mask_errors: dict[int, Exception] = {}
        if constrained_samplers:
            mask_errors = self._send_masks(constrained_samplers)
        self._param_table.send()

        self._graphs.run(Draw(num_rows, needs_logits), self._draw)

        host_tokens = self._staged_tokens.next_slot(num_rows)[: len(samplers)]
        self._staged_tokens.fetch()
        host_logprobs = None
        if num_top_logprobs:
            host_logprobs = self._fetch_logprobs(num_top_logprobs)
        done = self._stream.record_event()
        return partial(
            _read_samples, done, host_tokens, host_logprobs, num_top_logprobs, mask_errors
        )

    def _stage_params(
        self, samplers: Sequence[Sampler | None], num_rows: int
    ) -> NDArray[np.float32]:
        """Return the host's parameter table, with a row for each sampler and then padding."""
        packed_params = self._packed_params
        packed_rows = [_ARGMAX_PARAMS] * num_rows
        for row, sampler in enumerate(samplers):
            if sampler is not None and not sampler.is_argmax:
                packed_rows[row] = packed_params.get(sampler) or self._register(sampler, samplers)
        param_table = self._param_table.next_slot(num_rows, len(SamplingColumn))
        param_table.data.cast("B")[:] = b"".join(packed_rows)
        return param_table

    def _send_masks(self, samplers_by_row: dict[int, Sampler]) -> dict[int, Exception]:
        """Send each sampler's mask of allowed tokens, and return the errors of rows that fail."""
        masks = self._staged_masks.next_slot(len(samplers_by_row), mask_bytes(self._vocab_size))
        errors = {}
        for mask_index, (row, sampler) in enumerate(samplers_by_row.items()):
            try:
                mask = sampler.allowed(self._vocab_size)
                masks[mask_index, : len(mask)] = mask
            except Exception as error:  # For example, its grammar ran past a limit.
                errors[row] = error
        self._staged_masks.send()
        return errors

    def _register(self, sampler: Sampler, batch: Sequence[Sampler | None]) -> bytes:
        """Pack and remember a new sampler's parameters, and give it a slot if it needs one."""
        slot = _NO_SLOT
        if sampler.penalised or sampler.biased:
            slot = self._take_slot(batch)
            self._slot_owners[slot] = weakref.ref(sampler)
            self._send_adjustments(sampler, slot)

        params = sampler.params
        distribution = _GREEDY
        if not sampler.greedy:
            top_k = self._vocab_size
            if params.top_k and 0 < params.top_k < top_k:
                top_k = params.top_k
            distribution = _Distribution(
                temperature=params.temperature or 1,
                top_k=top_k,
                top_p=1 if params.top_p is None else params.top_p,
                min_p=params.min_p or 0,
            )
        penalties = _Penalties(
            repetition=params.repetition_penalty or 1,
            presence=params.presence_penalty,
            frequency=params.frequency_penalty,
        )
        packed = _pack_params(distribution, penalties, slot)
        self._packed_params[sampler] = packed
        return packed

    def _send_adjustments(self, sampler: Sampler, slot: int) -> None:
        """Fill a slot with the sampler's token counts and biases, as `LogitAdjustments` says."""
        counts = np.zeros(self._vocab_size, np.int32)
        counts[list(sampler.generated)] = [2 * count for count in sampler.generated.values()]
        counts[sampler.prompt] += 1
        biased_token_ids, bias_values = sampler.bias
        biases = np.zeros(self._vocab_size, np.float32)
        biases[biased_token_ids] = bias_values
        self._ops.send(counts, self._tables.counts[slot])
        self._ops.send(biases, self._tables.biases[slot])

    def _take_slot(self, batch: Sequence[Sampler | None]) -> int:
        """Return a free slot, or else evict a sampler that is not in this batch from its slot.

        An evicted sampler is registered again when it returns.
        """
        owners = [reference() for reference in self._slot_owners]
        if None in owners:
            return owners.index(None)
        evicted = next(owner for owner in owners if owner and owner not in batch)
        del self._packed_params[evicted]
        return owners.index(evicted)

    def _fetch_logprobs(self, num_top_logprobs: dict[int, int]) -> tuple[Tensor, Tensor]:
        """Start to copy token ids and their log-probabilities to the host, for each of these rows.

        A row has its sampled token first, and then the likeliest tokens.
        """
        rows = self._ops.send(np.array(list(num_top_logprobs)))
        all_logprobs = self._logits[rows].log_softmax(-1, dtype=torch.float32)
        num_top = min(max(num_top_logprobs.values()), self._vocab_size)
        top_token_ids = all_logprobs.topk(num_top).indices
        token_ids = torch.cat([self.tokens[rows, None].clamp(min=0), top_token_ids], 1)
        logprobs = all_logprobs.gather(1, token_ids)
        return token_ids.to("cpu", non_blocking=True), logprobs.to("cpu", non_blocking=True)


def _read_samples(
    done: CudaEvent,
    host_tokens: NDArray[np.int32],
    host_logprobs: tuple[Tensor, Tensor] | None,
    num_top_logprobs: dict[int, int],
    mask_errors: dict[int, Exception],
) -> list[Sample | Exception]:
    """Wait for the copies to the host, and return each row's sample or error."""
    done.synchronize()
    tokens = host_tokens.tolist()
    samples: list[Sample | Exception] = list(map(Sample, tokens))
    if host_logprobs is not None:
        token_ids, logprobs = host_logprobs
        for (row, num_top), row_token_ids, row_logprobs in zip(
            num_top_logprobs.items(), token_ids.tolist(), logprobs.tolist(), strict=True
        ):
            pairs = list(zip(row_token_ids, row_logprobs, strict=True))
            samples[row] = Sample(tokens[row], pairs[: num_top + 1])
    if min(tokens) < 0:
        for row, token in enumerate(tokens):
            if token < 0:
                samples[row] = non_finite_logits_error()
    for row, error in mask_errors.items():
        samples[row] = error
    return samples
