"""Samples a whole batch in one graph. The host draws the random numbers, one from each request's
own generator, so a seed gives what it gives on the CPU."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary, ref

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

# Only the best token has any weight, and the lowest id wins a tie.
_GREEDY = (1e-6, 1, 1, 0)


def _param_row(*first: float, penalties: Sequence[float] = (1, 0, 0), slot: int = -1) -> bytes:
    return np.array([*first, *penalties, 0, slot, -1], np.float32).tobytes()


_PLAIN = _param_row(*_GREEDY)


class Draw(NamedTuple):
    rows: int
    new: bool  # or the logits are those of the last draw


class DeviceSampler:
    """`logits` gives those of the first so many rows. `tokens` keeps the last draw, or -1."""

    def __init__(
        self,
        ops: DeviceOps,
        stream: CudaStream,
        logits: Callable[[int], Tensor],
        rows: int,
        vocabulary: int,
    ) -> None:
        zeros = partial(torch.zeros, device=ops.device)
        self._ops, self._stream, self._make_logits, self._size = ops, stream, logits, vocabulary
        self.tokens = zeros(rows, dtype=torch.int32)
        self._logits = zeros(rows, vocabulary, dtype=ops.dtype)
        self._param_table = StagingBuffer(zeros(rows, len(SamplingColumn)))
        self._tables = LogitAdjustments(
            zeros(rows + 1, vocabulary, dtype=torch.int32),
            zeros(rows + 1, vocabulary),
            ~zeros(rows + 1, mask_bytes(vocabulary), dtype=torch.uint8),
        )
        # One slot each, as the samples of a step are read before the next is sampled.
        self._drawn, self._masks = StagingBuffer(self.tokens), StagingBuffer(self._tables.masks)
        self._sizes, self._graphs = batch_sizes(rows), Graphs[Draw]("sampling", ops, stream)
        self._known = WeakKeyDictionary[Sampler, bytes]()  # each one's row of parameters
        self._owners: list[Callable[[], Sampler | None]] = [lambda: None] * rows  # of each slot

    def warm_up(self, again: bool, capture: bool) -> None:
        """Check the kernels, and with `capture`, record their graphs.

        `again` says whether a step may be sampled more than once.
        """
        draws = [
            Draw(rows, new) for rows in self._sizes[::-1] for new in (True, False)[: 1 + again]
        ]
        self._graphs.check_kernels(draws, self._draw, self._load_dummy_inputs)
        if capture:
            self._graphs.capture(draws, self._draw, self._load_dummy_inputs)

    def close(self) -> None:
        self._graphs.clear()

    def _load_dummy_inputs(self, draw: Draw, seed: int) -> None:
        """Every branch of the kernels, on one slot and one mask."""
        rows = draw.rows
        random, size = np.random.default_rng(seed), self._size
        kinds = [
            (0.7, min(20, size), 0.8, 0),
            _GREEDY,
            (1, size, 0.9, 0),
            (1, min(99, size), 1, 0.1),
        ]
        each = (
            _param_row(*kinds[row % 4], penalties=(1.2, 0.5, 0.5), slot=0) for row in range(rows)
        )
        param_table = _table(b"".join(each))
        param_table[:, SamplingColumn.RANDOM], param_table[::2, SamplingColumn.MASK] = (
            random.random(rows),
            0,
        )
        self._ops.send(param_table, self._param_table.buffer[:rows])
        self._ops.send(random.integers(4, size=size, dtype=np.int32), self._tables.counts[0])
        self._ops.send(random.standard_normal(size, np.float32), self._tables.biases[0])
        self._ops.send(random.integers(1, 256, mask_bytes(size), np.uint8), self._tables.masks[0])

    def _draw(self, draw: Draw) -> Tensor:
        rows, counts = draw.rows, self._tables.counts
        param_table, logits = self._param_table.buffer[:rows], self._logits[:rows]
        if draw.new:
            logits.copy_(self._make_logits(rows))
        tokens = self._ops.kernels.sample(logits, param_table, self._tables)
        valid, slots = (
            self.tokens[:rows].copy_(tokens).clamp(min=0),
            param_table[:, SamplingColumn.SLOT].long(),
        )
        counts.view(-1).index_add_(
            0, slots.clamp(min=0) * self._size + valid, (slots >= 0).int() * 2
        )
        return tokens

    def sample(self, samplers: Sequence[Sampler | None], new: bool = True) -> ReadSamples:
        """Queues its work without waiting. Reading the samples is the step's one wait."""
        rows, known = next(size for size in self._sizes if size >= len(samplers)), self._known
        lines = [
            _PLAIN if not each or each.is_argmax else known.get(each) or self._meet(each, samplers)
            for each in samplers
        ]
        param_table = self._param_table.array(rows, len(SamplingColumn))
        param_table.data.cast("B")[:] = b"".join(lines) + _PLAIN * (rows - len(samplers))
        constrained: dict[int, Sampler] = {}
        wanted: dict[int, int] = {}  # for a row with log-probabilities, how many others'
        for row, sampler in enumerate(samplers):
            if sampler is None or sampler.is_argmax:
                continue
            if not sampler.greedy:
                param_table[row, SamplingColumn.RANDOM] = sampler.random()
            if sampler.params.logprobs is not None:
                wanted[row] = sampler.params.logprobs
            if sampler.constrained:
                param_table[row, SamplingColumn.MASK], constrained[row] = len(constrained), sampler
        errors = self._send_masks(constrained) if constrained else {}
        self._param_table.send()
        self._graphs.run(Draw(rows, new), self._draw)
        drawn = self._drawn.array(rows)[: len(samplers)]
        self._drawn.fetch()
        logprobs = [
            t.to("cpu", non_blocking=True) for t in (self._logprobs(wanted) if wanted else ())
        ]
        return partial(_read, self._stream.record_event(), drawn, logprobs, wanted, errors)

    def _send_masks(self, samplers: dict[int, Sampler]) -> dict[int, Exception]:
        masks, errors = self._masks.array(len(samplers), mask_bytes(self._size)), {}
        for index, (row, sampler) in enumerate(samplers.items()):
            try:
                bits = sampler.allowed(self._size)
                masks[index, : len(bits)] = bits
            except Exception as error:  # For example, its grammar ran past a limit.
                errors[row] = error
        self._masks.send()
        return errors

    def _meet(self, sampler: Sampler, present: Sequence[Sampler | None]) -> bytes:
        params, size, slot = sampler.params, self._size, -1
        if sampler.penalised or sampler.biased:
            slot = self._free_slot(present)
            self._owners[slot] = ref(sampler)
            counts, biases = np.zeros(size, np.int32), np.zeros(size, np.float32)
            counts[list(sampler.generated)] = [2 * n for n in sampler.generated.values()]
            counts[sampler.prompt] += 1
            biases[sampler.bias[0]] = sampler.bias[1]
            self._ops.send(counts, self._tables.counts[slot])
            self._ops.send(biases, self._tables.biases[slot])
        top_k = params.top_k if params.top_k and 0 < params.top_k < size else size
        top_p = 1 if params.top_p is None else params.top_p
        first = (params.temperature or 1, top_k, top_p, params.min_p or 0)
        penalties = (
            params.repetition_penalty or 1,
            params.presence_penalty,
            params.frequency_penalty,
        )
        row = _param_row(*(_GREEDY if sampler.greedy else first), penalties=penalties, slot=slot)
        self._known[sampler] = row
        return row

    def _free_slot(self, present: Sequence[Sampler | None]) -> int:
        """Or that of a sampler which is not in this step, and is then met anew if it returns."""
        owners = [owner() for owner in self._owners]
        if None in owners:
            return owners.index(None)
        absent = next(owner for owner in owners if owner and owner not in present)
        del self._known[absent]
        return owners.index(absent)

    def _logprobs(self, wanted: dict[int, int]) -> tuple[Tensor, Tensor]:
        """For each of these rows, its token and then the likeliest; and their values."""
        rows = self._ops.send(np.array(list(wanted)))
        values = self._logits[rows].log_softmax(-1, dtype=torch.float32)
        likeliest = values.topk(min(max(wanted.values()), self._size)).indices
        tokens = torch.cat([self.tokens[rows, None].clamp(min=0), likeliest], 1)
        return tokens, values.gather(1, tokens)


def _table(rows: bytes) -> NDArray[np.float32]:
    return np.frombuffer(bytearray(rows), np.float32).reshape(-1, len(SamplingColumn))


def _read(
    done: CudaEvent,
    drawn: NDArray[np.int32],
    fetched: list[Tensor],
    wanted: dict[int, int],
    errors: dict[int, Exception],
) -> list[Sample | Exception]:
    done.synchronize()
    tokens, logprobs = drawn.tolist(), [each.tolist() for each in fetched]
    samples: list[Sample | Exception] = list(map(Sample, tokens))
    for (row, count), ids, values in zip(wanted.items(), *logprobs, strict=True):
        samples[row] = Sample(tokens[row], list(zip(ids, values, strict=True))[: count + 1])
    if min(tokens) < 0:
        errors = {
            row: non_finite_logits_error() for row, token in enumerate(tokens) if token < 0
        } | errors
    for row, error in errors.items():
        samples[row] = error
    return samples
