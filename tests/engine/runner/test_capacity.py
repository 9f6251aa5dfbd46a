from types import SimpleNamespace

import pytest

from bench.harness.inputs import user
from engine import Engine, Settings, StartupError
from engine._ops.paging import KVCacheLayout
from engine._runner import capacity
from tests.engine.asking import greedy, image

GIB = 1 << 30


@pytest.mark.parametrize(
    ("context_gib", "free_gib", "given", "expected_gib"),
    [
        (0.25, 60, {}, 2),
        (16, 60, {}, 16),
        (16, 10, {}, 5),
        (0.25, 2, {}, 1),
        (16, 10, {"max_model_len": 512}, 8),
        (16, 10, {"kv_cache_memory_bytes": "12GiB"}, 12),
    ],
)
def test_the_cpus_kv_cache_follows_the_model_and_the_memory(
    monkeypatch, context_gib, free_gib, given, expected_gib
):
    monkeypatch.setattr(capacity, "host_memory", lambda: (free_gib * GIB, 64 * GIB))
    model = SimpleNamespace(
        info=SimpleNamespace(max_model_len=1024), family=SimpleNamespace(bidirectional_tokens=0)
    )
    model.layout = KVCacheLayout(int(context_gib * GIB) // 64)
    assert capacity.cpu_cache_bytes(model, Settings.resolve(**given)) == expected_gib * GIB


def test_a_containers_limit_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(capacity, "_CGROUP", tmp_path)
    (tmp_path / "memory.max").write_text("max\n")
    assert capacity.host_memory()[1] > GIB
    (tmp_path / "memory.max").write_text("4096\n")
    assert capacity.host_memory() == (0, 4096)


@pytest.mark.anyio
async def test_a_kv_cache_too_large_for_memory_names_its_setting(tiny_llm):
    with pytest.raises(StartupError, match=r"^kv_cache_memory_bytes: 99999.0 GiB .* lower it"):
        async with Engine(tiny_llm, kv_cache_memory_bytes="99999GiB"):
            pass


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize(("items", "encoded"), [(4, 4), (None, 8)])
async def test_the_encoder_cache_holds_several_of_the_largest_images(checkpoint, items, encoded):
    given = {"encoder_cache_items": items} if items else {}
    async with Engine(checkpoint("qwen3_vl"), encoder_cache_bytes=1000, **given) as engine:
        for words in ("Look.", "And now?"):
            for seed in range(4):
                await engine.generate(user(words, image(seed, (900, 900))), greedy(1))
        assert engine.stats().encoder_tiles_total == encoded
