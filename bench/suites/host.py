"""Measures what the host spends to feed a GPU. It needs no GPU to do so."""

import asyncio
import io
import shlex
import sys
import tempfile
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from bench.checkpoints import random_model
from bench.harness.client import gaps
from bench.harness.inputs import Chat, image_part_bytes
from bench.harness.load_generator import (
    SAMPLING_VARIANTS,
    LoadRequest,
    random_photo_chats,
    random_text_chat,
    run_load,
)
from bench.harness.report import Row, row
from bench.harness.server import Server, cpu_seconds, foveal, hypercorn

_NUM_STREAMS = 256
_NUM_REPLY_TOKENS = 256
_NUM_PHOTOS = 40
_WARM_UP_SECONDS = 3
_ROUND_SECONDS = 6
_FOVEAL = "Foveal"
_UPPER_TARGETS = {f"a token, in bare events: {_FOVEAL}": 2, f"a new JPEG, in decodes: {_FOVEAL}": 4}


async def run(options: Namespace) -> list[Row]:
    """Return the host's cost for a token and an image, and how busy it keeps a simulated GPU."""
    with tempfile.TemporaryDirectory() as folder:
        model = random_model.describe(Path(folder), random_model.NEAR_EMPTY)
        random_model.in_transformers(model, torch.bfloat16).save_pretrained(model)
        rows = await _measure_cpu_costs(model, options)

        shape = random_model.NEAR_EMPTY._replace(vocabulary=random_model.EIGHT_B.vocabulary)
        simulated_model = random_model.describe(model / "stand-in", shape)
        rows += await _measure_simulated_gpu(simulated_model, options.rounds)
    return rows


class _LoadCost(NamedTuple):
    cpu_seconds: float  # This is the server's processor time for the whole load.
    median_gap_seconds: float  # This is the time between two events of a stream.


async def _measure_cpu_costs(model: Path, options: Namespace) -> list[Row]:
    """Compare each server's processor time with an empty app's, and with decoding the JPEGs."""
    # There is one compute thread, because a second would count as work while it spins.
    settings = {"model": model, "device": "cpu", "threads": 1, "max_num_seqs": _NUM_STREAMS}
    commands = {_FOVEAL: hypercorn(options.worker)}
    for peer in options.peer:
        name, _, command_line = peer.partition("=")
        commands[name] = shlex.split(command_line)

    samples: dict[str, list[float]] = defaultdict(list)
    with ExitStack() as stack:
        empty_app_command = hypercorn(options.worker, "bench.harness.empty_app:app")
        empty_app = stack.enter_context(Server(empty_app_command, {}))
        servers = {}
        for name, command in commands.items():
            servers[name] = stack.enter_context(Server(command, settings))
        for server in (empty_app, *servers.values()):
            server.wait_until_ready()
        for server in servers.values():
            warm_up = [LoadRequest(chat, 8) for chat in random_photo_chats(4)]
            await run_load(server.url, warm_up, concurrency=2)

        for round_index in range(options.rounds):
            print(f"round {round_index + 1}", file=sys.stderr)
            for label, value in (await _run_cost_round(empty_app, servers)).items():
                samples[label].append(value)
    return [
        row(label, values, at_most=_UPPER_TARGETS.get(label)) for label, values in samples.items()
    ]


async def _run_cost_round(empty_app: Server, servers: dict[str, Server]) -> dict[str, float]:
    """Send the same text and the same images to each server, and return the figures by label."""
    text_requests = [
        LoadRequest(random_text_chat(128), _NUM_REPLY_TOKENS) for _ in range(_NUM_STREAMS)
    ]
    image_requests = [LoadRequest(chat, 1) for chat in random_photo_chats(_NUM_PHOTOS)]
    bare_cost = await _measure_load(empty_app, text_requests, _NUM_STREAMS)
    decode_seconds = _time_jpeg_decoding(image_requests)

    figures = {}
    for name, server in servers.items():
        text_cost = await _measure_load(server, text_requests, _NUM_STREAMS)
        seconds_per_token = text_cost.cpu_seconds / _NUM_STREAMS / _NUM_REPLY_TOKENS
        figures[f"a token, in bare events: {name}"] = text_cost.cpu_seconds / bare_cost.cpu_seconds
        figures[f"a token, us: {name}"] = seconds_per_token * 1e6
        figures[f"median time between events, ms: {name}"] = text_cost.median_gap_seconds * 1000

        image_cost = await _measure_load(server, image_requests, 1)
        figures[f"a new JPEG, in decodes: {name}"] = image_cost.cpu_seconds / decode_seconds
        figures[f"a new JPEG, ms: {name}"] = image_cost.cpu_seconds / _NUM_PHOTOS * 1000
    return figures


