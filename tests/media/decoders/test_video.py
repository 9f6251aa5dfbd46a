import gc
import io
import struct
import sys
from itertools import pairwise

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import media._decoders.video_index
import media._decoders.video_seeking
from media import MediaError, Policy, decode_video, probe_audio, probe_video, sample_indices
from tests.media.samples import (
    frame_number,
    make_animation,
    make_audio,
    make_image,
    make_video,
    numbered_frame,
    public_files,
)

OPEN_GOP = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}
INTRA_REFRESH = {"x264-params": "intra-refresh=1:scenecut=0:bframes=0"}
KINDS = {
    "mp4": {},
    "mp4 with audio": {"audio": True},
    "fragmented mp4": {"muxer_options": {"movflags": "frag_keyframe+empty_moov"}},
    "open gop": {"options": OPEN_GOP},
    "one keyframe": {"keyframe_every": 1000},
    "mov": {"format": "mov"},
    "hevc": {"codec": "libx265", "options": {"x265-params": "log-level=none:pools=none"}},
    "mkv": {"format": "matroska"},
    "webm": {"format": "webm"},
    "live webm": {"format": "webm", "muxer_options": {"live": "1"}},
    "vp9": {"format": "webm", "codec": "libvpx-vp9", "options": {"cpu-used": "8"}},
    "avi": {"format": "avi"},
    "avi with b-frames": {"format": "avi", "options": {"bf": "2"}},
    "avi h264": {"format": "avi", "codec": "libx264"},
    "avi mjpeg": {"format": "avi", "codec": "mjpeg"},
    "mpeg-ts": {"format": "mpegts"},
    "gif": {"format": "gif"},
    "wmv": {"format": "asf"},
    "flv": {"format": "flv"},
    "flv h264 with audio": {"format": "flv", "codec": "libx264", "audio": True},
    "mpg": {"format": "mpeg"},
    "mpg with b-frames": {"format": "mpeg", "options": {"bf": "2"}},
    "mpg h264": {"format": "mpeg", "codec": "libx264"},
    "bare mpeg-2": {"format": "mpeg2video", "codec": "mpeg2video", "options": {"bf": "2"}},
    "wmv h264": {"format": "asf", "codec": "libx264"},
    "wmv with b-frames": {"format": "asf", "codec": "mpeg2video", "options": {"bf": "2"}},
    "avi open gop": {"format": "avi", "codec": "libx264", "options": OPEN_GOP},
    "mpeg-ts open gop": {"format": "mpegts", "options": OPEN_GOP},
    "intra refresh": {"options": INTRA_REFRESH},
    "mpeg-ts intra refresh": {"format": "mpegts", "options": INTRA_REFRESH},
    "vp8 with hidden frames": {
        "format": "webm",
        "options": {"auto-alt-ref": "1", "lag-in-frames": "16"},
    },
    "odd size": {"size": (65, 47)},
    "odd size webm": {"format": "webm", "size": (65, 47)},
}
UNEVEN = [0, 40, 80, 120, 160, 200, 1000, 2000, 2040, 3000, 4000]


def sample(data, **sampling):
    header = probe_video(data)
    return decode_video(data, header, sample_indices(header, **sampling))


def numbers(video):
    return tuple(map(frame_number, video.frames))


@pytest.fixture(scope="module")
def clip():
    return make_video(50)


@pytest.fixture(scope="module")
def headers(clip):
    return probe_video(clip), probe_video(make_video(times=UNEVEN))


@pytest.mark.parametrize("kind", KINDS)
def test_the_frames_asked_for_come_back_with_true_times(kind):
    data = make_video(60, **KINDS[kind])
    header = probe_video(data)
    width, height = KINDS[kind].get("size", (64, 48))
    assert (header.width, header.height, header.total_frames) == (width, height, 60)
    assert (header.fps, header.duration) == pytest.approx((10, 6))
    for indices in (range(60), [0, 59], [9, 10, 11, 38, 39], [17, 29, 41, 58], [30]):
        video = decode_video(data, header, indices)
        assert numbers(video) == video.frame_indices == tuple(indices)
        assert video.timestamps == pytest.approx([index / 10 for index in indices])
        assert (video.frames.shape[1:], video.frames.dtype) == ((height, width, 3), np.uint8)


