"""`dtype=bfloat16` on a CPU, against fp32."""

import itertools

import pytest
import torch

from bench.checkpoints import quantised_copies
from bench.harness.inputs import user
from engine import Engine, RawPrompt
from engine._ops.cpu.bf16 import has_bf16
from engine._ops.cpu.device import CpuOps
from engine._ops.device import DeviceOps
from engine._runner import capacity
from engine._scheduler import pace
from tests.engine.asking import greedy, image, lined_up, logprobs
from tests.engine.models.families.test_families import sound
from tests.engine.schemes import twins

pytestmark = pytest.mark.anyio
needs_bf16 = pytest.mark.skipif(not has_bf16(), reason="needs AVX512-BF16 or AMX")

SHORT, LONG = (RawPrompt([50 + n * 7 % 90 for n in range(count)]) for count in (30, 400))


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture
def ops():
    torch.manual_seed(0)
    ops = CpuOps(threads=2, bf16=True)
    yield ops
    ops.close()


def error(actual, expected):
    return float((actual - expected).norm() / expected.norm())


async def replies(model, **settings):
    async with Engine(model, enable_prefix_caching=False, **settings) as engine:
        found = [logprobs(await engine.generate(each, greedy(4))) for each in (SHORT, LONG)]
        return engine.info.dtype, *found


@needs_bf16
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_towers_matmul_is_within_rounding(ops, dtype):
    reference, shapes = DeviceOps(), [(37, 3), (65, 33), (128, 2048)]
    for (outputs, inputs), rows, gelu in itertools.product(shapes, (1, 48, 131), (False, True)):
        matrix, x = torch.randn(outputs, inputs).to(dtype), torch.randn(rows, inputs)
        bias, residual = torch.randn(outputs) if rows % 2 else None, torch.randn(rows, outputs)
        weight = ops.prefill_weights.for_tower(ops.packer.pack(matrix, bias))
        expected = reference.kernels.linear(x, reference.packer.pack(matrix, bias), gelu=gelu)
        actual = ops.kernels.linear(x, weight, gelu=gelu)
        assert actual.dtype is torch.float32 and 1e-4 < error(actual, expected) < 1e-2
        assert torch.equal(ops.kernels.linear(x, weight, residual.clone(), gelu), residual + actual)


@needs_bf16
def test_only_a_steps_prompt_rows_make_it_bf16(ops):
    weight, x = ops.packer.pack(torch.randn(64, 64)), torch.randn(300, 64)
    exact = ops.kernels.linear(x, weight)
    ops.prefill_weights.register(weight)
    ops.prefill_weights.make_copies()

    def is_exact(prompt_rows, given):
        ops.prefill_weights.begin_step(300, prompt_rows)
        return torch.equal(ops.kernels.linear(x[:given], weight), exact[:given])

    assert is_exact(0, given=300)  # replies and their drafts
    assert is_exact(32, given=300)
    assert not is_exact(33, given=300)
    assert is_exact(100, given=200)  # a layer that takes only the output rows


@needs_bf16
async def test_many_short_runs_of_rows_stay_fp32(tiny_llm, monkeypatch):
    """As do those of recurrent replies that catch up after a rejected draft."""
    monkeypatch.setattr(pace.Pace, "prefill_limit", lambda *_: 1000)
    prompts = [RawPrompt([60 + n, *SHORT.content[:15]]) for n in range(8)]
    found = []
    for dtype in ("auto", "bfloat16"):
        async with Engine(tiny_llm, dtype=dtype) as engine:
            outputs = await lined_up(engine, prompts, greedy(2))
            found.append([logprob for output in outputs for logprob in logprobs(output)])
    assert found[1] == pytest.approx(found[0], abs=1e-5)


@needs_bf16
async def test_a_slow_models_long_prompt_is_still_bf16(tiny_llm, monkeypatch):
    monkeypatch.setattr(pace, "_PREFILL_SECONDS_ALONE", 0)
    bf16, fp32 = await replies(tiny_llm, dtype="bfloat16"), await replies(tiny_llm)
    assert 1e-5 < abs(bf16[2][0] - fp32[2][0]) < 0.2


@needs_bf16
def test_only_the_decoders_full_precision_weights_are_copied(ops):
    matrix = torch.randn(64, 96)
    tower, plain, quantised = (
        ops.packer.pack(matrix),
        ops.packer.pack(matrix),
        ops.packer.pack(matrix, int8=True),
    )
    for weight in (tower, plain, quantised):
        ops.prefill_weights.register(weight)
    ops.prefill_weights.for_tower(tower)
    assert ops.prefill_weights.bytes_needed() == 2 * 64 * 96


@needs_bf16
@pytest.mark.parametrize(
    ("kind", "impl"),
    [
        *[(kind, "auto") for kind in ("smolvlm", "qwen3_5_moe", "gemma4-e2b", "qwen2_audio")],
        ("llava", "transformers"),
    ],
)
async def test_towers_and_long_prompts_are_near_fp32(checkpoint, kind, impl):
    part, seen = sound(1, 1.5) if "audio" in kind else image(1), []
    for dtype in ("auto", "bfloat16"):
        async with Engine(checkpoint(kind), dtype=dtype, model_impl=impl) as engine:
            short, long = [await engine.generate(each, greedy(4)) for each in (SHORT, LONG)]
            seen.append((engine.info.dtype, await engine.encode(part), short, long))
            stored = {"type": "image_embeds", "image_embeds": seen[0][1].to_bytes()}
            assert len((await engine.generate(user(stored, "What?"), greedy(2))).token_ids) == 2
    dtypes, encodings, shorts, longs = zip(*seen, strict=True)
    assert dtypes == ("float32", "bfloat16")
    assert encodings[1].metadata == encodings[0].metadata
    assert encodings[1].embeddings.dtype is torch.float32
    assert 1e-4 < error(encodings[1].embeddings, encodings[0].embeddings) < 0.05
    assert logprobs(shorts[1]) == pytest.approx(logprobs(shorts[0]), abs=1e-5)
    assert 1e-5 < abs(logprobs(longs[1])[0] - logprobs(longs[0])[0]) < 0.2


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
    for dtype in ("auto", "bfloat16"):
        async with Engine(model, dtype=dtype, **settings) as engine:
            found.append(logprobs(await engine.generate(chat, greedy(1), **asked))[0])
    assert 1e-6 < abs(found[0] - found[1]) < 0.2


@needs_bf16
async def test_prompts_stay_fp32_where_a_copy_would_not_fit(tiny_llm, monkeypatch, caplog):
    monkeypatch.setattr(capacity, "host_memory", lambda: (1 << 20, 1 << 30))
    small = {"kv_cache_memory_bytes": 1 << 20}
    bf16 = await replies(tiny_llm, dtype="bfloat16", **small)
    assert bf16[1:] == (await replies(tiny_llm, **small))[1:]
    assert caplog.text.count("Prompts stay in float32") == 1


async def test_a_processor_without_bf16_says_so_and_uses_fp32(tiny_llm, monkeypatch, caplog):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    assert await replies(tiny_llm, dtype="bfloat16") == await replies(tiny_llm)
    assert caplog.text.count("dtype bfloat16 is ignored") == 1
