"""Sends every workload to each server in turn, and compares them with `generate` and the floors."""

import shlex
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from bench.harness import baseline, chart
from bench.harness.baseline import TransformersBaseline
from bench.harness.client import complete_chat
from bench.harness.inputs import Chat
from bench.harness.models import SMOLVLM
from bench.harness.report import Row, ratios, row
from bench.harness.server import Server, compile_sources, hypercorn
from bench.harness.workloads import (
    BATCH_RATE,
    BATCH_SIZE,
    BURST_RATE,
    BURST_SIZE,
    BURST_TTFT,
    NUM_BURST_TOKENS,
    NUM_STORY_TOKENS,
    SOLO_RATE,
    WORKLOADS,
    fresh_seeds,
    image_chats,
    story_chats,
)

_FOVEAL = "Foveal"
_FOVEAL_INT8 = "Foveal int8"
_GENERATE = "generate"
_TEXT_WORKLOADS = ("solo", "batch")

# This holds a value for each round, by figure and then by server.
Figures = dict[str, dict[str, list[float]]]


class _Comparison(NamedTuple):
    """The Foveal server that a peer is compared with, and its least speed-up for each figure."""

    foveal_name: str
    min_speedups: dict[str, float]


# The targets against a peer apply when `--peer` gives it one of these names.
_COMPARISONS = {
    _GENERATE: _Comparison(_FOVEAL, {SOLO_RATE: 4.5, BATCH_RATE: 2.5, BURST_RATE: 1.35}),
    "llama.cpp f16": _Comparison(_FOVEAL, {SOLO_RATE: 1.25, BATCH_RATE: 1.5, BURST_RATE: 1.5}),
    "llama.cpp Q8_0": _Comparison(_FOVEAL_INT8, {SOLO_RATE: 1.0, BATCH_RATE: 1.25}),
}
_DEFAULT_COMPARISON = _Comparison(_FOVEAL, {})


class _BaselineWorkload(NamedTuple):
    """A workload that `generate` runs too, and that has a floor."""

    figure: str
    make_chats: Callable[[int, int], list[Chat]]  # It takes a seed and a number of chats.
    num_requests: int
    num_reply_tokens: int
    # This returns the bytes or the operations that the machine manages in a second.
    measure_machine: Callable[[], float]
    machine_unit: str
    # This returns the bytes or the operations that one token, or one request, costs a model.
    model_cost: Callable[[Any], float]
    min_share_of_floor: float | None = None


_BASELINE_WORKLOADS = {
    "solo": _BaselineWorkload(
        figure=SOLO_RATE,
        make_chats=story_chats,
        num_requests=1,
        num_reply_tokens=NUM_STORY_TOKENS,
        measure_machine=baseline.measure_bandwidth,
        machine_unit="GB/s",
        model_cost=baseline.decode_step_bytes,
        min_share_of_floor=0.65,
    ),
    "batch": _BaselineWorkload(
        figure=BATCH_RATE,
        make_chats=story_chats,
        num_requests=BATCH_SIZE,
        num_reply_tokens=NUM_STORY_TOKENS,
        measure_machine=baseline.measure_flops,
        machine_unit="GFLOP/s",
        # A token costs two operations for each weight, which is one for each byte.
        model_cost=baseline.decode_step_bytes,
    ),
    "burst": _BaselineWorkload(
        figure=BURST_RATE,
        make_chats=image_chats,
        num_requests=BURST_SIZE,
        num_reply_tokens=NUM_BURST_TOKENS,
        measure_machine=baseline.measure_flops,
        machine_unit="GFLOP/s",
        model_cost=baseline.tile_flops,
    ),
}


async def run(options: Namespace) -> list[Row]:
    """Return each server's figures, then their ratios, and then Foveal's share of the floors."""
    figures: Figures = defaultdict(lambda: defaultdict(list))
    machine_rates: dict[str, list[float]] = defaultdict(list)
    seeds = fresh_seeds()
    reference = TransformersBaseline()
    reference.generate(story_chats(0, 1), 4)  # This only warms up.
    urls, servers = _plan_servers(options)
    compile_sources()

    with ExitStack() as stack:
        for name, server in servers.items():
            start = time.monotonic()
            stack.enter_context(server)
            server.wait_until_ready()
            figures["start to ready, s"][name].append(time.monotonic() - start)
        for url in urls.values():
            await _warm_up(url, next(seeds))

        for round_index in range(options.rounds):
            for workload in options.workloads:
                print(f"round {round_index + 1}: {workload}", file=sys.stderr)
                if workload in _BASELINE_WORKLOADS:
                    # The machine is measured each time, because a shared machine's speed drifts.
                    machine_rates[workload].append(_BASELINE_WORKLOADS[workload].measure_machine())
                await _run_on_all(workload, next(seeds), urls, reference, figures)

        for name, server in servers.items():
            figures["resident memory, GiB"][name].append(server.worker().memory_info().rss / 2**30)

    if options.chart:
        options.chart.write_text(chart.svg(figures))
    rows = []
    for figure, samples_by_server in figures.items():
        for name, samples in samples_by_server.items():
            rows.append(row(f"{figure}: {name}", samples))
    return rows + _comparison_rows(figures) + _floor_rows(figures, machine_rates, reference)


