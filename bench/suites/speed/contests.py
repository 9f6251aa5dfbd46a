"""Says which servers are compared with one another, on which workloads, and to what targets."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from bench.harness.workloads import (
    BATCH_RATE,
    BURST_RATE,
    NEW_IMAGE_TTFT,
    PROMPT_RATE,
    SMALL_BATCH_RATE,
    SOLO_RATE,
)

SMALL = "256M"
LARGE = "1.6B"
SIZES = (SMALL, LARGE)
WIDTHS = (16, 8, 4)


class Contest(NamedTuple):
    """One model at one width of its weights. All its servers run at once, and take turns."""

    size: str
    bits: int
    workloads: tuple[str, ...]
    min_speedups: Mapping[str, float]  # These are against the best peer for each figure.
    max_memory_ratio: float | None = None

    @property
    def settings(self) -> dict[str, str]:
        """Return the settings that give Foveal this width."""
        return {} if self.bits == 16 else {"quantization": f"int{self.bits}"}

    @property
    def foveal(self) -> str:
        """Return the name of Foveal's server."""
        return " ".join(["Foveal", *self.settings.values()])


_IMAGE_WORKLOADS = ("burst", "reuse", "photo", "detail", "interference", "cancel")
_LARGE_WORKLOADS = ("prompt", "solo", "small_batch")

# Quantisation leaves the tower as it is, so there images would show nothing new.
CONTESTS = (
    Contest(
        SMALL,
        bits=16,
        workloads=("solo", "batch", *_IMAGE_WORKLOADS),
        min_speedups={NEW_IMAGE_TTFT: 2, BURST_RATE: 2, BATCH_RATE: 2, SOLO_RATE: 1.4},
    ),
    Contest(
        SMALL,
        bits=8,
        workloads=("solo", "batch"),
        min_speedups={SOLO_RATE: 1, BATCH_RATE: 1.25},
    ),
    Contest(
        LARGE,
        bits=16,
        workloads=(*_LARGE_WORKLOADS, "context"),
        min_speedups={PROMPT_RATE: 2, SMALL_BATCH_RATE: 2, SOLO_RATE: 1.3},
        max_memory_ratio=1.1,
    ),
    Contest(
        LARGE,
        bits=8,
        workloads=_LARGE_WORKLOADS,
        min_speedups={PROMPT_RATE: 3, SOLO_RATE: 1.5},
        max_memory_ratio=1.1,
    ),
    Contest(
        LARGE,
        bits=4,
        workloads=_LARGE_WORKLOADS,
        min_speedups={PROMPT_RATE: 1.8, SMALL_BATCH_RATE: 1.5, SOLO_RATE: 1.2},
        max_memory_ratio=1.1,
    ),
)


class Peer(NamedTuple):
    """Another server. `where` is its URL, or a command in which `{port}` stands for its port."""

    name: str
    where: str
    size: str
    bits: int


def parse_peer(flag: str) -> Peer:
    """Read the value of `--peer`, whose name says which contest the peer enters.

    The name `1.6B llama.cpp Q4_0` means the large model in 4 bits. With no size in front it is the
    small model, and with no width such as `Q4` it has 16 bits.
    """
    name, _, where = flag.partition("=")
    size = LARGE if name.startswith(f"{LARGE} ") else SMALL
    quantised = re.search(r"(?<![a-z])i?q(\d)", name, re.IGNORECASE)
    bits = int(quantised[1]) if quantised else 16
    return Peer(name.removeprefix(f"{size} "), where, size, bits)
