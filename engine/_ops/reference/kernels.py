"""The hot operations in plain torch: the definition that faster ones are tested against."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from msgspec.structs import replace
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from engine._ops import delta, sampling
from engine._ops.narrow import FP8, SPAN, Matrix, Narrow, as_bytes, widen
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
from engine._ops.paging import BLOCK_SIZE, CacheSpec, StateSpec, blocks_for, lay_out
from engine._ops.ranks import Ranks

GROUP = 32  # inputs whose int8 weights share a scale
_MOST_SCORES = 1 << 25  # of attention, at once

Layers = Callable[[list[Tensor], list[Batch], list[Cache]], Tensor]


class Ops:
    """Runs anywhere. Subclasses replace these methods with kernels."""

    name = "torch"
    graphs = True  # whether a runner may record them in CUDA graphs
    least_prompt = 0  # the tokens of prompts that a step needs, to gain from `prepare_prompts`

    def __init__(self, device: str = "cpu", dtype: torch.dtype = torch.float32) -> None:
        self.device, self.dtype = torch.device(device), dtype
        self.cache_dtype = dtype  # of keys and values. It may be set to FP8 before a model loads
        self.products = dtype  # the narrowest type that a product rounds its inputs to
        self.ranks = Ranks()

    def use_threads(self, count: int | None) -> None:
        """Work on at most this many threads from now on, or with None, on all."""

    def close(self) -> None:
        """End any threads of these ops, and give back the device's memory that is not in use."""
        if self.device.type == "cuda":
            with suppress(RuntimeError):  # the device has failed
                torch.cuda.empty_cache()

    def can_capture(self, op: str) -> bool:
        """Whether a graph can hold that op. Here, attention, `delta` and `experts` read back."""
        return self.device.type != "cuda"

    def checking(self) -> AbstractContextManager[object]:
        """Within it, kernels that are built for the device are compared with these methods."""
        return nullcontext()

    def run(
        self, layers: Layers, inputs: list[Tensor], batches: list[Batch], caches: list[Cache]
    ) -> Tensor:
        """Call `layers`, which uses nothing but these ops, and the same ones for each size."""
        return layers(inputs, batches, caches)

    def place(self, tensor: Tensor, wide: bool = False) -> Tensor:
        """A copy on the device, in the type of the arithmetic, or if `wide`, in fp32."""
        dtype = torch.float32 if wide else self.dtype
        return tensor.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)

    def send(self, data: Tensor | NDArray[Any], into: Tensor | None = None) -> Tensor:
        """To the device without waiting, through pinned memory that torch keeps until then."""
        tensor = torch.as_tensor(data)
        if tensor.device.type != self.device.type:
            tensor = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor)
        if into is None:
            return tensor.to(self.device, non_blocking=True)
        return into.copy_(tensor, non_blocking=True)

    def pack(self, matrix: Matrix, bias: Tensor | None = None, int8: bool = False) -> Weight:
        """[outputs, inputs], or [experts, outputs, inputs]. A quantised one stays so."""
        outputs, inputs = matrix.shape[-2:]
        bias = None if bias is None else self.place(bias)
        if isinstance(matrix, Narrow):
            order = None if matrix.order is None else matrix.order.to(self.device, torch.int32)
            bits = 8 if matrix.zeros is None else 4
            empty = Weight(torch.empty(0), outputs, inputs, bias, bits, matrix.group, order)
            return self._pack_narrow(matrix, empty)
        if int8:
            levels, scales = quantise(matrix)
            matrix = (levels * scales.float()).flatten(-2)[..., :inputs]
        return Weight(self.place(matrix), outputs, inputs, bias)

    def pack_banded(self, matrix: Tensor) -> Weight:
        """For a matrix in which neighbouring outputs use only a run of the inputs."""
        return self.pack(matrix)

    def for_tower(self, weight: Weight) -> Weight:
        """In place of a packed one that only a tower's `linear` will take."""
        return weight

    def expect_prompts(self, weight: Weight) -> None:
        """Every token of a prompt will pass this one."""

    def prompt_bytes(self) -> int:
        """What `prepare_prompts` would take."""
        return 0

    def prepare_prompts(self) -> None:
        """Copy the weights that expect prompts, if another form is faster for many rows."""

    def begin_step(self, rows: int, prompt_rows: int) -> None:
        """The decoder's next pass has that many rows, and no one sequence has more than
        `prompt_rows` that are not outputs."""

    def _pack_narrow(self, matrix: Narrow, empty: Weight) -> Weight:
        """Two levels of 4 bits share a byte: the first half of a span has the lower halves."""
        copy = partial(
            Tensor.to, device=self.device, copy=True, memory_format=torch.contiguous_format
        )
        if matrix.zeros is None:
            return replace(empty, data=copy(matrix.levels), scales=copy(matrix.scales))
        spans = functional.pad(matrix.levels, (0, -empty.inputs % SPAN)).unflatten(-1, (-1, SPAN))
        lower, upper = spans.chunk(2, -1)
        data = copy((lower | upper << 4).flatten(-2))
        return replace(empty, data=data, scales=copy(matrix.scales), zeros=copy(matrix.zeros))

    def _matrix(self, weight: Weight, expert: int | EllipsisType = ...) -> Tensor:
        """A quantised one is widened for each use."""
        if weight.scales is None:
            return weight.data[expert]
        levels, zeros = weight.data[expert], None
        if weight.zeros is not None:
            spans = levels.unflatten(1, (-1, SPAN // 2))
            levels = torch.cat([spans & 15, spans >> 4], -1).flatten(1)[:, : weight.inputs]
            zeros = weight.zeros[expert]
        narrow = Narrow(levels, weight.scales[expert], zeros, weight.group, weight.order)
        return widen(narrow).to(self.dtype)

    def all_reduce(self, x: Tensor) -> Tensor:
        """In place: the sum over all ranks."""
        return self.ranks.all_reduce(x)

    def allocate_cache(
        self, specs: Sequence[CacheSpec], blocks: int, dtype: torch.dtype | None = None
    ) -> list[Cache]:
        """Uninitialised, so a page costs memory only once a block on it has been used."""
        dtype = dtype or self.cache_dtype
        layout = lay_out(specs, dtype.itemsize)
        memory = self._cache_memory(blocks * layout.block_bytes).view(blocks, -1)
        caches: list[Any] = []
        for spec, offset in zip(specs, layout.offsets, strict=True):
            if isinstance(spec, int):
                caches.append(replace(caches[spec], borrowed=True))
            elif isinstance(spec, StateSpec):
                cells = memory.view(torch.float32).unfold(1, *[layout.cell_values] * 2)
                caches.append(StateCache(cells, offset, layout.state_blocks))
            else:
                part, start = divmod(offset, layout.block_bytes)
                own = memory[:, start:].view(dtype)[:, : spec.block_values]
                keys, values = own.view(blocks, 2, spec.heads, BLOCK_SIZE, spec.head_dim).unbind(1)
                parts = layout.window_blocks if spec.window else 1
                caches.append(LayerCache(self._as_keys(keys), values, part, parts))
        return caches

    def _cache_memory(self, size: int) -> Tensor:
        return torch.empty(size, dtype=torch.uint8, device=self.device)

    def _as_keys(self, memory: Tensor) -> Tensor:
        """Keys lie as values do, so that a token's head is one contiguous read."""
        return memory.transpose(2, 3)

    def embed(self, ids: Tensor, weight: Weight) -> Tensor:
        """Rows of the matrix."""
        return weight.data[ids]

    def linear(
        self, x: Tensor, weight: Weight, add_to: Tensor | None = None, gelu: bool = False
    ) -> Tensor:
        """`x @ weight.T + bias`, through GELU (tanh) if asked, added in place to `add_to`."""
        if add_to is not None and weight.bias is None and not gelu:
            return add_to.addmm_(x, self._matrix(weight).T)
        y = functional.linear(x, self._matrix(weight), weight.bias)
        y = functional.gelu(y, approximate="tanh") if gelu else y
        return y if add_to is None else add_to.add_(y)

    def rms_norm(
        self, x: Tensor, weight: Tensor, eps: float, add_to: Tensor | None = None, scale: float = 1
    ) -> Tensor:
        """With `add_to`, that becomes `scale` times the sum. The weight may be fp32."""
        y = functional.rms_norm(x.to(weight.dtype), weight.shape, weight, eps)
        return y.to(x.dtype) if add_to is None else add_to.copy_((add_to + y) * scale)

    def layer_norm(self, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
        return functional.layer_norm(x, weight.shape, weight, bias, eps)

    def dense_attention(self, qkv: Tensor, items: int, heads: int) -> Tensor:
        """Each token attends to all of its item. The items are of one length."""
        q, k, v = qkv.view(items, len(qkv) // items, 3, heads, -1).permute(2, 0, 3, 1, 4)
        return (
            functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(len(qkv), -1)
        )

    def rotate(self, qkv: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rope on the queries and keys of [tokens, 3, heads, head_dim], in place."""
        qkv[:, :2] = _rotate(qkv[:, :2], cos[:, None], sin[:, None])
        return qkv

    def packed_attention(self, qkv: Tensor, ends: Tensor, longest: int) -> Tensor:
        """Each token of [tokens, 3, heads, head_dim] attends to all of its item.

        `ends` is int32, starts with 0, and may repeat. No item is longer than `longest`.
        """
        items = [item for item in qkv.split(ends.diff().tolist()) if len(item)]
        return torch.cat([Ops.dense_attention(self, item, 1, qkv.shape[2]) for item in items])

    def sample(self, logits: Tensor, knobs: Tensor, tables: sampling.Adjustments) -> Tensor:
        return sampling.sample(logits, knobs, tables)

    def swiglu(self, x: Tensor, gelu: bool = False) -> Tensor:
        """Each row holds the gate, then the values. With `gelu` (tanh), that replaces SiLU."""
        gate, up = x.chunk(2, dim=-1)
        return (functional.gelu(gate, approximate="tanh") if gelu else functional.silu(gate)) * up

    def multiply(self, x: Tensor, by: Tensor, sigmoid: bool = False) -> Tensor:
        """In place. `by` has the shape of `x`, or one column."""
        return x.mul_(by.sigmoid() if sigmoid else by)

    def experts(
        self, x: Tensor, scores: Tensor, weights: ExpertWeights, add_to: Tensor | None = None
    ) -> Tensor:
        """Only the experts that some token takes are read. May overwrite `scores`."""
        ranked = scores.float().sort(descending=True, stable=True)  # in bf16, ties are common
        best, chosen = (each[:, : weights.top] for each in ranked)
        shares = best.sigmoid() if weights.weighs_inputs else best.softmax(1)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in chosen.unique().tolist():
            rows, places = (chosen == expert).nonzero(as_tuple=True)
            share = shares[rows, places, None]
            before, after = (share, 1) if weights.weighs_inputs else (1, share)
            gate_up, down = (self._matrix(each, expert) for each in (weights.gate_up, weights.down))
            inner = functional.linear((x[rows] * before).to(x.dtype), gate_up)
            y = functional.linear(Ops.swiglu(self, inner, weights.gelu), down)
            total[rows] += y * after * (1 if weights.scales is None else weights.scales[expert])
        return total.to(x.dtype) if add_to is None else add_to.add_(total)

    def delta(
        self, x: Tensor, gates: Tensor, cache: StateCache, batch: Batch, weights: DeltaWeights
    ) -> Tensor:
        """The convolution, the gated delta rule and the gated norm. Position 0 reads no state.

        A row of `x` has the queries, keys, values and output gates. One of `gates` has each head's
        strength of writing, and then its decay.
        """
        return delta.delta(x, gates, cache, batch, weights)

    def attention(
        self,
        qkv: Tensor,
        cache: LayerCache,
        batch: Batch,
        norm: HeadNorm | None = None,
        gated: bool = False,
    ) -> Tensor:
        """Apply rope, store the new keys and values, and attend. May overwrite `qkv`.

        With a borrowed cache, `qkv` has no keys or values. If `gated`, it ends in a gate for each
        output, whose sigmoid weighs it.
        """
        _, kv_heads, _, dim = cache.values.shape
        own, tables = 0 if cache.borrowed else kv_heads, batch.tables[:, cache.part :: cache.parts]
        heads = (qkv.shape[1] // dim - 2 * own) // (1 + gated)
        # In fp32, so that they are rounded once, as in the kernels.
        q, k, v, gate = (
            qkv.float().unflatten(1, (-1, dim)).split([heads, own, own, heads * gated], 1)
        )
        if norm is not None:
            q = functional.rms_norm(q, [dim], norm.query.float(), norm.eps)
            k = functional.rms_norm(k, [dim], norm.key.float(), norm.eps)
            v = functional.rms_norm(v, [dim], None, norm.eps) if norm.values else v
        if batch.query_scale is not None:
            q = q * batch.query_scale[:, None, None]
        q, k = (_rotate(each, batch.cos, batch.sin) for each in (q, k))
        q, kind = q.to(qkv.dtype), cache.values.dtype
        all_keys, all_values = as_bytes(cache.keys), as_bytes(cache.values)
        if own:
            blocks = tables[batch.sequences, batch.positions // BLOCK_SIZE]
            all_keys[blocks, :, :, batch.positions % BLOCK_SIZE] = _stored(k, kind)
            all_values[blocks, :, batch.positions % BLOCK_SIZE] = _stored(v, kind)

        first = batch.positions * 0 if batch.first_visible is None else batch.first_visible
        last = batch.positions if batch.last_visible is None else batch.last_visible
        present, sizes = batch.sequences.unique_consecutive(return_counts=True)
        split = (each.split(sizes.tolist()) for each in (q, first[:, None], last[:, None]))
        outputs = []
        for table, queries, firsts, lasts in zip(tables[present], *split, strict=True):
            length = int(lasts[-1]) + 1
            used, seen = table[: blocks_for(length)], torch.arange(length, device=qkv.device)
            keys, values = (each[used].view(kind).to(q.dtype) for each in (all_keys, all_values))
            keys = keys.permute(1, 0, 3, 2).flatten(1, 2)[None, :, :length]
            values = values.transpose(0, 1).flatten(1, 2)[None, :, :length]
            visible = (firsts <= seen) & (seen <= lasts)
            output = _attend(queries.transpose(0, 1)[None], keys, values, visible, batch.cap)
            outputs.append(output[0].transpose(0, 1).flatten(1))
        out = torch.cat(outputs)
        return out.mul_(gate.flatten(1).sigmoid()) if gated else out


def _stored(x: Tensor, dtype: torch.dtype) -> Tensor:
    """FP8 has no infinity, and torch would make NaN of what is too large for it."""
    if dtype is FP8:
        x = x.nan_to_num().clamp(torch.finfo(FP8).min, torch.finfo(FP8).max)
    return as_bytes(x.to(dtype))


def _attend(queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, cap: float) -> Tensor:
    """Attend in chunks of queries, so that the memory grows no faster than the context.

    Torch keeps every score in fp32 when a mask meets grouped KV heads on some of its versions.
    """
    heads, length = queries.shape[1], keys.shape[2]
    rows = max(1, _MOST_SCORES // (heads * length))
    chunks = zip(queries.split(rows, dim=2), visible.split(rows), strict=True)
    return torch.cat([_attend_chunk(some, keys, values, mask, cap) for some, mask in chunks], dim=2)


def _attend_chunk(
    queries: Tensor, keys: Tensor, values: Tensor, visible: Tensor, cap: float
) -> Tensor:
    if not cap:
        given = (queries, keys, values, visible)
        return functional.scaled_dot_product_attention(*given, enable_gqa=True)
    grouped: Tensor = queries.unflatten(1, (keys.shape[1], -1)).float()
    scores = grouped @ keys[:, :, None].mT.float() * keys.shape[-1] ** -0.5
    weights: Tensor = (cap * (scores / cap).tanh()).masked_fill(~visible, -torch.inf).softmax(-1)
    return (weights @ values[:, :, None].float()).flatten(1, 2).to(values.dtype)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    a, b, rest = x.split([half, half, x.shape[-1] - 2 * half], dim=-1)
    cos, sin = cos[:, None], sin[:, None]
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], dim=-1).to(x.dtype)


def quantise(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [outputs, groups, GROUP], and for each group a scale in bf16."""
    groups = functional.pad(matrix.float(), (0, -matrix.shape[-1] % GROUP))
    groups = groups.unflatten(-1, (-1, GROUP))
    # Widened by one step of bf16, so that rounding the scale cannot push a level past 127.
    scales = (groups.abs().amax(-1, keepdim=True) * (1.004 / 127)).clamp(min=1e-30).bfloat16()
    return (groups / scales).round().to(torch.int8), scales
