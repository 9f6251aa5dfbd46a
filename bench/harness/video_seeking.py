"""Measures what eight frames cost from a one-minute 1080p file, and from a two-hour one.

The long file takes about 1.3 GB in the temporary folder while this runs.
"""

import tempfile
import time
from pathlib import Path

import anyio

import media
from bench.harness.video_sampling import encode_gop, write_repeated

SHORT_SECONDS = 60
LONG_SECONDS = 2 * 3600
NUM_FRAMES = 8
NUM_RUNS = 3


async def measure() -> tuple[list[float], list[float]]:
    """Return the seconds of each run on the short file, and those on the long one."""
    short_times = []
    long_times = []
    with tempfile.TemporaryDirectory() as folder:
        short_path = Path(folder, "short.mp4")
        long_path = Path(folder, "long.mp4")
        await anyio.to_thread.run_sync(_write_files, short_path, long_path)
        async with media.Pool("media", 1) as pool:
            # Taking turns spreads any other load on the machine over both files.
            for _ in range(NUM_RUNS):
                short_times.append(await _time_sampling(short_path, pool))
                long_times.append(await _time_sampling(long_path, pool))
    return short_times, long_times


def _write_files(short_path: Path, long_path: Path) -> None:
    gop = encode_gop(1920, 1080)
    write_repeated(gop, SHORT_SECONDS, short_path)
    write_repeated(gop, LONG_SECONDS, long_path)


async def _time_sampling(path: Path, pool: media.Pool) -> float:
    """Return the seconds from the path to the frames. No header is kept between runs."""
    start = time.perf_counter()
    file = await media.Loader(media.Policy(), pool, pool).open(path)
    header = await pool.run(media.probe_video, file)
    indices = media.sample_indices(header, num_frames=NUM_FRAMES)
    video = await pool.run(media.decode_video, file, header, indices)
    assert len(video.frames) == NUM_FRAMES
    return time.perf_counter() - start
