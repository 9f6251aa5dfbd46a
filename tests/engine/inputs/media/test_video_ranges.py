"""A range of a video, a list of frames with timestamps, and a video's sound."""

import re

import numpy as np
import pytest
import torch
from transformers.video_utils import VideoMetadata

import media
from bench.harness.inputs import draw_image, user
from engine import Engine, InvalidRequestError, RawPrompt, StartupError
from media import _local_file
from tests.engine.asking import assert_matches, greedy
from tests.engine.oracle import oracle
from tests.media.samples import data_uri, make_video, with_sound_track

pytestmark = pytest.mark.anyio

CLIP = make_video(240, fps=2)  # It lasts two minutes, and no two frames are alike.
FRAMES = [draw_image(seed, 64, 48) for seed in range(4)]
SOUND = np.random.default_rng(0).uniform(-0.5, 0.5, 10 * 16000).astype(np.float32)


@pytest.fixture(scope="module")
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(scope="module")
async def engine(tiny_vlm):
    async with Engine(tiny_vlm, allowed_media_domains=["127.0.0.1"]) as engine:
        yield engine


@pytest.fixture(scope="module")
async def gemma(checkpoint):
    async with Engine(checkpoint("gemma4-e2b"), allowed_media_domains=["127.0.0.1"]) as engine:
        yield engine


def video(source=CLIP, **more):
    return {"type": "video", "video": source, **more}


def talkie(seconds):
    """A clip whose sound track is the start of `SOUND`, sample for sample."""
    return with_sound_track(make_video(10 * seconds), SOUND[: seconds * 16000], "mov", "pcm_f32le")


async def prompt_text(engine, part, **options):
    tokens = await engine.tokenize(user(part), **options)
    return await engine.detokenize(tokens.token_ids)


async def seconds(engine, part, **sampling):
    """When SmolVLM's prompt says that each frame is shown."""
    text = await prompt_text(engine, part, media_io_kwargs=sampling)
    return [60 * int(m) + int(s) for m, s in re.findall(r"from (\d+):(\d\d):", text)]


def counter(engine, name):
    return int(float(re.search(rf"^\w*{name} (\S+)", engine.metrics(), re.M)[1]))


async def tiles_encoded(engine, part, **options):
    before = counter(engine, "encoder_tiles_total")
    await engine.generate(user(part), greedy(1), **options)
    return counter(engine, "encoder_tiles_total") - before


async def test_every_way_to_give_a_range(engine, origin):
    url = origin.serve(CLIP)
    for part in [
        video(start=70, end=73),
        video(start=np.float64(69.5), end=72.5),
        {"type": "video_url", "video_url": {"url": url, "start": 70, "end": 73}},
        {"type": "video_url", "video_url": {"url": url, "end": 73}, "start": 70, "end": 99},
        video(f"{url}#t=70,73"),
        video(f"{url}#id=a&t=npt:1:10,0:01:13.0"),
        video(f"{data_uri(CLIP)}#t=70%2C73"),
    ]:
        assert await seconds(engine, part) == [70, 71, 72]
    for part in (video(start=118), video(start=118, end=1e6), video(f"{url}#t=118")):
        assert await seconds(engine, part) == [118, 119]
    for part in (video(end=2), video(f"{url}#t=,2")):
        assert await seconds(engine, part) == [0, 1]


async def test_frames_lie_on_a_grid_that_starts_with_the_video(engine):
    for part, sampling, expected in [
        (video(start=11, end=31, fps=0.2), {}, [15, 20, 25, 30]),
        (video(start=11, end=31), {"num_frames": 4}, [16, 24]),
        (video(start=11, end=27), {"num_frames": 4}, [12, 16, 20, 24]),
        (video(start=11, end=31), {"fps": 0.2, "num_frames": 3}, [20, 30]),
        (video(start=11, end=13), {"num_frames": 99}, [11, 11, 12, 12]),  # The clip has no more.
        (video(start=11, end=12, fps=4), {}, [11, 11, 11, 11]),
        (video(start=11, end=13, fps=0.1), {}, [11]),
        (video(start=11, end=13.4), {}, [11, 12, 13]),
    ]:
        assert await seconds(engine, part, **sampling) == expected


async def test_timestamps_and_a_range_give_the_answers_of_transformers(checkpoint):
    indices = [140, 144, 148, 152]
    frames = media.decode_video(CLIP, media.probe_video(CLIP), indices).frames
    metadata = VideoMetadata(240, fps=2, duration=120, frames_indices=indices)
    model = checkpoint("qwen3_vl")
    options = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
    expected = oracle(model).greedy(user(video()), 4, **options)
    async with Engine(model) as engine:
        listed = video(list(frames), timestamps=[70, 72, 74, 76])
        assert_matches(await engine.generate(user(listed), greedy(4)), expected)

        indices = [144, 148, 152, 156]
        options["videos"] = [media.decode_video(CLIP, media.probe_video(CLIP), indices).frames]
        options["video_metadata"] = [VideoMetadata(240, fps=2, frames_indices=indices)]
        expected = oracle(model).greedy(user(video()), 4, **options)
        output = await engine.generate(user(video(start=71, end=79, fps=0.5)), greedy(4))
        assert_matches(output, expected)


