"""The hot operations on the C kernels in `native/`: narrow weights, fp32 arithmetic."""

import math
import mmap
from contextlib import suppress

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.nn import functional

from engine._ops.cpu import _kernels
from engine._ops.cpu.tape import Tape
from engine._ops.narrow import USUAL_GROUP, Matrix, Narrow
from engine._ops.operands import (
    Batch,
    Cache,
    DeltaWeights,
    ExpertWeights,
    HeadNorm,
    LayerCache,
    StateCache,
    Weight,
)
from engine._ops.reference import Layers, Ops, quantise

_KINDS = (torch.float32, torch.bfloat16, torch.float16, torch.int8)  # as numbered in calls.h
MAX_TAPED = 32  # tokens; in a larger step, Python's share is small
_MAX_DENSE, _MAX_DIM = 2048, 256  # as in dense.h


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the kernels need a contiguous {dtype} tensor")
    return tensor.data_ptr()


def _indices(*tensors: Tensor | None) -> list[int]:
    return [_address(tensor, torch.int32) for tensor in tensors]


def _kind(weight: Weight) -> int:
    if not weight.bits:
        return _KINDS.index(weight.data.dtype)
    return len(_KINDS) + (weight.bits == 8) | weight.group << 8


def _narrowest(matrix: Tensor) -> Tensor:
    """The matrix in 16 bits if that changes no value, else in fp32."""
    if matrix.dtype in (torch.bfloat16, torch.float16):
        return matrix
    for dtype in (torch.bfloat16, torch.float16):
        narrow = matrix.to(dtype)
        if all(map(torch.equal, narrow.split(1024), matrix.split(1024))):
            return narrow
    return matrix.float()


