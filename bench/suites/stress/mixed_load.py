"""Sends mixed requests at concurrency 256, and checks that no reply is wrong and nothing leaks."""

import asyncio
import random
import socket
import sys
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import h11
import msgspec
import numpy as np
import psutil
from tqdm import tqdm

from bench.harness.client import TimedReply, send_chat
from bench.harness.inputs import Chat, data_uri, draw_image, image_part, user, video_uri
from bench.harness.report import Row, row
from bench.harness.server import IDLE_GAUGES, Server, hypercorn
from bench.suites.stress.probes import ProbeProcess, probe_http
from engine import Engine, SamplingParams

CONCURRENCY = 256
_NUM_REPLY_TOKENS = 12
_PERCENT_BY_KIND = {"text": 40, "image": 30, "video": 5, "bad": 15, "hung": 10}
_CANCELLED_SHARE = 0.2  # This share of each kind is cancelled.
# Small caches fill early and evict all the time, so growth in memory can only be a leak.
SETTINGS = {
    "kv_cache_memory_bytes": "8MiB",
    "encoder_cache_bytes": "1MiB",
    "mm_processor_cache_gb": 0.01,
    "allowed_media_domains": "127.0.0.1",
    "fetch_timeout": 1,
}


class Case(msgspec.Struct):
    """One request of the load, and what should become of it."""

    kind: str
    messages: Chat
    stream: bool
    cancel_after_seconds: float | None
    expected_text: str | None = None  # This stays None if the server should refuse the request.


class _Resources(NamedTuple):
    num_threads: int
    num_descriptors: int


async def run(model: Path, worker: str, num_requests: int) -> list[Row]:
    """Send the load to a new server, and return its outcomes and what it left behind."""
    async with mixed_cases(model, num_requests) as cases:
        with Server(hypercorn(worker), {"model": model, **SETTINGS}) as server:
            print(f"Sending {num_requests:,} requests", file=sys.stderr)
            return await _measure(server, cases)


@asynccontextmanager
async def mixed_cases(model: Path, num_requests: int) -> AsyncIterator[list[Case]]:
    """Yield the requests with their right replies. The host of the hung URLs runs meanwhile."""
    hung_server = await asyncio.start_server(
        _hang, "127.0.0.1", family=socket.AF_INET, backlog=1024
    )
    _, hung_port = hung_server.sockets[0].getsockname()
    hung_url = f"http://127.0.0.1:{hung_port}/a.png"
    cases = [_make_case(seed, hung_url) for seed in tqdm(range(num_requests), "Making requests")]
    await _fill_in_expected_texts(model, cases)
    try:
        yield cases
    finally:
        hung_server.close()


async def _measure(server: Server, cases: list[Case]) -> list[Row]:
    process = server.wait_until_ready().worker()
    await send_all(server.url, cases[-CONCURRENCY:])  # This starts the pools' threads.
    before = await count_resources_when_idle(server, process)

    probe = ProbeProcess(probe_http, f"127.0.0.1:{server.port}")
    outcomes: Counter[str] = Counter()
    resident_bytes = []
    seconds = 0.0
    halfway = len(cases) // 2
    for half in (cases[:halfway], cases[halfway:]):
        start = time.monotonic()
        outcomes += await send_all(server.url, half)
        seconds += time.monotonic() - start
        resident_bytes.append(process.memory_info().rss)
    health_latencies = probe.stop()

    after = await count_resources_when_idle(server, process)
    metrics = server.metrics()
    gauge_total = sum(metrics[gauge] for gauge in (*IDLE_GAUGES, "media_bytes_held"))
    bytes_at_halfway, bytes_at_end = resident_bytes
    return [
        row("requests/s", len(cases) / seconds),
        *(row(name, outcomes[name]) for name in ("right", "refused", "cancelled")),
        *(row(name, outcomes[name], at_most=0) for name in ("wrong", "5xx", "broken streams")),
        row("tracebacks in the log", server.log().count("Traceback"), at_most=0),
        row("/health p99, ms", float(np.percentile(health_latencies, 99)) * 1000, at_most=50),
        row("gauges left", gauge_total, at_most=0),
        row("threads over idle", after.num_threads - before.num_threads, at_most=0),
        row("descriptors over idle", after.num_descriptors - before.num_descriptors, at_most=0),
        row(
            "resident memory / at halfway",
            bytes_at_end / bytes_at_halfway,
            at_least=0.95,
            at_most=1.05,
        ),
    ]


