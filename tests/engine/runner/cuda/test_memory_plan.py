"""The start-up shares out a card's memory, or says what to change. All cards here are simulated."""

import logging
import re
from unittest import mock

import pytest
import torch
import transformers

from bench.checkpoints import random_model, tiny
from bench.harness.cards import CARDS
from bench.harness.inputs import draw_image, user
from engine import Engine, InvalidRequestError, RawPrompt, StartupError
from engine._ops.reference.kernels import TorchKernels
from engine._runner.cuda import memory_plan, steps
from tests.engine.asking import greedy, image

pytestmark = pytest.mark.anyio

MIB = 1 << 20
# Two layers with Qwen3-VL-8B's widths and KV cache, and a tower of three blocks with its widths.
SHORT = random_model.ModelShape(
    32000, (2, 4096, 12288, 144, 144, 128), (3, 1152, 4304, 16), deepstack=(0, 1, 2)
)
SMALL_STEPS = {"max_num_seqs": 2, "max_num_batched_tokens": 64, "num_speculative_tokens": 0}


@pytest.fixture
def anyio_backend():  # this is about the scheduler thread
    return "asyncio"


@pytest.fixture(scope="module")
def short(tmp_path_factory):
    return random_model.describe(tmp_path_factory.mktemp("short"), SHORT)


@pytest.fixture
def card(simulator, caplog, monkeypatch):
    """Enters a card with that many MiB, on which engines load weights without values."""
    caplog.set_level(logging.INFO, "foveal")
    monkeypatch.setenv("FOVEAL_DTYPE", "auto")
    random_model.install_without_values()
    yield lambda memory_mib: simulator.simulate(
        CARDS["rtx4090"]._replace(memory_mib=memory_mib), simulator.Arithmetic.NEVER
    )
    mock.patch.stopall()


def logged_plan(caplog):
    table = next(each for each in reversed(caplog.messages) if each.startswith("GPU memory plan"))
    rows = re.findall(r"^  (\D+?)(?: \d+ tokens)? +([\d,]+)$", table, re.MULTILINE)
    return {name: int(size.replace(",", "")) for name, size in rows}


async def test_a_large_card_limits_no_image_and_caches_four(short, card, caplog):
    with card(24000) as gpu:
        async with Engine(short, device="cuda", **SMALL_STEPS) as engine:
            assert engine.info.max_image_tokens is None
            assert f"KV cache: {engine.info.kv_cache_tokens} tokens" in caplog.text
    plan = logged_plan(caplog)
    assert plan["Encoder cache"] == 4 * 16384 * 4 * 4096 * 2 / MIB
    assert plan.pop("Total") == 24000 == pytest.approx(sum(plan.values()), abs=len(plan))
    assert plan["Unused"] == pytest.approx(2400, abs=3) and not gpu.violations


@pytest.mark.parametrize("others_mib", [0, 7000])
async def test_engines_that_share_a_card_each_take_one_part(short, card, caplog, others_mib):
    """An earlier engine has allocated only some of its part, and the rest must stay free."""
    with card(24000) as gpu:

        def mem_get_info():
            return gpu.allocator.free_bytes - others_mib * MIB, gpu.allocator.total_bytes

        with mock.patch.object(torch.cuda, "mem_get_info", mem_get_info):
            async with Engine(short, device="cuda", engines_per_device=2, **SMALL_STEPS):
                plan = logged_plan(caplog)
    assert 10000 < plan["Total"] - plan["Unused"] - others_mib <= 0.9 * 24000 / 2


async def test_on_a_small_card_images_shrink_and_the_kv_cache_keeps_its_floor(short, card):
    photo = {"type": "image", "image": draw_image(1, 4032, 3024)}
    frames = {"type": "video", "video": [draw_image(n, 4032, 3024) for n in range(2)]}
    with card(8000) as gpu:
        async with Engine(short, device="cuda", **SMALL_STEPS) as engine:
            limit = engine.info.max_image_tokens
            assert engine.info.kv_cache_tokens >= 16384 and 2048 < limit < 11000
            for part in (photo, frames):
                async with engine.stream(user(part), greedy(1)) as stream:
                    [(width, height)] = stream.scaled_media.values()
                    assert 0.8 * limit < width * height / 32**2 <= limit
                    await stream.read_all()
            async with engine.stream(user(image(1, (1024, 768))), greedy(1)) as stream:
                assert not stream.scaled_media
            with pytest.raises(InvalidRequestError, match=f"more than the {limit} that this GPU"):
                await engine.generate(user(photo), mm_processor_kwargs={"max_pixels": 4096**2})
            with pytest.raises(InvalidRequestError, match="memory for"):
                await engine.encode(photo)
    assert gpu.allocator.peak_used_bytes <= 0.9 * 8000 * MIB and not gpu.violations


async def test_images_of_growing_sizes_stay_within_the_plan(short, card):
    with card(8000) as gpu:
        async with Engine(short, device="cuda", **SMALL_STEPS) as engine:
            planned = gpu.allocator.reserved_bytes
            for side in range(1500, 3001, 300):
                await engine.generate(user(image(side, (side, side))), greedy(1))
            assert gpu.allocator.reserved_bytes < planned + 64 * MIB


