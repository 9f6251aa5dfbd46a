"""Measures the time to first token for an image that has been seen before, against a cold one."""

import asyncio
from argparse import Namespace
from typing import Any

from PIL import Image

from bench.harness.client import complete_chat
from bench.harness.inputs import data_uri, draw_image, image_part, user
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, hypercorn


async def run(options: Namespace) -> list[Row]:
    """Return the cost of each way to reuse an image, and the tiles that a small edit encodes."""
    cold = []
    follow_up = []
    moved = []
    concurrent = []
    with Server(hypercorn(options.worker), {"model": SMOLVLM}) as server:
        url = server.wait_until_ready().url
        await complete_chat(url, user(image_part(data_uri(draw_image(10_000))), "Warm up."))
        for round_index in range(options.rounds):
            image = image_part(data_uri(draw_image(2 * round_index)))
            other_image = image_part(data_uri(draw_image(2 * round_index + 1)))
            cold.append(await _measure_ttft(url, image, "What is in this picture?"))
            follow_up.append(await _measure_ttft(url, image, "Which colours are there?"))
            moved.append(await _measure_ttft(url, "Look at this.", image, "What is it?"))
            concurrent.append(await _measure_last_ttft_of_eight(url, other_image))

        screenshot = draw_image(20_000, 2048, 1536)
        num_cold_tiles = await _count_encoded_tiles(server, screenshot)
        screenshot.paste((0, 0, 0), (600, 600, 900, 700))
        num_edited_tiles = await _count_encoded_tiles(server, screenshot)
    return [
        row("cold image: first token, s", cold),
        row("follow-up question / cold", ratios(follow_up, cold), at_most=0.05),
        row("same image after other text / cold", ratios(moved, cold), at_most=0.13),
        row("last of 8 questions on one new image / cold", ratios(concurrent, cold), at_most=1.6),
        row("screenshot: tiles encoded", num_cold_tiles, at_least=13),
        row("with one tile edited: tiles encoded", num_edited_tiles, at_most=2),
    ]


async def _measure_ttft(url: str, *parts: str | dict[str, Any]) -> float:
    reply = await complete_chat(url, user(*parts))
    return reply.ttft


async def _measure_last_ttft_of_eight(url: str, image: dict[str, Any]) -> float:
    """Ask eight questions about one image at once, and return the longest time to first token."""
    chats = [user(image, f"What is in part {index} of it?") for index in range(8)]
    replies = await asyncio.gather(*(complete_chat(url, chat, num_tokens=8) for chat in chats))
    return max(reply.ttft for reply in replies)


async def _count_encoded_tiles(server: Server, screenshot: Image.Image) -> float:
    """Ask about the screenshot, and return the number of tiles that the server had to encode."""
    num_tiles_before = server.metrics()["encoder_tiles_total"]
    image = image_part(data_uri(screenshot, "PNG"), "high")
    await complete_chat(server.url, user(image, "What is new?"))
    return server.metrics()["encoder_tiles_total"] - num_tiles_before
