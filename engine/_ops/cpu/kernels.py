"""Calls the C kernels in `native/`. Their inputs, outputs and sums are fp32.

The arguments of each call are the fields of its struct in `native/calls.h`, in order.
"""

from collections.abc import Iterator

import numpy as np
import torch
from cachetools import LRUCache
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor

from engine._ops.cpu import _kernels
from engine._ops.cpu.amx import onednn_linear
from engine._ops.cpu.packing import panel_rows
from engine._ops.cpu.tape import Tape
from engine._ops.cpu.variants import Variant
from engine._ops.kernels import Layers
from engine._ops.operands import (
    Batch,
    Cache,
    DeltaWeights,
    ExpertWeights,
    HeadNorm,
    LayerCache,
    LoraRows,
    LoraTable,
    SigmoidRouter,
    StateCache,
    Weight,
)
from engine._ops.paging import BLOCK_SIZE, blocks_for
from engine._ops.ranks import Ranks
from engine._ops.reference.kernels import TorchKernels

_MAX_TAPED_ROWS = 32  # In a larger step, Python's share of the time is small.
_MIN_TAPED_TABLE_WIDTH = 512
_MAX_TAPES = 256  # Loading or freeing a LoRA adapter leaves tapes that are never used again.

# `calls.h` numbers the kinds of weights in this way.
_KIND_OF_DTYPE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int8: 3}
_KIND_OF_CODES = {"int4": 4, "fp8": 5, "int8": 6, "fp4": 7}


def _address(tensor: Tensor | None, dtype: torch.dtype = torch.float32) -> int:
    """Return the address of a tensor whose layout C can rely on, or NULL for None."""
    if tensor is None:
        return 0
    if tensor.dtype is not dtype or not tensor.is_contiguous():
        raise TypeError(f"the kernels need a contiguous {dtype} tensor")
    return tensor.data_ptr()


def _kind(weight: Weight) -> int:
    """Return C's number for a weight's format. A group size goes above the lowest byte."""
    if weight.code_type is None:
        return _KIND_OF_DTYPE[weight.data.dtype]
    return _KIND_OF_CODES[weight.code_type] | (weight.group << 8)


def _lora_entries(table: LoraTable) -> NDArray[np.int64]:
    """Return the table as the array of `lora_weights` that C reads."""
    entries = []
    for number, weights in table.weights.items():
        down = weights.down
        up = weights.up
        addresses = (down.data.data_ptr(), up.data.data_ptr(), _address(up.bands, torch.int32))
        entries.append((number, down.outputs, _kind(down), _kind(up), *addresses))
    return np.array(entries, np.int64)


