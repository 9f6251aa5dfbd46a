"""The envelope that chat and text completions share: numbered choices, and their usage."""

import time
from collections.abc import Callable, Sequence

import msgspec

from engine import Logprob, Output, Usage
from frontends._openai.fields import Fields, Json
from frontends._openai.writer import event
from frontends._server.errors import describe

_Words = Callable[[Output], Json]
_DONE = b"data: [DONE]\n\n"


class Envelope:
    """A `Writer`. Each of `choices` words the outputs of one choice, in order."""

    def __init__(self, fields: Fields, choices: Sequence[_Words], id_: str, kind: str, model: str):
        self._n = fields.n
        self._include_usage = fields.stream_options.include_usage
        self._choices = choices
        self._head = {"id": id_, "object": kind, "created": int(time.time()), "model": model}
        self._usages = [Usage()] * len(choices)

    @property
    def usage(self) -> Usage:
        firsts = self._usages[:: self._n]  # a prompt counts once, however many replies it gets
        return Usage(
            sum(usage.prompt_tokens for usage in firsts),
            sum(usage.completion_tokens for usage in self._usages),
            sum(usage.cached_tokens for usage in firsts),
            sum(usage.reasoning_tokens for usage in self._usages),
        )

    def whole(self, outputs: Sequence[Output]) -> Json:
        return self._with_usage([self._choice(*numbered) for numbered in enumerate(outputs)])

    def begin(self) -> bytes:
        return b""  # the role goes with the first token, so that no client takes it for one

    def add(self, index: int, output: Output) -> bytes:
        return event({**self._head, "choices": [self._choice(index, output)]})

    def end(self) -> bytes:
        return (event(self._with_usage([])) if self._include_usage else b"") + _DONE

    def fail(self, error: Exception) -> bytes:
        return event(describe(error)[1]) + _DONE

    def _choice(self, index: int, output: Output) -> Json:
        self._usages[index] = output.usage
        return {"index": index, **self._choices[index](output)}

    def _with_usage(self, choices: list[Json]) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }
        return {**self._head, "choices": choices, "usage": counts}


def encoded(content: object) -> msgspec.Raw:
    """One token's part, ahead of the reply: one call for all would hold the GIL for too long."""
    return msgspec.Raw(msgspec.json.encode(content))


def finite(token: Logprob) -> float:
    """JSON has no minus infinity."""
    return max(token.logprob, -9999)
