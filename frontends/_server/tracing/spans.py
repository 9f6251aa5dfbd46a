"""Turns the report of an ended request into spans. It runs on the event loop.

The spans are made afterwards, with the times that the engine noted, so a token costs nothing. The
request's span has vLLM's name and attributes, and a child for each stretch of time in a stage.
"""

import heapq
import time
from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.trace import SpanKind, StatusCode, format_trace_id, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from frontends._server.reports import Ending, RequestReport

_Attributes = dict[str, str | int | float | list[str]]

# A request has spans for its longest stretches only. Its attributes count all of them.
_MAX_STAGE_SPANS = 32
_MIN_STAGE_SECONDS = 0.001
# By OpenTelemetry's conventions, only these gRPC statuses are the server's errors.
_GRPC_ERRORS = ("UNKNOWN", "DEADLINE_EXCEEDED", "UNIMPLEMENTED", "INTERNAL", "UNAVAILABLE")


class _Stretch(NamedTuple):
    stage: str
    start: float
    end: float


class SpanWriter:
    """Is the `Tracer` that writes to OpenTelemetry's SDK."""

    def __init__(self, provider: TracerProvider, model_name: str) -> None:
        self._tracer = provider.get_tracer("foveal")
        self._propagator = TraceContextTextMapPropagator()
        self._model_name = model_name

    def trace(self, report: RequestReport, ending: Ending) -> str | None:
        """Queue the request's spans. Return the id of its trace, or None if it is not sampled."""
        may_infer = ending.route is not None and ending.method in ("POST", "gRPC")
        if ending.is_routine or not may_infer:
            return None
        clock_offset_ns = time.time_ns() - time.monotonic_ns()

        def unix_ns(monotonic_seconds: float) -> int:
            return clock_offset_ns + round(monotonic_seconds * 1e9)

        span = self._tracer.start_span(
            "llm_request" if report.records else f"{ending.method} {ending.route}",
            context=self._propagator.extract(report.trace_headers, Context()),
            kind=SpanKind.SERVER,
            start_time=unix_ns(report.started_at),
        )
        if not span.is_recording():
            return None
        span.set_attributes(_protocol_attributes(ending))
        if report.records:
            span.set_attributes(self._generation_attributes(report))
            span.set_attributes(_latency_attributes(report))
        if _has_failed(report, ending):
            span.set_status(StatusCode.ERROR, ending.note)

        parent = set_span_in_context(span, Context())
        for stage, start, end in _longest_stretches(report):
            child = self._tracer.start_span(stage, context=parent, start_time=unix_ns(start))
            child.end(unix_ns(end))
        span.end(unix_ns(report.ended_at))
        return format_trace_id(span.get_span_context().trace_id)

    def _generation_attributes(self, report: RequestReport) -> _Attributes:
        first = report.records[0]
        usage = report.usage()
        attributes: _Attributes = {
            "gen_ai.response.model": first.adapter or self._model_name,
            "gen_ai.response.finish_reasons": sorted({record.outcome for record in report.records}),
            "gen_ai.request.n": sum(each.request_id == first.request_id for each in report.records),
            "gen_ai.usage.prompt_tokens": usage.prompt_tokens,
            "gen_ai.usage.completion_tokens": usage.completion_tokens,
            "foveal.cached_tokens": usage.cached_tokens,
            "foveal.preemptions": report.num_preemptions(),
        }
        for name in ("max_tokens", "temperature", "top_p"):
            value = getattr(first, name)
            if value is not None:
                attributes[f"gen_ai.request.{name}"] = value
        return attributes


def _protocol_attributes(ending: Ending) -> _Attributes:
    attributes: _Attributes = {"gen_ai.request.id": ending.request_id}
    assert ending.route is not None
    if ending.method == "gRPC":
        attributes["rpc.system.name"] = "grpc"
        attributes["rpc.method"] = ending.route.removeprefix("/")
        attributes["rpc.response.status_code"] = ending.status
        return attributes
    attributes["http.request.method"] = ending.method
    attributes["http.route"] = ending.route
    if isinstance(ending.status, int):
        attributes["http.response.status_code"] = ending.status
    return attributes


def _latency_attributes(report: RequestReport) -> _Attributes:
    stages = report.stages()
    # vLLM runs the encoder within the steps of a prefill.
    prefill = stages.get("encode", 0.0) + stages.get("prefill", 0.0)
    decode = stages.get("decode", 0.0)
    attributes: _Attributes = {
        "gen_ai.latency.e2e": report.seconds,
        "gen_ai.latency.time_in_queue": stages.get("queue", 0.0),
        "gen_ai.latency.time_in_model_prefill": prefill,
        "gen_ai.latency.time_in_model_decode": decode,
        "gen_ai.latency.time_in_model_inference": prefill + decode,
    }
    first_token_seconds = report.seconds_to_first_token()
    if first_token_seconds is not None:
        attributes["gen_ai.latency.time_to_first_token"] = first_token_seconds
    for stage, seconds in stages.items():
        attributes[f"foveal.stage.{stage}"] = seconds
    return attributes


def _has_failed(report: RequestReport, ending: Ending) -> bool:
    """Return whether the server failed. A stream that fails midway has the status 200."""
    if any(record.outcome == "error" for record in report.records):
        return True
    if isinstance(ending.status, int):
        return ending.status >= 500
    return ending.status in _GRPC_ERRORS


def _longest_stretches(report: RequestReport) -> list[_Stretch]:
    timeline = report.timeline
    if not timeline:
        return []
    stretches = [
        _Stretch("receive", report.started_at, timeline[0].start),
        *(_Stretch(interval.stage, interval.start, interval.end) for interval in timeline),
        _Stretch("send", timeline[-1].end, report.ended_at),
    ]
    longest = heapq.nlargest(_MAX_STAGE_SPANS, stretches, key=lambda each: each.end - each.start)
    return [each for each in longest if each.end - each.start >= _MIN_STAGE_SECONDS]
