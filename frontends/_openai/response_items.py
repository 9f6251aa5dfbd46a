"""A reply of `/v1/responses`: a message, then any calls, each an item with events of its own."""

import time
from collections.abc import Iterator, Sequence
from itertools import count

from engine import Output, Usage
from frontends._openai.calls import CallParser
from frontends._openai.chat import logprob
from frontends._openai.envelope import encoded
from frontends._openai.fields import Json
from frontends._openai.writer import event
from frontends._server.errors import describe


class ResponseItems:
    """A `Writer`. The events build up the response, and a whole reply is what they leave."""

    def __init__(self, request_id: str, head: Json, parser: CallParser) -> None:
        self._id = request_id
        self._parser = parser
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

    def end(self) -> bytes:
        usage, status = self.usage, "incomplete" if self._cut_short else "completed"
        events = [*(() if self._items else self._open_message()), *self._close(status)]
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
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
        logprobs = [encoded(logprob(token)) for token in output.logprobs or ()]
        if text or logprobs:
            if not self._items:
                yield from self._open_message()
            [part] = self._items[-1]["content"]
            part["text"] += text
            part["logprobs"] += logprobs
            delta = {"delta": text, "logprobs": logprobs}
            yield self._about_item("output_text.delta", content_index=0, **delta)
        for piece in pieces:
            if piece.name:
                yield from self._close("completed")
                call = {"call_id": piece.id, "name": piece.name, "arguments": ""}
                yield self._open("fc", type="function_call", **call)
            self._items[-1]["arguments"] += piece.arguments
            yield self._about_item("function_call_arguments.delta", delta=piece.arguments)

    def _open(self, prefix: str, **fields: object) -> bytes:
        index = len(self._items)
        self._items.append({"id": f"{prefix}_{self._id}{index}", "status": "in_progress", **fields})
        return self._event("output_item.added", output_index=index, item=self._items[-1])

    def _open_message(self) -> Iterator[bytes]:
        yield self._open("msg", type="message", role="assistant", content=[])
        part = {"type": "output_text", "text": "", "annotations": [], "logprobs": []}
        self._items[-1]["content"].append(part)
        yield self._about_item("content_part.added", content_index=0, part=part)

    def _close(self, status: str) -> Iterator[bytes]:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "message":
            [part] = item["content"]
            done = {"text": part["text"], "logprobs": part["logprobs"]}
            yield self._about_item("output_text.done", content_index=0, **done)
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
