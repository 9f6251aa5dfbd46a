"""A reply of `/v1/responses`: a thought, a message and calls, each an item with its own events."""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count

import msgspec

from engine import Output, Usage
from frontends._openai.chat import logprob
from frontends._openai.completion_writer import encoded
from frontends._openai.fields import Json
from frontends._openai.response_tools import CUSTOM_KEY, ToolOrigin
from frontends._openai.writer import event
from frontends._server.errors import describe
from frontends._server.tool_calls.parser import CallDelta, CallParser


class ResponseWriter:
    """A `Writer`. The events build up the response, and a whole reply is what they leave."""

    def __init__(
        self,
        request_id: str,
        head: Json,
        parser: CallParser,
        with_thought: bool,
        origins: Mapping[str, ToolOrigin],
    ) -> None:
        self._id = request_id
        self._origins = origins
        self._arguments: list[str] = []  # of the open call, unless it is a function's
        self._parser, self._with_thought = parser, with_thought
        self._logprobs: list[object] = []  # of tokens that have had no text of the message yet
        self._numbers = count()
        self._items: list[Json] = []
        self._response: Json = {
            "id": f"resp_{request_id}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": False,
            "output": self._items,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **head,
        }
        self._cut_short = False
        self.usage = Usage()

    def whole(self, outputs: Sequence[Output]) -> Json:
        self.add(0, *outputs)
        self.end()
        return self._response

    def begin(self) -> bytes:
        return b"".join(self._event(n, response=self._response) for n in ("created", "in_progress"))

    def add(self, index: int, output: Output) -> bytes:
        self.usage = output.usage
        self._cut_short = output.finish_reason != "stop"
        return b"".join(self._grow(output))

    def ping(self) -> bytes:
        """Codex counts only events as signs of life, so a comment would not do."""
        return self._event("in_progress", response=self._response)

    def end(self) -> bytes:
        usage, status = self.usage, "incomplete" if self._cut_short else "completed"
        silent = self._kind is None or (self._kind == "reasoning" and not self._cut_short)
        events = [*(self._say("") if silent or self._logprobs else ()), *self._close(status)]
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        if self._cut_short:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        return b"".join(events) + self._event(status, response=self._response)

    def fail(self, error: Exception) -> bytes:
        cause = {"code": "server_error", "message": describe(error)[1]["error"]["message"]}
        return self._event("failed", response=self._response | {"status": "failed", "error": cause})

    def _grow(self, output: Output) -> Iterator[bytes]:
        text, pieces = self._parser.feed(output)
        self._logprobs += [encoded(logprob(token)) for token in output.logprobs or ()]
        if output.reasoning and self._with_thought:
            if self._kind is None:
                yield self._open("rs", type="reasoning", summary=[], content=[])
                yield self._add_part(type="reasoning_text", text="")
            self._items[-1]["content"][0]["text"] += output.reasoning
            yield self._about_item("reasoning_text.delta", content_index=0, delta=output.reasoning)
        if text:
            yield from self._say(text)
        for piece in pieces:
            if piece.name:
                yield from self._close("completed")
                yield self._open_call(piece, self._origins[piece.name])
            if self._kind == "function_call":
                self._items[-1]["arguments"] += piece.arguments
                yield self._about_item("function_call_arguments.delta", delta=piece.arguments)
            else:
                self._arguments.append(piece.arguments)

    def _open_call(self, piece: CallDelta, origin: ToolOrigin) -> bytes:
        call = {"call_id": piece.id, "name": origin.name}
        if origin.namespace:
            call["namespace"] = origin.namespace
        self._arguments = []
        if origin.type == "function":
            return self._open("fc", type="function_call", arguments="", **call)
        if origin.type == "custom":
            return self._open("ctc", type="custom_tool_call", input="", **call)
        search: Json = {"call_id": piece.id, "execution": "client", "arguments": {}}
        return self._open("tsc", type="tool_search_call", **search)

    @property
    def _kind(self) -> str | None:
        """Of the item that is open."""
        return self._items[-1]["type"] if self._items else None

    def _say(self, text: str) -> Iterator[bytes]:
        if self._kind != "message":
            yield from self._close("incomplete" if self._cut_short and not text else "completed")
            yield self._open("msg", type="message", role="assistant", content=[])
            yield self._add_part(type="output_text", text="", annotations=[], logprobs=[])
        logprobs, self._logprobs = self._logprobs, []
        if text or logprobs:
            [part] = self._items[-1]["content"]
            part["text"] += text
            part["logprobs"] += logprobs
            delta = {"delta": text, "logprobs": logprobs}
            yield self._about_item("output_text.delta", content_index=0, **delta)

    def _open(self, prefix: str, **fields: object) -> bytes:
        index = len(self._items)
        self._items.append({"id": f"{prefix}_{self._id}{index}", "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=index, item=self._items[-1])

    def _add_part(self, **part: object) -> bytes:
        self._items[-1]["content"].append(part)
        return self._about_item("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> Iterator[bytes]:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "tool_search_call":
            item["arguments"] = _decoded("".join(self._arguments))
        elif item["type"] == "custom_tool_call":
            item["input"] = text = _decoded("".join(self._arguments)).get(CUSTOM_KEY, "")
            yield self._about_item("custom_tool_call_input.delta", delta=text)
            yield self._about_item("custom_tool_call_input.done", input=text)
        elif item["type"] != "function_call":
            [part] = item["content"]
            done = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._about_item(f"{part['type']}.done", content_index=0, **done)
            yield self._about_item("content_part.done", content_index=0, part=part)
        else:
            call = {"name": item["name"], "arguments": item["arguments"]}
            yield self._about_item("function_call_arguments.done", **call)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _about_item(self, kind: str, **fields: object) -> bytes:
        index = len(self._items) - 1
        return self._event(kind, item_id=self._items[index]["id"], output_index=index, **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        kind = f"response.{kind}"
        return event({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)


def _decoded(arguments: str) -> Json:
    """Return a call's arguments. Of one that was cut off inside a string, return what there is."""
    for ending in ("", "}", '"}'):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(arguments + ending, type=Json)
    return {}
