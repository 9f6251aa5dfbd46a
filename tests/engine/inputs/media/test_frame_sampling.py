"""A video as frames, and the ways to say which frames are used."""

import base64

import pytest

from bench.harness.inputs import draw_image, user
from engine import Engine, InvalidRequestError
from engine._inputs.chat.parts import MAX_FRAMES
from tests.engine.asking import assert_matches, greedy, until_idle
from tests.engine.oracle import oracle
from tests.media.samples import data_uri, encode, make_video

pytestmark = pytest.mark.anyio

JPEGS = [encode(draw_image(seed, 64, 48), "JPEG") for seed in range(8)]
CLIP = make_video(30)  # 3 seconds


def video(source, **more):
    return {"type": "video", "video": source, **more}


async def seconds(engine, *parts, io=None, **processor):
    """When each frame in the prompt is shown."""
    tokens = await engine.tokenize(user(*parts), media_io_kwargs=io, mm_processor_kwargs=processor)
    text = oracle(engine.settings.model).tokenizer.decode(tokens.token_ids)
    return [int(piece[:2]) for piece in text.split("from 00:")[1:]]


async def test_each_way_to_sample_a_file(tiny_vlm):
    async with Engine(tiny_vlm, media_io_kwargs={"video": {"num_frames": 2}}) as engine:
        for options, count in [
            ({}, 2),
            ({"io": {"video": {"num_frames": -1}}}, 3),  # the checkpoint's
            ({"io": {"video": {"num_frames": -1, "fps": 2}}}, 6),
            ({"fps": 2, "do_sample_frames": True}, 6),
            ({"fps": 2, "io": {"num_frames": 4}}, 4),
            ({"num_frames": 5}, 5),
            ({"do_sample_frames": False}, 2),
            ({"do_sample_frames": False, "io": {"num_frames": -1}}, 30),
        ]:
            assert len(await seconds(engine, video(CLIP), **options)) == count, options
        assert len(await seconds(engine, video(CLIP, fps=3))) == 9
        assert len(await seconds(engine, video(CLIP, fps=3), io={"num_frames": 4})) == 4
        assert len(await seconds(engine, video(CLIP), video(CLIP), fps=[1, 2])) == 3 + 6
        with pytest.raises(InvalidRequestError, match=r"^mm_processor_kwargs.fps: .*each video"):
            await seconds(engine, *[video(CLIP)] * 3, fps=[1, 2])
        for wrong in ({"fps": 0}, {"num_frames": -2}, {"do_sample_frames": "no"}):
            with pytest.raises(InvalidRequestError, match=f"^mm_processor_kwargs.{min(wrong)}"):
                await seconds(engine, video(CLIP), **wrong)


async def test_frames_are_all_used_at_their_rate_unless_the_request_samples_them(tiny_vlm):
    async with Engine(tiny_vlm, media_io_kwargs={"fps": 5, "num_frames": 2}) as engine:
        for options, times in [
            ({}, range(8)),
            ({"fps": [0.5], "do_sample_frames": False}, range(0, 16, 2)),
            ({"fps": 0.5, "do_sample_frames": True}, range(0, 16, 2)),
            ({"io": {"video": {"fps": 0.5, "num_frames": -1}}}, range(0, 16, 2)),
            ({"io": {"num_frames": 2}}, [0, 7]),
            ({"io": {"fps": 1}, "fps": 0.25, "do_sample_frames": True}, [0, 7]),
        ]:
            assert await seconds(engine, video(JPEGS), **options) == list(times), options
        assert len(await seconds(engine, video(JPEGS, fps=4), do_sample_frames=True)) == 2


async def test_too_many_frames_are_refused_before_any_is_loaded(tiny_vlm):
    half = video(["data:,"] * (MAX_FRAMES // 2 + 1))
    async with Engine(tiny_vlm) as engine:
        for chat in (user(half, half), user(video("data:video/jpeg;base64," + "," * 10**6))):
            with pytest.raises(InvalidRequestError, match="may list 2,048 frames"):
                await engine.tokenize(chat)


async def test_every_form_of_listed_frames_gives_one_answer(checkpoint, origin):
    urls = [origin.serve(JPEGS[0]), *map(data_uri, JPEGS[1:])]
    joined = "data:video/jpeg;base64," + ",".join(base64.b64encode(j).decode() for j in JPEGS)
    async with Engine(checkpoint("qwen3_vl"), allowed_media_domains=["127.0.0.1"]) as engine:
        chat = user(video(JPEGS, fps=2))
        output = await engine.generate(chat, greedy())
        values = [token.logprob for token in output.logprobs]
        expected = (await engine.tokenize(chat)).token_ids, output.token_ids, values
        for part, options in [
            (video(urls, fps=2), None),
            ({"type": "video_url", "video_url": {"url": urls, "fps": 2}}, None),
            ({"type": "video_url", "video_url": {"url": joined}}, {"fps": [2.0]}),
        ]:
            output = await engine.generate(user(part), greedy(), mm_processor_kwargs=options)
            assert_matches(output, expected)
        for frames, cause in [
            ([urls[1], origin.serve(b"", status=404)], r"content\[0\]\[1\]: .*404"),
            ([urls[1], "frame.jpg"], "allowed_local_media_path"),
            ([urls[1], data_uri(b"%PDF-1.4")], r"content\[0\]: frame 1: .*PDF"),
            ([urls[1], data_uri(encode(draw_image(1, 48, 48)))], "all of one size"),
        ]:
            with pytest.raises(InvalidRequestError, match=cause):
                await engine.generate(user(video(frames)), greedy())
        await until_idle(engine)
