"""Writes the envelope that chat and text completions share: numbered choices, and their usage.

`Endpoint` runs it on the event loop, or in a worker thread for a large output.
"""

import time
from collections.abc import Callable, Sequence

from engine import Output, Usage
from frontends._openai.fields import GenerationFields, Json
from frontends._openai.writer import sse_event
from frontends._server.errors import describe
from frontends._server.events import COMMENT

_OutputWriter = Callable[[Output], Json]
_DONE = b"data: [DONE]\n\n"


class CompletionWriter:
    """The `Writer` of a chat or a text completion.

    Each of `choice_writers` gives the fields of one choice, for each of its outputs in turn.
    `top_level_fields` gives the fields that stand beside `choices`, from the first one's outputs.
    """

    def __init__(
        self,
        fields: GenerationFields,
        choice_writers: Sequence[_OutputWriter],
        *,
        completion_id: str,
        object_type: str,
        model: str,
        top_level_fields: _OutputWriter = lambda output: {},
    ) -> None:
        options = fields.stream_options
        self._choices_per_prompt = fields.n
        self._include_usage = options.include_usage
        self._usage_in_every_chunk = options.include_usage and options.continuous_usage_stats
        self._choice_writers = choice_writers
        self._top_level_fields = top_level_fields
        self._header = {
            "id": completion_id,
            "object": object_type,
            "created": int(time.time()),
            "model": model,
        }
        self._usages = [Usage()] * len(choice_writers)

    @property
    def usage(self) -> Usage:
        """Return the sum over the choices. A prompt counts once, however many choices it has."""
        per_choice = self._usages
        per_prompt = per_choice[:: self._choices_per_prompt]
        return Usage(
            prompt_tokens=sum(usage.prompt_tokens for usage in per_prompt),
            completion_tokens=sum(usage.completion_tokens for usage in per_choice),
            cached_tokens=sum(usage.cached_tokens for usage in per_prompt),
            reasoning_tokens=sum(usage.reasoning_tokens for usage in per_choice),
            accepted_prediction_tokens=sum(
                usage.accepted_prediction_tokens for usage in per_choice
            ),
            rejected_prediction_tokens=sum(
                usage.rejected_prediction_tokens for usage in per_choice
            ),
        )

    def whole(self, outputs: Sequence[Output]) -> Json:
        """Return the completion, from the complete output of each choice."""
        choices = [self._write_choice(index, output) for index, output in enumerate(outputs)]
        return self._body_with_usage(choices) | self._top_level_fields(outputs[0])

    def begin(self) -> bytes:
        """Return nothing. A client could take a chunk with only the role for the first token."""
        return b""

    def add(self, index: int, output: Output) -> bytes:
        """Return the chunk for the next output of the choice `index`."""
        top_level_fields = self._top_level_fields(output) if index == 0 else {}
        choices = [self._write_choice(index, output)]
        if self._usage_in_every_chunk:
            return sse_event(self._body_with_usage(choices) | top_level_fields)
        return sse_event({**self._header, "choices": choices, **top_level_fields})

    def ping(self) -> bytes:
        """Return a comment, which clients skip."""
        return COMMENT

    def end(self) -> bytes:
        """Return a chunk with the usage if the caller asked for it, and then `[DONE]`."""
        if self._include_usage:
            return sse_event(self._body_with_usage([])) + _DONE
        return _DONE

    def fail(self, error: Exception) -> bytes:
        """Return the error as an event, and then `[DONE]`."""
        _, body = describe(error)
        return sse_event(body) + _DONE

    def _write_choice(self, index: int, output: Output) -> Json:
        self._usages[index] = output.usage
        return {"index": index, **self._choice_writers[index](output)}

    def _body_with_usage(self, choices: list[Json]) -> Json:
        usage = self.usage
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.total_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": usage.reasoning_tokens,
                "accepted_prediction_tokens": usage.accepted_prediction_tokens,
                "rejected_prediction_tokens": usage.rejected_prediction_tokens,
            },
        }
        return {**self._header, "choices": choices, "usage": counts}
