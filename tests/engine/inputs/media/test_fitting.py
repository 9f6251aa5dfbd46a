import io
import logging

import av
import numpy as np
import pytest

from bench.harness.inputs import draw_image, user, video_uri
from engine import ContextLengthError, Engine, InvalidRequestError, RawPrompt, SamplingParams
from engine._inputs.media.fitting import equal_cap
from tests.engine.asking import greedy, image, together, until_idle

pytestmark = pytest.mark.anyio

PART = "messages[0].content[0]"
VIDEO = {"type": "video_url", "video_url": {"url": video_uri(1)}}


async def ask(engine, chat, params, **options):
    async with engine.stream(chat, params, **options) as stream:
        return await stream.read_all(), stream.scaled_media


@pytest.mark.parametrize(
    ("kind", "context", "part"),
    [
        ("qwen3_vl", 64, image(1, (400, 300))),
        ("qwen2_vl", 64, image(1, (400, 300))),
        ("smolvlm", 150, image(1)),  # its embeddings would fit, but not with their marks
        ("smolvlm", 100, image(1)),
        ("llama4", 500, image(1, (700, 700))),
        ("smolvlm", 190, VIDEO),
        ("qwen2_vl", 120, {"type": "video", "video": [draw_image(n, 400, 300) for n in range(4)]}),
    ],
)
@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_media_that_would_not_fit_is_scaled_down(checkpoint, caplog, kind, context, part):
    caplog.set_level(logging.INFO, "foveal")
    async with Engine(checkpoint(kind), max_model_len=context) as engine:
        output, scaled = await ask(engine, user(part), greedy(8))
        assert (len(output.token_ids), list(scaled)) == (8, [PART])
        assert context // 4 < output.usage.prompt_tokens
        assert "{} to {}x{}".format(PART, *scaled[PART]) in caplog.text
        output, _ = await ask(engine, user(part), SamplingParams(ignore_eos=True))
        assert len(output.token_ids) >= context // 8
        await until_idle(engine)


async def test_only_what_the_caller_has_not_sized_is_scaled_and_only_if_it_must(checkpoint):
    small, large = image(2, (64, 64)), image(1, (400, 300))
    async with Engine(checkpoint("qwen3_vl"), max_model_len=70) as engine:
        assert (await ask(engine, user(small), greedy(1)))[1] == {}
        assert list((await ask(engine, user(large, small), greedy(1)))[1]) == [PART]
        for chat, options in (
            (user(large), {"mm_processor_kwargs": {"max_pixels": 400 * 300}}),
            (user("A long chat, and then some more of it.") + user(large), {}),
        ):
            with pytest.raises(InvalidRequestError, match="no tokens left for a reply"):
                await ask(engine, chat, greedy(1), **options)


def test_large_images_share_what_small_ones_leave():
    assert [equal_cap([900, 10, 500], total) for total in (210, 1210, 1410)] == [100, 700, 900]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_max_pixels_bounds_only_the_images_of_qwen3_vl(checkpoint):
    chat = user(image(1, (400, 300)), {"type": "video", "video": [draw_image(1, 200, 100)] * 2})
    async with Engine(checkpoint("qwen3_vl")) as engine:
        usual = (await engine.tokenize(chat)).media_tokens
        bound = await engine.tokenize(chat, mm_processor_kwargs={"max_pixels": 64 * 64})
    assert (bound.media_tokens[0] < usual[0], bound.media_tokens[1]) == (True, usual[1])


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_only_the_options_that_bound_a_part_fix_its_size(checkpoint):
    async with Engine(checkpoint("qwen3_vl"), max_model_len=70) as engine:
        options = {"mm_processor_kwargs": {"min_pixels": 1024}}
        assert PART in (await ask(engine, user(image(1, (400, 300))), greedy(1), **options))[1]
        options = engine._inputs._media_options.read({"max_pixels": 4096}, {}, salt=None)
        assert options.fixed_size == ["image"]


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_a_huge_image_is_halved_before_the_processor_copies_it(checkpoint, monkeypatch):
    monkeypatch.setattr("engine._inputs.media.image_planner._HUGE_PIXELS", 1000)
    chat = user(image(1, (1200, 900)))
    async with Engine(checkpoint("qwen3_vl"), media_memory_bytes="13MB") as engine:
        assert (await engine.generate(chat, greedy(1))).token_ids
    async with Engine(
        checkpoint("qwen3_vl"), media_memory_bytes="13MB", jpeg_draft=False
    ) as engine:
        with pytest.raises(InvalidRequestError, match="media_memory_bytes"):
            await engine.generate(chat, greedy(1))


