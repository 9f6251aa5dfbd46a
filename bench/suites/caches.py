"""Time to first token when an image has been seen before, against a cold one."""

import asyncio
from argparse import Namespace

from bench.harness.client import answer
from bench.harness.inputs import data_uri, image_part, picture, user
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, hypercorn


async def run(options: Namespace) -> list[Row]:
    cold, follow_up, moved, crowd = [], [], [], []
    with Server(hypercorn(options.worker), {"model": MODEL}) as server:
        url = server.wait_until_ready().url
        await answer(url, user(image_part(data_uri(picture(10_000))), "Warm up."))
        for turn in range(options.rounds):
            seen, new = (image_part(data_uri(picture(2 * turn + n))) for n in range(2))
            cold.append((await answer(url, user(seen, "What is in this picture?"))).first_token)
            follow_up.append(
                (await answer(url, user(seen, "Which colours are there?"))).first_token
            )
            moved.append(
                (await answer(url, user("Look at this.", seen, "What is it?"))).first_token
            )
            questions = (answer(url, user(new, f"What is in part {n} of it?"), 8) for n in range(8))
            crowd.append(max(reply.first_token for reply in await asyncio.gather(*questions)))

        screenshot, tiles = picture(20_000, 2048, 1536), []
        for _ in range(2):
            before = server.metrics()["encoder_tiles_total"]
            await answer(url, user(image_part(data_uri(screenshot, "PNG"), "high"), "What is new?"))
            tiles.append(server.metrics()["encoder_tiles_total"] - before)
            screenshot.paste((0, 0, 0), (600, 600, 900, 700))
    return [
        row("cold image: first token, s", cold),
        row("follow-up question / cold", ratios(follow_up, cold), at_most=0.05),
        row("same image after other text / cold", ratios(moved, cold), at_most=0.13),
        row("last of 8 questions on one new image / cold", ratios(crowd, cold), at_most=1.6),
        row("screenshot: tiles encoded", tiles[0], at_least=13),
        row("with one tile edited: tiles encoded", tiles[1], at_most=2),
    ]
