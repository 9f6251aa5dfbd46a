"""Every workload through HTTP, on each server in turn, beside `generate` and the floors."""

import shlex
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from bench.harness import baseline, chart
from bench.harness.client import answer
from bench.harness.report import MODEL, Row, ratios, row
from bench.harness.server import Server, compile_sources, hypercorn
from bench.harness.workloads import (
    BURST_TOKENS,
    TEXT_TOKENS,
    WORKLOADS,
    fresh_seeds,
    questions,
    stories,
)

OURS, INT8, GENERATE = "Foveal", "Foveal int8", "generate"
SOLO, BATCH, BURST = "solo, tokens/s", "batch, tokens/s", "burst, requests/s"
# The targets of a peer apply when it is given under one of these names.
_TARGETS = {
    GENERATE: (OURS, {SOLO: 4.5, BATCH: 2.5, BURST: 1.35}),
    "llama.cpp f16": (OURS, {SOLO: 1.25, BATCH: 1.5, BURST: 1.5}),
    "llama.cpp Q8_0": (INT8, {SOLO: 1.0, BATCH: 1.25}),
}


class _Plain(NamedTuple):
    """A workload that `generate` takes too, and that has a floor."""

    figure: str
    prompts: Callable[[int, int], list[Any]]
    requests: int
    tokens: int  # of each reply
    limit: Callable[[], float]  # measures the machine's rate
    unit: str  # of that rate, in billions
    cost: Callable[[Any], float]  # of one token or request for a model, in what that rate counts
    least_share: float | None = None


_BANDWIDTH, _ARITHMETIC = (baseline.bandwidth, "GB/s"), (baseline.gemm_rate, "GFLOP/s")
_PLAIN = {
    "solo": _Plain(SOLO, stories, 1, TEXT_TOKENS, *_BANDWIDTH, baseline.step_bytes, 0.65),
    # A token costs two operations for each weight, which is one for each byte.
    "batch": _Plain(BATCH, stories, 16, TEXT_TOKENS, *_ARITHMETIC, baseline.step_bytes),
    "burst": _Plain(BURST, questions, 8, BURST_TOKENS, *_ARITHMETIC, baseline.tile_operations),
}
Figures = dict[str, dict[str, list[float]]]  # by figure, then by server, a value for each round


async def run(options: Namespace) -> list[Row]:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    generate, seeds = baseline.Generate(), fresh_seeds()
    generate(stories(0, 1), 4)
    with ExitStack() as stack:
        urls, started = _start(options, stack, figures)
        for url in urls.values():
            for each in (*stories(0, 2), *questions(next(seeds), 1)):
                await answer(url, each, 8)
        floors: dict[str, list[float]] = defaultdict(list)
        for turn in range(options.rounds):
            for workload in options.workloads:
                print(f"round {turn + 1}: {workload}", file=sys.stderr)
                if workload in _PLAIN:  # each time, as a shared machine's speed drifts
                    floors[workload].append(_PLAIN[workload].limit())
                await _alternate(workload, next(seeds), urls, generate, figures)
        for name, server in started.items():
            figures["resident memory, GiB"][name].append(server.worker().memory_info().rss / 2**30)
    if options.chart:
        options.chart.write_text(chart.svg(figures))
    rows = [
        row(f"{figure}: {name}", values)
        for figure, servers in figures.items()
        for name, values in servers.items()
    ]
    return rows + _comparisons(figures) + _floors(figures, floors, generate)


def _start(
    options: Namespace, stack: ExitStack, figures: Figures
) -> tuple[dict[str, str], dict[str, Server]]:
    """A peer is a URL, or a command in which `{port}` stands for its port."""
    ours = {"model": MODEL}
    servers = {OURS: Server(hypercorn(options.worker), ours)}
    servers[INT8] = Server(hypercorn(options.worker), ours | {"quantization": "int8"})
    urls = {name: server.url for name, server in servers.items()}
    for name, _, place in (peer.partition("=") for peer in options.peer):
        if "{port}" in place:
            servers[name] = Server(shlex.split(place), {})
        urls[name] = servers[name].url if name in servers else place
    compile_sources()
    for name, server in servers.items():
        start = time.monotonic()
        stack.enter_context(server).wait_until_ready()
        figures["start to ready, s"][name].append(time.monotonic() - start)
    return urls, servers


async def _alternate(
    workload: str, seed: int, urls: dict[str, str], generate: baseline.Generate, figures: Figures
) -> None:
    counts = {}
    for name, url in urls.items():
        quantised = _TARGETS.get(name, (name,))[0] == INT8
        if quantised and workload not in ("solo", "batch"):  # its tower is the same
            continue
        found, replies = await WORKLOADS[workload](url, seed)
        counts[name] = sum(reply.usage["prompt_tokens"] for reply in replies)
        for figure, value in found.items():
            figures[figure][name].append(value)
    if workload in _PLAIN:
        figure, make, count, tokens, *_ = _PLAIN[workload]
        chats, start = make(seed, count), time.monotonic()
        counts[GENERATE] = generate(chats, tokens)
        done = count if figure == BURST else count * tokens
        figures[figure][GENERATE].append(done / (time.monotonic() - start))
    # A peer may word the marks around an image a little differently. Another tile is 64 tokens.
    slack = 1 if workload in ("solo", "batch") else 1.05
    if max(counts.values()) > slack * min(counts.values()):
        raise RuntimeError(f"{workload}: the servers count different prompt tokens: {counts}")


def _comparisons(figures: Figures) -> list[Row]:
    rows = []
    for figure in (SOLO, BATCH, BURST):
        servers = figures.get(figure, {})
        for peer in [name for name in servers if name not in (OURS, INT8)]:
            ours, targets = _TARGETS.get(peer, (OURS, {}))
            if ours in servers:
                name, values = figure.split(",")[0], ratios(servers[ours], servers[peer])
                rows.append(row(f"{name}: {ours} / {peer}", values, at_least=targets.get(figure)))
    if BURST in figures:
        totals = [8 / rate for rate in figures[BURST][GENERATE]]
        shares = ratios(figures["burst: median first token, s"][OURS], totals)
        rows.append(row("burst: median first token / all of generate", shares, at_most=0.5))
    return rows


def _floors(
    figures: Figures, floors: dict[str, list[float]], generate: baseline.Generate
) -> list[Row]:
    rows = []
    for workload, rates in floors.items():
        plain = _PLAIN[workload]
        cost = plain.cost(generate.model)
        shares = ratios(figures[plain.figure][OURS], [rate / cost for rate in rates])
        rows.append(row(f"{workload}: machine's {plain.unit}", [rate / 1e9 for rate in rates]))
        rows.append(row(f"{workload}: share of its floor", shares, at_least=plain.least_share))
    return rows
