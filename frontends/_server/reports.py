"""Tells where a request's time went: in its log line, its `Server-Timing` header and its spans.

HTTP and gRPC requests share this. It runs on the event loop, and needs no engine.
"""

import logging
import time
from collections.abc import Mapping
from typing import Protocol, Self

import msgspec

from engine import Interval, Recorder, Timing, Usage

SERVER_TIMING = "server-timing"
TRACE_HEADERS = ("traceparent", "tracestate")

log = logging.getLogger("foveal")


class Ending(msgspec.Struct, frozen=True, kw_only=True):
    """Says what a request was, and how it ended. It holds nothing of the request's content."""

    request_id: str
    method: str  # This is an HTTP method, or "gRPC".
    path: str
    route: str | None  # This is None for a path that we do not serve.
    status: int | str  # This is an HTTP status, the name of a gRPC status, or "disconnected".
    note: str
    is_routine: bool  # Its line is logged at the debug level only.


class Tracer(Protocol):
    """Sends the spans of ended requests to a collector."""

    def trace(self, report: "RequestReport", ending: Ending) -> str | None:
        """Queue the request's spans. Return the id of its trace, or None if it is not sampled."""


class RequestReport:
    """Times one request from its arrival, and records what the engine does within `with`.

    It adds two stages to the engine's. `receive` lasts until the engine admits the request, and
    `send` from the engine's last output.
    """

    def __init__(self, tracer: Tracer | None, trace_headers: Mapping[str, str]) -> None:
        self.trace_headers = trace_headers
        self.started_at = time.monotonic()
        self.ended_at = self.started_at
        self.timeline: list[Interval] = []
        self._tracer = tracer
        self._recorder = Recorder()
        self.records = self._recorder.records
        self._num_records_in_timeline = 0

    def __enter__(self) -> Self:
        self._recorder.__enter__()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._recorder.__exit__(*exc_info)

    @property
    def seconds(self) -> float:
        """Return the time from the request's arrival to its end."""
        return self.ended_at - self.started_at

    def server_timing(self) -> str | None:
        """Return the stages so far as a header's value, or None if the engine has had no part."""
        self._measure_until_now()
        if not self.records:
            return None
        stages = self.stages() | {"total": self.seconds}
        return ", ".join(f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in stages.items())

    def stages(self) -> dict[str, float]:
        """Return the seconds in each stage that the request has been in. They add up to its own."""
        if not self.timeline:
            return {}
        stages = {
            "receive": self.timeline[0].start - self.started_at,
            **msgspec.structs.asdict(Timing.of(self.timeline)),
            "send": self.ended_at - self.timeline[-1].end,
        }
        return {stage: seconds for stage, seconds in stages.items() if seconds}

    def usage(self) -> Usage:
        """Return the tokens of the whole request. A prompt counts once for all of its choices."""
        by_prompt: dict[str, Usage] = {}
        for record in self.records:
            earlier = by_prompt.get(record.request_id)
            # The choice that ran first has the fewest cached tokens, as it computed the others'.
            if earlier is None or record.usage.cached_tokens < earlier.cached_tokens:
                by_prompt[record.request_id] = record.usage
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in by_prompt.values()),
            cached_tokens=sum(usage.cached_tokens for usage in by_prompt.values()),
            completion_tokens=sum(record.usage.completion_tokens for record in self.records),
        )

    def num_preemptions(self) -> int:
        """Return how often any of the request's choices was preempted."""
        return sum(record.num_preemptions for record in self.records)

    def seconds_to_first_token(self) -> float | None:
        """Return the time from the request's arrival to its first token, if it had one."""
        times = [record.first_token_at for record in self.records if record.first_token_at]
        return min(times) - self.started_at if times else None

    def finish(self, ending: Ending) -> None:
        """End the request now, queue its spans, and write its log line."""
        self._measure_until_now()
        trace_id = self._tracer.trace(self, ending) if self._tracer else None
        level = logging.DEBUG if ending.is_routine else logging.INFO
        if not log.isEnabledFor(level):
            return
        stages = self.stages()
        log.log(
            level,
            "%s %s %r %s %.3fs %s",
            ending.request_id,
            ending.method,
            ending.path[:100],
            ending.status,
            self.seconds,
            self._details(ending, stages, trace_id),
            extra={"fields": self._fields(ending, stages, trace_id)},
        )

    def _measure_until_now(self) -> None:
        if self._num_records_in_timeline != len(self.records):
            self._num_records_in_timeline = len(self.records)
            self.timeline = self._recorder.timeline()
        self.ended_at = time.monotonic()

    def _details(self, ending: Ending, stages: Mapping[str, float], trace_id: str | None) -> str:
        """Return the end of the text line, without the stages that would show as zero."""
        words = [f"{stage}={seconds:.3f}" for stage, seconds in stages.items() if seconds >= 0.0005]
        if self.num_preemptions():
            words.append(f"preemptions={self.num_preemptions()}")
        if trace_id:
            words.append(f"trace={trace_id}")
        if ending.note:
            words.append(ending.note)
        return " ".join(words)

    def _fields(
        self, ending: Ending, stages: Mapping[str, float], trace_id: str | None
    ) -> dict[str, object]:
        """Return the entries of the JSON line."""
        fields: dict[str, object] = {
            "request_id": ending.request_id,
            "method": ending.method,
            "path": ending.path[:100],
            "status": str(ending.status),  # A log store wants one type for each field.
            "seconds": round(self.seconds, 6),
        }
        if self.records:
            usage = self.usage()
            fields |= {
                "stages": {stage: round(seconds, 6) for stage, seconds in stages.items()},
                "outcomes": sorted({record.outcome for record in self.records}),
                "prompt_tokens": usage.prompt_tokens,
                "cached_tokens": usage.cached_tokens,
                "completion_tokens": usage.completion_tokens,
                "preemptions": self.num_preemptions(),
            }
        first_token_seconds = self.seconds_to_first_token()
        if first_token_seconds is not None:
            fields["first_token_seconds"] = round(first_token_seconds, 6)
        if trace_id:
            fields["trace_id"] = trace_id
        return fields