def _plan_servers(options: Namespace) -> tuple[dict[str, str], dict[str, Server]]:
    """Return the URL of every server, and the servers that this process must start, by name.

    A peer is either a URL, or a command in which `{port}` stands for its port.
    """
    command = hypercorn(options.worker)
    servers = {
        _FOVEAL: Server(command, {"model": SMOLVLM}),
        _FOVEAL_INT8: Server(command, {"model": SMOLVLM, "quantization": "int8"}),
    }
    urls = {name: server.url for name, server in servers.items()}
    for peer in options.peer:
        name, _, url_or_command = peer.partition("=")
        if "{port}" in url_or_command:
            servers[name] = Server(shlex.split(url_or_command), {})
        urls[name] = servers[name].url if name in servers else url_or_command
    return urls, servers


async def _warm_up(url: str, seed: int) -> None:
    for chat in story_chats(0, 2) + image_chats(seed, 1):
        await complete_chat(url, chat, 8)


def _is_quantised(server_name: str) -> bool:
    comparison = _COMPARISONS.get(server_name, _DEFAULT_COMPARISON)
    return _FOVEAL_INT8 in (server_name, comparison.foveal_name)


async def _run_on_all(
    workload: str,
    seed: int,
    urls: dict[str, str],
    reference: TransformersBaseline,
    figures: Figures,
) -> None:
    """Run one round of a workload on each server and on `generate`, and add to `figures`."""
    is_text = workload in _TEXT_WORKLOADS
    num_prompt_tokens = {}
    for name, url in urls.items():
        # Quantisation leaves the tower as it is, so images would show nothing new.
        if _is_quantised(name) and not is_text:
            continue
        result = await WORKLOADS[workload](url, seed)
        num_prompt_tokens[name] = sum(reply.usage["prompt_tokens"] for reply in result.replies)
        for figure, value in result.figures.items():
            figures[figure][name].append(value)

    if workload in _BASELINE_WORKLOADS:
        spec = _BASELINE_WORKLOADS[workload]
        chats = spec.make_chats(seed, spec.num_requests)
        start = time.monotonic()
        num_prompt_tokens[_GENERATE] = reference.generate(chats, spec.num_reply_tokens)
        seconds = time.monotonic() - start
        if spec.figure == BURST_RATE:
            rate = spec.num_requests / seconds
        else:
            rate = spec.num_requests * spec.num_reply_tokens / seconds
        figures[spec.figure][_GENERATE].append(rate)

    # A peer may put slightly different tokens around an image. Another tile would be 64 tokens.
    tolerance = 1 if is_text else 1.05
    if max(num_prompt_tokens.values()) > tolerance * min(num_prompt_tokens.values()):
        raise RuntimeError(
            f"{workload}: the servers count different prompt tokens: {num_prompt_tokens}"
        )


def _comparison_rows(figures: Figures) -> list[Row]:
    """Return Foveal's speed-up over each peer and over `generate`."""
    rows = []
    for workload, spec in _BASELINE_WORKLOADS.items():
        rates = figures.get(spec.figure, {})
        peers = [name for name in rates if name not in (_FOVEAL, _FOVEAL_INT8)]
        for peer in peers:
            foveal_name, min_speedups = _COMPARISONS.get(peer, _DEFAULT_COMPARISON)
            if foveal_name in rates:
                speedups = ratios(rates[foveal_name], rates[peer])
                target = min_speedups.get(spec.figure)
                rows.append(row(f"{workload}: {foveal_name} / {peer}", speedups, at_least=target))
    if BURST_RATE in figures:
        generate_seconds = [BURST_SIZE / rate for rate in figures[BURST_RATE][_GENERATE]]
        shares = ratios(figures[BURST_TTFT][_FOVEAL], generate_seconds)
        rows.append(row("burst: median first token / all of generate", shares, at_most=0.5))
    return rows


def _floor_rows(
    figures: Figures, machine_rates: dict[str, list[float]], reference: TransformersBaseline
) -> list[Row]:
    """Return the machine's own rates, and Foveal's speed as a share of what they would allow."""
    rows = []
    for workload, rates in machine_rates.items():
        spec = _BASELINE_WORKLOADS[workload]
        cost = spec.model_cost(reference.model)
        shares = ratios(figures[spec.figure][_FOVEAL], [rate / cost for rate in rates])
        rows.append(
            row(f"{workload}: machine's {spec.machine_unit}", [rate / 1e9 for rate in rates])
        )
        rows.append(
            row(f"{workload}: share of its floor", shares, at_least=spec.min_share_of_floor)
        )
    return rows
