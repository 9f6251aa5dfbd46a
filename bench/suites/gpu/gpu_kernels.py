"""Checks each GPU kernel against the reference, and times attention in other tile shapes.

The GPU benchmark runs each part in a process of its own. Without a GPU, the kernels run in Triton's
interpreter, on small shapes and in fp16, as the interpreter lacks bf16.
"""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from bench.harness.report import Row, row
from engine._ops.device import DeviceOps
from engine._ops.operands import Batch, HeadNorm, LayerCache
from engine._ops.paging import KVSpec, blocks_for
from engine._ops.sampling import LogitAdjustments, SamplingColumn, mask_bytes
from engine._runner.cuda.streams import CudaStream

# Each has whether it is for prefills, and a tile's lanes, span, warps and stages. The first two are
# the defaults.
RACES = [
    (True, (128, 64, 4, 2)),
    (False, (16, 64, 4, 2)),
    (True, (128, 64, 4, 3)),
    (True, (128, 64, 8, 4)),
    (True, (256, 64, 8, 2)),
    (True, (128, 32, 4, 4)),
    (False, (16, 64, 4, 3)),
    (False, (16, 128, 4, 2)),
    (False, (16, 32, 2, 4)),
]
MAX_RELATIVE_ERROR = 0.02
_KERNELS = ("rms_norm", "swiglu", "multiply", "attention", "rotate", "packed_attention", "sample")

# For each sequence of a step, this has its length and the number of its tokens in the step.
StepShape = list[tuple[int, int]]


class AttentionArguments(NamedTuple):
    """The arguments of the attention kernel, in its order."""

    qkv: Tensor
    cache: LayerCache
    batch: Batch
    norm: HeadNorm


def kernel_ops() -> Any:
    """Return the Triton kernels' `CudaOps`, on a GPU or else in the interpreter."""
    from engine._ops.cuda.device import CudaOps

    if torch.cuda.is_available():
        return CudaOps("cuda", torch.bfloat16)
    return CudaOps("cpu", torch.float16)


def reference_kernels(ops: DeviceOps) -> Any:
    """Return torch's plain kernels for the same device and dtype."""
    return DeviceOps(ops.device.type, ops.dtype).kernels


def noise(ops: DeviceOps, *shape: int) -> Tensor:
    """Return standard normal values on the device, in its dtype."""
    return torch.randn(shape, device=ops.device).to(ops.dtype)