async def _measure_load(server: Server, requests: list[LoadRequest], concurrency: int) -> _LoadCost:
    process = server.worker()
    cpu_seconds_before = cpu_seconds(process)
    result = await run_load(server.url, requests, concurrency)
    all_gaps = [gap for reply in result.replies for gap in gaps(reply.chunk_times)]
    return _LoadCost(
        cpu_seconds=cpu_seconds(process) - cpu_seconds_before,
        median_gap_seconds=float(np.median(all_gaps or [0])),
    )


def _time_jpeg_decoding(requests: list[LoadRequest]) -> float:
    """Return the processor time that Pillow needs just to decode the requests' images."""
    files = [image_part_bytes(request.messages[0]["content"][0]) for request in requests]
    start = time.thread_time()
    for file in files:
        Image.open(io.BytesIO(file)).load()
    return time.thread_time() - start


class _Counters(NamedTuple):
    """The running totals of a server on the simulated GPU, at one moment."""

    taken_at: float
    busy_seconds: float
    num_tokens: float
    num_tiles: float


def _read_counters(server: Server, device_clock: np.ndarray) -> _Counters:
    metrics = server.metrics()
    now = time.monotonic()
    # The clock holds the seconds of all the work that the device has been given, and the time at
    # which that work ends. What it has not done yet does not count.
    work_seconds, work_ends_at = device_clock
    return _Counters(
        taken_at=now,
        busy_seconds=work_seconds - max(0, work_ends_at - now),
        num_tokens=metrics["generated_tokens_total"],
        num_tiles=metrics["encoder_tiles_total"],
    )


def _endless_requests(photo_chats: list[Chat]) -> Iterator[LoadRequest]:
    """Yield a request with an image, then one for each sampling variant, over and over."""
    for index, chat in enumerate(cycle(photo_chats)):
        # The salt makes an image new to the caches each time that it comes round.
        yield LoadRequest(chat, 128, {"cache_salt": f"{time.monotonic()} {index}"})
        for fields in SAMPLING_VARIANTS.values():
            yield LoadRequest(random_text_chat(128), 128, fields)


async def _measure_simulated_gpu(model: Path, rounds: int) -> list[Row]:
    """Measure how busy the simulated GPU stays under 64 streams of 128 tokens."""
    device_clock = np.memmap(model / "clock", np.float64, "w+", shape=2)
    serve = foveal("bench.harness.simulated_server")
    command = ["env", f"STAND_IN_CLOCK={device_clock.filename}", *serve]
    settings = {"model": model, "device": "cpu", "kv_cache_memory_bytes": "64MiB"}
    busy_shares = []
    token_rates = []
    image_rates = []
    with Server(command, settings) as server:
        server.wait_until_ready()
        warm_up = [
            LoadRequest(random_text_chat(32), 16, fields) for fields in SAMPLING_VARIANTS.values()
        ]
        await run_load(server.url, warm_up, concurrency=1)

        requests = _endless_requests(random_photo_chats(16))
        load = asyncio.create_task(run_load(server.url, requests, concurrency=64))
        await asyncio.sleep(_WARM_UP_SECONDS)
        for _ in range(rounds):
            before = await asyncio.to_thread(_read_counters, server, device_clock)
            await asyncio.sleep(_ROUND_SECONDS)
            after = await asyncio.to_thread(_read_counters, server, device_clock)
            seconds = after.taken_at - before.taken_at
            busy_shares.append((after.busy_seconds - before.busy_seconds) / seconds)
            token_rates.append((after.num_tokens - before.num_tokens) / seconds)
            image_rates.append((after.num_tiles - before.num_tiles) / seconds)
        load.cancel()
        with suppress(asyncio.CancelledError):
            await load  # If an error ended the load early, this raises it.
    return [
        row("simulated: share of the time that the device is busy", busy_shares, at_least=0.95),
        row("simulated: tokens/s", token_rates),
        row("simulated: images/s", image_rates),
    ]
