"""Writes a reply of `/v1/messages`: reasoning, text and calls, each a content block with events.

`Endpoint` runs it on the event loop.
"""

from collections.abc import Iterator, Sequence
from types import MappingProxyType

import msgspec

from engine import Output, Usage
from frontends._anthropic.errors import wording
from frontends._anthropic.signatures import make_signature
from frontends._openai.fields import Json
from frontends._openai.writer import sse_event
from frontends._server.errors import describe
from frontends._server.tool_calls.parser import CallParser

# For each type of block, this has the type of its deltas and the field that holds their text.
_DELTAS = MappingProxyType(
    {
        "thinking": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "tool_use": ("input_json_delta", "partial_json"),
    }
)


class MessageWriter:
    """The `Writer` of an Anthropic message.

    The events build up the message, and a whole reply is what they leave. Only the last block is
    open, and it is closed when the next one opens or the reply ends.
    """

    def __init__(
        self,
        parser: CallParser,
        *,
        request_id: str,
        model: str,
        max_tokens: int | None,
        hide_reasoning: bool,
    ) -> None:
        self.usage = Usage()
        self._parser = parser
        self._max_tokens = max_tokens
        self._hide_reasoning = hide_reasoning
        self._header = {
            "id": f"msg_{request_id}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._stop_fields: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []
        self._open_chunks: list[str] = []  # These are the text of the open block so far.
        self._started = False

    def whole(self, outputs: Sequence[Output]) -> Json:
        """Return the message, from the complete output of its one choice."""
        [output] = outputs
        self.add(0, output)
        self.end()
        return self._message()

    def begin(self) -> bytes:
        """Return nothing, as the first event needs the prompt's length from the first output."""
        return b""

    def add(self, index: int, output: Output) -> bytes:
        """Return the events for the next output."""
        if self._max_tokens == 0:  # The engine always makes one token, which is dropped.
            usage = msgspec.structs.replace(output.usage, completion_tokens=0, reasoning_tokens=0)
            output = Output(text="", token_ids=[], usage=usage, finish_reason="length")
        self.usage = output.usage
        events = []
        if not self._started:
            self._started = True
            events.append(_event("message_start", message=self._message()))
        events.extend(self._add_content(output))
        if output.finish_reason:
            self._record_stop(output)
        return b"".join(events)

    def ping(self) -> bytes:
        """Return Anthropic's `ping` event."""
        return _event("ping")

    def end(self) -> bytes:
        """Return the events that close the last block, and then those that end the message."""
        events: list[bytes] = []
        # Clients read the first block without looking, so an empty reply has one too.
        if not self._blocks and self._max_tokens != 0:
            events.extend(self._open_block(type="text", text=""))
        events.extend(self._close_block())
        events.append(_event("message_delta", delta=self._stop_fields, usage=self._usage_fields()))
        events.append(_event("message_stop"))
        return b"".join(events)

    def fail(self, error: Exception) -> bytes:
        """Return the error as an event."""
        status, body = describe(error)
        return sse_event(wording(status, body["error"]), "error")

    @property
    def _open_type(self) -> str | None:
        """Return the type of the open block, or None before the first."""
        return self._blocks[-1]["type"] if self._blocks else None

    def _message(self) -> Json:
        usage = self._usage_fields()
        return {**self._header, "content": self._blocks, **self._stop_fields, "usage": usage}

    def _usage_fields(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _record_stop(self, output: Output) -> None:
        """Record why the reply has ended, from its last output."""
        reached_max_tokens = output.usage.completion_tokens == self._max_tokens
        if output.finish_reason == "length" and not reached_max_tokens:
            reason = "model_context_window_exceeded"
        elif output.finish_reason != "stop":
            reason = "max_tokens"
        elif isinstance(output.stop_reason, str):
            reason = "stop_sequence"
            self._stop_fields["stop_sequence"] = output.stop_reason
        elif self._parser.has_complete_calls:
            reason = "tool_use"
        else:
            reason = "end_turn"
        self._stop_fields["stop_reason"] = reason

    def _add_content(self, output: Output) -> Iterator[bytes]:
        text, deltas = self._parser.feed(output)
        if output.reasoning:
            if self._open_type != "thinking":
                yield from self._open_block(type="thinking", thinking="", signature="")
            yield from self._extend_block(output.reasoning)
        if text:
            if self._open_type != "text":
                yield from self._open_block(type="text", text="")
            yield from self._extend_block(text)
        for delta in deltas:
            if delta.name:
                yield from self._open_block(type="tool_use", id=delta.id, name=delta.name, input={})
            if delta.arguments:
                yield from self._extend_block(delta.arguments)
        if self._parser.text_after_calls:
            yield from self._open_block(type="text", text="")
            yield from self._extend_block(self._parser.text_after_calls)

    def _open_block(self, **block: object) -> Iterator[bytes]:
        yield from self._close_block()
        self._blocks.append(block)
        yield self._block_event("start", content_block=block)

    def _extend_block(self, chunk: str) -> Iterator[bytes]:
        self._open_chunks.append(chunk)
        block_type = self._blocks[-1]["type"]
        if block_type == "thinking" and self._hide_reasoning:
            return
        delta_type, field = _DELTAS[block_type]
        yield self._block_event("delta", delta={"type": delta_type, field: chunk})

    def _close_block(self) -> Iterator[bytes]:
        if not self._blocks:
            return
        block = self._blocks[-1]
        text = "".join(self._open_chunks)
        self._open_chunks.clear()
        if block["type"] == "text":
            block["text"] = text
        elif block["type"] == "tool_use":
            block["input"] = _call_input(text)
        else:
            if self._hide_reasoning:
                block["signature"] = make_signature(text)
            else:
                block["thinking"] = text
                block["signature"] = make_signature("")
            delta = {"type": "signature_delta", "signature": block["signature"]}
            yield self._block_event("delta", delta=delta)
        yield self._block_event("stop")

    def _block_event(self, name: str, **fields: object) -> bytes:
        """Return an event about the open block."""
        return _event(f"content_block_{name}", index=len(self._blocks) - 1, **fields)


def _call_input(arguments: str) -> object:
    """Return a call's arguments just as the model wrote them, or none if it was cut off."""
    try:
        return msgspec.json.decode(arguments, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return {}


def _event(event_type: str, **fields: object) -> bytes:
    return sse_event({"type": event_type, **fields}, event_type)
