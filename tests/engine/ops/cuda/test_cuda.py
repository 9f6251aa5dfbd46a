"""The Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from engine import SamplingParams
from engine._ops.cuda import kernels
from engine._ops.cuda.ops import CudaOps
from engine._ops.operands import Batch, HeadNorm
from engine._ops.paging import KVSpec
from engine._ops.reference import Ops
from engine._runner.cuda.sampling import DeviceSampler
from engine._runner.cuda.streams import Stream
from engine._sampling.sampler import Sampler

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
REFERENCE = Ops(DEVICE)
# The interpreter has no arithmetic in bf16.
TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2}
TOLERANCES |= {torch.bfloat16: 2e-1} if DEVICE == "cuda" else {}


@pytest.fixture(params=TOLERANCES, ids=str)
def ops(request):
    torch.manual_seed(0)
    return CudaOps(DEVICE, request.param)


def random(ops, *shape):
    return ops.place(torch.randn(shape))


def assert_close(actual, expected):
    tolerance = TOLERANCES[actual.dtype]
    torch.testing.assert_close(actual.float(), expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 7), (5, 1100)])
def test_rms_norm_and_swiglu(ops, rows, width):
    x, weight = random(ops, rows, width) * 50, random(ops, width)
    assert_close(ops.rms_norm(x, weight, 1e-5), REFERENCE.rms_norm(x.float(), weight.float(), 1e-5))
    x = random(ops, rows, 2 * width) * 3
    assert_close(ops.swiglu(x), REFERENCE.swiglu(x.float()))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "head_norm", "splits"),
    [(1, 1, 2, False, 8), (6, 2, 38, True, 2), (4, 1, 64, False, 1), (21, 1, 16, False, 1)],
)
def test_attention_over_mixed_steps(ops, monkeypatch, heads, kv_heads, dim, head_norm, splits):
    monkeypatch.setattr("engine._ops.cuda.attention._splits", lambda programs: splits)
    specs = [KVSpec(3, 6), KVSpec(kv_heads, dim)]
    ours, theirs = (each.allocate_cache(specs, 30)[1] for each in (ops, REFERENCE))
    for cache in (ours, theirs):  # a slot that was never written must never reach a result
        cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    weights = [random(ops, dim), random(ops, dim)]
    norms = [HeadNorm(*weights, 1e-6), HeadNorm(*(w.float() for w in weights), 1e-6)]
    our_norm, their_norm = norms if head_norm else (None, None)
    tables, done = torch.randperm(30).view(3, 10), torch.zeros(3, dtype=torch.int64)
    for counts in map(torch.tensor, [(1, 17, 66), (1, 1, 5), (1, 1, 1)]):
        positions = torch.cat([torch.arange(n) + at for n, at in zip(counts, done, strict=True)])
        done += counts
        indices = (positions, torch.arange(3).repeat_interleave(counts), tables)
        angles = torch.rand(len(positions), dim // 2, device=DEVICE) * 7
        batch = Batch(*(t.int().to(DEVICE) for t in indices), angles.cos(), angles.sin())
        qkv = random(ops, len(positions), (heads + 2 * kv_heads) * dim)
        expected = REFERENCE.attention(qkv.float().clone(), theirs, batch, their_norm)
        assert_close(ops.attention(qkv, ours, batch, our_norm), expected)


def test_a_towers_rope_and_attention(ops):
    qkv, angles = random(ops, 9, 3, 3, 24), torch.rand(9, 12, device=DEVICE) * 7
    expected = REFERENCE.rotate(qkv.float().clone(), angles.cos(), angles.sin())
    assert_close(ops.rotate(qkv, angles.cos(), angles.sin()), expected)
    ends = torch.tensor([0, 2, 9, 9], dtype=torch.int32, device=DEVICE)
    items = [REFERENCE.dense_attention(item, 1, 3) for item in expected.split([2, 7])]
    assert_close(ops.packed_attention(qkv, ends, 9), torch.cat(items))


SAMPLING = [
    {"temperature": 0},
    {"temperature": 0, "min_tokens": 2},
    {"temperature": 1.5},
    {"temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.3},
    {"temperature": 3, "top_k": 100},
    {"temperature": 2, "top_p": 0.6},
    {"top_p": 0},
    {"temperature": 2, "min_p": 0.1, "logit_bias": {8999: 14, 3: -5}},
    {"temperature": 0, "presence_penalty": 1, "frequency_penalty": 0.5},
]


@pytest.mark.parametrize("kind", [CudaOps, Ops])
def test_a_batch_gets_the_tokens_of_the_cpus_sampler(kind):
    logits = (torch.randn(len(SAMPLING) + 2, 9001, generator=torch.manual_seed(0)) * 4).round()
    logits[-2, 77], logits[-1, 78] = torch.nan, torch.inf
    logits[:-2, 5000:] += torch.rand(4001)  # with ties and without
    rows, ops = len(logits), kind(DEVICE)
    logits[0, [300, 7000]] = 50

    def samplers():
        return [
            Sampler(SamplingParams(seed=n, **given), row.topk(3).indices, {int(row.argmax())})
            for n, (given, row) in enumerate(zip([*SAMPLING, {}, {}], logits, strict=True))
        ]

    ours, theirs = samplers(), samplers()
    on_device = logits.to(DEVICE)
    batch = DeviceSampler(ops, Stream(ops.device), lambda size: on_device[:size], rows, 9001)
    for _ in range(3):
        *samples, nan, infinite = batch.sample(ours)()
        assert {type(nan), type(infinite)} == {FloatingPointError}
        for sample, our, their, row in zip(samples, ours, theirs, logits.numpy(), strict=False):
            assert sample == their.choose(row), their.params
            our.accept(sample.token), their.accept(sample.token)


@pytest.mark.parametrize("fault", ["wrong", "raises"])
def test_a_kernel_that_fails_its_check_gives_way_to_torch(monkeypatch, caplog, fault):
    class Broken:
        def __getitem__(self, grid):
            return lambda out, *_: out.fill_(1) if fault == "wrong" else 1 / 0

    ops = CudaOps(DEVICE)
    x = random(ops, 3, 8)
    monkeypatch.setattr(kernels, "swiglu", Broken())
    with ops.checking():
        assert_close(ops.swiglu(x), REFERENCE.swiglu(x))
        ops.rms_norm(x, x[0], 1e-6)
    assert_close(ops.swiglu(x[:2]), REFERENCE.swiglu(x[:2]))
    assert ops.failed == {"swiglu"}
    assert "The kernel for swiglu is off" in caplog.text


def test_the_kernels_compile_for_each_gpu_within_its_shared_memory(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.ops.cuda.targets"],
        env=variables | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    names = ["rms_norm", "swiglu", "rotate", "rotate_and_store", "attend", "merge"]
    names += ["adjust", "cut", "weigh", "draw"]
    assert set(done.stdout.split()) == {f"{n}:{sm}" for n in names for sm in (80, 89, 90, 100)}
