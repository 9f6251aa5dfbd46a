"""A reply: a thought, a text and then any calls, each a content block with events of its own."""

from collections.abc import Iterator, Sequence
from types import MappingProxyType

import msgspec

from engine import Output, Usage
from frontends._anthropic.errors import wording
from frontends._anthropic.signatures import sign
from frontends._openai.fields import Json
from frontends._openai.writer import event
from frontends._server.errors import describe
from frontends._server.tool_calls.parser import CallParser

# For each type of block, the type of its deltas and their field.
_DELTAS = MappingProxyType(
    {
        "thinking": ("thinking_delta", "thinking"),
        "text": ("text_delta", "text"),
        "tool_use": ("input_json_delta", "partial_json"),
    }
)


class MessageWriter:
    """A `Writer`. The events build up the message, and a whole reply is what they leave."""

    def __init__(
        self, id_: str, model: str, parser: CallParser, max_tokens: int | None, hides_thought: bool
    ) -> None:
        self._parser, self._max_tokens, self._hides_thought = parser, max_tokens, hides_thought
        self._head = {"id": f"msg_{id_}", "type": "message", "role": "assistant", "model": model}
        self._stop: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Json] = []
        self._pieces: list[str] = []  # of the last block
        self._started = False
        self.usage = Usage()

    def whole(self, outputs: Sequence[Output]) -> Json:
        self.add(0, *outputs)
        self.end()
        return self._message()

    def begin(self) -> bytes:
        return b""  # the first event has the prompt's tokens, which come with the first output

    def add(self, index: int, output: Output) -> bytes:
        if self._max_tokens == 0:  # The engine always makes one token, which is dropped.
            usage = msgspec.structs.replace(output.usage, completion_tokens=0, reasoning_tokens=0)
            output = Output("", [], usage, "length")
        self.usage = output.usage
        start = b"" if self._started else _event("message_start", message=self._message())
        self._started = True
        events = b"".join(self._grow(output))
        if output.finish_reason:
            self._stop |= self._ending(output)
        return start + events

    def ping(self) -> bytes:
        return _event("ping")

    def end(self) -> bytes:
        # Clients read the first block without looking, so an empty reply has one too.
        events: list[bytes] = []
        if not self._blocks and self._max_tokens != 0:
            events += self._open(type="text", text="")
        events += self._close()
        events.append(_event("message_delta", delta=self._stop, usage=self._counts()))
        return b"".join(events) + _event("message_stop")

    def fail(self, error: Exception) -> bytes:
        status, body = describe(error)
        return event(wording(status, body["error"]), "error")

    def _message(self) -> Json:
        return {**self._head, "content": self._blocks, **self._stop, "usage": self._counts()}

    def _counts(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": usage.cached_tokens,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }

    def _ending(self, output: Output) -> Json:
        if output.finish_reason != "stop":
            full = output.finish_reason == "length" and (
                output.usage.completion_tokens != self._max_tokens
            )
            return {"stop_reason": "model_context_window_exceeded" if full else "max_tokens"}
        if isinstance(output.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": output.stop_reason}
        called = self._parser.calls and self._parser.between_calls
        return {"stop_reason": "tool_use" if called else "end_turn"}

    def _grow(self, output: Output) -> Iterator[bytes]:
        text, calls = self._parser.feed(output)
        for block, piece in (
            ({"type": "thinking", "thinking": "", "signature": ""}, output.reasoning),
            ({"type": "text", "text": ""}, text),
        ):
            if piece and not (self._blocks and self._blocks[-1]["type"] == block["type"]):
                yield from self._open(**block)
            yield from self._extend(piece)
        for call in calls:
            if call.name:
                yield from self._open(type="tool_use", id=call.id, name=call.name, input={})
            yield from self._extend(call.arguments)

    def _open(self, **block: object) -> Iterator[bytes]:
        yield from self._close()
        self._blocks.append(block)
        yield self._about_block("start", content_block=block)

    def _extend(self, piece: str) -> Iterator[bytes]:
        if piece:
            self._pieces.append(piece)
            kind, field = _DELTAS[self._blocks[-1]["type"]]
            if not (field == "thinking" and self._hides_thought):
                yield self._about_block("delta", delta={"type": kind, field: piece})

    def _close(self) -> Iterator[bytes]:
        if not self._blocks:
            return
        block, text = self._blocks[-1], "".join(self._pieces)
        self._pieces.clear()
        if block["type"] == "thinking":
            block["thinking"], hidden = ("", text) if self._hides_thought else (text, "")
            block["signature"] = signature = sign(hidden)
            yield self._about_block(
                "delta", delta={"type": "signature_delta", "signature": signature}
            )
        else:
            block |= {"text": text} if block["type"] == "text" else {"input": _arguments(text)}
        yield self._about_block("stop")

    def _about_block(self, kind: str, **fields: object) -> bytes:
        return _event(f"content_block_{kind}", index=len(self._blocks) - 1, **fields)


def _arguments(text: str) -> object:
    """As the model wrote them. A call that was cut off has none."""
    try:
        return msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return {}


def _event(kind: str, **fields: object) -> bytes:
    return event({"type": kind, **fields}, kind)
