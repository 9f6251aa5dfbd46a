"""Runs each contest: it starts the servers, and sends every workload to each of them in turn."""

import shlex
import sys
import time
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
import transformers

from bench.checkpoints import full_size
from bench.harness import baseline, chart
from bench.harness.baseline import TransformersBaseline
from bench.harness.client import complete_chat
from bench.harness.inputs import Chat
from bench.harness.models import SMOLVLM
from bench.harness.report import Row
from bench.harness.server import Server, compile_sources, hypercorn
from bench.harness.workloads import (
    BATCH_RATE,
    BATCH_SIZE,
    BURST_RATE,
    BURST_SIZE,
    NUM_BURST_TOKENS,
    NUM_STORY_TOKENS,
    SOLO_RATE,
    WORKLOADS,
    fresh_seeds,
    image_chats,
    story_chats,
)
from bench.suites.speed import comparison
from bench.suites.speed.comparison import GENERATE, MEMORY, Costs, Figures
from bench.suites.speed.contests import CONTESTS, SMALL, Contest, Peer, parse_peer

# A peer may put slightly different tokens around an image. Another tile would be 64 tokens.
_IMAGE_TOKEN_TOLERANCE = 1.05
_TEXT_WORKLOADS = ("solo", "batch", "small_batch", "prompt", "context")
# At each width, a weight of the layers and one of the head take this many bits, with their scales.
_STORED_BITS = {16: (16, 16), 8: (8.5, 8.5), 4: (4.5, 8.5)}


class _GenerateWorkload(NamedTuple):
    """A workload that `generate` runs too."""

    figure: str
    make_chats: Callable[[int, int], list[Chat]]  # It takes a seed and a number of chats.
    num_requests: int
    num_reply_tokens: int


_GENERATE_WORKLOADS = {
    "solo": _GenerateWorkload(SOLO_RATE, story_chats, 1, NUM_STORY_TOKENS),
    "batch": _GenerateWorkload(BATCH_RATE, story_chats, BATCH_SIZE, NUM_STORY_TOKENS),
    "burst": _GenerateWorkload(BURST_RATE, image_chats, BURST_SIZE, NUM_BURST_TOKENS),
}


async def run(options: Namespace) -> list[Row]:
    """Return, for each contest, the servers' figures, their ratios and the floors."""
    peers = [parse_peer(flag) for flag in options.peer]
    contests = [
        contest
        for contest in CONTESTS
        if contest.size in options.sizes
        and contest.bits in options.bits
        and set(contest.workloads) & set(options.workloads)
    ]
    if not contests:
        raise SystemExit("None of these workloads runs at these --sizes and --bits.")
    for peer in peers:
        if not any(_enters(peer, contest) for contest in contests):
            raise SystemExit(f"--peer {peer.name}: {peer.size} in {peer.bits} bits is not run.")
    compile_sources()

    rows = []
    all_figures: Figures = defaultdict(dict)
    with full_size.checkpoint_store(options.checkpoints) as stored:
        for contest in contests:
            model = SMOLVLM if contest.size == SMALL else str(stored(full_size.llama_1_6b))
            entrants = [peer for peer in peers if _enters(peer, contest)]
            figures, contest_rows = await _run_contest(contest, model, entrants, options)
            rows += contest_rows
            for figure, samples_by_server in figures.items():
                all_figures[f"{contest.size} {figure}"] |= samples_by_server
    if options.chart:
        options.chart.write_text(chart.svg(all_figures))
    return rows


def _enters(peer: Peer, contest: Contest) -> bool:
    return peer.size == contest.size and peer.bits == contest.bits


