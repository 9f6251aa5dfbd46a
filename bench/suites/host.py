"""What the host spends to feed a GPU. It needs none."""

import asyncio
import base64
import io
import shlex
import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import cycle, pairwise
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from bench.checkpoints import random_model
from bench.harness.load_generator import KINDS, Ask, crowd, photos, text
from bench.harness.report import Row, row
from bench.harness.server import Server, foveal, hypercorn

_STREAMS, _TOKENS, _PHOTOS = 256, 256, 40
_WARM_SECONDS, _BUSY_SECONDS = 3, 6
_OURS = "Foveal"


async def run(options: Namespace) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = random_model.describe(Path(name), random_model.NEAR_EMPTY)
        random_model.in_transformers(folder, torch.bfloat16).save_pretrained(folder)
        rows = await _costs(folder, options)
        shape = random_model.NEAR_EMPTY._replace(vocabulary=random_model.EIGHT_B.vocabulary)
        return rows + await _simulated(random_model.describe(folder / "stand-in", shape), options)


async def _costs(folder: Path, options: Namespace) -> list[Row]:
    """With one compute thread, as a second would count while it spins."""
    settings = {"model": folder, "device": "cpu", "threads": 1, "max_num_seqs": _STREAMS}
    commands = {_OURS: hypercorn(options.worker)}
    commands |= {n: shlex.split(line) for n, _, line in (p.partition("=") for p in options.peer)}
    figures: dict[tuple[str, str], list[float]] = defaultdict(list)
    with ExitStack() as stack:
        bare = stack.enter_context(
            Server(hypercorn(options.worker, "bench.harness.empty_app:app"), {})
        )
        servers = {n: stack.enter_context(Server(each, settings)) for n, each in commands.items()}
        for server in (bare, *servers.values()):
            server.wait_until_ready()
        for server in servers.values():
            await crowd(server.url, [Ask(chat, 8) for chat in photos(4)], 2)
        for turn in range(options.rounds):
            print(f"round {turn + 1}", file=sys.stderr)
            stories = [Ask(text(128), _TOKENS) for _ in range(_STREAMS)]
            questions = [Ask(chat, 1) for chat in photos(_PHOTOS)]
            event, decode = (await _spent(bare, stories, _STREAMS))[0], _decodes(questions)
            for name, server in servers.items():
                seconds, gap = await _spent(server, stories, _STREAMS)
                figures["a token, in bare events", name].append(seconds / event)
                figures["a token, us", name].append(seconds / _STREAMS / _TOKENS * 1e6)
                figures["median time between events, ms", name].append(gap * 1000)
                seconds, _ = await _spent(server, questions, 1)
                figures["a new JPEG, in decodes", name].append(seconds / decode)
                figures["a new JPEG, ms", name].append(seconds / _PHOTOS * 1000)
    targets = {("a token, in bare events", _OURS): 2, ("a new JPEG, in decodes", _OURS): 4}
    return [row(": ".join(key), found, at_most=targets.get(key)) for key, found in figures.items()]


async def _spent(server: Server, asks: list[Ask], width: int) -> tuple[float, float]:
    """The server's processor time, and the median time between a stream's events."""
    process = server.worker()
    before = sum(process.cpu_times()[:2])
    _, replies = await crowd(server.url, asks, width)
    gaps = [b - a for reply in replies for a, b in pairwise(reply.times)]
    return sum(process.cpu_times()[:2]) - before, float(np.median(gaps or [0]))


def _decodes(questions: list[Ask]) -> float:
    urls = [ask.messages[0]["content"][0]["image_url"]["url"] for ask in questions]
    files = [base64.b64decode(url.partition(",")[2]) for url in urls]
    start = time.thread_time()
    for file in files:
        Image.open(io.BytesIO(file)).load()
    return time.thread_time() - start


async def _simulated(folder: Path, options: Namespace) -> list[Row]:
    """64 streams of 128 tokens. In turn they bring a new picture, or one of the `KINDS`."""
    clock = np.memmap(folder / "clock", np.float64, "w+", shape=2)
    command = ["env", f"STAND_IN_CLOCK={clock.filename}", *foveal("bench.harness.simulated_server")]
    settings = {"model": folder, "device": "cpu", "kv_cache_memory_bytes": "64MiB"}
    shares, rates, pictures = [], [], []

    def asks(questions: list[list[dict[str, object]]]) -> Iterator[Ask]:
        for number, question in enumerate(cycle(questions)):
            yield Ask(question, 128, {"cache_salt": f"{time.monotonic()} {number}"})
            yield from (Ask(text(128), 128, fields) for fields in KINDS.values())

    def counts() -> np.ndarray:
        found, now = server.metrics(), time.monotonic()
        busy = clock[0] - max(0, clock[1] - now)
        return np.array([now, busy, found["generated_tokens_total"], found["encoder_tiles_total"]])

    with Server(command, settings) as server:
        server.wait_until_ready()
        await crowd(server.url, [Ask(text(32), 16, fields) for fields in KINDS.values()], 1)
        load = asyncio.create_task(crowd(server.url, asks(photos(16)), 64))
        await asyncio.sleep(_WARM_SECONDS)
        for _ in range(options.rounds):
            before = await asyncio.to_thread(counts)
            await asyncio.sleep(_BUSY_SECONDS)
            seconds, busy, tokens, tiles = await asyncio.to_thread(counts) - before
            shares.append(busy / seconds)
            rates.append(tokens / seconds)
            pictures.append(tiles / seconds)
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load  # raises what ended it early
    return [
        row("simulated: share of the time that the device is busy", shares, at_least=0.95),
        row("simulated: tokens/s", rates),
        row("simulated: pictures/s", pictures),
    ]
