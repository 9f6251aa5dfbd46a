"""Measures what four new images do to a running stream, and what they still cost once dropped."""

import asyncio
from argparse import Namespace
from itertools import count

import psutil

from bench.harness.client import complete_chat, disconnect, send_chat
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, cpu_seconds, hypercorn
from bench.harness.workloads import LONGEST_GAP, image_chats, interference


async def run(options: Namespace) -> list[Row]:
    """Return each figure relative to the time, or the processor time, of one cold image."""
    seeds = count(1)
    cold_ttfts = []
    cold_cpu_times = []
    longest_gaps = []
    first_ttfts = []
    last_ttfts = []
    wasted_cpu_times = []
    with Server(hypercorn(options.worker), {"model": SMOLVLM}) as server:
        url = server.wait_until_ready().url
        process = server.worker()
        [warm_up_chat] = image_chats(0, 1)
        await complete_chat(url, warm_up_chat)
        for _ in range(options.rounds):
            [chat] = image_chats(next(seeds), 1)
            cpu_seconds_before = cpu_seconds(process)
            cold_reply = await complete_chat(url, chat)
            cold_cpu_times.append(cpu_seconds(process) - cpu_seconds_before)
            cold_ttfts.append(cold_reply.ttft)

            result = await interference(url, next(seeds))
            longest_gaps.append(result.figures[LONGEST_GAP])
            first_ttfts.append(min(reply.ttft for reply in result.replies))
            last_ttfts.append(max(reply.ttft for reply in result.replies))

            wasted = await _measure_wasted_cpu(server, process, next(seeds), cold_reply.ttft)
            wasted_cpu_times.append(wasted)
    return [
        row("cold image: first token, s", cold_ttfts),
        row("stream's longest gap beside 4 images, s", longest_gaps),
        row("that gap / cold", ratios(longest_gaps, cold_ttfts), at_most=0.1),
        row("first image's first token / cold", ratios(first_ttfts, cold_ttfts), at_most=2),
        row("last image's first token / cold", ratios(last_ttfts, cold_ttfts), at_most=6.5),
        row("one image: processor time, s", cold_cpu_times),
        row("after 4 are dropped / that", ratios(wasted_cpu_times, cold_cpu_times), at_most=0.1),
    ]


async def _measure_wasted_cpu(
    server: Server, process: psutil.Process, seed: int, cold_ttft: float
) -> float:
    """Drop four requests a third of the way into one image, and return the processor time after."""
    chats = image_chats(seed, 4)
    requests = [asyncio.create_task(send_chat(server.url, chat, 32)) for chat in chats]
    await asyncio.sleep(cold_ttft / 3)
    cpu_seconds_before = cpu_seconds(process)
    await disconnect(requests)
    await asyncio.sleep(cold_ttft)
    server.wait_until_idle()
    return cpu_seconds(process) - cpu_seconds_before