@pytest.mark.parametrize("frames", [1, 9])
def test_short_clip_gives_the_frames_it_has(frames):
    video = sample(make_video(frames), num_frames=16)
    assert numbers(video) == tuple(range(frames))
    assert video.duration == pytest.approx(frames / 10)


@pytest.mark.parametrize("stated", [0, 7, 10**6])
def test_stated_frame_count_is_not_trusted(stated):
    data = bytearray(make_video(20, format="avi"))
    struct.pack_into("<I", data, data.index(b"avih") + 24, stated)
    struct.pack_into("<I", data, data.index(b"strh") + 40, stated)
    video = sample(bytes(data), num_frames=2)
    assert (video.total_frames, numbers(video)) == (20, (0, 19))


@pytest.mark.parametrize("format", ["mp4", "matroska", "webm"])
def test_variable_rate_has_true_times_and_is_sampled_by_time(format):
    data = make_video(times=UNEVEN, format=format)
    assert sample(data).timestamps == pytest.approx([time / 1000 for time in UNEVEN])
    video = sample(data, num_frames=5)
    assert (numbers(video), video.timestamps) == ((0, 6, 7, 9, 10), pytest.approx(range(5)))


def test_times_count_from_the_first_frame():
    video = sample(make_video(times=[5000, 5100, 5200], format="matroska"))
    assert video.timestamps == pytest.approx([0, 0.1, 0.2])


def test_frames_hidden_by_an_edit_list_are_not_counted():
    video = sample(make_video(times=range(-300, 2000, 100)), num_frames=2)
    assert (video.total_frames, numbers(video)) == (20, (3, 22))


def test_clip_cut_between_keyframes_starts_at_its_first_usable_frame():
    video = sample(make_video(30, format="matroska", dropped=range(3)), num_frames=2)
    assert (video.total_frames, numbers(video)) == (20, (10, 29))


@pytest.mark.parametrize("starts", [(0, 0), (50_000, 0), (500_000, 0), (0, 10_000_000)])
def test_joined_recordings_keep_all_their_frames(starts):
    clips = [make_video(times=range(at, at + 2000, 100), format="mpegts") for at in starts]
    data = b"".join(clips)
    video = sample(data)
    assert numbers(video) == (*range(20), *range(20))
    assert video.timestamps == pytest.approx([index / 10 for index in range(40)], abs=0.01)
    assert numbers(decode_video(data, probe_video(data), [7, 25])) == (7, 5)


def test_joined_program_streams_keep_all_their_frames():
    video = sample(make_video(20, format="mpeg", options={"bf": "2"}) * 2)
    assert numbers(video) == (*range(20), *range(20))
    assert video.duration == pytest.approx(4)


@pytest.mark.parametrize("sharing", [2, 30])
def test_frames_that_share_a_time_are_all_kept(sharing):
    def restamp(packet):
        packet.pts = packet.dts = packet.pts // sharing * sharing

    video = sample(make_video(30, format="webm", restamp=restamp))
    assert numbers(video) == tuple(range(30))
    assert all(a < b for a, b in pairwise(video.timestamps))


def test_animated_webp_is_a_video():
    frames = [numbered_frame(number, 64, 48) for number in range(4)]
    data = make_animation(frames, [50, 200, 0, 150])
    header = probe_video(data)
    assert (header.width, header.height, header.duration, header.fps) == (64, 48, 0.5, 8)
    assert sample(data).timestamps == pytest.approx([0, 0.05, 0.25, 0.35])
    assert np.array_equal(decode_video(data, header, [1, 3]).frames, frames[1::2])
    for policy in ({"max_video_seconds": 0.4}, {"max_pixels": 3000}):
        with pytest.raises(MediaError, match=next(iter(policy))):
            probe_video(data, policy=Policy(**policy))
    with pytest.raises(MediaError, match="truncated"):
        probe_video(data[:-20])


def test_huge_animated_webp_is_refused_from_its_header():
    data = bytearray(make_animation(numbered_frame(number, 64, 48) for number in range(2)))
    data[24:30] = (3000).to_bytes(3, "little") * 2  # The canvas.
    with pytest.raises(MediaError, match="9,000,000 pixels"):
        probe_video(bytes(data))