def attention_step(
    ops: DeviceOps, sequences: StepShape, num_heads: int, spec: KVSpec, rotary_dim: int
) -> AttentionArguments:
    """Return random arguments for the attention kernel, with the cache's blocks shuffled."""
    blocks_per_sequence = [blocks_for(length) for length, _ in sequences]
    num_blocks = sum(blocks_per_sequence)
    [cache] = ops.allocate_cache([spec], num_blocks)
    assert isinstance(cache, LayerCache)
    cache.keys.normal_()
    cache.values.normal_()

    positions = torch.cat([torch.arange(length - count, length) for length, count in sequences])
    block_ids = torch.randperm(num_blocks).split(blocks_per_sequence)
    block_tables = pad_sequence(list(block_ids), batch_first=True)
    tokens_per_sequence = torch.tensor([count for _, count in sequences])
    token_sequences = torch.arange(len(sequences)).repeat_interleave(tokens_per_sequence)
    angles = noise(ops, len(positions), rotary_dim // 2).float()
    batch = Batch(
        positions=positions.int().to(ops.device),
        sequences=token_sequences.int().to(ops.device),
        tables=block_tables.int().to(ops.device),
        cos=angles.cos(),
        sin=angles.sin(),
    )
    norm = HeadNorm(query=noise(ops, spec.head_dim), key=noise(ops, spec.head_dim), eps=1e-6)
    qkv = noise(ops, len(positions), (num_heads + 2 * spec.heads) * spec.head_dim)
    return AttentionArguments(qkv, cache, batch, norm)


def qwen3_vl_step(ops: DeviceOps, sequences: StepShape, shrunk: bool) -> AttentionArguments:
    """Return the attention kernel's arguments at Qwen3-VL-8B's shape, or shrunk to a toy's."""
    if shrunk:
        return attention_step(ops, sequences, num_heads=2, spec=KVSpec(1, 16), rotary_dim=16)
    return attention_step(ops, sequences, num_heads=32, spec=KVSpec(8, 128), rotary_dim=128)


@torch.inference_mode()
def check(shrunk: bool) -> list[Row]:
    """Return each kernel's largest relative error against the reference."""
    ops = kernel_ops()
    num_rows = 4 if shrunk else 200
    with ops.kernels.checking():
        _run_elementwise_kernels(ops, num_rows, width=64 if shrunk else 4096)
        _run_paged_attention(ops, shrunk)
        _run_tower_kernels(ops, num_rows)
        _run_sampling(ops, num_rows, vocab_size=1000 if shrunk else 151936)
    rows = []
    for kernel in _KERNELS:
        errors = [error for (name, _), error in ops.kernels.errors.items() if name == kernel]
        largest_error = float(max(errors))
        rows.append(row(f"{kernel}: relative error", largest_error, at_most=MAX_RELATIVE_ERROR))
    return rows


def _run_elementwise_kernels(ops: DeviceOps, num_rows: int, width: int) -> None:
    """Run the norm, the gated activation and the multiplication, each in both of its forms."""
    kernels = ops.kernels
    random_rows = partial(noise, ops, num_rows)
    kernels.rms_norm(random_rows(width), noise(ops, width), 1e-6)
    kernels.swiglu(random_rows(6 * width))
    fp32_weight = noise(ops, width).float()
    kernels.rms_norm(random_rows(width), fp32_weight, 1e-6, random_rows(width), 0.5)
    kernels.swiglu(random_rows(6 * width), True)
    kernels.multiply(random_rows(width), random_rows(width))
    kernels.multiply(random_rows(width), random_rows(1), True)


def _run_paged_attention(ops: DeviceOps, shrunk: bool) -> None:
    if shrunk:
        steps = [[(40, 9), (20, 1)]]
    else:
        mixed_step = [(33, 1), (3000, 1500), (2, 2), (900, 1)]
        steps = [[(5000, 1)], [(700, 1)] * 16, [(300, 1)] * 64, mixed_step]
    for sequences in steps:
        ops.kernels.attention(*qwen3_vl_step(ops, sequences, shrunk))


def _run_tower_kernels(ops: DeviceOps, num_rows: int) -> None:
    angles = noise(ops, num_rows, 36).float()
    ops.kernels.rotate(noise(ops, num_rows, 3, 16, 72), angles.cos(), angles.sin())
    boundaries = [0, num_rows // 4, num_rows, num_rows]
    cu_seqlens = torch.tensor(boundaries, dtype=torch.int32, device=ops.device)
    ops.kernels.packed_attention(noise(ops, num_rows, 3, 16, 72), cu_seqlens, num_rows)


def _run_sampling(ops: DeviceOps, num_rows: int, vocab_size: int) -> None:
    """Sample with penalties, biases and a mask. The rows take turns at four kinds of cut-off."""
    params = torch.zeros(num_rows, len(SamplingColumn), device=ops.device)
    params[:, SamplingColumn.TEMPERATURE] = 0.7
    params[:, SamplingColumn.TOP_K] = 20
    params[:, SamplingColumn.TOP_P] = 0.8
    params[:, SamplingColumn.REPETITION] = 1.1
    params[:, SamplingColumn.PRESENCE] = 0.5
    params[:, SamplingColumn.FREQUENCY] = 0.5
    params[:, SamplingColumn.RANDOM].uniform_()
    params[1::4, SamplingColumn.TOP_K] = 100
    params[2::4, SamplingColumn.TOP_K] = vocab_size
    params[3::4, SamplingColumn.TOP_P] = 1
    adjustments = LogitAdjustments(
        counts=torch.randint(4, (2, vocab_size), dtype=torch.int32, device=ops.device),
        biases=noise(ops, 2, vocab_size).float(),
        masks=torch.randint(256, (2, mask_bytes(vocab_size)), dtype=torch.uint8, device=ops.device),
    )
    ops.kernels.sample(noise(ops, num_rows, vocab_size) * 4, params, adjustments)


@torch.inference_mode()
def race(for_prefill: bool, shape: tuple[int, int, int, int], shrunk: bool) -> list[Row]:
    """Check and time attention with this tile shape in place of the default one."""
    from engine._ops.cuda.attention import TileShape, attention, tile_shapes

    ops = kernel_ops()
    decode_tile, prefill_tile = tile_shapes(128, 2, ops.kernels.shared_bytes)
    if for_prefill:
        prefill_tile = TileShape(*shape)
        case = "2,048 tokens of 4,096"
        sequences = [(4096, 2048)]
    else:
        decode_tile = TileShape(*shape)
        case = "64 streams at 1,000"
        sequences = [(1000, 1)] * 64
    if shrunk:
        sequences = [(20, 20)]
    qkv, cache, batch, norm = qwen3_vl_step(ops, sequences, shrunk)
    tiles = (decode_tile, prefill_tile)
    gated = False

    def attend(qkv: Tensor) -> Tensor:
        return attention(qkv, cache, batch, norm, gated, tiles, ops.kernels.capability)

    actual = attend(qkv.clone()).float()
    expected = reference_kernels(ops).attention(qkv, cache, batch, norm).float()
    if not (actual - expected).norm() <= MAX_RELATIVE_ERROR * expected.norm():  # NaN fails too.
        raise ArithmeticError("it differs from the reference")
    seconds = replayed_seconds(ops, partial(attend, qkv), repeats=1 if shrunk else 20)
    return [row(f"attention, {case}, in tiles of {shape}, us", seconds * 1e6)]


def replayed_seconds(ops: DeviceOps, work: Callable[[], Tensor], repeats: int) -> float:
    """Return the time that one call of `work` takes when a graph replays it."""
    stream = CudaStream(ops.device)
    with stream.current():
        work()  # The first call compiles and plans, which the graph should not hold.
        replay = stream.recorder()(work)
        start = time.perf_counter()
        for _ in range(repeats):
            replay()
        stream.record_event().synchronize()
    return (time.perf_counter() - start) / repeats
