"""The Triton kernels against the reference: on a GPU, or else in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch

pytest.importorskip("triton")

from engine._ops.cuda.ops import CudaOps
from engine._ops.paging import KVSpec
from engine._ops.reference import Batch, HeadNorm, Ops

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
    ("heads", "kv_heads", "dim", "head_norm", "programs"),
    [(1, 1, 2, False, 256), (6, 2, 38, True, 24), (4, 1, 64, False, 1)],
)
def test_attention_over_mixed_steps(ops, monkeypatch, heads, kv_heads, dim, head_norm, programs):
    monkeypatch.setattr(
        "engine._ops.cuda.ops._PROGRAMS", programs
    )  # with and without split contexts
    specs = [KVSpec(3, 6), KVSpec(kv_heads, dim)]
    ours, theirs = (each.allocate_cache(specs, 30)[1] for each in (ops, REFERENCE))
    for cache in (ours, theirs):  # a slot that was never written must never reach a result
        cache.keys.fill_(torch.nan), cache.values.fill_(torch.nan)
    weights = [random(ops, dim), random(ops, dim)]
    norms = [HeadNorm(*weights, 1e-6), HeadNorm(*(w.float() for w in weights), 1e-6)]
    our_norm, their_norm = norms if head_norm else (None, None)
    tables, done = torch.randperm(30).view(3, 10), torch.zeros(3, dtype=torch.int64)
    for counts in map(torch.tensor, [(1, 17, 66), (1, 1, 2), (1, 1, 1)]):
        positions = torch.cat([torch.arange(n) + at for n, at in zip(counts, done, strict=True)])
        done += counts
        indices = (positions, torch.arange(3).repeat_interleave(counts), tables)
        angles = torch.rand(len(positions), dim // 2, device=DEVICE) * 7
        batch = Batch(*(t.int().to(DEVICE) for t in indices), angles.cos(), angles.sin())
        qkv = random(ops, len(positions), (heads + 2 * kv_heads) * dim)
        expected = REFERENCE.attention(qkv.float().clone(), theirs, batch, their_norm)
        assert_close(ops.attention(qkv, ours, batch, our_norm), expected)


def test_the_kernels_compile_for_hopper(tmp_path):
    variables = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, "-m", "tests.engine.ops.cuda.hopper"],
        env=variables | {"TRITON_CACHE_DIR": str(tmp_path)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    names = {"rms_norm", "swiglu", "rotate_and_store", "attend", "merge"}
    assert set(done.stdout.split()) == names
