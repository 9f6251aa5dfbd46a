"""Mutated, oversized and abandoned input, across all the decoders."""

import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, partial

import anyio
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from media import (
    MediaError,
    Policy,
    Pool,
    content_hash,
    decode_audio,
    decode_image,
    decode_video,
    loop_caller,
    probe_audio,
    probe_image,
    probe_video,
    sample_indices,
)
from media._sources.data_uri import decode_data_uri
from media._sources.download import _parse
from media._sources.files import file_size
from tests.media.samples import (
    AUDIO_CODECS,
    VIDEO_CODECS,
    data_uri,
    make_audio,
    make_image,
    make_png,
    make_video,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
SMALL = Policy(max_pixels=10**6, max_video_seconds=60, max_audio_seconds=60)
IMAGE_FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "AVIF", "HEIC"]
image_file = cache(lambda format: make_image(format=format))
video_file = cache(lambda format: make_video(12, format=format, keyframe_every=4))
audio_file = cache(lambda format: make_audio(0.2, format=format))


@st.composite
def mutated(draw, original, insertions=None):
    """`original` with a few stretches overwritten, inserted or removed, and perhaps cut short."""
    insertions = st.binary(max_size=4) if insertions is None else insertions
    random = draw(st.randoms(use_true_random=True))
    for new in draw(st.lists(insertions, max_size=4)):
        at = random.randint(0, random.choice([len(original), min(200, len(original))]))
        removed = len(new) if random.random() < 0.8 else random.randint(0, 4)
        original = original[:at] + new + original[at + removed :]
    return original[: random.randint(0, len(original))] if random.random() < 0.3 else original


def check_refusal(error):
    assert str(error) and "\n" not in str(error) and len(str(error)) < 400


@pytest.mark.parametrize("format", IMAGE_FORMATS)
@settings(max_examples=60)
@given(data=st.data())
def test_mutated_image_gives_an_image_or_our_error(format, data):
    file = data.draw(mutated(image_file(format)))
    try:
        header, result = probe_image(file, policy=SMALL), decode_image(file, policy=SMALL)
    except MediaError as error:
        check_refusal(error)
    else:
        assert (result.mode, result.size) == ("RGB", (header.width, header.height))


@pytest.mark.parametrize("format", VIDEO_CODECS)
@settings(max_examples=60)
@given(data=st.data())
def test_mutated_video_gives_frames_or_our_error(format, data):
    file = data.draw(mutated(video_file(format)))
    try:
        header = probe_video(file, policy=SMALL)
        video = decode_video(file, header, sample_indices(header, num_frames=3), policy=SMALL)
    except MediaError as error:
        check_refusal(error)
    else:
        assert video.frames.shape == (len(video.timestamps), header.height, header.width, 3)
        assert 1 <= len(video.frames) <= 3
        assert list(video.timestamps) == sorted(set(video.timestamps))


@pytest.mark.parametrize("format", AUDIO_CODECS)
@settings(max_examples=60)
@given(data=st.data())
def test_mutated_audio_gives_samples_or_our_error(format, data):
    file = data.draw(mutated(audio_file(format)))
    try:
        header, audio = probe_audio(file, policy=SMALL), decode_audio(file, 8000, policy=SMALL)
    except MediaError as error:
        check_refusal(error)
    else:
        assert header.duration > 0 and audio.samples.size and np.isfinite(audio.samples).all()


NOISE = st.text(st.sampled_from("%=,;:/@[]#?.\\\0\n é\ud800") | st.characters(), max_size=3)


@given(mutated(data_uri(bytes(range(40))), NOISE))
def test_mutated_data_uri_gives_bytes_or_our_error(uri):
    try:
        assert isinstance(decode_data_uri(uri, SMALL), bytes)
    except MediaError as error:
        check_refusal(error)


@settings(max_examples=300)
@given(mutated("https://me:pw@xn--bcher-kva.example:8443/a%20b?c=d#e", NOISE))
def test_mutated_url_parses_or_gives_our_error(text):
    try:
        assert _parse(text).scheme in ("http", "https")  # Parsing only: nothing is fetched.
    except MediaError as error:
        check_refusal(error)


@given(data=st.data())
def test_mutated_file_url_gives_the_file_or_our_error(tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "mutated"
    folder.mkdir(exist_ok=True)
    (folder / "a").write_bytes(b"abc")
    uri = data.draw(mutated((folder / "a").as_uri(), NOISE))
    try:
        assert file_size(uri, Policy(allowed_local_media_path=str(folder))) == 3
    except MediaError as error:
        check_refusal(error)


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_input_past_each_limit_is_refused_without_the_memory(tmp_path):
    (tmp_path / "image").write_bytes(make_png(20000, 20000, bytes(60001 * 200)))
    (tmp_path / "frames").write_bytes(
        make_video(1, size=(6000, 4000), options={"preset": "ultrafast"})
    )
    (tmp_path / "hours").write_bytes(make_video(times=[0, 1_800_000 * 5], format="matroska"))
    (tmp_path / "audio").write_bytes(make_audio(1801, rate=1000, codec="pcm_u8"))
    with (tmp_path / "file").open("wb") as file:
        file.truncate(2**30)
    script = """
import re, sys, anyio, av
from pathlib import Path
from media import *

def peak():
    return int(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) // 1024

async def read(source, policy=Policy()):
    async with Pool("io", 1) as pool:
        await Loader(policy, pool, pool).read(source)

folder, uri = Path(sys.argv[1]), "data:;base64,".ljust(2**26, "A")
before = peak()
for attempt in (
    lambda: decode_image((folder / "image").read_bytes()),
    lambda: probe_video((folder / "frames").read_bytes(), policy=Policy(max_pixels=10**6)),
    lambda: probe_video((folder / "hours").read_bytes()),
    lambda: probe_audio((folder / "audio").read_bytes()),
    lambda: anyio.run(read, folder / "file"),
    lambda: anyio.run(read, uri, Policy(max_media_bytes=40 * 2**20)),
):
    try:
        attempt()
    except MediaError as error:
        print(re.search(r"max_\\w+", str(error))[0])
print(peak() - before)
"""
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    *limits, megabytes = output.split()
    assert limits == [
        *("max_pixels", "max_pixels", "max_video_seconds", "max_audio_seconds"),
        *("max_media_bytes", "max_media_bytes"),
    ]
    assert int(megabytes) < 30


WORK = {
    "data URI": lambda: partial(decode_data_uri, data_uri(b"abc"), SMALL),
    "image": lambda: partial(decode_image, image_file("JPEG")),
    "video index": lambda: partial(probe_video, video_file("mp4")),
    "video": lambda: partial(decode_video, video_file("mp4"), probe_video(video_file("mp4")), [5]),
    "audio length": lambda: partial(probe_audio, audio_file("wav")),
    "audio": lambda: partial(decode_audio, audio_file("wav"), 8000),
    "hash": lambda: partial(content_hash, bytes(1000)),
}


@pytest.mark.anyio
@pytest.mark.parametrize("name", WORK)
async def test_cancelled_job_stops_inside_the_decoder(name):
    work, outcome = WORK[name](), []
    started, cancelled, call_soon = anyio.Event(), threading.Event(), loop_caller()

    def job():
        call_soon(started.set)
        cancelled.wait(20)
        with suppress(Exception):
            work()
        outcome.append("ran to the end")

    async with Pool("cpu", 1) as pool:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.run, job)
            await started.wait()
            tasks.cancel_scope.cancel()
        cancelled.set()
    assert outcome == []