@pytest.mark.parametrize(("asked", "got"), [([5], (6,)), ([4, 5, 6], (4, 6)), ([0, 9], (0, 8))])
def test_bad_frame_gives_way_to_a_neighbour(asked, got):
    data = make_video(10, format="avi", codec="mjpeg", ruined=(5, 9))
    video = decode_video(data, probe_video(data), asked)
    assert numbers(video) == video.frame_indices == got
    assert video.timestamps == pytest.approx([index / 10 for index in got])


@pytest.mark.parametrize("packet", [0, 13, 20])
def test_bad_packet_in_h264_spoils_only_its_own_stretch(packet):
    video = sample(make_video(50, ruined=[packet]), num_frames=8)
    assert len(video.frames) >= 6
    assert numbers(video)[-1] == 49


@pytest.mark.parametrize("format", ["matroska", "avi", "mpegts"])
def test_truncated_clip_is_sampled_from_what_is_there(format):
    data = make_video(100, format=format)
    video = sample(data[: len(data) * 2 // 3], num_frames=4)
    assert 10 < video.total_frames < 100
    assert numbers(video)[:3] == video.frame_indices[:3]


def test_frames_that_change_size_reach_each_at_the_headers_size():
    file = io.BytesIO()
    with av.open(file, "w", format="avi") as container:
        stream = container.add_stream("mjpeg", rate=10, width=64, height=48, pix_fmt="yuvj420p")
        for stamp, size in enumerate([(64, 48), (128, 32)]):
            packet = av.Packet(make_image(*size, "JPEG"))
            packet.stream, packet.pts, packet.dts = stream, stamp, stamp
            container.mux(packet)
    data, shapes = file.getvalue(), []

    def each(frame):
        shapes.append(frame.shape)
        return frame[::8, ::8] / 255

    video = decode_video(data, probe_video(data), [0, 1], each=each)
    assert shapes == [(48, 64, 3)] * 2
    assert (video.frames.shape, video.frames.dtype) == ((2, 6, 8, 3), np.float64)


def test_error_from_each_passes_through(clip):
    with pytest.raises(ZeroDivisionError):
        decode_video(clip, probe_video(clip), [0], each=lambda frame: 1 / 0)


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi", "mpegts"])
def test_only_the_stretches_that_hold_wanted_frames_are_decoded(format, monkeypatch):
    data, packets, decode = make_video(250, format=format), [], media._decoders.video_seeking.decode
    monkeypatch.setattr(
        media._decoders.video_seeking, "decode", lambda *args: packets.append(1) or decode(*args)
    )
    assert numbers(sample(data, num_frames=4)) == (0, 83, 166, 249)
    assert len(packets) <= 40


def test_indices_are_sorted_deduplicated_and_checked(clip):
    header = probe_video(clip)
    assert numbers(decode_video(clip, header, [30, 2, 30])) == (2, 30)
    for indices in ([], [-1], [50]):
        with pytest.raises(MediaError, match=r"0\.\.49"):
            decode_video(clip, header, indices)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"num_frames": 1}, [0]),
        ({"num_frames": 8}, list(range(0, 50, 7))),
        ({"fps": 1.6}, list(range(0, 50, 7))),
        ({"fps": 1.6, "num_frames": 2}, [0, 49]),
        ({"fps": 0.4, "num_frames": 8}, [0, 49]),
        ({"fps": 1e-9}, [0]),
        ({"fps": 10**400}, list(range(50))),
        ({"num_frames": 10**400}, list(range(50))),
        ({}, list(range(50))),
    ],
)
def test_sampling(sampling, expected, headers):
    assert sample_indices(headers[0], **sampling) == expected


@given(count=st.integers(2, 70), which=st.integers(0, 1))
def test_sampling_gives_distinct_frames_from_first_to_last(count, which, headers):
    total = headers[which].total_frames
    indices = sample_indices(headers[which], num_frames=count)
    assert (len(indices), indices[0], indices[-1]) == (min(count, total), 0, total - 1)
    assert all(a < b for a, b in pairwise(indices))


@pytest.mark.parametrize("name", ["fps", "num_frames"])
@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "2", True])
def test_bad_sampling_names_the_option(name, value, headers):
    with pytest.raises(MediaError, match=name):
        sample_indices(headers[0], **{name: value})


