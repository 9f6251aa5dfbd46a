"""The hot operations on the C kernels in `native/`: narrow weights, fp32 arithmetic."""

import mmap
from collections.abc import Sequence
from contextlib import suppress

import torch
from torch import Tensor
from torch.nn import functional

from engine._ops.cpu import _kernels
from engine._ops.cpu.tape import Tape
from engine._ops.paging import BLOCK, KVSpec
from engine._ops.reference import Batch, HeadNorm, LayerCache, Layers, Ops, Weight, quantise

_KINDS = (torch.float32, torch.bfloat16, torch.float16, torch.int8)  # as numbered in calls.h
_MAX_TAPED = 32  # tokens; in a larger step, Python's share is small
_MAX_DENSE, _MAX_DIM = 2048, 256  # as in dense.h


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the kernels need a contiguous {dtype} tensor")
    return tensor.data_ptr()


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
        self, layers: Layers, x: Tensor, batches: list[Batch], caches: list[LayerCache]
    ) -> Tensor:
        """Replays the calls in C. From Python they take a fifth of a small model's step, and each
        has to win the GIL back from the event loop. The result is valid until the next call."""
        if len(x) > _MAX_TAPED:
            return layers(x, batches, caches)
        width = max(512, 1 << max(batch.tables.shape[1] for batch in batches).bit_length())
        key = (layers, id(caches), len(x), width)
        if key not in self._tapes:
            context, tape = self._context, Tape(x, batches, width)
            self._context, self._recording = tape.calls, tape
            try:
                with tape:
                    tape.output = layers(tape.x, tape.batches, caches)
            finally:
                self._context, self._recording = context, None
            self._tapes[key] = tape
        tape = self._tapes[key]
        tape.load(x, batches)
        _kernels.replay(self._context, tape.calls)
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

    def pack(self, matrix: Tensor, bias: Tensor | None = None, int8: bool = False) -> Weight:
        """Panels of 2 x lanes outputs, each stored input by input, so that it is read in order."""
        outputs, inputs = matrix.shape
        matrix = matrix if int8 else _narrowest(matrix)
        if padding := -outputs % (2 * self._lanes):
            matrix = functional.pad(matrix, (0, 0, 0, padding))
        if int8:
            data = torch.cat([self._int8_panels(rows) for rows in matrix.split(1024)])
        else:
            data = self._panels(matrix)
        return Weight(data, outputs, inputs, None if bias is None else self.place(bias))

    def _panels(self, matrix: Tensor) -> Tensor:
        halves = matrix.reshape(-1, 2, self._lanes, matrix.shape[1])
        order = (0, 3, 2, 1) if matrix.dtype is torch.bfloat16 else (0, 3, 1, 2)
        return halves.permute(order).clone(memory_format=torch.contiguous_format).flatten(2)

    def _int8_panels(self, matrix: Tensor) -> Tensor:
        """Each group of inputs starts with its scales."""
        levels, scales = quantise(matrix)
        scales = self._panels(scales.flatten(1)).view(torch.int8)
        return torch.cat([scales, self._panels(levels.flatten(1)).view(*scales.shape[:2], -1)], 2)

    def allocate_cache(self, specs: Sequence[KVSpec], blocks: int) -> list[LayerCache]:
        """All layers of a block lie together, so that huge pages hold few blocks that are unused.

        Keys are transposed, so that a block's scores are one vector.
        """
        sizes = [spec.block_values for spec in specs]
        pages = mmap.mmap(-1, 4 * blocks * sum(sizes), mmap.MAP_PRIVATE)
        with suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)
        memory = torch.frombuffer(pages, dtype=torch.float32).view(blocks, -1).split(sizes, dim=1)
        caches = []
        for (heads, dim), layer in zip(specs, memory, strict=True):
            keys, values = layer.view(blocks, 2, heads, BLOCK, dim).unbind(1)
            caches.append(LayerCache(keys.view(blocks, heads, dim, BLOCK), values))
        return caches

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
            _KINDS.index(weight.data.dtype),
            add_to is not None,
            gelu,
        )
        return out

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return self.layer_norm(x, weight, None, eps)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float) -> Tensor:
        rows, width = x.shape
        assert weight.numel() == width
        out = self._empty(rows, width)
        addresses = (out.data_ptr(), _address(x), _address(weight), _address(bias))
        _kernels.norm(self._context, *addresses, rows, width, eps)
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

    def swiglu(self, x: Tensor) -> Tensor:
        rows, width = x.shape
        out = self._empty(rows, width // 2)
        _kernels.swiglu(self._context, out.data_ptr(), _address(x), rows, width // 2)
        return out

    def attention(
        self, qkv: Tensor, cache: LayerCache, batch: Batch, norm: HeadNorm | None = None
    ) -> Tensor:
        rows, width = qkv.shape
        _, kv_heads, _, dim = cache.values.shape
        heads = width // dim - 2 * kv_heads
        assert batch.cos.shape == (rows, dim // 2)
        out = self._empty(rows, heads * dim)
        _kernels.attention(
            self._context,
            out.data_ptr(),
            _address(qkv),
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            _address(batch.cos),
            _address(batch.sin),
            _address(norm.query) if norm else 0,
            _address(norm.key) if norm else 0,
            _address(batch.positions, torch.int32),
            _address(batch.sequences, torch.int32),
            _address(batch.tables, torch.int32),
            rows,
            heads,
            kv_heads,
            dim,
            batch.tables.shape[1],
            cache.keys.stride(0),
            norm.eps if norm else 0.0,
        )
        return out
