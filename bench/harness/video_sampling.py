"""Measures what sampling 16 frames costs from a clip, and from one ten times longer.

The peak memory is measured in child processes, and needs Linux.
"""

import io
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

import media
from bench.harness.resident_memory import ProcessMemory

FPS = 30
SHORT_SECONDS = 40
KEYFRAME_SECONDS = 2
WIDTH = 640
HEIGHT = 360
NUM_FRAMES = 16
NUM_RUNS = 5


class SamplingCost(NamedTuple):
    """What it costs to probe one clip, sample its frames and decode them."""

    seconds: float
    peak_bytes: int  # This does not count the file's own bytes.


def measure() -> tuple[SamplingCost, SamplingCost]:
    """Return the cost of the short clip, and that of the long one."""
    gop = encode_gop(WIDTH, HEIGHT)
    with tempfile.TemporaryDirectory() as folder:
        short_path = Path(folder, "short.mp4")
        long_path = Path(folder, "long.mp4")
        write_repeated(gop, SHORT_SECONDS, short_path)
        write_repeated(gop, 10 * SHORT_SECONDS, long_path)
        # Each clip gets a fresh process, since the allocator keeps what an earlier run has freed.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
            short_peak, long_peak = processes.map(_peak_bytes, [short_path, long_path])
        short_clip = short_path.read_bytes()
        long_clip = long_path.read_bytes()

    # Taking turns spreads any other load on the machine over both clips.
    short_times = []
    long_times = []
    for _ in range(NUM_RUNS):
        short_times.append(_time_sampling(short_clip))
        long_times.append(_time_sampling(long_clip))
    return SamplingCost(min(short_times), short_peak), SamplingCost(min(long_times), long_peak)


def encode_gop(width: int, height: int) -> bytes:
    """Encode a panning texture as H.264, from one keyframe up to the next: one GOP."""
    coarse = np.random.default_rng(0).integers(0, 256, (height // 12, width // 8, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(coarse).reformat(width, height).to_ndarray()
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.codec_context.width = width
        stream.codec_context.height = height
        for number in range(FPS * KEYFRAME_SECONDS):
            frame = av.VideoFrame.from_ndarray(np.roll(texture, 3 * number, axis=1))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def write_repeated(gop: bytes, seconds: int, path: Path) -> None:
    """Write a clip by repeating the GOP's packets, which is far quicker than encoding it."""
    with av.open(path, "w") as clip, av.open(io.BytesIO(gop), "r") as source:
        clip.add_stream_from_template(source.streams.video[0])
        for start in range(0, seconds, KEYFRAME_SECONDS):
            source.seek(0)
            for packet in source.demux(video=0):
                if packet.pts is not None and packet.dts is not None:
                    shift = int(start / packet.time_base)
                    packet.pts += shift
                    packet.dts += shift
                    packet.stream = clip.streams.video[0]
                    clip.mux(packet)


def _time_sampling(clip: bytes) -> float:
    start = time.perf_counter()
    header = media.probe_video(clip)
    video = media.decode_video(clip, header, media.sample_indices(header, num_frames=NUM_FRAMES))
    assert len(video.frames) == NUM_FRAMES
    return time.perf_counter() - start


def _peak_bytes(path: Path) -> int:
    """Return by how much sampling the clip raises this process's resident memory, at its peak."""
    clip = path.read_bytes()
    memory = ProcessMemory("self")
    memory.reset_peak()
    bytes_before = memory.current_bytes()
    _time_sampling(clip)
    return memory.peak_bytes() - bytes_before
