"""Models in bf16 on a CPU: when it is chosen, how near it stays to fp32, and that it is stable."""

import json
import shutil

import pytest
import torch

from bench.checkpoints import quantised_copies
from bench.harness.inputs import user
from engine import Engine, RawPrompt, Settings
from engine._models.loader import prefers_bf16
from engine._ops.cpu.variants import fastest_variant
from engine._scheduler.pace import Pace
from tests.engine.asking import greedy, image, lined_up, logprobs
from tests.engine.models.families.test_families import sound
from tests.engine.schemes import twins

pytestmark = pytest.mark.anyio
needs_bf16 = pytest.mark.skipif(
    fastest_variant(allows_bf16=True).dtype is not torch.bfloat16, reason="needs AVX512-BF16"
)

LONG = RawPrompt([50 + n * 7 % 90 for n in range(400)])
MODELS = [
    *[(kind, "auto") for kind in ("smolvlm", "qwen2_5_vl", "qwen3_5_moe", "gemma4-e2b", "llama4")],
    ("qwen2_audio", "auto"),
    ("llava", "transformers"),
]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def media_for(kind):
    return sound(1, 1.5) if "audio" in kind else image(1)


@needs_bf16
@pytest.mark.parametrize(
    ("stated", "settings", "expected"),
    [
        ({"dtype": "bfloat16"}, {}, "bfloat16"),
        ({"torch_dtype": "bfloat16"}, {}, "bfloat16"),
        ({"dtype": "float16"}, {}, "float32"),
        ({"dtype": "float32"}, {}, "float32"),
        ({}, {}, "float32"),
        ({"dtype": "float16"}, {"quantization": "int4"}, "bfloat16"),
        ({"dtype": "float32"}, {"dtype": "bfloat16"}, "bfloat16"),
        ({"dtype": "bfloat16"}, {"dtype": "float32"}, "float32"),
    ],
)
async def test_auto_follows_the_checkpoint(tiny_llm, tmp_path, stated, settings, expected):
    model = shutil.copytree(tiny_llm, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config.pop("dtype", None)
    (model / "config.json").write_text(json.dumps(config | stated))
    async with Engine(model, **{"dtype": "auto"} | settings) as engine:
        assert engine.info.dtype == expected


def test_smolvlm2s_config_means_bf16_though_its_files_are_in_fp32():
    config = {"torch_dtype": "float32", "text_config": {"torch_dtype": "bfloat16"}}
    assert prefers_bf16(Settings(), config)


@needs_bf16
async def test_the_kv_cache_holds_twice_as_much(tiny_llm):
    capacities = []
    for dtype in ("float32", "bfloat16"):
        async with Engine(tiny_llm, dtype=dtype, kv_cache_memory_bytes="3MiB") as engine:
            capacities.append(engine.info.kv_cache_tokens)
    assert capacities[1] == pytest.approx(2 * capacities[0], abs=16)


@needs_bf16
@pytest.mark.parametrize(("kind", "impl"), MODELS)
async def test_towers_and_decoders_are_near_fp32_and_share_encodings(checkpoint, kind, impl):
    encodings, first_logprobs = [], []
    for dtype in ("float32", "bfloat16"):
        async with Engine(checkpoint(kind), dtype=dtype, model_impl=impl) as engine:
            assert engine.info.dtype == dtype
            encodings.append(await engine.encode(media_for(kind)))
            first_logprobs += logprobs(await engine.generate(LONG, greedy(1)))
            stored = {"type": "image_embeds", "image_embeds": encodings[0].to_bytes()}
            assert len((await engine.generate(user(stored, "What?"), greedy(2))).token_ids) == 2
    assert encodings[1].metadata == encodings[0].metadata
    assert 1e-4 < error(encodings[1].embeddings, encodings[0].embeddings) < 0.05
    assert 1e-5 < abs(first_logprobs[1] - first_logprobs[0]) < 0.2


@needs_bf16
@pytest.mark.parametrize(("kind", "impl"), MODELS)
async def test_with_amx_only_the_towers_use_onednn(checkpoint, monkeypatch, kind, impl):
    encodings, replies = [], []
    for has_amx in (False, True):
        monkeypatch.setattr("engine._ops.cpu.device.has_amx", lambda found=has_amx: found)
        async with Engine(checkpoint(kind), dtype="bfloat16", model_impl=impl) as engine:
            encodings.append((await engine.encode(media_for(kind))).embeddings)
            replies.append(logprobs(await engine.generate(LONG, greedy(2))))
    assert 1e-4 < error(encodings[1], encodings[0]) < 0.05
    assert replies[1] == replies[0]


@needs_bf16
@pytest.mark.parametrize("quantization", [None, "int4"])
@pytest.mark.parametrize(("kind", "impl"), MODELS)
async def test_no_bit_depends_on_the_batch_the_caches_or_speculation(
    checkpoint, monkeypatch, kind, impl, quantization
):
    chats = [LONG, user(media_for(kind), "What?"), user("abc " * 30), user("Hi")]
    settings = {"dtype": "bfloat16", "model_impl": impl, "quantization": quantization}
    plain = {"enable_prefix_caching": False, "num_speculative_tokens": 0}
    async with Engine(checkpoint(kind), **settings, **plain) as engine:
        alone = [await engine.generate(chat, greedy(24)) for chat in chats]

    monkeypatch.setattr(Pace, "prefill_limit", lambda *_: 37)
    async with Engine(checkpoint(kind), **settings) as engine:
        batched = await lined_up(engine, chats, greedy(24))
        cached = await lined_up(engine, chats, greedy(24))
    assert cached[0].usage.cached_tokens > 0
    for outputs in (batched, cached):
        assert [each.token_ids for each in outputs] == [each.token_ids for each in alone]
        assert [logprobs(each) for each in outputs] == [logprobs(each) for each in alone]


@needs_bf16
@pytest.mark.parametrize("beside", ["int8", "w4a16", "adapter", "ranks"])
async def test_it_works_beside_other_features(checkpoint, tmp_path, beside):
    model, settings, asked = checkpoint("qwen3_vl"), {"kv_cache_memory_bytes": "16MiB"}, {}
    if beside == "w4a16":
        model, _ = twins(model, tmp_path, beside)
    elif beside == "adapter":
        quantised_copies.adapter(quantised_copies.read(model), tmp_path / "a", 4, 1)
        settings["lora_modules"], asked["adapter"] = {"a": tmp_path / "a"}, "a"
    else:
        settings |= {"quantization": "int8"} if beside == "int8" else {"tensor_parallel_size": 2}
    chat, found = user(image(1), "What is this? " * 20), []
    for dtype in ("float32", "auto"):
        async with Engine(model, dtype=dtype, **settings) as engine:
            found.append(logprobs(await engine.generate(chat, greedy(1), **asked))[0])
    assert 1e-6 < abs(found[0] - found[1]) < 0.2


@pytest.mark.parametrize(("dtype", "num_warnings"), [("auto", 0), ("bfloat16", 1)])
async def test_a_processor_without_bf16_uses_fp32(
    tiny_llm, monkeypatch, caplog, dtype, num_warnings
):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    async with Engine(tiny_llm, dtype=dtype) as engine:
        assert engine.info.dtype == "float32"
    assert caplog.text.count("dtype bfloat16 is ignored") == num_warnings
