"""Sends the stress benchmark's mixed load to two replicas, and kills and restarts them under it."""

import asyncio
import signal
import sys
from collections import Counter
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from itertools import cycle, takewhile
from pathlib import Path

import numpy as np
import psutil

from bench.harness.report import Row, row
from bench.harness.server import IDLE_GAUGES, Server, foveal
from bench.suites.stress.mixed_load import (
    CONCURRENCY,
    SETTINGS,
    Case,
    count_resources_when_idle,
    mixed_cases,
    send_all,
)
from bench.suites.stress.probes import ProbeProcess, probe_http
from bench.suites.stress.raw_requests import LONG_REQUEST_BODY, request_head

_CLIENT_TIMEOUT = 10
_NUM_STALLED_CLIENTS = 4  # There are this many that never read, and as many that never finish.


async def run(model: Path, num_requests: int) -> list[Row]:
    """Return the outcomes of each phase of the load, and what the processes have left behind."""
    settings = {"model": model, "client_timeout": _CLIENT_TIMEOUT, **SETTINGS}
    async with mixed_cases(model, num_requests) as cases:
        with Server([*foveal(), "--data-parallel-size", "2"], settings) as server:
            rows = await _measure(server.wait_until_ready(), cases)
            rows.append(row("tracebacks in the log", server.log().count("Traceback"), at_most=0))
            processes = server.processes()
            server.process.send_signal(signal.SIGTERM)
            rows.append(row("exit code", abs(server.process.wait()), at_most=0))
            num_left = sum(process.is_running() for process in processes)
            rows.append(row("processes left", num_left, at_most=0))
    return rows


async def _measure(server: Server, cases: list[Case]) -> list[Row]:
    parent = psutil.Process(server.process.pid)
    await send_all(server.url, cases[-CONCURRENCY:])
    before = await count_resources_when_idle(server, parent)
    probe = ProbeProcess(probe_http, f"127.0.0.1:{server.port}")

    print(f"Sending {len(cases):,} requests beside stalled clients", file=sys.stderr)
    async with _stalled_clients(server):
        steady = await send_all(server.url, cases)
        resident_bytes = parent.memory_info().rss
        print("Killing a replica, and then restarting both in turn", file=sys.stderr)
        killed = await _load_during(server, cases, _kill_a_replica(server, parent))
        restarted = await _load_during(server, cases, _restart_in_turn(server))
        health_latencies = probe.stop()
        await asyncio.sleep(2 * _CLIENT_TIMEOUT)
        # The stalled clients have not hung up, so the parent must have dropped them.
        after = await count_resources_when_idle(server, parent)

    metrics = server.metrics()
    gauges = [
        *IDLE_GAUGES,
        "media_bytes_held",
        *(f'replica_requests{{replica="{n}"}}' for n in "01"),
    ]
    return [
        *_outcome_rows("steady", steady, max_broken=0),
        # A stream that had begun on the killed replica cannot be saved.
        *_outcome_rows("a replica killed", killed, max_broken=CONCURRENCY // 2),
        *_outcome_rows("SIGHUP", restarted, max_broken=0),
        row("/health p99, ms", float(np.percentile(health_latencies, 99)) * 1000, at_most=50),
        row("gauges left", sum(metrics[gauge] for gauge in gauges), at_most=0),
        # One may be the parent's check of a replica's health.
        row(
            "parent: descriptors over idle",
            after.num_descriptors - before.num_descriptors,
            at_most=1,
        ),
        row(
            "parent: memory / after the first phase",
            parent.memory_info().rss / resident_bytes,
            at_most=1.05,
        ),
    ]


def _outcome_rows(phase: str, outcomes: Counter[str], max_broken: int) -> list[Row]:
    return [
        *(row(f"{phase}: {name}", outcomes[name]) for name in ("right", "refused", "cancelled")),
        *(row(f"{phase}: {name}", outcomes[name], at_most=0) for name in ("wrong", "5xx")),
        row(f"{phase}: broken streams", outcomes["broken streams"], at_most=max_broken),
    ]


async def _load_during(server: Server, cases: list[Case], event: Awaitable[None]) -> Counter[str]:
    """Send the cases over and over, from before the event begins until it has ended."""
    has_ended = False
    load = asyncio.create_task(
        send_all(server.url, takewhile(lambda _: not has_ended, cycle(cases)))
    )
    await asyncio.sleep(2)
    try:
        await event
    finally:
        has_ended = True
    return await load


async def _kill_a_replica(server: Server, parent: psutil.Process) -> None:
    parent.children()[0].kill()
    await _wait_for_restarts(server, 1)


async def _restart_in_turn(server: Server) -> None:
    server.process.send_signal(signal.SIGHUP)
    await _wait_for_restarts(server, 3)


async def _wait_for_restarts(server: Server, count: int) -> None:
    """Wait until there have been so many restarts in all, and both replicas are ready again."""
    async with asyncio.timeout(600):
        while True:
            await asyncio.sleep(1)
            metrics = await asyncio.to_thread(server.metrics)
            num_restarts = sum(metrics[f'replica_restarts_total{{replica="{n}"}}'] for n in "01")
            num_ready = sum(metrics[f'replica_ready{{replica="{n}"}}'] for n in "01")
            if num_restarts >= count and num_ready == 2:
                return


@asynccontextmanager
async def _stalled_clients(server: Server) -> AsyncIterator[None]:
    """Keep connections open that do not read their replies, and some that do not end their body."""
    head = request_head(len(LONG_REQUEST_BODY))
    writers = []
    for sent in [LONG_REQUEST_BODY, LONG_REQUEST_BODY[:10]] * _NUM_STALLED_CLIENTS:
        _, writer = await asyncio.open_connection("127.0.0.1", server.port)
        writer.write(head + sent)
        writers.append(writer)
    try:
        yield
    finally:
        for writer in writers:
            writer.close()
