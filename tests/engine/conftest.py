"""The tests of the CUDA path use a real GPU where there is one, and otherwise a simulated one."""

from importlib import import_module

import pytest

from bench.harness.cards import CARDS
from engine import Engine
from tests.engine.gpu import HAS_GPU


@pytest.fixture
def simulator():
    pytest.importorskip("triton")
    if HAS_GPU:
        pytest.skip("the simulator needs a machine that has no GPU")
    return import_module("bench.simulator")  # only now, as it imports Triton


@pytest.fixture
def gpu(request):
    """The simulated device, or None beside a real one. Any violation on it fails the test."""
    if HAS_GPU:
        yield None
        return
    with request.getfixturevalue("simulator").simulate(CARDS["h100"]) as device:
        yield device
    assert not device.violations


@pytest.fixture
def small_gpu_engine(monkeypatch):
    """Makes CUDA engines in fp32, with so few sizes of steps and images that they start quickly."""

    def make(model, tower_budget=144, **settings):
        monkeypatch.setattr("engine._runner.cuda.encoder._BUDGET", tower_budget)
        small = {"kv_cache_memory_bytes": "4MiB", "max_num_seqs": 12, "max_num_batched_tokens": 64}
        return Engine(model, **{"device": "cuda", "dtype": "float32"} | small | settings)

    return make


@pytest.fixture
def on_gpu(gpu, small_gpu_engine):
    return small_gpu_engine
