"""Measures what a huge photo and a long video cost, against small ones."""

from argparse import Namespace

from bench.harness import video_sampling, video_seeking
from bench.harness.client import complete_chat
from bench.harness.inputs import image_part, photo, user
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, hypercorn


async def run(options: Namespace) -> list[Row]:
    """Return the photos' figures, from a server, and the videos', from `media` alone."""
    small_ttfts = []
    huge_ttfts = []
    with Server(hypercorn(options.worker), {"model": SMOLVLM}) as server:
        url = server.wait_until_ready().url
        await complete_chat(url, user(image_part(photo(10_000, 1024, 768)), "Warm up."))
        for seed in range(options.rounds):
            small_ttfts.append(await _measure_ttft(url, photo(seed, 1024, 768)))
            huge_ttfts.append(await _measure_ttft(url, photo(seed, 6000, 4000)))
    short, long = video_sampling.measure()
    minute, two_hours = await video_seeking.measure()
    return [
        row("1024x768 JPEG: first token, s", small_ttfts),
        row("24 MP JPEG / that", ratios(huge_ttfts, small_ttfts), at_most=1.2),
        row("16 frames of a 40 s clip, s", short.seconds),
        row("of a 400 s clip: time / that", long.seconds / short.seconds, at_most=2),
        row("of a 400 s clip: peak memory / that", long.peak_bytes / short.peak_bytes, at_most=1.1),
        row("8 frames of a one-minute 1080p file, s", minute),
        row("of a two-hour file: time / that", ratios(two_hours, minute), at_most=2),
    ]


async def _measure_ttft(url: str, image_url: str) -> float:
    reply = await complete_chat(url, user(image_part(image_url), "What is this?"))
    return reply.ttft
