"""Writes the events of one accepted `Generate` call, on the event loop."""

from collections.abc import Container
from typing import Any

import engine
from engine import EngineError, Logprob, Output, Usage
from frontends._server.choices import Choices
from frontends._server.grpc.calls import Call
from frontends._server.grpc.messages import load_proto

pb = load_proto(__package__, "openengine")

_FINISH_REASONS = {"stop": "STOP", "length": "LENGTH", "abort": "CANCELLED"}
# Each row has an error class, its code, and whether the same request may succeed later or on
# another replica. The first match wins.
_ERRORS = (
    (engine.InvalidRequestError, "INVALID_ARGUMENT", False),
    (engine.OverloadedError, "OVERLOADED", True),
    (engine.DeadlineError, "CANCELLED", False),
    (engine.EngineDeadError, "INTERNAL", True),
    (engine.UnavailableError, "DRAINING", True),
    (EngineError, "INTERNAL", False),
)


class GenerateEventWriter:
    """Turns the outputs of a request's choices into `GenerateResponse` events."""

    def __init__(
        self,
        call: Call,
        choices: Choices,
        *,
        request_id: str,
        eos_token_ids: Container[int],
        include_stop_token: bool,
    ) -> None:
        self._call = call
        self._choices = choices
        self._request_id = request_id
        self._eos_token_ids = eos_token_ids
        self._include_stop_token = include_stop_token
        self._usage_by_choice = [Usage()] * len(choices.streams)
        self._num_unfinished = len(choices.streams)

    async def write_all(self) -> None:
        """Write events until every choice has finished. An engine error becomes the last event."""
        try:
            await self._choices.relay(self._write_output)
        except EngineError as error:
            await self._write_event(error=_error_fields(error), usage=self._total_usage())

    async def _write_output(self, index: int, output: Output) -> None:
        self._usage_by_choice[index] = output.usage
        if output.logprobs:
            tokens = [_token_with_logprobs(token) for token in output.logprobs]
        else:
            tokens = [{"token_id": token_id} for token_id in output.token_ids]
        ends_in_stop_token = isinstance(output.stop_reason, int)
        if ends_in_stop_token and not self._include_stop_token:
            tokens.pop()
        if tokens or output.text:
            await self._write_event(
                token={"output_index": index, "tokens": tokens, "text": output.text}
            )

        if output.finish_reason:
            self._num_unfinished -= 1
            finished = {
                "output_index": index,
                "reason": f"FINISH_REASON_{_FINISH_REASONS[output.finish_reason]}",
                "stop_match": self._stop_match(output),
            }
            usage = self._total_usage() if self._num_unfinished == 0 else None
            await self._write_event(finished=finished, usage=usage)

    def _stop_match(self, output: Output) -> dict[str, object] | None:
        """Return the stop string, stop token or EOS token that ended a choice, if one did."""
        if isinstance(output.stop_reason, str):
            return {"stop_text": output.stop_reason}
        if output.stop_reason is not None:
            return {"stop_token_id": output.stop_reason}
        if output.finish_reason == "stop" and output.token_ids[-1] in self._eos_token_ids:
            return {"eos_token_id": output.token_ids[-1]}
        return None

    async def _write_event(self, **event: Any) -> None:
        await self._call.write(pb.GenerateResponse(request_id=self._request_id, **event))

    def _total_usage(self) -> dict[str, int]:
        """Return the usage of all choices, in which their shared prompt counts once."""
        first = self._usage_by_choice[0]
        num_completion_tokens = sum(usage.completion_tokens for usage in self._usage_by_choice)
        return {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": first.prompt_tokens + num_completion_tokens,
            "cached_prompt_tokens": first.cached_tokens,
        }


def _error_fields(error: EngineError) -> dict[str, object]:
    for error_class, code, retryable in _ERRORS:
        if isinstance(error, error_class):
            return {"code": f"ERROR_CODE_{code}", "message": str(error), "retryable": retryable}
    raise AssertionError("the last row matches every engine error")


def _token_with_logprobs(token: Logprob) -> dict[str, Any]:
    """Return a sampled token and its top candidates. A token outside them has no rank."""
    ranks = {candidate.token_id: rank for rank, candidate in enumerate(token.top, start=1)}

    def to_fields(entry: Logprob) -> dict[str, Any]:
        return {
            "token_id": entry.token_id,
            "token": entry.token,
            "logprob": entry.logprob,
            "rank": ranks.get(entry.token_id),
        }

    fields = to_fields(token)
    fields["candidates"] = [to_fields(candidate) for candidate in token.top]
    return fields
