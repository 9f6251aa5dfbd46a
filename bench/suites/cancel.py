"""What four new images do to a running stream, and what they still cost once dropped."""

import asyncio
from argparse import Namespace
from collections import defaultdict
from itertools import count

import psutil

from bench.harness.client import answer, chat, drop
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, hypercorn
from bench.harness.workloads import interference, questions


def _processor_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


async def run(options: Namespace) -> list[Row]:
    seeds = count(1)
    seen: dict[str, list[float]] = defaultdict(list)
    with Server(hypercorn(options.worker), {"model": MODEL}) as server:
        url, process = server.wait_until_ready().url, server.worker()
        await answer(url, questions(0, 1)[0])
        for _ in range(options.rounds):
            [one], before = questions(next(seeds), 1), _processor_seconds(process)
            cold = (await answer(url, one)).first_token
            seen["cold"].append(cold)
            seen["cost"].append(_processor_seconds(process) - before)

            gap, replies = await interference(url, next(seeds))
            seen["gap"] += gap.values()
            seen["first"].append(min(reply.first_token for reply in replies))
            seen["last"].append(max(reply.first_token for reply in replies))

            four = questions(next(seeds), 4)
            doomed = [asyncio.create_task(chat(url, question, 32)) for question in four]
            await asyncio.sleep(cold / 3)
            before = _processor_seconds(process)
            await drop(doomed)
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