@pytest.mark.parametrize("kind", ["mp4", "live webm", "mpeg-ts", "gif"])
def test_limits_are_exact(kind):
    data = make_video(20, **KINDS[kind])
    assert probe_video(data, policy=Policy(max_video_seconds=2, max_pixels=64 * 48)).duration == 2
    with pytest.raises(MediaError, match="max_video_seconds"):
        probe_video(data, policy=Policy(max_video_seconds=1.95))
    with pytest.raises(MediaError, match="max_pixels"):
        probe_video(data, policy=Policy(max_pixels=64 * 48 - 1))


@pytest.mark.parametrize("kind", ["mp4", "webm", "avi", "mpeg-ts", "gif"])
def test_frames_that_the_decoder_refuses_to_allocate_name_the_limit(kind):
    with pytest.raises(MediaError, match="max_pixels"):
        probe_video(make_video(2, size=(640, 480), **KINDS[kind]), policy=Policy(max_pixels=1000))


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_long_clip_is_refused_without_a_scan(format, monkeypatch):
    data = make_video(100, format=format)
    monkeypatch.delattr(media._decoders.video_index, "decode")  # The scan's first step.
    with pytest.raises(MediaError, match="max_video_seconds"):
        probe_video(data, policy=Policy(max_video_seconds=5))


def test_overstated_length_does_not_refuse_a_short_clip():
    data = make_video(20, format="matroska").replace(
        struct.pack(">d", 2000), struct.pack(">d", 1e9)
    )
    with av.open(io.BytesIO(data)) as container:
        assert container.duration == 10**12
    assert probe_video(data).duration == 2


def test_decoder_lets_go_of_the_file_without_the_collector(clip):
    gc.disable()
    try:
        references = sys.getrefcount(clip)
        sample(clip, num_frames=3)
        remaining = sys.getrefcount(clip)
    finally:
        gc.enable()
    assert remaining == references


def test_other_files_are_named(clip):
    for data, cause in [
        (b"", "empty"),
        (b"<!doctype html><p>Gone", "HTML"),
        (make_image(), "image"),
        (make_image(format="AVIF"), "image"),
        (make_image(format="WEBP"), "image"),
        (make_audio(0.1), "no video track"),
        (clip[: len(clip) // 2], "truncated"),
    ]:
        with pytest.raises(MediaError, match=cause):
            probe_video(data)


@pytest.mark.parametrize("probe", [probe_video, probe_audio])
def test_playlists_cannot_open_files_or_urls(probe, origin, tmp_path, monkeypatch):
    target = make_video(10, format="mpegts", audio=True)
    assert probe(target).duration > 0
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.ts").write_bytes(target)
    for name in ("a.ts", (tmp_path / "a.ts").as_uri(), origin.serve(target, path="/a.ts")):
        for text in (
            f"ffconcat version 1.0\nfile '{name}'\n",
            f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{name}\n#EXT-X-ENDLIST\n",
        ):
            with pytest.raises(MediaError, match="playlist"):
                probe(text.encode())
    assert origin.requests == []


def test_public_video_matches_decoding_every_frame():
    for file in public_files("video/*.mp4"):
        video = sample(file.read_bytes(), num_frames=16)
        gaps = np.diff(video.frame_indices)
        assert len(video.frames) == 16 and gaps.max() - gaps.min() <= 1
        with av.open(file) as container:
            for index, frame in enumerate(container.decode(video=0)):
                if index == 0:
                    start = frame.time
                if index in video.frame_indices:
                    at = video.frame_indices.index(index)
                    assert video.timestamps[at] == pytest.approx(frame.time - start)
                    assert np.array_equal(video.frames[at], frame.to_ndarray(format="rgb24"))
        assert video.total_frames == index + 1


@pytest.mark.parametrize("format", ["mp4", "matroska", "avi"])
def test_a_tag_that_is_not_utf8_does_no_harm(format):
    data = make_video(format=format, prepare=lambda stream: stream.metadata.update(title="cafe!"))
    assert b"cafe!" in data
    assert probe_video(data.replace(b"cafe!", b"caf\xe9!")).duration == probe_video(data).duration