def _make_case(seed: int, hung_url: str) -> Case:
    rng = random.Random(seed)
    [kind] = rng.choices(list(_PERCENT_BY_KIND), weights=list(_PERCENT_BY_KIND.values()))
    parts: list[Any] = [f"Question {rng.randrange(500)}?"]
    if kind == "image":
        detail = "high" if rng.random() < 0.1 else "low"
        parts.append(image_part(data_uri(draw_image(seed, 96, 64)), detail))
    elif kind == "video":
        parts.append({"type": "video_url", "video_url": {"url": video_uri(seed)}})
    elif kind == "hung":
        parts.append(image_part(hung_url))
    elif kind == "bad":
        truncated_image = image_part(data_uri(draw_image(seed, 96, 64))[:700])
        relative_url = image_part("a.png")
        unknown_part = {"type": "smell"}
        overlong_text = "x" * 5000
        parts.append(rng.choice([truncated_image, relative_url, unknown_part, overlong_text]))

    cancel_after_seconds = None
    if rng.random() < _CANCELLED_SHARE:
        cancel_after_seconds = rng.expovariate(2)
    stream = rng.random() < 0.5
    return Case(kind, user(*parts), stream=stream, cancel_after_seconds=cancel_after_seconds)


async def _fill_in_expected_texts(model: Path, cases: list[Case]) -> None:
    """Get the right reply to each valid request, one at a time, from an engine with no caches."""
    params = SamplingParams(max_tokens=_NUM_REPLY_TOKENS, temperature=0, ignore_eos=True)
    engine = Engine(
        model,
        threads=1,
        enable_prefix_caching=False,
        encoder_cache_bytes=0,
        mm_processor_cache_gb=0,
    )
    async with engine:
        for case in tqdm(cases, "Learning the right answers", unit="request"):
            if case.kind in ("text", "image", "video"):
                output = await engine.generate(case.messages, params)
                case.expected_text = output.text


async def send_all(url: str, cases: Iterable[Case]) -> Counter[str]:
    """Send the cases from concurrent clients, and count their outcomes."""
    unsent = iter(cases)
    outcomes: Counter[str] = Counter()

    async def run_client() -> None:
        for case in unsent:
            try:
                async with asyncio.timeout(case.cancel_after_seconds):
                    reply = await send_chat(
                        url, case.messages, _NUM_REPLY_TOKENS, stream=case.stream
                    )
                outcomes[_classify(case, reply)] += 1
            except TimeoutError:
                outcomes["cancelled"] += 1
            except (h11.RemoteProtocolError, ConnectionError):
                outcomes["broken streams" if case.stream else "5xx"] += 1

    await asyncio.gather(*(run_client() for _ in range(CONCURRENCY)))
    return outcomes


def _classify(case: Case, reply: TimedReply) -> str:
    failed_mid_stream = reply.status == 200 and reply.error
    if reply.status >= 500 or failed_mid_stream:
        return "5xx"
    if case.expected_text is None:
        return "refused" if reply.status == 400 else "wrong"
    is_right = reply.status == 200 and reply.text == case.expected_text
    return "right" if is_right else "wrong"


async def count_resources_when_idle(server: Server, process: psutil.Process) -> _Resources:
    # A server that never goes idle shows in the row for its gauges.
    with suppress(RuntimeError):
        server.wait_until_idle()
    await asyncio.sleep(7)  # hypercorn keeps an idle connection for 5 s.
    server.metrics()  # With this, the harness's own connection is open at every count.
    return _Resources(process.num_threads(), process.num_fds())


async def _hang(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Answer nothing, until the client hangs up."""
    with suppress(OSError):
        await reader.read()
    writer.close()
