"""Local videos that are read by seeking, frames at given times, and the sound of a range."""

import functools
import io
import os
import threading

import anyio
import av
import numpy as np
import pytest

import media
from media import MediaError, Policy, _local_file
from media._sources.files import open_file
from tests.media.samples import frame_number, make_animation, make_video, with_sound_track

SECONDS = 400  # Over the length up to which a local file is scanned whole.
OPEN_GOP = {"x264-params": "scenecut=0:b-adapt=0:bframes=3:open-gop=1"}
INTRA_REFRESH = {"x264-params": "scenecut=0:bframes=0:intra-refresh=1"}
KINDS = {
    "mp4": {},
    "sparse keyframes": {"keyframe_every": 500},
    "open GOP": {"options": OPEN_GOP, "keyframe_every": 14},
    "intra refresh": {"options": INTRA_REFRESH},
    "fragmented": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "matroska": {"format": "matroska", "codec": "libx264"},
    "avi": {"format": "avi", "codec": "mpeg4"},
    "h264 in avi": {"format": "avi", "codec": "libx264"},
}


@functools.cache
def clip(kind):
    return make_video(3 * SECONDS, fps=3, **KINDS[kind])


@pytest.fixture
def local(tmp_path):
    def write(data):
        (tmp_path / "upload").write_bytes(data)
        return open_file(tmp_path / "upload", Policy())

    return write


def numbers(video):
    return [frame_number(frame) for frame in video.frames]


@pytest.mark.parametrize("kind", KINDS)
def test_seeking_gives_the_frames_that_a_full_index_gives(local, kind):
    data = clip(kind)
    file = local(data)
    estimate, index = media.probe_video(file), media.probe_video(data)
    assert estimate.estimated
    assert not index.estimated
    assert (estimate.total_frames, estimate.fps) == (index.total_frames, index.fps)
    for indices in (media.sample_indices(index, num_frames=8), [13, 14, 15, 499, 500, 1198]):
        sought = media.decode_video(file, estimate, indices)
        indexed = media.decode_video(data, index, indices)
        assert np.array_equal(sought.frames, indexed.frames)
        assert (sought.frame_indices, sought.timestamps) == (tuple(indices), indexed.timestamps)
    times = [0, 100, 100.1, 100.5, 333, 399.9]
    for source, header in ((file, estimate), (data, index)):
        video = media.decode_video_at(source, header, times)
        assert numbers(video) == [int(3 * time) % 256 for time in times]
        assert video.timestamps == tuple(times)


def with_large_packets(data, size=20_000):
    """The H.264 clip with `size` bytes of filler, which decoders pass over, in each packet."""
    filler = b"\x0c" + b"\xff" * size + b"\x80"
    file = io.BytesIO()
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4") as container:
        stream = container.add_stream_from_template(source.streams.video[0])
        for packet in source.demux(video=0):
            if packet.size:
                padded = av.Packet(bytes(packet) + len(filler).to_bytes(4, "big") + filler)
                for name in ("pts", "dts", "time_base", "is_keyframe", "duration"):
                    setattr(padded, name, getattr(packet, name))
                padded.stream = stream
                container.mux(padded)
    return file.getvalue()


def test_most_of_a_long_file_is_never_read(local, monkeypatch):
    file = local(with_large_packets(clip("mp4")))
    sizes = []
    pread = os.pread
    monkeypatch.setattr(os, "pread", lambda *call: sizes.append(call[1]) or pread(*call))
    video = media.decode_video_at(file, media.probe_video(file), [200, 300])
    assert numbers(video) == [600 % 256, 900 % 256]
    assert 0 < sum(sizes) < file.size / 4


def test_a_huge_packet_is_refused_before_it_is_read(local, monkeypatch):
    file = local(with_large_packets(make_video(2), size=2**20))
    assert media.probe_video(file).total_frames == 2
    monkeypatch.setattr(_local_file, "_MAX_READ_BYTES", 500_000)
    with pytest.raises(MediaError, match="a packet of over 500,000 bytes"):
        media.probe_video(file)


def test_a_still_screen_is_one_frame_in_a_sample_and_repeats_at_given_times(local):
    times = [*range(0, 10_000, 100), 390_000, 390_100, 390_200]
    file = local(make_video(times=times, options={"x264-params": "bframes=0"}))
    header = media.probe_video(file)
    assert header.estimated
    sampled = media.decode_video(file, header, media.sample_indices(header, num_frames=5))
    assert (numbers(sampled), sampled.timestamps) == ([0, 99, 102], pytest.approx((0, 9.9, 390.2)))
    at_times = media.decode_video_at(file, header, [5, 100, 200])
    assert (numbers(at_times), at_times.timestamps) == ([50, 99, 99], (5, 100, 200))


def test_a_damaged_frame_is_replaced_by_a_neighbour_with_its_own_time():
    data = make_video(30, format="avi", codec="mjpeg", ruined=[10])
    video = media.decode_video_at(data, media.probe_video(data), [0, 1, 2])
    assert (numbers(video), video.timestamps) == ([0, 11, 20], pytest.approx((0, 1.1, 2)))


@pytest.mark.parametrize("times", [[], [2, 1], [-1], [3.5], [float("nan")]])
def test_times_outside_the_video_or_out_of_order_are_refused(times):
    data = make_video(30)
    with pytest.raises(MediaError, match="ascending times from 0 to 3 s"):
        media.decode_video_at(data, media.probe_video(data), times)