@pytest.mark.skipif(not hasattr(transformers, "Qwen4Config"), reason="it lacks Qwen4")
async def test_indexed_attention_in_a_long_context_stays_within_the_plan(
    tmp_path, simulator, caplog
):
    """As in the published model, a step from the start of a prompt is within the budget."""
    caplog.set_level(logging.INFO, "foveal")
    fields = tiny.qwen_config_fields("qwen4_text") | {"indexer_budget": 128, "head_dim": 256}
    fields |= {"num_hidden_layers": 3, "max_position_embeddings": 1024}
    fields["rope_parameters"]["partial_rotary_factor"] = 1 / 32
    model = tiny.text_model(tmp_path, "qwen4_text", **fields)
    settings = SMALL_STEPS | {"max_num_batched_tokens": 128, "kv_cache_memory_bytes": "16MiB"}
    with simulator.simulate(CARDS["rtx4090"], simulator.Arithmetic.NEVER) as gpu:
        async with Engine(model, device="cuda", **settings) as engine:
            planned = logged_plan(caplog).get("Activations of the largest step", 0) * MIB
            torch.cuda.empty_cache()
            idle = gpu.allocator.reserved_bytes
            await engine.generate(RawPrompt([5] * 800), greedy(1))
            assert 32 * MIB < gpu.allocator.reserved_bytes - idle <= planned + 4 * MIB


async def test_the_checks_at_start_up_keep_nothing_from_the_kv_cache(short, card, monkeypatch):
    async def kv_cache_tokens():
        with card(8000):
            async with Engine(short, device="cuda", **SMALL_STEPS) as engine:
                return engine.info.kv_cache_tokens

    def hungry(ops, qkv, *args, **options):
        qkv.new_empty(3 << 30, dtype=torch.uint8)
        return attention(ops, qkv, *args, **options)

    usual, attention = await kv_cache_tokens(), TorchKernels.attention
    monkeypatch.setattr(TorchKernels, "attention", hungry)
    assert await kv_cache_tokens() == usual


async def test_checking_a_step_of_8192_tokens_takes_memory_in_proportion(
    tmp_path, card, monkeypatch
):
    """With every score in memory at once, the check alone would take 16 GiB."""
    shape = SHORT._replace(text=(1, 4096, 12288, 32, 8, 128), most_pixels=512**2)
    monkeypatch.setattr(steps, "_mixed_row_counts", lambda max_rows: [max_rows])
    settings = SMALL_STEPS | {"max_num_batched_tokens": 8192}
    with card(6000):
        async with Engine(
            random_model.describe(tmp_path, shape), device="cuda", **settings
        ) as engine:
            assert engine.info.kv_cache_tokens > 16384


@pytest.mark.parametrize(
    ("memory_mib", "settings", "message"),
    [
        (
            2000,
            {},
            r"^model: the GPU has too little memory for its weights; .*set quantization=fp8",
        ),
        (4500, {}, r"^model: .* for \d+ tokens, and needs 2048.* raise gpu_memory_utilization"),
        (
            8000,
            {"gpu_memory_utilization": 0.1},
            r"Of the 0.8 GiB that gpu_memory_utilization allows",
        ),
        (8000, {"max_model_len": 40000}, r"^max_model_len: .* needs 40000.*kv_cache_dtype=fp8"),
        (8000, {"kv_cache_memory_bytes": "6GiB"}, r"^kv_cache_memory_bytes: 6.0 GiB do not fit"),
        (8000, {"encoder_cache_bytes": "6GiB"}, r"^model: .*lower encoder_cache_bytes"),
        (
            4500,
            {"max_num_batched_tokens": 65536},
            r"too little memory for a dummy run .*max_num_batched",
        ),
    ],
)
async def test_what_does_not_fit_says_what_to_change(short, card, memory_mib, settings, message):
    with card(memory_mib), pytest.raises(StartupError, match=message):
        async with Engine(short, device="cuda", **SMALL_STEPS | settings):
            pass


@pytest.mark.skipif(not hasattr(transformers, "Qwen4Config"), reason="it lacks Qwen4")
async def test_no_remedy_is_a_setting_that_the_model_refuses(checkpoint):
    """An FP8 cache would hold this context, and a second GPU would too."""

    async def advice(kind, **settings):
        async with Engine(checkpoint(kind), **settings) as engine:
            model, settings = engine._inputs._model, engine.settings
            plan = memory_plan.MemoryPlan(total=0, unused=0, external=0, weights=0)
            too_little = memory_plan.kv_bytes_needed(settings.max_model_len, model, settings) - 1
            with pytest.raises(StartupError) as refusal:
                memory_plan.check_kv_cache(model, settings, plan, too_little)
            return str(refusal.value), memory_plan.advice_for_larger_images(model, settings)

    refusal, warning = await advice("qwen4", max_model_len=512)
    assert "kv_cache_dtype" not in refusal + warning
    assert "tensor_parallel_size" in refusal
    refusal, warning = await advice("llava", max_model_len=512, model_impl="transformers")
    assert "kv_cache_dtype=fp8" in refusal and "kv_cache_dtype=fp8" in warning
    assert "tensor_parallel_size" not in refusal


async def test_the_context_that_a_refusal_names_does_start(short, card):
    with card(8000), pytest.raises(StartupError) as refusal:
        async with Engine(short, device="cuda", max_model_len=100000, **SMALL_STEPS):
            pass
    context = int(re.search(r"set max_model_len=(\d+)", str(refusal.value))[1])
    with card(8000):
        async with Engine(short, device="cuda", max_model_len=context, **SMALL_STEPS) as engine:
            assert engine.info.max_model_len == context > 16384
