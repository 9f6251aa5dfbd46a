"""The envelope that chat and text completions share: numbered choices, and their usage."""

import time
from collections.abc import Callable, Sequence

import msgspec

from engine import Logprob, Output, Usage
from frontends._openai.fields import GenerationFields, Json
from frontends._openai.writer import event
from frontends._server.errors import describe
from frontends._server.events import COMMENT

_Words = Callable[[Output], Json]
_DETAILS = ("reasoning_tokens", "accepted_prediction_tokens", "rejected_prediction_tokens")
_DONE = b"data: [DONE]\n\n"


class CompletionWriter:
    """A `Writer`. Each of `choices` words the outputs of one choice, in order.

    `beside` words what stands next to the choices, from the outputs of the first.
    """

    def __init__(
        self,
        fields: GenerationFields,
        choices: Sequence[_Words],
        id_: str,
        kind: str,
        model: str,
        beside: _Words = lambda output: {},
    ) -> None:
        self._n = fields.n
        self._include_usage = fields.stream_options.include_usage
        self._always_usage = self._include_usage and fields.stream_options.continuous_usage_stats
        self._choices, self._beside = choices, beside
        self._head = {"id": id_, "object": kind, "created": int(time.time()), "model": model}
        self._usages = [Usage()] * len(choices)

    @property
    def usage(self) -> Usage:
        firsts = self._usages[:: self._n]  # a prompt counts once, however many replies it gets
        return Usage(
            sum(usage.prompt_tokens for usage in firsts),
            sum(usage.completion_tokens for usage in self._usages),
            sum(usage.cached_tokens for usage in firsts),
            **{name: sum(getattr(usage, name) for usage in self._usages) for name in _DETAILS},
        )

    def whole(self, outputs: Sequence[Output]) -> Json:
        choices = [self._choice(*numbered) for numbered in enumerate(outputs)]
        return self._with_usage(choices) | self._beside(outputs[0])

    def begin(self) -> bytes:
        return b""  # the role goes with the first token, so that no client takes it for one

    def add(self, index: int, output: Output) -> bytes:
        beside = {} if index else self._beside(output)
        choices = [self._choice(index, output)]
        if self._always_usage:
            return event(self._with_usage(choices) | beside)
        return event({**self._head, "choices": choices, **beside})

    def ping(self) -> bytes:
        return COMMENT

    def end(self) -> bytes:
        return (event(self._with_usage([])) if self._include_usage else b"") + _DONE

    def fail(self, error: Exception) -> bytes:
        return event(describe(error)[1]) + _DONE

    def _shown(self, output: Output) -> Output:
        return output

    def _choice(self, index: int, output: Output) -> Json:
        output = self._shown(output)
        self._usages[index] = output.usage
        return {"index": index, **self._choices[index](output)}

    def _with_usage(self, choices: list[Json]) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {name: getattr(usage, name) for name in _DETAILS},
        }
        return {**self._head, "choices": choices, "usage": counts}


def about_prompt(output: Output, with_logprobs: bool = True) -> Json:
    """vLLM's fields for what a choice's first output tells of the prompt."""
    fields: Json = {"prompt_token_ids": output.prompt_token_ids} if output.prompt_token_ids else {}
    if output.prompt_logprobs and with_logprobs:
        fields["prompt_logprobs"] = [None, *map(_candidates, output.prompt_logprobs[1:])]
    return fields


def _candidates(token: Logprob) -> msgspec.Raw:
    found: dict[int, Json] = {}
    for each in (token, *token.top):
        entry = {"logprob": finite(each), "rank": each.rank, "decoded_token": each.token}
        found.setdefault(each.token_id, entry)
    return encoded(found)


def encoded(content: object) -> msgspec.Raw:
    """One token's part, ahead of the reply: one call for all would hold the GIL for too long."""
    return msgspec.Raw(msgspec.json.encode(content))


def finite(token: Logprob) -> float:
    """JSON has no minus infinity."""
    return max(token.logprob, -9999)
