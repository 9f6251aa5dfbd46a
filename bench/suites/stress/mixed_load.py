"""Mixed requests at concurrency 256 on a tiny model: nothing wrong, and nothing left.

Then the trials of `stress_memory.py`.
"""

import asyncio
import http.client
import multiprocessing
import random
import socket
import sys
import tempfile
import time
from argparse import Namespace
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import psutil
from tqdm import tqdm

from bench.harness.client import Reply, chat
from bench.harness.inputs import data_uri, image_part, picture, user, video_uri
from bench.harness.report import Row, row
from bench.harness.server import IDLE_GAUGES, Server, hypercorn

CONCURRENCY, TOKENS = 256, 12
KINDS = {"text": 40, "image": 30, "video": 5, "bad": 15, "hung": 10}  # percent
CANCELLED = 0.2  # of each kind
# Small caches fill early and evict all the time, so growth in memory can only be a leak.
SETTINGS = {
    "kv_cache_memory_bytes": "8MiB",
    "encoder_cache_bytes": "1MiB",
    "mm_processor_cache_gb": 0.01,
    "allowed_media_domains": "127.0.0.1",
    "fetch_timeout": 1,
}


class Case(msgspec.Struct):
    kind: str
    messages: Any
    stream: bool
    cancel_after: float | None
    expected: str | None = None


def _case(seed: int, hung_url: str) -> Case:
    rng = random.Random(seed)
    [kind] = rng.choices(list(KINDS), list(KINDS.values()))
    parts: list[Any] = [f"Question {rng.randrange(500)}?"]
    if kind == "image":
        url = data_uri(picture(seed, 96, 64))
        parts.append(image_part(url, "high" if rng.random() < 0.1 else "low"))
    elif kind == "video":
        parts.append({"type": "video_url", "video_url": {"url": video_uri(seed)}})
    elif kind == "hung":
        parts.append(image_part(hung_url))
    elif kind == "bad":
        cut = image_part(data_uri(picture(seed, 96, 64))[:700])
        parts.append(rng.choice([cut, image_part("a.png"), {"type": "smell"}, "x" * 5000]))
    cancel_after = rng.expovariate(2) if rng.random() < CANCELLED else None
    return Case(kind, user(*parts), rng.random() < 0.5, cancel_after)


def _probe_health(port: int, pipe: Connection) -> None:
    """In a process of its own, so that it measures the server and not the load generator."""
    connection, seconds = http.client.HTTPConnection("127.0.0.1", port), []
    pipe.send("ready")
    while not pipe.poll(0.02):
        start = time.monotonic()
        connection.request("GET", "/health")
        response = connection.getresponse()
        response.read()
        seconds.append(time.monotonic() - start if response.status == 200 else np.inf)
    pipe.send(seconds)


class Load:
    def __init__(self, server: Server) -> None:
        self._server = server
        self.outcomes: Counter[str] = Counter()

    async def run(self, cases: list[Case]) -> None:
        queue = iter(cases)
        await asyncio.gather(*(self._client(queue) for _ in range(CONCURRENCY)))

    async def _client(self, queue: Iterator[Case]) -> None:
        for case in queue:
            try:
                async with asyncio.timeout(case.cancel_after):
                    reply = await chat(self._server.url, case.messages, TOKENS, stream=case.stream)
                self.outcomes[_judge(case, reply)] += 1
            except TimeoutError:
                self.outcomes["cancelled"] += 1


def _judge(case: Case, reply: Reply) -> str:
    if reply.status >= 500 or (reply.status == 200 and reply.error):
        return "5xx"
    if case.expected is None:
        return "refused" if reply.status == 400 else "wrong"
    return "right" if reply.status == 200 and reply.text == case.expected else "wrong"


async def _learn_answers(model: Path, cases: list[Case]) -> None:
    """Each alone, from an engine with no caches."""
    from engine import Engine, SamplingParams

    params = SamplingParams(max_tokens=TOKENS, temperature=0, ignore_eos=True)
    off = {"enable_prefix_caching": False, "encoder_cache_bytes": 0, "mm_processor_cache_gb": 0}
    async with Engine(model, threads=1, **off) as engine:
        for case in tqdm(cases, "Learning the right answers", unit="request"):
            if case.kind in ("text", "image", "video"):
                case.expected = (await engine.generate(case.messages, params)).text


async def _settled(server: Server, process: psutil.Process) -> tuple[int, int]:
    with suppress(RuntimeError):  # the gauges are reported below
        server.wait_until_idle()
    await asyncio.sleep(7)  # hypercorn keeps an idle connection for 5 s
    server.metrics()  # so that this client's own connection is open at every count
    return process.num_threads(), process.num_fds()


async def run(options: Namespace) -> list[Row]:
    print("Building a tiny model", file=sys.stderr)
    from bench.checkpoints import tiny  # not at the top, or the probe's process would import torch
    from bench.suites.stress import memory_trials

    with tempfile.TemporaryDirectory() as folder:
        model = tiny.smolvlm(Path(folder))
        rows = await _mixed(model, options.worker, options.requests) if options.requests > 0 else []
        return rows + await memory_trials.run(model, options.worker)


async def _mixed(model: Path, worker: str, count: int) -> list[Row]:
    hung = await asyncio.start_server(_hang, "127.0.0.1", family=socket.AF_INET, backlog=1024)
    hung_url = f"http://127.0.0.1:{hung.sockets[0].getsockname()[1]}/a.png"
    cases = [_case(seed, hung_url) for seed in tqdm(range(count), "Making requests")]
    await _learn_answers(model, cases)
    with Server(hypercorn(worker), {"model": model, **SETTINGS}) as server:
        print(f"Sending {count:,} requests", file=sys.stderr)
        process = server.wait_until_ready().worker()
        await Load(server).run(cases[-CONCURRENCY:])  # starts the pools' threads
        idle = await _settled(server, process)

        ours, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=_probe_health, args=(server.port, theirs), daemon=True).start()
        ours.recv()
        load, levels, took = Load(server), [], 0.0
        for half in (cases[: count // 2], cases[count // 2 :]):
            start = time.monotonic()
            await load.run(half)
            took += time.monotonic() - start
            levels.append(process.memory_info().rss)
        ours.send("stop")
        health = ours.recv()
        end, gauges = await _settled(server, process), server.metrics()
        errors = server.log().count("Traceback")
    hung.close()
    return [
        row("requests/s", count / took),
        *(row(name, load.outcomes[name]) for name in ("right", "refused", "cancelled")),
        *(row(name, load.outcomes[name], at_most=0) for name in ("wrong", "5xx")),
        row("tracebacks in the log", errors, at_most=0),
        row("/health p99, ms", float(np.percentile(health, 99)) * 1000, at_most=50),
        row("gauges left", sum(gauges[g] for g in (*IDLE_GAUGES, "media_bytes_held")), at_most=0),
        row("threads over idle", end[0] - idle[0], at_most=0),
        row("descriptors over idle", end[1] - idle[1], at_most=0),
        row("resident memory / at halfway", levels[1] / levels[0], at_least=0.95, at_most=1.05),
    ]


async def _hang(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    with suppress(OSError):
        await reader.read()
    writer.close()