async def test_a_sliding_window_encodes_only_its_new_frames(engine):
    assert await tiles_encoded(engine, video(start=40, end=46)) == 6
    assert await tiles_encoded(engine, video(start=41.3, end=47.3)) == 2
    assert await tiles_encoded(engine, video(start=39, end=47, fps=0.5)) == 0


@pytest.mark.parametrize("kind", ["qwen2_5_vl", "qwen3_vl"])
async def test_pairs_of_frames_keep_their_partners_and_their_size(checkpoint, kind):
    clip = make_video(60, fps=2, size=(320, 240))
    # On Qwen3-VL this bounds the whole clip, so a frame's size depends on their number.
    options = {"mm_processor_kwargs": {"size": {"longest_edge": 9 * 128 * 96}}}
    if kind == "qwen2_5_vl":
        options = {"mm_processor_kwargs": {"max_pixels": 128 * 96}}
    async with Engine(checkpoint(kind)) as engine:
        counts = [
            await tiles_encoded(engine, video(clip, start=start, end=start + 8, fps=1), **options)
            for start in (10, 12, 13, 14)
        ]
        # The window from 13 has the frames at 13 and at 20 alone in their tiles.
        assert counts == [4, 1, 2, 1]
        if kind == "qwen2_5_vl":
            inputs = await engine.preprocess(user(video(clip, start=13, end=29, fps=0.25)))
            assert inputs.media["video"].tensors["second_per_grid_ts"].tolist() == [8]
            with pytest.raises(InvalidRequestError, match="within 1,000,000 s"):
                await engine.tokenize(user(video(FRAMES[:2], timestamps=[0, 1e8])))


async def test_a_range_that_does_not_fit_doubles_its_step(checkpoint):
    async with Engine(checkpoint("qwen2_5_vl"), max_model_len=200) as engine:
        inputs = await engine.preprocess(user(video(start=0, end=64)))  # That is 128 frames.
        [seconds_per_pair] = inputs.media["video"].tensors["second_per_grid_ts"].tolist()
        assert seconds_per_pair in (2, 4, 8)
        assert inputs.dropped_frames == {"messages[0].content[0]": 128 - 128 / seconds_per_pair}


async def test_a_list_of_frames_brings_its_timestamps(engine):
    part = video(FRAMES, timestamps=[61, 62.5, 70, 3600])
    assert await seconds(engine, part) == [61, 62, 70, 3600]
    assert await seconds(engine, part, num_frames=2) == [61, 3600]
    assert await seconds(engine, video(FRAMES, timestamps=np.arange(4.0) * 5)) == [0, 5, 10, 15]
    assert await seconds(engine, video(FRAMES[:1], timestamps=[9])) == [9]


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (video(start=120), "starts at 120 s, but the video is only 120 s long"),
        (video(start=5, end=5), "the end, 5 s, must be after the start, 5 s"),
        (video(end=0), "must be after the start"),
        (video(start=-1), r"\.start: Expected `float` >= 0"),
        (video(end=float("nan")), r"\.end: Expected `float`"),
        (video(start="1:30"), r"\.start: Expected `float"),
        (video("data:,#t=1m30s"), "cannot read #t='1m30s'"),
        (video("data:,#t=1:75"), "cannot read #t="),
        (video("data:,#t=9,3"), "must be after the start"),
        (video("data:,#t=1,2", end=3), "either start and end, or #t="),
        (video(video_start=3), "set start and end in a video part"),
        (video(timestamps=[1]), "timestamps are for a list of frames"),
        (video(FRAMES, start=1), "start and end are for a video file"),
        (video(FRAMES, timestamps=[1, 2]), "one timestamp for each frame, but has 2 for 4"),
        (video(FRAMES, timestamps=[]), "one timestamp for each frame"),
        (video(FRAMES, timestamps=[1, 3, 2, 4]), "2 follows 3"),
        (video(FRAMES, timestamps=[1, 2, 3, 4], fps=1), "either timestamps or fps"),
        (video(use_audio_in_video=True), "use_audio_in_video: this model does not take audio"),
        ({"type": "image", "image": FRAMES[0], "start": 1}, r"\.start: .*not supported"),
    ],
)
async def test_wrong_options_are_refused_with_their_cause(engine, part, cause):
    with pytest.raises(InvalidRequestError, match=rf"^messages\[0\].content\[0\].*{cause}"):
        await engine.tokenize(user(part))


