"""What sampling 16 frames costs from a clip, and from one ten times longer.

The memory figures need Linux.
"""

import io
import re
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import av
import numpy as np

import media

FPS = 30
SHORT_SECONDS = 40
KEYFRAME_SECONDS = 2
WIDTH, HEIGHT = 640, 360
FRAMES = 16
RUNS = 5


def run() -> dict[str, float]:
    """Time probing, sampling and decoding, and measure peak memory beyond the file's bytes.

    The targets are a `time_ratio` under 2 and a `memory_ratio` of about 1.
    """
    stretch = _encode_stretch()
    with tempfile.TemporaryDirectory() as folder:
        short, long = Path(folder, "short.mp4"), Path(folder, "long.mp4")
        _repeat(stretch, SHORT_SECONDS, short)
        _repeat(stretch, 10 * SHORT_SECONDS, long)
        # A fresh process for each, since the allocator keeps what an earlier run has freed.
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as processes:
            short_mib, long_mib = processes.map(_peak_mib, [short, long])
        clips = short.read_bytes(), long.read_bytes()
    # Taking turns spreads any other load on the machine over both clips.
    times = [[_seconds(clip) for clip in clips] for _ in range(RUNS)]
    short_seconds, long_seconds = map(min, zip(*times, strict=True))
    return {
        "short_seconds": short_seconds,
        "long_seconds": long_seconds,
        "time_ratio": long_seconds / short_seconds,
        "short_peak_mib": short_mib,
        "long_peak_mib": long_mib,
        "memory_ratio": long_mib / short_mib,
    }


def _encode_stretch() -> bytes:
    """Encode a panning texture as H.264, from one keyframe up to the next."""
    coarse = np.random.default_rng(0).integers(0, 256, (HEIGHT // 12, WIDTH // 8, 3), np.uint8)
    texture = av.VideoFrame.from_ndarray(coarse).reformat(WIDTH, HEIGHT).to_ndarray()
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=FPS, options={"preset": "veryfast"})
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height = WIDTH, HEIGHT
        for number in range(FPS * KEYFRAME_SECONDS):
            frame = av.VideoFrame.from_ndarray(np.roll(texture, 3 * number, axis=1))
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def _repeat(stretch: bytes, seconds: int, path: Path) -> None:
    """Copy the packets over and over, which is far quicker than encoding a long clip."""
    with av.open(path, "w") as clip:
        for start in range(0, seconds, KEYFRAME_SECONDS):
            with av.open(io.BytesIO(stretch), "r") as source:
                if not clip.streams:
                    clip.add_stream_from_template(source.streams.video[0])
                for packet in source.demux(video=0):
                    if packet.pts is not None and packet.dts is not None:
                        shift = int(start / packet.time_base)
                        packet.pts, packet.dts = packet.pts + shift, packet.dts + shift
                        packet.stream = clip.streams.video[0]
                        clip.mux(packet)


def _seconds(clip: bytes) -> float:
    start = time.perf_counter()
    header = media.probe_video(clip)
    video = media.decode_video(clip, header, media.sample_indices(header, num_frames=FRAMES))
    assert len(video.frames) == FRAMES
    return time.perf_counter() - start


def _peak_mib(path: Path) -> float:
    clip = path.read_bytes()
    Path("/proc/self/clear_refs").write_text("5")  # Restarts the high-water mark.
    before = _status_mib("VmRSS")
    _seconds(clip)
    return _status_mib("VmHWM") - before


def _status_mib(field: str) -> float:
    (kib,) = re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(kib) / 1024
