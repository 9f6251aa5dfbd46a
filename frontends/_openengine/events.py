"""Writes the events of one accepted `Generate` call."""

from collections.abc import Container
from typing import Any

import engine
from engine import EngineError, Logprob, Output, Usage
from frontends._server.choices import Choices
from frontends._server.grpc.calls import Call
from frontends._server.grpc.messages import load_proto

pb = load_proto(__package__, "openengine")

_REASONS = {"stop": "STOP", "length": "LENGTH", "abort": "CANCELLED"}
_ERRORS = (  # and whether the same request may succeed later, or on another replica
    (engine.InvalidRequestError, "INVALID_ARGUMENT", False),
    (engine.OverloadedError, "OVERLOADED", True),
    (engine.DeadlineError, "CANCELLED", False),
    (engine.EngineDeadError, "INTERNAL", True),
    (engine.UnavailableError, "DRAINING", True),
    (EngineError, "INTERNAL", False),
)


class Events:
    def __init__(
        self, call: Call, name: str, choices: Choices, eos: Container[int], keep_stop: bool
    ) -> None:
        self._call, self._name, self._choices = call, name, choices
        self._eos, self._keep_stop = eos, keep_stop
        self._usages = [Usage()] * len(choices.streams)
        self._unfinished = len(choices.streams)

    async def send_all(self) -> None:
        try:
            await self._choices.relay(self._send)
        except EngineError as error:
            code, retryable = next(row[1:] for row in _ERRORS if isinstance(error, row[0]))
            event = {"code": f"ERROR_CODE_{code}", "message": str(error), "retryable": retryable}
            await self._write(error=event, usage=self._usage())

    async def _send(self, index: int, output: Output) -> None:
        self._usages[index] = output.usage
        stop = output.stop_reason
        match: dict[str, object] | None = None
        tokens = [_token(token) for token in output.logprobs or ()]
        tokens = tokens or [{"token_id": id_} for id_ in output.token_ids]
        if isinstance(stop, str):
            match = {"stop_text": stop}
        elif stop is not None:
            match = {"stop_token_id": stop}
            if not self._keep_stop:
                tokens.pop()
        elif output.finish_reason == "stop" and output.token_ids[-1] in self._eos:
            match = {"eos_token_id": output.token_ids[-1]}
        if tokens or output.text:
            await self._write(token={"output_index": index, "tokens": tokens, "text": output.text})
        if output.finish_reason:
            self._unfinished -= 1
            reason = f"FINISH_REASON_{_REASONS[output.finish_reason]}"
            await self._write(
                finished={"output_index": index, "reason": reason, "stop_match": match},
                usage=None if self._unfinished else self._usage(),
            )

    async def _write(self, **event: Any) -> None:
        await self._call.write(pb.GenerateResponse(request_id=self._name, **event))

    def _usage(self) -> dict[str, int]:
        first, completion = self._usages[0], sum(usage.completion_tokens for usage in self._usages)
        return {
            "prompt_tokens": first.prompt_tokens,
            "completion_tokens": completion,
            "total_tokens": first.prompt_tokens + completion,
            "cached_prompt_tokens": first.cached_tokens,
        }


def _token(token: Logprob) -> dict[str, Any]:
    ranks = {other.token_id: rank for rank, other in enumerate(token.top, 1)}

    def scored(one: Logprob) -> dict[str, Any]:
        rank = ranks.get(one.token_id)
        return {"token_id": one.token_id, "token": one.token, "logprob": one.logprob, "rank": rank}

    return scored(token) | {"candidates": [scored(other) for other in token.top]}
