"""What four new images do to a running stream, and what they still cost once dropped."""

import asyncio
import time
from collections import defaultdict
from itertools import count, pairwise
from typing import Any

import psutil

from bench.client import Reply, answer, chat
from bench.inputs import data_uri, image_part, picture, user
from bench.report import MODEL, Row, ratios, row
from bench.server import Server, hypercorn


def _processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


async def _drop(tasks: list[asyncio.Task[Reply]]) -> None:
    for task in tasks:
        if not task.cancel():
            raise RuntimeError(f"a request ended before it was dropped: {task.result()}")
    await asyncio.wait(tasks)


async def run(rounds: int, worker: str) -> list[Row]:
    seeds = count()
    seen: dict[str, list[float]] = defaultdict(list)

    def questions(number: int) -> list[Any]:
        urls = (data_uri(picture(next(seeds))) for _ in range(number))
        return [user(image_part(url), "What is in this picture?") for url in urls]

    with Server(hypercorn(worker), {"model": MODEL}) as server:
        url, process = server.wait_until_ready().url, server.worker()
        await answer(url, *questions(1))
        for _ in range(rounds):
            [one], before = questions(1), _processor_seconds(process)
            cold = (await answer(url, one)).first_token
            seen["cold"].append(cold)
            seen["cost"].append(_processor_seconds(process) - before)

            four, stream = questions(4), Reply(time.monotonic())
            flowing = asyncio.create_task(chat(url, user("Tell a story."), 4000, into=stream))
            await asyncio.sleep(0.5)
            skipped = len(stream.times) - 1
            replies = await asyncio.gather(*(answer(url, question) for question in four))
            times = [*stream.times[skipped:], time.monotonic()]
            await _drop([flowing])
            seen["gap"].append(max(b - a for a, b in pairwise(times)))
            seen["first"].append(min(reply.first_token for reply in replies))
            seen["last"].append(max(reply.first_token for reply in replies))

            doomed = [asyncio.create_task(chat(url, question, 32)) for question in questions(4)]
            await asyncio.sleep(cold / 3)
            before = _processor_seconds(process)
            await _drop(doomed)
            await asyncio.sleep(cold)
            server.wait_until_idle()
            seen["waste"].append(_processor_seconds(process) - before)
    return [
        row("cold image: first token, s", seen["cold"]),
        row("stream's longest gap beside 4 images, s", seen["gap"]),
        row("that gap / cold", ratios(seen["gap"], seen["cold"]), at_most=0.1),
        row("first image's first token / cold", ratios(seen["first"], seen["cold"]), at_most=2),
        row("last image's first token / cold", ratios(seen["last"], seen["cold"]), at_most=6.5),
        row("one image: processor time, s", seen["cost"]),
        row("after 4 are dropped / that", ratios(seen["waste"], seen["cost"]), at_most=0.1),
    ]