async def test_a_programs_own_files_wait_for_memory(tiny_vlm, tmp_path):
    draw_image(1, 64, 48).save(path := tmp_path / "padded.jpg")
    path.write_bytes(path.read_bytes() + bytes(1_000_000))
    chats = [user({"type": "image", "image": path, "detail": "low"})] * 12
    async with Engine(tiny_vlm, media_memory_bytes="8MB") as engine:
        assert len({each.text for each in await together(engine, chats, greedy(1))}) == 1


def long_video():
    frames = [np.asarray(draw_image(number, 64, 48)) for number in range(120)]
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("mpeg4", rate=2, width=64, height=48)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return {"type": "video", "video": file.getvalue()}


@pytest.mark.parametrize("kind", ["smolvlm", "qwen3_vl"])
async def test_follow_ups_about_a_long_video_find_it_in_the_caches(checkpoint, kind):
    video = long_video()
    settings = {"max_model_len": 800, "media_io_kwargs": {"video": {"fps": 2}}}
    async with Engine(checkpoint(kind), **settings) as engine:
        first = await engine.generate(user(video, "What?"), greedy(1))
        assert 0 < first.dropped_frames[PART] < 120
        tiles = engine.stats().encoder_tiles_total
        answer = {"role": "assistant", "content": "Shapes."}
        for chat, max_tokens in (
            (user(video, "What?"), 100),
            (user(video, "And what happens after that, and why?"), 8),
            ([*user(video, "What?"), answer, *user("Which colours?")], 30),
        ):
            output = await engine.generate(chat, greedy(max_tokens))
            counted = await engine.tokenize(chat)
            assert output.usage.prompt_tokens == len(counted.token_ids)
            assert output.usage.cached_tokens > counted.media_tokens[0] - 16
            for result in (output, counted, await engine.preprocess(chat)):
                assert result.scaled_media == first.scaled_media
                assert result.dropped_frames == first.dropped_frames
        [embedding] = await engine.embed([user(video)])
        assert embedding.dropped_frames == {"inputs[0][0].content[0]": first.dropped_frames[PART]}
        assert engine.stats().encoder_tiles_total == tiles
        assert "foveal_scaled_media_total 8.0" in engine.metrics()
        assert f"dropped_frames_total {8 * first.dropped_frames[PART]}.0" in engine.metrics()


async def test_a_later_screenshot_never_shrinks_an_earlier_one(checkpoint):
    def turns(count):
        return [message for seed in range(count) for message in user(image(seed, (400, 300)))]

    async with Engine(checkpoint("qwen3_vl"), max_model_len=300) as engine:
        [size] = (await engine.tokenize(turns(1))).media_tokens
        counted = await engine.tokenize(turns(8))
        assert (counted.media_tokens, counted.scaled_media) == ([size] * 8, {})
        with pytest.raises(ContextLengthError):
            await engine.generate(turns(8), greedy(1))

        # A gateway has applied the template, so only the end tokens tell the messages apart.
        place = "<|vision_start|><|image_pad|><|vision_end|>"
        parts = [image(seed, (400, 300)) for seed in range(8)]
        apart = await engine.tokenize(RawPrompt(f"{place}<|im_end|>" * 8, parts, templated=True))
        assert apart.media_tokens == [size] * 8
        assert len((await engine.tokenize(RawPrompt(place * 8, parts))).scaled_media) == 8


async def test_a_setting_refuses_media_instead_of_scaling_it(checkpoint):
    settings = {"max_model_len": 112, "scale_media_to_fit": False}
    async with Engine(checkpoint("qwen3_vl"), **settings) as engine:
        assert (await engine.generate(user(image(2, (64, 64))), greedy(1))).token_ids
        with pytest.raises(ContextLengthError):
            await engine.generate(user(image(1, (800, 600)), image(2, (800, 600))), greedy(1))


async def test_a_count_leaves_the_same_room_for_the_reply_as_a_request(tiny_llm):
    async with Engine(tiny_llm, max_model_len=100) as engine:
        output = await engine.generate("x" * 200, greedy(7), truncate_prompt_tokens=-1)
        counted = await engine.tokenize("x" * 200, truncate_prompt_tokens=-1, max_tokens=7)
    assert output.usage.prompt_tokens == len(counted.token_ids) == 93