class CKernels(TorchKernels):
    """The `Kernels` in C, with a team of threads of their own. They read `PanelPacker`'s layout."""

    def __init__(self, threads: int, variant: Variant, ranks: Ranks) -> None:
        super().__init__(ranks=ranks)
        self.name = variant.name
        self.matmul_dtype = variant.dtype
        self._variant = variant
        self._num_threads = threads
        # Every call goes to this. While a tape is recorded, it is the tape's list of calls.
        self._context = _kernels.start(variant.number, threads)
        self._tapes = LRUCache[object, Tape](_MAX_TAPES)
        self._recording: Tape | None = None
        self._scratch_memory = self._empty(0, 0)

    def use_threads(self, count: int | None) -> None:
        """Work on at most this many threads from now on, or with None, on all."""
        _kernels.limit(self._context, self._num_threads if count is None else count)

    def drop_tapes(self) -> None:
        """Forget every recorded step."""
        self._tapes.clear()

    def close(self) -> None:
        """Stop the threads, and free the tapes and the scratch memory."""
        self._context = None  # Its destructor joins the threads.
        self.drop_tapes()
        self._scratch_memory = self._empty(0, 0)

    def run(
        self, layers: Layers, inputs: list[Tensor], batches: list[Batch], caches: list[Cache]
    ) -> Tensor:
        """Run a small step by replaying its recorded calls in C, and a larger one from Python.

        Made from Python, the calls take a fifth of a small model's step, and each has to win the
        GIL back from the event loop.
        """
        num_rows = len(inputs[0])
        if num_rows > _MAX_TAPED_ROWS:
            return layers(inputs, batches, caches)
        widest_table = max(batch.tables.shape[1] for batch in batches)
        table_width = max(_MIN_TAPED_TABLE_WIDTH, 1 << widest_table.bit_length())
        key = (layers, id(caches), num_rows, table_width)
        if key not in self._tapes:
            self._tapes[key] = self._record(layers, Tape(inputs, batches, table_width), caches)
        tape = self._tapes[key]
        tape.load(inputs, batches)

        # C cannot sum over the ranks, so the replay pauses for each all-reduce.
        start = 0
        for end, x in tape.all_reduces:
            _kernels.replay(self._context, tape.calls[start:end])
            self._ranks.all_reduce(x)
            start = end
        _kernels.replay(self._context, tape.calls[start:] if start else tape.calls)
        return tape.output

    def _record(self, layers: Layers, tape: Tape, caches: list[Cache]) -> Tape:
        """Call the layers so that their kernel calls are written to the tape, and not run."""
        context = self._context
        self._context = tape.calls
        self._recording = tape
        try:
            with tape:
                tape.output = layers(tape.inputs, tape.batches, caches)
        finally:
            self._context = context
            self._recording = None
        return tape

    def _empty(self, rows: int, columns: int) -> Tensor:
        if self._recording is not None:
            return self._recording.empty(rows, columns)
        return torch.empty(rows, columns, dtype=torch.float32, device="cpu")

    def _scratch(self, rows: int, columns: int) -> int:
        """Return the address of scratch memory for one kernel call.

        The memory is kept between calls, because new pages are slow to touch.
        """
        if self._recording is not None:
            return self._recording.empty(rows, columns).data_ptr()  # The tape owns the memory.
        if self._scratch_memory.numel() < rows * columns:
            self._scratch_memory = self._empty(rows, columns)
        return self._scratch_memory.data_ptr()

    def all_reduce(self, x: Tensor) -> Tensor:
        if self._recording is None:
            return super().all_reduce(x)
        self._recording.all_reduces.append((len(self._recording.calls), x.detach()))
        return x

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        return panel_rows(weight, ids, self._variant).float().contiguous()

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        if weight.data.is_mkldnn:
            return onednn_linear(x, weight, add_to, gelu)
        num_rows, num_inputs = x.shape
        out = self._empty(num_rows, weight.outputs) if add_to is None else add_to
        assert num_inputs == weight.inputs
        assert out.shape == (num_rows, weight.outputs)
        _kernels.linear(
            self._context,
            _address(out),
            _address(x),
            weight.data.data_ptr(),
            _address(weight.bias),
            self._scratch(num_rows, num_inputs + -num_inputs % self._variant.lanes),
            num_rows,
            weight.outputs,
            num_inputs,
            _kind(weight),
            add_to is not None,
            gelu,
            _address(weight.order, torch.int32),
            _address(weight.bands, torch.int32),
        )
        return out

    def lora(self, x: Tensor, table: LoraTable, rows: LoraRows, add_to: Tensor) -> Tensor:
        num_rows, num_inputs = x.shape
        num_outputs = add_to.shape[1]
        assert len(add_to) == len(rows.adapters) == num_rows
        if "entries" not in table.plans:
            table.plans["entries"] = _lora_entries(table)
            table.plans["channels"] = max(each.down.outputs for each in table.weights.values())
        span = max(num_inputs, num_outputs, table.plans["channels"])
        span += -span % self._variant.lanes
        _kernels.lora(
            self._context,
            _address(add_to),
            _address(x),
            _address(rows.adapters, torch.int32),
            table.plans["entries"].ctypes.data,
            self._scratch(num_rows, 4 * span + 3),
            num_rows,
            num_outputs,
            num_inputs,
            len(table.weights),
            span,
        )
        return add_to

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        return self._norm(x, weight, None, eps, add_to, scale)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return self._norm(x, weight, bias, eps, add_to=None, scale=1)

    def _norm(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        eps: float,
        add_to: Tensor | None,
        scale: float,
    ) -> Tensor:
        """Compute a LayerNorm if there is a bias, and otherwise an RMSNorm."""
        num_rows, width = x.shape
        out = self._empty(num_rows, width) if add_to is None else add_to
        assert weight.numel() == width
        assert out.shape == x.shape
        _kernels.norm(
            self._context,
            _address(out),
            _address(x),
            _address(weight),
            _address(bias),
            num_rows,
            width,
            add_to is not None,
            eps,
            scale,
        )
        return out

    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        num_rows, width = x.shape
        out = self._empty(num_rows, width // 2)
        _kernels.swiglu(self._context, out.data_ptr(), _address(x), num_rows, width // 2, gelu)
        return out

    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        num_rows, width = x.shape
        assert by.shape in (x.shape, (num_rows, 1))
        _kernels.multiply_by(
            self._context, _address(x), _address(by), num_rows, width, by.shape[1], sigmoid
        )
        return x

    def route(self, x: Tensor, router: SigmoidRouter) -> Tensor:
        logits = self.linear(x, router.weight)
        num_rows, num_experts = logits.shape
        assert router.bias.numel() == num_experts
        assert num_experts % router.groups == 0
        out = self._empty(num_rows, num_experts)
        _kernels.choose(
            self._context,
            _address(out),
            _address(logits),
            _address(router.bias),
            num_rows,
            num_experts,
            router.top,
            router.groups,
            router.top_groups,
        )
        return out

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        num_rows, width = x.shape
        num_experts = scores.shape[1]
        out = self._empty(num_rows, width) if add_to is None else add_to
        assert width == weights.gate_up.inputs
        assert out.shape == x.shape
        assert len(scores) == num_rows
        _kernels.experts(
            self._context,
            _address(out),
            _address(x),
            _address(scores),
            weights.gate_up.data.data_ptr(),
            weights.down.data.data_ptr(),
            _address(weights.scales),
            self._scratch(num_rows, 2 * (width + weights.gate_up.outputs + self._variant.lanes)),
            num_rows,
            width,
            weights.down.inputs,
            num_experts,
            weights.top,
            _kind(weights.gate_up),
            _kind(weights.down),
            weights.gelu,
            weights.weighs_inputs,
            add_to is not None,
            weights.softmax_over_all,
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
        assert len(batch.cos) == len(qkv)
        num_heads, _ = cache.count_heads(qkv.shape[1], gated)
        out = self._empty(len(qkv), num_heads * cache.values.shape[-1])
        self._attend(out, _address(qkv), qkv.shape[1], num_heads, cache, batch, norm, gated)
        return out

    def _attend(
        self,
        out: Tensor | None,
        qkv_address: int,
        row_stride: int,
        num_heads: int,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> None:
        """Call the attention kernel. Without `out`, it only applies RoPE and fills the cache."""
        num_rows, num_frequencies = batch.cos.shape
        _, num_kv_heads, _, head_dim = cache.values.shape
        assert cache.values.dtype is self._variant.dtype
        assert head_dim % self._variant.depth == 0
        assert num_frequencies <= head_dim // 2
        last_visible = batch.positions if batch.last_visible is None else batch.last_visible
        _kernels.attention(
            self._context,
            _address(out),
            qkv_address,
            cache.keys.data_ptr(),
            cache.values.data_ptr(),
            _address(batch.cos),
            _address(batch.sin),
            _address(batch.cos if batch.second_cos is None else batch.second_cos),
            _address(batch.sin if batch.second_sin is None else batch.second_sin),
            _address(norm.query if norm else None),
            _address(norm.key if norm else None),
            _address(batch.query_scale),
            _address(batch.first_visible, torch.int32),
            _address(last_visible, torch.int32),
            _address(batch.gaps, torch.int32),
            _address(batch.positions, torch.int32),
            _address(batch.sequences, torch.int32),
            _address(batch.tables, torch.int32),
            self._scratch(1, num_rows + 1),
            num_rows,
            row_stride,
            num_heads,
            num_kv_heads,
            head_dim,
            num_frequencies,
            batch.tables.shape[1],
            cache.part,
            cache.parts,
            cache.borrowed,
            gated,
            norm is not None and norm.values,
            norm is not None and norm.after_rope,
            cache.keys.stride(0),
            norm.eps if norm else 0.0,
            batch.cap,
        )

    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        num_rows, width = x.shape
        num_heads = len(weights.rates)
        value_dim = len(weights.norm)
        num_taps, num_channels = weights.taps.shape
        block_stride, cell_stride, _ = cache.cells.stride()
        cells_per_block = cache.cells.shape[1]
        assert width == num_channels + num_heads * value_dim
        assert gates.shape == (num_rows, 2 * num_heads)
        out = self._empty(num_rows, num_heads * value_dim)
        _kernels.delta(
            self._context,
            _address(out),
            _address(x),
            _address(gates),
            cache.cells.data_ptr(),
            _address(weights.taps),
            _address(weights.rates),
            _address(weights.biases),
            _address(weights.norm),
            _address(batch.positions, torch.int32),
            _address(batch.sequences, torch.int32),
            _address(batch.tables, torch.int32),
            num_rows,
            num_heads,
            value_dim,
            weights.key_heads,
            weights.key_dim,
            num_taps,
            batch.tables.shape[1],
            block_stride,
            cell_stride,
            cells_per_block,
            cache.first,
            cache.blocks,
            weights.eps,
        )
        return out

    def gated_convolution(
        self, x: Tensor, cache: StateCache, batch: Batch, taps: Tensor, bias: Tensor
    ) -> Tensor:
        num_taps, width = taps.shape
        block_stride, cell_stride, _ = cache.cells.stride()
        column, slot = divmod(cache.first, cache.cells.shape[1])
        assert x.shape[1] == 3 * width
        out = self._empty(len(x), width)
        _kernels.gated_convolution(
            self._context,
            _address(out),
            _address(x),
            cache.cells.data_ptr() + slot * cell_stride * torch.float32.itemsize,
            _address(taps),
            _address(bias),
            _address(batch.positions, torch.int32),
            _address(batch.sequences, torch.int32),
            _address(batch.tables, torch.int32),
            len(x),
            width,
            num_taps,
            batch.tables.shape[1],
            block_stride,
            column,
            cache.blocks + column,
        )
        return out

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Pass the queries and keys to the attention kernel as its queries, which it rotates."""
        num_tokens, _, num_heads, head_dim = qkv.shape
        assert cos.shape == sin.shape and len(cos) == num_tokens
        no_blocks = torch.empty(0, 0, BLOCK_SIZE, head_dim, dtype=self._variant.dtype)
        no_cache = LayerCache(no_blocks, no_blocks, borrowed=True)
        no_indices = torch.empty(0, 0, dtype=torch.int32)
        batch = Batch(no_indices, no_indices, no_indices, cos, sin)
        self._attend(None, _address(qkv), qkv[0].numel(), 2 * num_heads, no_cache, batch)
        return qkv

    def dense_attention(self, qkv: Tensor, items: int, heads: int) -> Tensor:
        by_item = qkv.view(items, len(qkv) // items, 3, heads, -1)
        outputs = [next(self.chunked_attention(item, len(item))) for item in by_item]
        return outputs[0] if items == 1 else torch.cat(outputs)

    def chunked_attention(self, qkv: Tensor, chunk_size: int) -> Iterator[Tensor]:
        """Store the item in a paged cache of its own, and attend to that as a decoder does."""
        num_tokens, _, num_heads, head_dim = qkv.shape
        if head_dim % self._variant.depth:
            yield from super().chunked_attention(qkv, chunk_size)
            return
        num_blocks = blocks_for(num_tokens)
        shape = (2, num_blocks, num_heads, BLOCK_SIZE, head_dim)
        keys, values = torch.empty(shape, dtype=self._variant.dtype)
        cache = LayerCache(keys, values)
        tables = torch.arange(num_blocks, dtype=torch.int32)[None]
        row_stride = qkv[0].numel()

        keys_address = _address(qkv) + qkv[0, 0].nbytes
        positions = torch.arange(num_tokens, dtype=torch.int32)
        batch = _batch_without_rope(positions, tables)
        self._attend(None, keys_address, row_stride, 0, cache, batch)

        # Every query stands at the last position, from which it sees all the tokens.
        cache = replace(cache, borrowed=True)
        for rows in qkv.split(chunk_size):
            positions = torch.full([len(rows)], num_tokens - 1, dtype=torch.int32)
            batch = _batch_without_rope(positions, tables)
            out = self._empty(len(rows), num_heads * head_dim)
            self._attend(out, _address(rows), row_stride, num_heads, cache, batch)
            yield out


def _batch_without_rope(positions: Tensor, tables: Tensor) -> Batch:
    """Return the attention metadata for tokens of one sequence, which are not to be rotated."""
    no_angles = torch.empty(len(positions), 0)
    return Batch(positions, torch.zeros_like(positions), tables, cos=no_angles, sin=no_angles)
