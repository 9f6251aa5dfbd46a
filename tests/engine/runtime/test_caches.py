"""No cached image is encoded again, no two are confused, and no cache changes an answer."""

import anyio
import numpy as np
import pytest
from PIL import Image

from bench.harness.inputs import data_uri, draw_image, image_part, user
from engine import Engine
from engine._models.families.smolvlm import SmolVlmImageProcessor
from tests.engine.asking import Gate, assert_matches, greedy, image, logprobs, together, until
from tests.engine.oracle import oracle
from tests.media import samples

pytestmark = pytest.mark.anyio

OFF = {"enable_prefix_caching": False, "encoder_cache_bytes": 0, "mm_processor_cache_gb": 0}
TINY = {
    "kv_cache_memory_bytes": 26 * 6144,
    "encoder_cache_bytes": 5000,
    "mm_processor_cache_gb": 100_000 / 2**30,
    "max_num_batched_tokens": 11,
}
CHATS = [
    user(image(1), "What?"),
    user(image(2), "What?"),  # the same size and text
    user(image(1), "And a longer question, for once?"),
    user("First some words.", image(1), "What?"),
    user(image(1), image(2), "What?"),
    user(image(2), image(1), "What?"),
    user("No picture, but more than a block of text."),
]


@pytest.mark.parametrize("settings", [{}, OFF, TINY], ids=["default", "off", "evicting"])
async def test_cold_and_warm_answers_are_those_of_transformers(tiny_vlm, settings):
    async with Engine(tiny_vlm, **settings) as engine:
        outputs = await together(engine, CHATS * 2, greedy(24))
        outputs += [await engine.generate(chat, greedy(24)) for chat in CHATS]
        stats = engine.stats()
    expected = [oracle(tiny_vlm).greedy(chat, 24) for chat in CHATS]
    for output, wanted in zip(outputs, expected * 3, strict=True):
        assert_matches(output, wanted)
    assert len({tuple(wanted[2]) for wanted in expected}) == len(CHATS)
    assert (stats.encoder_tiles_total == 26) == (stats.media_decodes_total == 2) == (not settings)
    assert (stats.cached_tokens_total == 0) == (settings is OFF)
    assert stats.encoder_cache_bytes <= engine.settings.encoder_cache_bytes
    assert stats.media_cache_bytes <= engine.settings.mm_processor_cache_gb * 2**30


async def cost(engine, chat, **options):
    """Decodes, tiles encoded and prompt tokens reused."""
    before = engine.stats()
    output = await engine.generate(chat, greedy(2), **options)
    after = engine.stats()
    return (
        after.media_decodes_total - before.media_decodes_total,
        after.encoder_tiles_total - before.encoder_tiles_total,
        output.usage.cached_tokens,
    )


async def test_what_a_repeat_costs_and_that_a_salt_separates_all_three_caches(tiny_vlm):
    async with Engine(tiny_vlm) as engine:
        assert await cost(engine, CHATS[0]) == (1, 13, 0)
        assert await cost(engine, CHATS[2]) == (0, 0, 144)
        assert await cost(engine, CHATS[3]) == (0, 0, 0)
        assert await cost(engine, CHATS[0], cache_salt="a") == (1, 13, 0)
        assert await cost(engine, CHATS[0], cache_salt="a") == (0, 0, 160)
        assert await cost(engine, CHATS[0], cache_salt="b") == (1, 13, 0)


async def test_an_item_inside_a_reused_prefix_is_not_encoded(tiny_vlm):
    chat = user(image(1), "A question that fills the block after the picture.")
    async with Engine(tiny_vlm, encoder_cache_bytes=0) as engine:
        await cost(engine, chat)
        assert (await cost(engine, chat))[1] == 0


async def test_only_changed_tiles_are_encoded(tiny_vlm):
    screenshot = draw_image(1, 192, 144)
    edited = screenshot.copy()
    edited.paste((0, 0, 0), (60, 60, 80, 80))
    blank = Image.new("RGB", (192, 144), "white")
    still = {"type": "video", "video": [np.asarray(draw_image(2, 64, 48))] * 5}
    async with Engine(tiny_vlm) as engine:
        for part, tiles in [(screenshot, 13), (edited, 2), (blank, 1), (still, 1)]:
            chat = user(part if part is still else {"type": "image", "image": part})
            assert (await cost(engine, chat))[1] == tiles


async def test_a_url_or_path_is_never_a_key(tiny_vlm, tmp_path, origin):
    path, answers = tmp_path / "a.png", []
    async with Engine(tiny_vlm, allowed_media_domains=["127.0.0.1"]) as engine:
        for seed in (1, 2):
            draw_image(seed, 64, 48).save(path)
            for source in (path, origin.serve(path.read_bytes(), path="/a.png")):
                chat = user({"type": "image", "image": source})
                answers.append(logprobs(await engine.generate(chat, greedy())))
        assert engine.stats().media_decodes_total == 2
    assert answers[0] == answers[1] != answers[2] == answers[3]


async def test_options_are_part_of_the_key(tiny_vlm):
    video = user({"type": "video", "video": samples.make_video(30)})
    url = data_uri(draw_image(1, 128, 96))
    async with Engine(tiny_vlm) as engine:
        outputs = [
            await engine.generate(video, greedy(), media_io_kwargs={"video": sampling})
            for sampling in ({"num_frames": 2}, {"num_frames": 4}, {"fps": 2})
        ]
        outputs += [
            await engine.generate(user(image_part(url, d)), greedy()) for d in ("low", "high")
        ]
        assert engine.stats().media_decodes_total == 5
    assert len({output.usage.prompt_tokens for output in outputs}) == 5


async def test_concurrent_requests_share_one_load_that_outlives_the_first(tiny_vlm, monkeypatch):
    gate = Gate(monkeypatch, SmolVlmImageProcessor, "process")
    async with Engine(tiny_vlm, cpu_workers=2, mm_processor_cache_gb=0) as engine:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(lambda: engine.generate(CHATS[0], greedy(), request_id="first"))
            await gate.reached()
            held = engine.stats().media_bytes_held
            tasks.start_soon(together, engine, [CHATS[0]] * 3, greedy())
            await until(lambda: engine.stats().media_bytes_held == 4 * held)
            await anyio.wait_all_tasks_blocked()
            assert engine.abort("first")
            await anyio.wait_all_tasks_blocked()
            gate.open()
        stats = engine.stats()
    assert (gate.calls, stats.encoder_tiles_total, stats.generated_tokens_total) == (1, 13, 24)