async def test_a_local_file_is_not_bound_by_the_limit_on_bytes(tiny_vlm, tmp_path, monkeypatch):
    monkeypatch.setattr(_local_file, "_SETTLE_NANOSECONDS", 0)
    probes = []
    probe_video = media.probe_video
    monkeypatch.setattr(
        media, "probe_video", lambda *args, **kw: probes.append(args) or probe_video(*args, **kw)
    )
    path = tmp_path / "a#t=b"
    path.write_bytes(make_video(400, fps=1))
    settings = {"max_media_bytes": 1000, "allowed_local_media_path": str(tmp_path)}
    async with Engine(tiny_vlm, **settings) as engine:
        assert await seconds(engine, video(path), num_frames=3) == [0, 200, 399]
        assert await seconds(engine, video(str(path)), num_frames=2) == [0, 399]
        assert await seconds(engine, video(f"{path}#t=300,302")) == [300, 301]
        assert await seconds(engine, video(f"{path.as_uri()}#t=5:00,5:02")) == [300, 301]
        assert len(probes) == 1
        path.write_bytes(make_video(350, fps=1))
        assert await seconds(engine, video(path), num_frames=2) == [0, 349]
        with pytest.raises(InvalidRequestError, match="max_media_bytes"):
            await engine.tokenize(user(video(path.read_bytes())))


async def test_the_sound_follows_the_frames_as_in_transformers(gemma, origin):
    clip = talkie(2)
    indices = [0, 5, 10, 15]
    frames = media.decode_video(clip, media.probe_video(clip), indices).frames
    metadata = VideoMetadata(20, fps=10, duration=2, frames_indices=indices)
    # With `load_audio_from_video`, its processor puts an audio part after the video.
    theirs = user(video(), {"type": "audio", "audio": (SOUND[:32000], 16000)}, "What is said?")
    expected = oracle(gemma.settings.model).greedy(
        theirs, 4, videos=[frames], video_metadata=[metadata], do_sample_frames=False
    )
    url = origin.serve(clip)
    output = await gemma.generate(
        user(video(url), "What is said?"),
        greedy(4),
        mm_processor_kwargs={"use_audio_in_video": True},
    )
    assert_matches(output, expected)
    assert len(origin.requests) == 1
    chat = user(video(clip, use_audio_in_video=True), "What is said?")
    assert_matches(await gemma.generate(chat, greedy(4)), expected)


async def test_a_range_has_the_sound_of_that_range(gemma):
    ranged = video(talkie(10), start=6, end=8.5)
    ours = await gemma.preprocess(user(ranged | {"use_audio_in_video": True}))
    sound = {"type": "audio", "audio": (SOUND[96_000:136_000], 16000)}
    expected = await gemma.preprocess(user(ranged, sound))
    assert ours.token_ids == expected.token_ids
    torch.testing.assert_close(ours.media["audio"].tensors, expected.media["audio"].tensors)

    raw = RawPrompt("<|video|><|audio|>", [ranged | {"use_audio_in_video": True}])
    assert len((await gemma.tokenize(raw)).media_tokens) == 2


async def test_an_audio_part_takes_a_range_as_a_video_does(gemma, origin):
    def audio(source, **more):
        return {"type": "audio", "audio": source, **more}

    url = origin.serve(talkie(10))
    for part, samples in [
        (audio((SOUND, 16000), start=6, end=8.5), SOUND[96_000:136_000]),
        (audio((SOUND, 16000), start=8), SOUND[128_000:]),
        (audio(f"{url}#t=6,8.5"), SOUND[96_000:136_000]),
        ({"type": "audio_url", "audio_url": {"url": url, "end": 4}}, SOUND[:64_000]),
    ]:
        ours = await gemma.preprocess(user(part))
        expected = await gemma.preprocess(user(audio((samples, 16000))))
        assert ours.token_ids == expected.token_ids
        torch.testing.assert_close(ours.media["audio"].tensors, expected.media["audio"].tensors)
    for part, cause in [
        (audio(url), "hears 4 s at a time.*start and end"),
        (audio(url, start=11), "no sound from 11 s on"),
        (audio(f"{url}#t=soon"), "cannot read #t="),
    ]:
        with pytest.raises(InvalidRequestError, match=cause):
            await gemma.tokenize(user(part))


async def test_sound_that_cannot_be_had_is_refused(gemma):
    with_sound = {"mm_processor_kwargs": {"use_audio_in_video": True}}
    for part, cause in [
        (video(talkie(10)), "hears 4 s at a time.*start and end"),
        (video(make_video(10)), "the file has no audio track"),
        (video(start=1, end=2), "the file has no audio track"),
        (video(FRAMES), "a list of frames has no audio track"),
    ]:
        with pytest.raises(InvalidRequestError, match=f"use_audio_in_video: .*{cause}"):
            await gemma.tokenize(user(part), **with_sound)
    silent = await gemma.tokenize(user(video(FRAMES, use_audio_in_video=False)), **with_sound)
    assert len(silent.media_tokens) == 1
    with pytest.raises(InvalidRequestError, match="encode the audio by itself"):
        await gemma.encode(video(talkie(1)), **with_sound)


async def test_a_model_that_does_not_hear_refuses_the_option(engine, tiny_vlm):
    cause = "mm_processor_kwargs.use_audio_in_video: this model does not take audio"
    with pytest.raises(InvalidRequestError, match=cause):
        await engine.tokenize(user(video()), mm_processor_kwargs={"use_audio_in_video": True})
    with pytest.raises(StartupError, match=cause):
        async with Engine(tiny_vlm, mm_processor_kwargs={"use_audio_in_video": True}):
            pass
    part = video(end=1)
    assert await prompt_text(engine, part, mm_processor_kwargs={"use_audio_in_video": False})
