"""Turns the figures of one contest into Foveal's ratios to its peers and to the floors."""

import statistics
from collections.abc import Mapping
from typing import NamedTuple

from bench.harness.report import Row, ratios, row
from bench.harness.workloads import (
    BATCH_RATE,
    BURST_RATE,
    GAP_RATIO,
    PROMPT_RATE,
    SMALL_BATCH_RATE,
    SOLO_RATE,
)
from bench.suites.speed.contests import Contest

GENERATE = "generate"
MEMORY = "resident memory, GiB"
_MIN_SPEEDUPS_OVER_GENERATE = {SOLO_RATE: 4.5, BATCH_RATE: 2.5, BURST_RATE: 1.35}
_MAX_GAP_RATIO = 10
_MIN_SHARES_OF_FLOOR = {SOLO_RATE: 0.65}  # These hold in 16 bits.

# This holds a value for each round, by figure and then by server.
Figures = dict[str, dict[str, list[float]]]


class Costs(NamedTuple):
    """The least work that a model needs. Attention is counted only in the tower."""

    step_bytes: float  # A decode step reads the layers and the head.
    prefill_flops: float  # A prompt's token passes the layers.
    decode_flops: float  # A generated token passes the head too.
    tile_flops: float


def server_rows(contest: Contest, figures: Figures) -> list[Row]:
    """Return each server's own figures."""
    rows = []
    for figure, samples_by_server in figures.items():
        for name, samples in samples_by_server.items():
            is_judged = figure == GAP_RATIO and name == contest.foveal
            limit = _MAX_GAP_RATIO if is_judged else None
            rows.append(row(f"{contest.size} {figure}: {name}", samples, at_most=limit))
    return rows


def peer_rows(contest: Contest, figures: Figures) -> list[Row]:
    """Return Foveal's speed-up over `generate`, and over whichever peer is best at each figure."""
    rows = []
    for figure, samples_by_server in figures.items():
        if figure == GAP_RATIO:
            continue
        peers = dict(samples_by_server)
        ours = peers.pop(contest.foveal)
        label = f"{contest.size} {figure.rpartition(',')[0]}: {contest.foveal}"
        if GENERATE in peers:
            speedups = ratios(ours, peers.pop(GENERATE))
            target = _MIN_SPEEDUPS_OVER_GENERATE[figure]
            rows.append(row(f"{label} against {GENERATE}", speedups, at_least=target))
        if not peers:
            continue

        is_rate = figure.endswith("/s")
        ranking = sorted(peers, key=lambda name: statistics.median(peers[name]), reverse=is_rate)
        best = ranking[0]
        if figure == MEMORY:
            shares = ratios(ours, peers[best])
            rows.append(row(f"{label} / {best}", shares, at_most=contest.max_memory_ratio))
        else:
            speedups = ratios(ours, peers[best]) if is_rate else ratios(peers[best], ours)
            least = contest.min_speedups.get(figure)
            rows.append(row(f"{label} against {best}", speedups, at_least=least))
    return rows


def floor_rows(
    contest: Contest, figures: Figures, costs: Costs, bandwidths: list[float], flops: list[float]
) -> list[Row]:
    """Return the machine's own rates, and Foveal's speed as a share of what they would allow."""
    limits: Mapping[str, tuple[list[float], float]] = {
        SOLO_RATE: (bandwidths, costs.step_bytes),
        BATCH_RATE: (flops, costs.decode_flops),
        SMALL_BATCH_RATE: (bandwidths, costs.step_bytes / 8),
        PROMPT_RATE: (flops, costs.prefill_flops),
        BURST_RATE: (flops, costs.tile_flops),
    }
    rows = [
        row(f"{contest.size}: the machine's GB/s", [rate / 1e9 for rate in bandwidths]),
        row(f"{contest.size}: the machine's GFLOP/s", [rate / 1e9 for rate in flops]),
    ]
    for figure, (machine_rates, cost) in limits.items():
        if figure in figures:
            most = [rate / cost for rate in machine_rates]
            shares = ratios(figures[figure][contest.foveal], most)
            label = f"{contest.size} {figure.rpartition(',')[0]}: {contest.foveal}'s share of floor"
            target = _MIN_SHARES_OF_FLOOR.get(figure) if contest.bits == 16 else None
            rows.append(row(label, shares, at_least=target))
    return rows
