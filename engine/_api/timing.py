"""The values that say where a request's time went. Any thread may read them.

Each instant of a request belongs to exactly one stage, so the stages add up to its wall time.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Literal, Self

import msgspec

Stage = Literal["tokenize", "fetch", "preprocess", "queue", "encode", "prefill", "decode"]

# Where parts of a request are in several stages at once, the time goes to the first of these.
_PRECEDENCE: tuple[Stage, ...] = (
    "decode",
    "prefill",
    "encode",
    "preprocess",
    "fetch",
    "queue",
    "tokenize",
)


class Interval(msgspec.Struct, frozen=True):
    """A stretch of time in one stage. Its ends are readings of `time.monotonic`."""

    stage: Stage
    start: float
    end: float


class Timing(msgspec.Struct, frozen=True, kw_only=True):
    """The seconds that a request has spent in each stage, from its admission on."""

    tokenize: float = 0  # This covers validation, the chat template and any grammar too.
    fetch: float = 0
    preprocess: float = 0  # Media is decoded and resized.
    queue: float = 0  # It waits for memory, the encoder or a step, also after a preemption.
    encode: float = 0
    prefill: float = 0
    decode: float = 0

    @classmethod
    def of(cls, intervals: Iterable[Interval]) -> Self:
        """Return the sum of these intervals for each stage."""
        seconds: dict[str, float] = {}
        for interval in intervals:
            seconds[interval.stage] = seconds.get(interval.stage, 0) + interval.end - interval.start
        return cls(**seconds)

    @property
    def total(self) -> float:
        """Return the request's wall time."""
        return float(sum(msgspec.structs.astuple(self)))


def leading_stage(num_parts: Mapping[Stage, int], default: Stage) -> Stage:
    """Return the stage that gets the time, given how many of a request's parts are in each."""
    for stage in _PRECEDENCE:
        if num_parts.get(stage):
            return stage
    return default


def merge_timelines(timelines: Sequence[Sequence[Interval]]) -> list[Interval]:
    """Return one timeline for several that may overlap. A gap between them counts as `queue`.

    For example, a `fetch` from 0 to 5 and a `prefill` from 1 to 2 give a `fetch` from 0 to 1, a
    `prefill` from 1 to 2, and a `fetch` from 2 to 5.
    """
    if len(timelines) == 1:
        return list(timelines[0])
    changes: list[tuple[float, Stage, int]] = []
    for timeline in timelines:
        for interval in timeline:
            changes.append((interval.start, interval.stage, +1))
            changes.append((interval.end, interval.stage, -1))
    changes.sort()

    merged: list[Interval] = []
    num_parts = Counter[Stage]()
    for (start, changed_stage, change), (end, _, _) in pairwise(changes):
        num_parts[changed_stage] += change
        if start == end:
            continue
        stage = leading_stage(num_parts, default="queue")
        if merged and merged[-1].stage == stage:
            start = merged.pop().start
        merged.append(Interval(stage, start, end))
    return merged
