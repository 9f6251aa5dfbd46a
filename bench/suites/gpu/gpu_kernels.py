"""The GPU benchmark's kernels: each against the reference, and attention in other tile shapes.

Without a GPU they run in Triton's interpreter, on small shapes and in fp16, as it lacks bf16.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.harness.report import Row, row
from engine._ops.device import DeviceOps
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.paging import KVSpec, blocks_for
from engine._ops.sampling import LogitAdjustments, SamplingColumn, mask_bytes
from engine._runner.cuda.streams import CudaStream

# Whether it is for prompts, and its lanes, span, warps and stages. The first two are the defaults.
RACES = [(True, (128, 64, 4, 2)), (False, (16, 64, 4, 2)), (True, (128, 64, 4, 3))]
RACES += [(True, (128, 64, 8, 4)), (True, (256, 64, 8, 2)), (True, (128, 32, 4, 4))]
RACES += [(False, (16, 64, 4, 3)), (False, (16, 128, 4, 2)), (False, (16, 32, 2, 4))]
_KERNELS = ("rms_norm", "swiglu", "multiply", "attention", "rotate", "packed_attention", "sample")


def kernel_ops() -> Any:
    from engine._ops.cuda.device import CudaOps

    gpu = torch.cuda.is_available()
    return CudaOps("cuda", torch.bfloat16) if gpu else CudaOps("cpu", torch.float16)


def noise(ops: DeviceOps, *shape: int) -> Tensor:
    return torch.randn(shape, device=ops.device).to(ops.dtype)


def attention_step(
    ops: DeviceOps, sequences: list[tuple[int, int]], heads: int, spec: KVSpec, rotated: int
) -> tuple[Any, ...]:
    """The arguments of `attention`. Each sequence is its length, and its tokens in the step."""
    kv_heads, dim, _ = spec
    blocks = [blocks_for(length) for length, _ in sequences]
    [cache] = ops.allocate_cache([spec], sum(blocks))
    assert isinstance(cache, LayerCache)
    cache.keys.normal_(), cache.values.normal_()
    positions = torch.cat([torch.arange(length - count, length) for length, count in sequences])
    tables = pad_sequence(list(torch.randperm(sum(blocks)).split(blocks)), batch_first=True)
    rows = torch.arange(len(sequences)).repeat_interleave(torch.tensor([n for _, n in sequences]))
    angles = noise(ops, len(positions), rotated // 2).float()
    places = (each.int().to(ops.device) for each in (positions, rows, tables))
    batch = Batch(next(places), next(places), next(places), angles.cos(), angles.sin())
    norm = HeadNorm(noise(ops, dim), noise(ops, dim), 1e-6)
    return noise(ops, len(positions), (heads + 2 * kv_heads) * dim), cache, batch, norm


def _step(ops: DeviceOps, sequences: list[tuple[int, int]], shrunk: bool) -> tuple[Any, ...]:
    heads, spec = (2, KVSpec(1, 16)) if shrunk else (32, KVSpec(8, 128))
    return attention_step(ops, sequences, heads, spec, spec.head_dim)


@torch.inference_mode()
def check(shrunk: bool) -> list[Row]:
    ops = kernel_ops()
    rows, width, size = (4, 64, 1000) if shrunk else (200, 4096, 151936)
    drawn = partial(noise, ops)
    steps = [[(40, 9), (20, 1)]] if shrunk else [[(5000, 1)], [(700, 1)] * 16, [(300, 1)] * 64]
    steps += [] if shrunk else [[(33, 1), (3000, 1500), (2, 2), (900, 1)]]
    angles = drawn(rows, 36).float()
    ends = torch.tensor([0, rows // 4, rows, rows], dtype=torch.int32, device=ops.device)
    param_table = torch.tensor(
        [[0.7, 20, 0.8, 0, 1.1, 0.5, 0.5, 0, 0, 0]] * rows, device=ops.device
    )
    (
        param_table[1::4, SamplingColumn.TOP_K],
        param_table[2::4, SamplingColumn.TOP_K],
        param_table[3::4, SamplingColumn.TOP_P],
    ) = 100, size, 1
    param_table[:, SamplingColumn.RANDOM].uniform_()
    randint: Any = partial(torch.randint, device=ops.device)
    masks = randint(256, (2, mask_bytes(size)), dtype=torch.uint8)
    tables = LogitAdjustments(
        randint(4, (2, size), dtype=torch.int32), drawn(2, size).float(), masks
    )
    with ops.kernels.checking():
        ops.kernels.rms_norm(drawn(rows, width), drawn(width), 1e-6)
        ops.kernels.swiglu(drawn(rows, 6 * width))
        ops.kernels.rms_norm(
            drawn(rows, width), drawn(width).float(), 1e-6, drawn(rows, width), 0.5
        )
        ops.kernels.swiglu(drawn(rows, 6 * width), True)
        ops.kernels.multiply(drawn(rows, width), drawn(rows, width))
        ops.kernels.multiply(drawn(rows, width), drawn(rows, 1), True)
        for sequences in steps:
            ops.kernels.attention(*_step(ops, sequences, shrunk))
        ops.kernels.rotate(drawn(rows, 3, 16, 72), angles.cos(), angles.sin())
        ops.kernels.packed_attention(drawn(rows, 3, 16, 72), ends, rows)
        ops.kernels.sample(drawn(rows, size) * 4, param_table, tables)

    def error(kernel: str) -> float:
        found = [error for (name, _), error in ops.kernels.errors.items() if name == kernel]
        return float(max(found))

    return [row(f"{name}: relative error", error(name), at_most=0.02) for name in _KERNELS]


@torch.inference_mode()
def race(prompt: bool, shape: tuple[int, int, int, int], shrunk: bool) -> list[Row]:
    from engine._ops.cuda.attention import TileShape, attention, tile_shapes

    ops = kernel_ops()
    sequences = [(20, 20)] if shrunk else [(4096, 2048)] if prompt else [(1000, 1)] * 64
    qkv, cache, batch, norm = _step(ops, sequences, shrunk)
    streams, prompts = tile_shapes(128, 2, ops.kernels.shared_bytes)
    shapes = (streams, TileShape(*shape)) if prompt else (TileShape(*shape), prompts)
    actual = attention(
        qkv.clone(), cache, batch, norm, False, shapes, ops.kernels.capability
    ).float()
    expected = (
        DeviceOps(ops.device.type, ops.dtype).kernels.attention(qkv, cache, batch, norm).float()
    )
    if not (actual - expected).norm() <= 0.02 * expected.norm():
        raise ArithmeticError("it differs from the reference")
    work = partial(attention, qkv, cache, batch, norm, False, shapes, ops.kernels.capability)
    seconds = replayed_seconds(ops, work, 1 if shrunk else 20)
    kind = "2,048 tokens of 4,096" if prompt else "64 streams at 1,000"
    return [row(f"attention, {kind}, in tiles of {shape}, us", seconds * 1e6)]


def replayed_seconds(ops: DeviceOps, work: Callable[[], Tensor], repeats: int) -> float:
    """Of one call, replayed in a graph."""
    stream = CudaStream(ops.device)
    with stream.current():
        work()  # compiles and plans, which the graph should not hold
        replay, start = stream.recorder()(work), time.perf_counter()
        for _ in range(repeats):
            replay()
        stream.record_event().synchronize()
    return (time.perf_counter() - start) / repeats
