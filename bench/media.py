"""What a huge photo and a long video cost, against small ones."""

import numpy as np
from PIL import Image

from bench import video
from bench.client import answer
from bench.inputs import data_uri, image_part, picture, user
from bench.report import MODEL, Row, ratios, row
from bench.server import Server, hypercorn


def _photo(seed: int, width: int, height: int) -> str:
    """With a sensor's grain, which is what makes a photo's JPEG large and slow to decode."""
    grain = np.random.default_rng(seed).integers(-6, 7, (height, width, 1), np.int16)
    pixels = (np.asarray(picture(seed, width, height)) + grain).clip(0, 255).astype(np.uint8)
    return data_uri(Image.fromarray(pixels))


async def run(rounds: int, worker: str) -> list[Row]:
    small: list[float] = []
    huge: list[float] = []
    with Server(hypercorn(worker), {"model": MODEL}) as server:
        url = server.wait_until_ready().url
        await answer(url, user(image_part(_photo(10_000, 1024, 768)), "Warm up."))
        for turn in range(rounds):
            for times, size in ((small, (1024, 768)), (huge, (6000, 4000))):
                chat = user(image_part(_photo(turn, *size)), "What is this?")
                times.append((await answer(url, chat)).first_token)
    clips = video.run()
    return [
        row("1024x768 JPEG: first token, s", small),
        row("24 MP JPEG / that", ratios(huge, small), at_most=1.2),
        row("16 frames of a 40 s clip, s", clips["short_seconds"]),
        row("of a 400 s clip: time / that", clips["time_ratio"], at_most=2),
        row("of a 400 s clip: peak memory / that", clips["memory_ratio"], at_most=1.1),
    ]