@pytest.mark.parametrize("format", ["mp4", "matroska"])
def test_a_truncated_recording_is_as_long_as_what_is_left(local, format):
    options = {"movflags": "frag_keyframe"} if format == "mp4" else {}
    data = make_video(3 * SECONDS, fps=3, format=format, codec="libx264", muxer_options=options)
    data = data[: len(data) * 9 // 10]
    file = local(data)
    header = media.probe_video(file)
    assert header.duration == pytest.approx(media.probe_video(data).duration, abs=1)
    assert header.duration < SECONDS - 10
    assert numbers(media.decode_video_at(file, header, [300])) == [900 % 256]


def test_the_limits_on_length_and_pixels_hold_for_a_local_file(local):
    file = local(clip("mp4"))
    for limit in ({"max_video_seconds": SECONDS - 1}, {"max_pixels": 3000}):
        with pytest.raises(MediaError, match=min(limit)):
            media.probe_video(file, policy=Policy(**limit))


def test_a_fingerprint_never_outlives_the_content(local, tmp_path, monkeypatch):
    path = tmp_path / "upload"
    just_written = local(b"one")
    assert just_written.fingerprint != open_file(path, Policy()).fingerprint

    monkeypatch.setattr(_local_file, "_SETTLE_NANOSECONDS", 0)
    settled = open_file(path, Policy())
    assert settled.fingerprint == open_file(path, Policy()).fingerprint
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(b"two")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert settled.fingerprint != open_file(path, Policy()).fingerprint


def test_a_file_may_grow_while_it_is_in_use_but_not_be_replaced(local, tmp_path):
    file = local(clip("matroska"))
    header = media.probe_video(file)
    with (tmp_path / "upload").open("ab") as recording:
        recording.write(b"more")
    assert numbers(media.decode_video_at(file, header, [10])) == [30]
    (tmp_path / "other").write_bytes(clip("matroska"))
    (tmp_path / "other").replace(tmp_path / "upload")
    with pytest.raises(MediaError, match="changed while it was being read"):
        media.decode_video_at(file, header, [10])
    (tmp_path / "upload").unlink()
    with pytest.raises(MediaError, match="cannot read the file: No such file"):
        media.decode_video_at(file, header, [10])


def test_a_failed_read_is_reported_as_such(local, monkeypatch):
    file = local(clip("mp4"))

    def fail(*call):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "pread", fail)
    with pytest.raises(MediaError, match="cannot read the file: Input/output error"):
        media.probe_video(file)


@pytest.mark.anyio
async def test_a_cancelled_job_reads_no_further(local, monkeypatch):
    file = local(clip("mp4"))
    reading, cancelled = threading.Event(), threading.Event()
    calls = []
    pread = os.pread

    def slow_pread(*call):
        calls.append(call)
        reading.set()
        cancelled.wait()
        return pread(*call)

    monkeypatch.setattr(os, "pread", slow_pread)
    async with media.Pool("cpu", 1) as pool:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(pool.run, media.probe_video, file)
            await anyio.to_thread.run_sync(reading.wait)
            tasks.cancel_scope.cancel()
        cancelled.set()
    assert len(calls) == 1


@pytest.mark.anyio
async def test_the_loader_leaves_only_large_local_videos_on_disk(tmp_path):
    (tmp_path / "long").write_bytes(clip("mp4"))
    (tmp_path / "short").write_bytes(short := make_video(2))
    noise = np.random.default_rng(0).integers(0, 256, (2, 64, 64, 3), np.uint8)
    (tmp_path / "webp").write_bytes(make_animation(noise))
    policy = Policy(max_media_bytes=5000, allowed_local_media_path=str(tmp_path))
    async with media.Pool("io", 1) as pool:
        loader = media.Loader(policy, pool, pool)
        charges = []
        for source in (tmp_path / "long", f"{tmp_path}/long", f"file://{tmp_path}/long"):
            assert (await loader.open(source, charges.append)).size == len(clip("mp4"))
        assert await loader.open(tmp_path / "short", charges.append) == short
        assert charges == [len(short)]
        with pytest.raises(media.MediaTooLarge):
            await loader.open(tmp_path / "webp")
        with pytest.raises(MediaError, match="inside allowed_local_media_path"):
            await loader.open(__file__)


@pytest.mark.parametrize(
    ("format", "codec"), [("mp4", "aac"), ("matroska", "flac"), ("mpegts", "aac")]
)
def test_the_sound_of_a_range_lines_up_with_its_frames(local, format, codec):
    samples = np.zeros(20 * 16000, np.float32)
    samples[12 * 16000 : 13 * 16000] = 0.5 * np.sin(np.arange(16000) / 5)
    file = local(with_sound_track(make_video(200), samples, format, codec))
    header = media.probe_video(file)
    policy = Policy(max_audio_seconds=4)
    heard = media.decode_sound_track(file, header, 11, 14, 8000, policy=policy).samples
    assert len(heard) == 3 * 8000
    loud = np.flatnonzero(abs(heard) > 0.2) / 8000
    assert (loud[0], loud[-1]) == pytest.approx((1, 2), abs=0.01)
    with pytest.raises(MediaError, match="no sound from 30 s to 31 s"):
        media.decode_sound_track(file, header, 30, 31, 8000)


def test_the_sound_of_joined_recordings_runs_on_as_their_frames_do():
    tone = 0.5 * np.sin(np.arange(3 * 16000, dtype=np.float32) / 5)
    halves = [with_sound_track(make_video(30), part, "mpegts") for part in (0 * tone, tone)]
    data = b"".join(halves)
    heard = media.decode_sound_track(data, media.probe_video(data), 2, 5, 8000).samples
    assert np.flatnonzero(abs(heard) > 0.2)[0] / 8000 == pytest.approx(1, abs=0.15)