async def _run_contest(
    contest: Contest, model: str, peers: list[Peer], options: Namespace
) -> tuple[Figures, list[Row]]:
    figures: Figures = defaultdict(lambda: defaultdict(list))
    bandwidths = []
    flops = []
    seeds = fresh_seeds()
    workloads = [name for name in contest.workloads if name in options.workloads]
    reference = None
    if contest.size == SMALL and contest.bits == 16:
        reference = TransformersBaseline()
        reference.generate(story_chats(0, 1), 4)  # This only warms up.

    urls, servers = _plan_servers(contest, model, peers, options.worker)
    with ExitStack() as stack:
        for name, server in servers.items():
            start = time.monotonic()
            stack.enter_context(server)
            server.wait_until_ready()
            figures["start to ready, s"][name].append(time.monotonic() - start)
        for url in urls.values():
            await _warm_up(url, next(seeds), with_image=contest.size == SMALL)

        for round_index in range(options.rounds):
            # The machine is measured each time, because a shared machine's speed drifts.
            bandwidths.append(baseline.measure_bandwidth())
            flops.append(baseline.measure_flops())
            for workload in workloads:
                progress = f"{contest.size}, {contest.bits} bits, round {round_index + 1}"
                print(f"{progress}: {workload}", file=sys.stderr)
                await _run_on_all(workload, next(seeds), urls, reference, figures)

        for name, server in servers.items():
            figures[MEMORY][name].append(server.worker().memory_info().rss / 2**30)

    rows = comparison.server_rows(contest, figures) + comparison.peer_rows(contest, figures)
    rows += comparison.floor_rows(contest, figures, _costs(contest, model), bandwidths, flops)
    return figures, rows


def _plan_servers(
    contest: Contest, model: str, peers: list[Peer], worker: str
) -> tuple[dict[str, str], dict[str, Server]]:
    """Return the URL of every server, and the servers that this process must start, by name."""
    servers = {contest.foveal: Server(hypercorn(worker), {"model": model} | contest.settings)}
    urls = {contest.foveal: servers[contest.foveal].url}
    for peer in peers:
        if "{port}" in peer.where:
            servers[peer.name] = Server(shlex.split(peer.where), {})
            urls[peer.name] = servers[peer.name].url
        else:
            urls[peer.name] = peer.where
    return urls, servers


async def _warm_up(url: str, seed: int, with_image: bool) -> None:
    chats = story_chats(0, 2)
    if with_image:
        chats += image_chats(seed, 1)
    for chat in chats:
        await complete_chat(url, chat, 8)


async def _run_on_all(
    workload: str,
    seed: int,
    urls: dict[str, str],
    reference: TransformersBaseline | None,
    figures: Figures,
) -> None:
    """Run one round of a workload on each server and on `generate`, and add to `figures`."""
    num_prompt_tokens = {}
    for name, url in urls.items():
        result = await WORKLOADS[workload](url, seed)
        num_prompt_tokens[name] = sum(reply.usage["prompt_tokens"] for reply in result.replies)
        for figure, value in result.figures.items():
            figures[figure][name].append(value)

    if reference is not None and workload in _GENERATE_WORKLOADS:
        spec = _GENERATE_WORKLOADS[workload]
        chats = spec.make_chats(seed, spec.num_requests)
        start = time.monotonic()
        num_prompt_tokens[GENERATE] = reference.generate(chats, spec.num_reply_tokens)
        rate = spec.num_requests / (time.monotonic() - start)
        if spec.figure != BURST_RATE:
            rate *= spec.num_reply_tokens
        figures[spec.figure][GENERATE].append(rate)

    tolerance = 1 if workload in _TEXT_WORKLOADS else _IMAGE_TOKEN_TOLERANCE
    if max(num_prompt_tokens.values()) > tolerance * min(num_prompt_tokens.values()):
        raise RuntimeError(
            f"{workload}: the servers count different prompt tokens: {num_prompt_tokens}"
        )


def _costs(contest: Contest, name: str) -> Costs:
    """Count the model's work from its config, with the weights at the widths that Foveal keeps."""
    config = transformers.AutoConfig.from_pretrained(name)
    with torch.device("meta"):
        text_model: Any = transformers.AutoModelForCausalLM.from_config(config.get_text_config())
    layer_weights = sum(weight.numel() for weight in text_model.model.layers.parameters())
    head_weights = text_model.lm_head.weight.numel()
    all_weights = layer_weights + head_weights
    layer_bits, head_bits = _STORED_BITS[contest.bits]
    return Costs(
        step_bytes=(layer_weights * layer_bits + head_weights * head_bits) / 8,
        prefill_flops=2 * layer_weights,
        decode_flops=2 * all_weights,
        tile_flops=baseline.tile_flops(config.vision_config) if contest.size == SMALL else 0,
    )
