"""A chat that outgrows the context loses its oldest media and turns, if it asks to."""

import copy
import io
import re

import pytest

from bench.harness.inputs import draw_image, user
from engine import ContextLengthError, Engine, InvalidRequestError, RawPrompt
from tests.engine.asking import greedy, image, until_idle
from tests.engine.inputs.media.test_video_ranges import talkie

pytestmark = pytest.mark.anyio

SYSTEM = {"role": "system", "content": "Say what has changed. " * 4}
REPLY = {"role": "assistant", "content": "Nothing."}


@pytest.fixture
async def engine(checkpoint):
    async with Engine(checkpoint("qwen3_vl"), max_model_len=1024) as started:
        yield started
        await until_idle(started)


def frames(count, size=(256, 256)):
    turns = [
        message for seed in range(count) for message in (*user(image(seed, size), "Now?"), REPLY)
    ]
    return [SYSTEM, *turns[:-1]]


def without(chat, dropped):
    """Do what the manual says that `dropped_input` means."""
    chat = [{**message, "content": copy.copy(message.get("content"))} for message in chat]
    for path in reversed(dropped):
        message, *part = map(int, re.findall(r"\d+", path))
        if part:
            del chat[message]["content"][part[0]]
        else:
            del chat[message]
    return chat


async def shortened(engine, chat, **options):
    """Return what was dropped, once the reply is seen to be that of the rest sent whole."""
    output = await engine.generate(chat, greedy(4), **options or {"truncation": "auto"})
    expected = await engine.generate(without(chat, output.dropped_input), greedy(4))
    assert output.token_ids == expected.token_ids
    assert output.usage.prompt_tokens == expected.usage.prompt_tokens
    return list(output.dropped_input)


async def test_media_goes_first_and_then_turns(engine):
    assert await shortened(engine, frames(8)) == []
    with pytest.raises(ContextLengthError):
        await engine.generate(frames(10), greedy(4))
    assert await shortened(engine, frames(10)) == [
        f"messages[{2 * n + 1}].content[0]" for n in range(8)
    ]
    dropped = await shortened(engine, frames(300))
    assert dropped[:2] == ["messages[1]", "messages[2]"]
    assert not any(path.startswith("messages[599]") for path in dropped)


async def test_a_chat_that_just_fits_loses_nothing(engine):
    chat = [SYSTEM, *user("a" * 100), REPLY, *user("b")]
    num_spare = 1020 - len((await engine.tokenize(chat)).token_ids)
    assert await shortened(engine, [*chat[:-1], *user("b" * (num_spare + 1))]) == []
    dropped = await shortened(engine, [*chat[:-1], *user("b" * (num_spare + 2))])
    assert dropped == ["messages[1]", "messages[2]"]


async def test_one_old_image_goes_before_any_text(engine):
    chat = [*frames(1, (448, 448)), *[REPLY, *user("a" * 90)] * 7]
    assert await shortened(engine, chat) == ["messages[1].content[0]"]


async def test_an_agent_keeps_its_task_and_each_call_keeps_its_result(engine):
    chat = [SYSTEM, *user("An old task."), REPLY, *user("Open the door.")]
    for step in range(40):
        call = {"id": f"c{step}", "function": {"name": "look", "arguments": "{}"}}
        chat.append({"role": "assistant", "content": "I look.", "tool_calls": [call]})
        chat.append({"role": "tool", "tool_call_id": f"c{step}", "content": [image(step)]})
    kept = without(chat, await shortened(engine, chat))
    assert [message["role"] for message in kept[:4]] == ["system", "user", "assistant", "tool"]
    assert kept[1] == chat[3]
    assert len(kept) < 40


async def test_the_last_images_are_kept_in_batches(engine):
    for count, num_dropped in [(3, 0), (5, 0), (6, 3), (8, 3), (9, 6)]:
        dropped = await shortened(engine, frames(count, (64, 64)), keep_last_images=3)
        assert len(dropped) == num_dropped
    assert await shortened(engine, user(image(1), image(2), "Both?"), keep_last_images=0) == []


async def test_errors_and_notices_name_places_in_the_whole_chat(engine):
    chat = frames(60)
    chat[1]["content"][0] = {"type": "image", "image": b"long gone"}
    chat[-1]["content"][1:] = [{"type": "text", "text": "Now?", "mood": "calm"}]
    output = await engine.generate(chat, greedy(1), truncation="auto")
    assert output.ignored_fields == ("messages[119].content[1].mood",)
    chat[-1]["content"][0] = {"type": "image", "image": b"no image"}
    with pytest.raises(InvalidRequestError, match=r"^messages\[119\]\.content\[0\]: expected an"):
        await engine.generate(chat, greedy(1), truncation="auto")
    with pytest.raises(ContextLengthError):
        await engine.generate([*frames(3), REPLY, *user("a" * 2000)], greedy(1), truncation="auto")
    with pytest.raises(InvalidRequestError, match=r"^truncation: only a chat"):
        await engine.generate(RawPrompt("a"), greedy(1), truncation="auto")


async def test_a_limit_on_items_counts_too_and_no_url_is_fetched_twice(checkpoint, origin):
    settings = {"limit_mm_per_prompt": {"image": 4}, "allowed_media_domains": "127.0.0.1"}
    chat = frames(40)
    for index, message in enumerate(chat[1::2]):
        draw_image(index, 64, 64).save(file := io.BytesIO(), "PNG")
        message["content"][0] = {"type": "image", "image": origin.serve(file.getvalue())}
    async with Engine(checkpoint("qwen3_vl"), max_media_items=6, **settings) as engine:
        output = await engine.generate(chat, greedy(1), truncation="auto")
        assert len(output.dropped_input) == 36
        assert len(origin.requests) == 8
        await until_idle(engine)


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.parametrize("kind", ["qwen3_vl", "gemma4-e2b", "qwen3_5"])
async def test_a_turn_has_a_steady_cost_and_the_system_prompt_stays_cached(checkpoint, kind):
    chat = frames(60)
    usages = []
    async with Engine(checkpoint(kind), max_model_len=1536, kv_cache_memory_bytes="4MiB") as engine:
        for end in range(2, len(chat) + 1, 2):
            usages.append((await engine.generate(chat[:end], greedy(1), truncation="auto")).usage)
        assert engine.stats().encoder_tiles_total == 60
    tokens_per_turn = usages[1].prompt_tokens - usages[0].prompt_tokens
    assert sum(use.prompt_tokens - use.cached_tokens for use in usages) < 3 * 60 * tokens_per_turn
    assert min(usage.cached_tokens for usage in usages[1:]) >= 80


async def test_a_sound_track_counts_towards_the_limits(checkpoint):
    clip = {"type": "video", "video": talkie(1), "use_audio_in_video": True}
    chat = [*user(clip), REPLY] * 3 + user(clip)
    async with Engine(checkpoint("gemma4-e2b"), limit_mm_per_prompt={"audio": 2}) as engine:
        assert await shortened(engine, chat) == [f"messages[{n}].content[0]" for n in (0, 2)]
