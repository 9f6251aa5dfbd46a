"""The GPU benchmark's kernels: each against the reference, and attention in other tile shapes.

Without a GPU they run in Triton's interpreter, on small shapes and in fp16, as it lacks bf16.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from bench.report import Row, row
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.paging import KVSpec, blocks_for
from engine._ops.reference import Ops
from engine._ops.sampling import Adjustments, Knob, mask_bytes
from engine._runner.cuda.streams import Stream

# Whether it is for prompts, and its lanes, span, warps and stages. The first two are the defaults.
RACES = [(True, (128, 64, 4, 2)), (False, (16, 64, 4, 2)), (True, (128, 64, 4, 3))]
RACES += [(True, (128, 64, 8, 4)), (True, (256, 64, 8, 2)), (True, (128, 32, 4, 4))]
RACES += [(False, (16, 64, 4, 3)), (False, (16, 128, 4, 2)), (False, (16, 32, 2, 4))]
_KERNELS = ("rms_norm", "swiglu", "attention", "rotate", "packed_attention", "sample")


def _ops() -> Any:
    from engine._ops.cuda.ops import CudaOps

    gpu = torch.cuda.is_available()
    return CudaOps("cuda", torch.bfloat16) if gpu else CudaOps("cpu", torch.float16)


def _noise(ops: Ops, *shape: int) -> Tensor:
    return torch.randn(shape, device=ops.device).to(ops.dtype)


def _step(ops: Ops, sequences: list[tuple[int, int]], shrunk: bool) -> tuple[Any, ...]:
    """The arguments of `attention`. Each sequence is its length, and its tokens in the step."""
    heads, kv_heads, dim = (2, 1, 16) if shrunk else (32, 8, 128)
    width = blocks_for(max(length for length, _ in sequences))
    [cache] = ops.allocate_cache([KVSpec(kv_heads, dim)], width * len(sequences))
    assert isinstance(cache, LayerCache)
    cache.keys.normal_(), cache.values.normal_()
    positions = torch.cat([torch.arange(length - count, length) for length, count in sequences])
    tables = torch.randperm(len(cache.keys)).view(-1, width)
    rows = torch.arange(len(sequences)).repeat_interleave(torch.tensor([n for _, n in sequences]))
    angles = _noise(ops, len(positions), dim // 2).float()
    places = (each.int().to(ops.device) for each in (positions, rows, tables))
    batch = Batch(next(places), next(places), next(places), angles.cos(), angles.sin())
    norm = HeadNorm(_noise(ops, dim), _noise(ops, dim), 1e-6)
    return _noise(ops, len(positions), (heads + 2 * kv_heads) * dim), cache, batch, norm


@torch.inference_mode()
def check(shrunk: bool) -> list[Row]:
    ops = _ops()
    rows, width, size = (4, 64, 1000) if shrunk else (200, 4096, 151936)
    noise = partial(_noise, ops)
    steps = [[(40, 9), (20, 1)]] if shrunk else [[(5000, 1)], [(700, 1)] * 16, [(300, 1)] * 64]
    steps += [] if shrunk else [[(33, 1), (3000, 1500), (2, 2), (900, 1)]]
    angles = noise(rows, 36).float()
    ends = torch.tensor([0, rows // 4, rows, rows], dtype=torch.int32, device=ops.device)
    knobs = torch.tensor([[0.7, 20, 0.8, 0, 1.1, 0.5, 0.5, 0, 0, 0]] * rows, device=ops.device)
    knobs[1::4, Knob.TOP_K], knobs[2::4, Knob.TOP_K], knobs[3::4, Knob.TOP_P] = 100, size, 1
    knobs[:, Knob.RANDOM].uniform_()
    randint: Any = partial(torch.randint, device=ops.device)
    masks = randint(256, (2, mask_bytes(size)), dtype=torch.uint8)
    tables = Adjustments(randint(4, (2, size), dtype=torch.int32), noise(2, size).float(), masks)
    with ops.checking():
        ops.rms_norm(noise(rows, width), noise(width), 1e-6)
        ops.swiglu(noise(rows, 6 * width))
        for sequences in steps:
            ops.attention(*_step(ops, sequences, shrunk))
        ops.rotate(noise(rows, 3, 16, 72), angles.cos(), angles.sin())
        ops.packed_attention(noise(rows, 3, 16, 72), ends, rows)
        ops.sample(noise(rows, size) * 4, knobs, tables)

    def error(kernel: str) -> float:
        found = [error for (name, _), error in ops.errors.items() if name == kernel]
        return float(max(found) if kernel not in ops.failed else max([1, *found]))

    return [row(f"{name}: relative error", error(name), at_most=0.02) for name in _KERNELS]


@torch.inference_mode()
def race(prompt: bool, shape: tuple[int, int, int, int], shrunk: bool) -> list[Row]:
    from engine._ops.cuda.attention import TileShape, attention, tile_shapes

    ops = _ops()
    sequences = [(20, 20)] if shrunk else [(4096, 2048)] if prompt else [(1000, 1)] * 64
    qkv, cache, batch, norm = _step(ops, sequences, shrunk)
    streams, prompts = tile_shapes(128, 2, ops.shared_bytes)
    shapes = (streams, TileShape(*shape)) if prompt else (TileShape(*shape), prompts)
    actual = attention(qkv.clone(), cache, batch, norm, shapes).float()
    expected = Ops(ops.device.type, ops.dtype).attention(qkv, cache, batch, norm).float()
    if not (actual - expected).norm() <= 0.02 * expected.norm():
        raise ArithmeticError("it differs from the reference")
    seconds = _seconds(ops, lambda: attention(qkv, cache, batch, norm, shapes), 1 if shrunk else 20)
    kind = "2,048 tokens of 4,096" if prompt else "64 streams at 1,000"
    return [row(f"attention, {kind}, in tiles of {shape}, us", seconds * 1e6)]


def _seconds(ops: Ops, work: Callable[[], Tensor], repeats: int) -> float:
    """Of one call, replayed in a graph."""
    stream = Stream(ops.device)
    with stream.current():
        replay, start = stream.recorder()(work), time.perf_counter()
        for _ in range(repeats):
            replay()
        stream.mark().synchronize()
    return (time.perf_counter() - start) / repeats
