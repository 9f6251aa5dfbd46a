"""What a huge photo and a long video cost, against small ones."""

from argparse import Namespace

from bench.harness.client import answer
from bench.harness.inputs import image_part, photo, user
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, hypercorn
from bench.harness import video_sampling


async def run(options: Namespace) -> list[Row]:
    small: list[float] = []
    huge: list[float] = []
    with Server(hypercorn(options.worker), {"model": MODEL}) as server:
        url = server.wait_until_ready().url
        await answer(url, user(image_part(photo(10_000, 1024, 768)), "Warm up."))
        for turn in range(options.rounds):
            for times, size in ((small, (1024, 768)), (huge, (6000, 4000))):
                chat = user(image_part(photo(turn, *size)), "What is this?")
                times.append((await answer(url, chat)).first_token)
    clips = video_sampling.run()
    return [
        row("1024x768 JPEG: first token, s", small),
        row("24 MP JPEG / that", ratios(huge, small), at_most=1.2),
        row("16 frames of a 40 s clip, s", clips["short_seconds"]),
        row("of a 400 s clip: time / that", clips["time_ratio"], at_most=2),
        row("of a 400 s clip: peak memory / that", clips["memory_ratio"], at_most=1.1),
    ]