class CpuOps(Ops):
    """For one thread at a time. `variant` indexes those this processor runs, best first."""

    def __init__(self, threads: int, variant: int = 0) -> None:
        super().__init__()
        self.name, self._lanes = _kernels.variants()[variant]
        self._context, self._threads = _kernels.start(variant, threads), threads
        self._tapes: dict[object, Tape] = {}
        self._recording: Tape | None = None
        self._room = self._empty(0, 0)
        # Where each column of a panel lies. bf16 columns are interleaved, as the kernel widens
        # the two halves of a 32-bit lane with one shift and one mask.
        self._plain = torch.arange(2 * self._lanes)
        self._interleaved = self._plain % self._lanes * 2 + self._plain // self._lanes

    def use_threads(self, count: int | None) -> None:
        _kernels.limit(self._context, self._threads if count is None else count)

    def close(self) -> None:
        self._context = None  # its destructor joins the threads
        self._tapes.clear()
        self._room = self._empty(0, 0)

    def run(
        self, layers: Layers, inputs: list[Tensor], batches: list[Batch], caches: list[Cache]
    ) -> Tensor:
        """Replays the calls in C. From Python they take a fifth of a small model's step, and each
        has to win the GIL back from the event loop. The result is valid until the next call."""
        if (rows := len(inputs[0])) > MAX_TAPED:
            return layers(inputs, batches, caches)
        width = max(512, 1 << max(batch.tables.shape[1] for batch in batches).bit_length())
        key = (layers, id(caches), rows, width)
        if key not in self._tapes:
            context, tape = self._context, Tape(inputs, batches, width)
            self._context, self._recording = tape.calls, tape
            try:
                with tape:
                    tape.output = layers(tape.inputs, tape.batches, caches)
            finally:
                self._context, self._recording = context, None
            self._tapes[key] = tape
        tape = self._tapes[key]
        tape.load(inputs, batches)
        done = 0
        for end, x in tape.sums:
            _kernels.replay(self._context, tape.calls[done:end])
            self.ranks.all_reduce(x)
            done = end
        _kernels.replay(self._context, tape.calls[done:] if done else tape.calls)
        return tape.output

    def _empty(self, rows: int, columns: int) -> Tensor:
        if self._recording is not None:
            return self._recording.empty(rows, columns)
        return torch.empty(rows, columns, dtype=torch.float32, device="cpu")

    def _scratch(self, rows: int, columns: int) -> int:
        """The address of room for one kernel call. It is kept, as new pages are slow to touch."""
        if self._recording is not None:
            return self._recording.empty(rows, columns).data_ptr()  # the tape owns the memory
        if self._room.numel() < rows * columns:
            self._room = self._empty(rows, columns)
        return self._room.data_ptr()

    def pack(self, matrix: Matrix, bias: Tensor | None = None, int8: bool = False) -> Weight:
        """Panels of 2 x lanes outputs, each stored input by input, so that it is read in order."""
        if isinstance(matrix, Narrow):
            return super().pack(matrix, bias)
        outputs, inputs = matrix.shape[-2:]
        if padding := -outputs % (2 * self._lanes):
            matrix = functional.pad(matrix, (0, 0, 0, padding))
        matrix = matrix.flatten(0, -2) if int8 else _narrowest(matrix.flatten(0, -2))
        if int8:
            data = torch.cat([self._int8_panels(rows) for rows in matrix.split(1024)])
        else:
            data = self._panels(matrix)
        return Weight(data, outputs, inputs, None if bias is None else self.place(bias))

    def pack_banded(self, matrix: Tensor) -> Weight:
        bands = []
        for panel in matrix.split(2 * self._lanes):
            used = panel.any(0).nonzero().flatten().tolist() or [0]
            end = used[-1] + 1 + -(used[-1] + 1) % self._lanes
            bands.append((used[0] - used[0] % self._lanes, min(end, matrix.shape[1])))
        return replace(self.pack(matrix), bands=torch.tensor(bands, dtype=torch.int32))

    def _panels(self, matrix: Tensor) -> Tensor:
        halves = matrix.reshape(-1, 2, self._lanes, matrix.shape[1])
        order = (0, 3, 2, 1) if matrix.dtype is torch.bfloat16 else (0, 3, 1, 2)
        return halves.permute(order).clone(memory_format=torch.contiguous_format).flatten(2)

    def _unpacked(self, weight: Weight) -> Tensor:
        """The matrix of one that is not quantised."""
        halves = weight.data.mT
        if halves.dtype is torch.bfloat16:
            halves = halves.unflatten(1, (self._lanes, 2)).transpose(1, 2)
        return halves.contiguous().view(-1, weight.inputs)[: weight.outputs]

    def _int8_panels(self, matrix: Tensor) -> Tensor:
        """Each group of inputs starts with its scales."""
        levels, scales = quantise(matrix)
        scales = self._panels(scales.flatten(1)).view(torch.int8)
        return torch.cat([scales, self._panels(levels.flatten(1)).view(*scales.shape[:2], -1)], 2)

    def _pack_narrow(self, matrix: Narrow, empty: Weight) -> Weight:
        """As `grouped.h` reads them."""
        group, panel = math.gcd(matrix.group, USUAL_GROUP), 2 * self._lanes
        matrix, below = matrix.regrouped(group), (0, -empty.outputs % panel)
        words = matrix.scales.contiguous().view(torch.int32)
        if matrix.zeros is not None:  # a 16-bit scale has these bits to spare
            words = (words + 8) & ~15 | matrix.zeros
        words = functional.pad(words, (0, 0, *below)).reshape(-1, panel, words.shape[-1])
        levels = functional.pad(matrix.levels, (0, -empty.inputs % group, *below))
        levels = levels.reshape(len(words), 2, self._lanes, -1)
        if matrix.zeros is None:
            lanes = levels.unflatten(3, (-1, 2)).permute(0, 3, 2, 4, 1)
        else:
            lanes = (levels[:, 0] | levels[:, 1] << 4).unflatten(2, (-1, 4)).transpose(1, 2)
        heads = words.mT.contiguous().view(torch.uint8)
        data = torch.cat([heads, lanes.reshape(*heads.shape[:2], -1)], dim=2)
        return replace(empty, data=data, group=group)

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._recording is None:
            return super().all_reduce(x)
        self._recording.sums.append((len(self._recording.calls), x.detach()))
        return x

    def _cache_memory(self, size: int) -> Tensor:
        self._tapes.clear()  # they point into the earlier caches, whose id the new ones may get
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        return torch.frombuffer(pages, dtype=torch.uint8)

    def _as_keys(self, memory: Tensor) -> Tensor:
        """Keys are transposed, so that a block's scores are one vector."""
        return memory.view(memory.mT.shape)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        slots = self._interleaved if weight.data.dtype is torch.bfloat16 else self._plain
        return weight.data[ids // len(slots), :, slots[ids % len(slots)]].float().contiguous()

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        rows, inputs = x.shape
        out = self._empty(rows, weight.outputs) if add_to is None else add_to
        assert inputs == weight.inputs and out.shape == (rows, weight.outputs)
        _kernels.linear(
            self._context,
            _address(out),
            _address(x),
            weight.data.data_ptr(),
            _address(weight.bias),
            self._scratch(rows, inputs + -inputs % self._lanes),
            rows,
            weight.outputs,
            inputs,
            _kind(weight),
            add_to is not None,
            gelu,
            *_indices(weight.order, weight.bands),
        )
        return out

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        return self._norm(x, weight, None, eps, add_to, scale)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, bias, eps, None, 1)

    def _norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        add_to: Tensor | None,
        scale: float,
    ) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width) if add_to is None else add_to
        assert weight.numel() == width and out.shape == x.shape
        addresses = map(_address, (out, x, weight, bias))
        _kernels.norm(self._context, *addresses, rows, width, add_to is not None, eps, scale)
        return out

    def dense_attention(self, qkv: Tensor, items: int, heads: int) -> Tensor:
        rows, dim = len(qkv) // items, qkv.shape[1] // 3 // heads
        if rows > _MAX_DENSE or dim > _MAX_DIM:
            return super().dense_attention(qkv, items, heads)
        out, panel = self._empty(len(qkv), heads * dim), 2 * self._lanes
        packed = self._scratch(2 * heads, (rows + -rows % panel) * (dim + -dim % panel))
        for source, target in zip(qkv.split(rows), out.split(rows), strict=True):
            addresses = (_address(target), _address(source), packed)
            _kernels.dense_attention(self._context, *addresses, rows, heads, dim)
        return out

    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width // 2)
        _kernels.swiglu(self._context, out.data_ptr(), _address(x), rows, width // 2, gelu)
        return out

    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        assert by.shape in (x.shape, (len(x), 1))
        _kernels.multiply_by(
            self._context, _address(x), _address(by), *x.shape, by.shape[1], sigmoid
        )
        return x

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        (rows, width), gate_up, down = x.shape, weights.gate_up, weights.down
        out = self._empty(rows, width) if add_to is None else add_to
        assert width == gate_up.inputs and out.shape == x.shape and len(scores) == rows
        _kernels.experts(
            self._context,
            *map(_address, (out, x, scores)),
            *(each.data.data_ptr() for each in (gate_up, down)),
            _address(weights.scales),
            self._scratch(rows, 2 * (width + gate_up.outputs + self._lanes)),
            *(rows, width, down.inputs, scores.shape[1], weights.top),
            *map(_kind, (gate_up, down)),
            *(weights.gelu, weights.weighs_inputs, add_to is not None),
        )
        return out

    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        rows, heads, dim, cells = len(x), len(weights.rates), len(weights.norm), cache.cells
        assert x.shape[1] == weights.taps.shape[1] + heads * dim and gates.shape == (
            rows,
            2 * heads,
        )
        out = self._empty(rows, heads * dim)
        _kernels.delta(
            self._context,
            *map(_address, (out, x, gates)),
            cells.data_ptr(),
            *map(_address, (weights.taps, weights.rates, weights.biases, weights.norm)),
            *_indices(batch.positions, batch.sequences, batch.tables),
            *(rows, heads, dim, weights.key_heads, weights.key_dim, len(weights.taps)),
            *(
                batch.tables.shape[1],
                *cells.stride()[:2],
                cells.shape[1],
                cache.first,
                cache.blocks,
            ),
            weights.eps,
        )
        return out

    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        rows, width = qkv.shape
        _, kv_heads, _, dim = cache.values.shape
        heads = (width // dim - (0 if cache.borrowed else 2 * kv_heads)) // (1 + gated)
        assert len(batch.cos) == rows and batch.cos.shape[1] <= dim // 2
        out = self._empty(rows, heads * dim)
        last = batch.positions if batch.last_visible is None else batch.last_visible
        _kernels.attention(
            self._context,
            *(out.data_ptr(), _address(qkv), cache.keys.data_ptr(), cache.values.data_ptr()),
            *map(_address, (batch.cos, batch.sin)),
            *(map(_address, (norm.query, norm.key)) if norm else (0, 0)),
            _address(batch.query_scale),
            *_indices(batch.first_visible, last, batch.positions, batch.sequences, batch.tables),
            *(rows, width, heads, kv_heads, dim, batch.cos.shape[1], batch.tables.shape[1]),
            *(cache.part, cache.parts, cache.borrowed, gated, bool(norm and norm.values)),
            cache.keys.stride(0),
            norm.eps if norm else 0.0,
            batch.cap,
        )
        return out
