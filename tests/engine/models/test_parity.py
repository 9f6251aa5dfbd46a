"""Real checkpoints give the tokens that `transformers` gives in fp32."""

import os
from pathlib import Path

import pytest

import media
from bench.harness.cards import CARDS
from bench.harness.inputs import user
from engine import Engine, SamplingParams
from tests.engine.asking import assert_matches, greedy, image, lined_up
from tests.engine.oracle import oracle
from tests.media.samples import make_video, public_files

pytestmark = pytest.mark.anyio

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ONE_TILE = {"do_image_splitting": False}
COUNT = 40
CHATS = [
    user("Name three rivers, and say where each of them flows."),
    user(image(1, (640, 480), "low"), "Describe this picture."),
    user("Compare", image(2, (300, 500), "low"), "with", image(1, (640, 480), "low"), "."),
]


@pytest.fixture
def anyio_backend():  # the tiny models cover both; this is about numbers
    return "asyncio"


@pytest.fixture(scope="module")
def expected():
    return [oracle(SMOLVLM).greedy(chat, COUNT, **ONE_TILE) for chat in CHATS]


async def test_alone_and_in_a_mixed_batch(expected):
    async with Engine(SMOLVLM, enable_prefix_caching=False, threads=2) as engine:
        alone = [await engine.generate(chat, greedy(COUNT)) for chat in CHATS]
        mixed = await lined_up(engine, CHATS, greedy(COUNT))
    for output, wanted in zip(alone + mixed, expected * 2, strict=True):
        assert_matches(output, wanted)
        assert output.text == oracle(SMOLVLM).tokenizer.decode(wanted[1], skip_special_tokens=True)


async def test_on_a_simulated_gpu(expected, simulator, small_gpu_engine):
    settings = {"max_num_seqs": 3, "kv_cache_memory_bytes": "64MiB", "num_speculative_tokens": 0}
    with simulator.simulate(CARDS["rtx4090"], simulator.Arithmetic.SERVING) as gpu:
        async with small_gpu_engine(SMOLVLM, **settings) as engine:
            outputs = await lined_up(engine, CHATS, greedy(COUNT))
    for output, wanted in zip(outputs, expected, strict=True):
        assert_matches(output, wanted)
    assert gpu.replays > COUNT and not gpu.violations


async def test_in_small_chunks_and_after_preemption(expected):
    block = 16 * 30 * 2 * 3 * 64 * 4
    settings = {"max_num_batched_tokens": 7, "kv_cache_memory_bytes": 13 * block}
    async with Engine(SMOLVLM, enable_prefix_caching=False, **settings) as engine:
        outputs = [await engine.generate(chat, greedy(COUNT)) for chat in CHATS]
        outputs += await lined_up(engine, CHATS[:2] * 2 + CHATS, greedy(COUNT))
        assert engine.stats().preemptions_total
    for output, wanted in zip(outputs, expected + expected[:2] * 2 + expected, strict=True):
        assert_matches(output, wanted)


async def test_an_image_at_full_detail():
    chat = user(image(3, (1024, 250)), "What colours do you see?")
    async with Engine(SMOLVLM) as engine:
        assert_matches(await engine.generate(chat, greedy()), oracle(SMOLVLM).greedy(chat, 8))
        assert engine.stats().encoder_tiles_total == 5


@pytest.mark.skipif("FOVEAL_TEST_MEDIA" not in os.environ, reason="needs FOVEAL_TEST_MEDIA")
async def test_photos():
    async with Engine(SMOLVLM, mm_processor_kwargs=ONE_TILE) as engine:
        for path in public_files("photos/*"):
            chats = [
                user({"type": "image", "image": source}, "Describe this photo.")
                for source in (Path(path), media.decode_image(path.read_bytes()))
            ]
            output = await engine.generate(chats[0], greedy(16))
            assert_matches(output, oracle(SMOLVLM).greedy(chats[1], 16, **ONE_TILE))


async def test_smolvlm2_with_a_video_and_an_image():
    model, data = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", make_video(20, size=(160, 120))
    video = media.decode_video(data, media.probe_video(data), [0, 19])
    metadata = {"total_num_frames": 20, "fps": 10, "duration": 2.0, "frames_indices": [0, 19]}
    chat = user({"type": "video", "video": data}, "What happens?")
    options = {"videos": [[video.frames]], "video_metadata": [[metadata]]}
    async with Engine(model) as engine:
        output = await engine.generate(chat, greedy())
        assert_matches(output, oracle(model).greedy(chat, 8, do_sample_frames=False, **options))
        output = await engine.generate(CHATS[1], greedy())
        assert_matches(output, oracle(model).greedy(CHATS[1], 8, **ONE_TILE))


async def test_a_text_only_model():
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    async with Engine(model) as engine:
        assert_matches(await engine.generate(chat, greedy(24)), oracle(model).greedy(chat, 24))
        answer = await engine.generate(chat[0]["content"], SamplingParams(temperature=0))
    assert "Paris" in answer.text
    assert answer.finish_reason == "stop"
