"""Writes a reply of `/v1/responses`: reasoning, a message and calls, each an item with its events.

`Endpoint` runs it on the event loop, or in a worker thread for a large output.
"""

import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count

import msgspec

from engine import Output, Usage
from frontends._openai.conversation import Recorder
from frontends._openai.fields import Json
from frontends._openai.logprobs import chat_logprob
from frontends._openai.response_tools import CUSTOM_TOOL_ARGUMENT, ToolOrigin
from frontends._openai.writer import sse_event
from frontends._server.errors import describe
from frontends._server.tool_calls.parser import CallDelta, CallParser


class ResponseWriter:
    """The `Writer` of a response.

    The events build up the response, and a whole reply is what they leave. Only the last item is
    open, and it is closed when the next one opens or the reply ends.
    """

    def __init__(
        self,
        parser: CallParser,
        *,
        request_id: str,
        recorder: Recorder | None,
        echoed_fields: Json,
        include_reasoning: bool,
        tool_origins: Mapping[str, ToolOrigin],
    ) -> None:
        self.usage = Usage()
        self._parser = parser
        self._recorder = recorder
        response_id = recorder.response_id if recorder else f"resp_{request_id}"
        self._item_id_stem = response_id.removeprefix("resp_")
        self._include_reasoning = include_reasoning
        self._tool_origins = tool_origins
        self._sequence_numbers = count()
        self._is_incomplete = False
        # A custom tool's or a search's arguments are not streamed, so they collect here.
        self._pending_arguments: list[str] = []
        # These belong to tokens that have given no text of the message yet.
        self._pending_logprobs: list[msgspec.Raw] = []
        self._items: list[Json] = []
        self._response: Json = {
            "id": response_id,
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "store": recorder is not None,
            "output": self._items,
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echoed_fields,
        }

    def whole(self, outputs: Sequence[Output]) -> Json:
        """Return the response, from the complete output of its one choice."""
        [output] = outputs
        self.add(0, output)
        self.end()
        return self._response

    def begin(self) -> bytes:
        """Return the events that announce the response."""
        created = self._event("created", response=self._response)
        return created + self._event("in_progress", response=self._response)

    def add(self, index: int, output: Output) -> bytes:
        """Return the events for the next output."""
        self.usage = output.usage
        self._is_incomplete = output.finish_reason != "stop"
        text, deltas = self._parser.feed(output)
        if output.logprobs:
            self._pending_logprobs.extend(map(chat_logprob, output.logprobs))
        events: list[bytes] = []
        if output.reasoning and self._include_reasoning:
            events.extend(self._add_reasoning(output.reasoning))
        if text:
            events.extend(self._add_text(text))
        for delta in deltas:
            events.extend(self._add_call_delta(delta))
        if self._parser.text_after_calls:
            events.extend(self._add_text(self._parser.text_after_calls))
        return b"".join(events)

    def ping(self) -> bytes:
        """Return an event, not a comment, as Codex counts only events as signs of life."""
        return self._event("in_progress", response=self._response)

    def end(self) -> bytes:
        """Return the events that close the last item, and then the finished response."""
        status = "incomplete" if self._is_incomplete else "completed"
        events: list[bytes] = []
        # A reply that has no answer gets an empty message, unless it was cut off while reasoning.
        stopped_after_reasoning = self._open_type == "reasoning" and not self._is_incomplete
        if not self._items or stopped_after_reasoning or self._pending_logprobs:
            events.extend(self._add_text(""))
        events.extend(self._close_item(status))

        usage = self.usage
        self._response["status"] = status
        self._response["usage"] = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.total_tokens,
        }
        if self._is_incomplete:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._recorder:
            self._response["store"] = self._recorder.finish(self._response)
        events.append(self._event(status, response=self._response))
        return b"".join(events)

    def fail(self, error: Exception) -> bytes:
        """Return the event that ends the response as failed."""
        _, body = describe(error)
        cause = {"code": "server_error", "message": body["error"]["message"]}
        return self._event("failed", response=self._response | {"status": "failed", "error": cause})

    @property
    def _open_type(self) -> str | None:
        """Return the type of the open item, or None before the first."""
        return self._items[-1]["type"] if self._items else None

    def _add_reasoning(self, text: str) -> Iterator[bytes]:
        if not self._items:
            yield self._open_item("rs", type="reasoning", summary=[], content=[])
            yield self._add_part(type="reasoning_text", text="")
        self._items[-1]["content"][0]["text"] += text
        yield self._item_event("reasoning_text.delta", content_index=0, delta=text)

    def _add_text(self, text: str) -> Iterator[bytes]:
        """Add text and the pending log-probabilities to the message, and open it if need be."""
        if self._open_type != "message":
            # If text follows the earlier item, that item was complete.
            was_cut_off = self._is_incomplete and not text
            yield from self._close_item("incomplete" if was_cut_off else "completed")
            yield self._open_item("msg", type="message", role="assistant", content=[])
            yield self._add_part(type="output_text", text="", annotations=[], logprobs=[])
        logprobs = self._pending_logprobs
        self._pending_logprobs = []
        if text or logprobs:
            [part] = self._items[-1]["content"]
            part["text"] += text
            part["logprobs"] += logprobs
            yield self._item_event(
                "output_text.delta", content_index=0, delta=text, logprobs=logprobs
            )

    def _add_call_delta(self, delta: CallDelta) -> Iterator[bytes]:
        if delta.name:
            yield from self._close_item("completed")
            yield self._open_call(delta.id, self._tool_origins[delta.name])
        if self._open_type == "function_call":
            self._items[-1]["arguments"] += delta.arguments
            yield self._item_event("function_call_arguments.delta", delta=delta.arguments)
        else:
            self._pending_arguments.append(delta.arguments)

    def _open_call(self, call_id: str | None, origin: ToolOrigin) -> bytes:
        """Open the kind of call that belongs to the tool which the function stands for."""
        self._pending_arguments = []
        call = {"call_id": call_id, "name": origin.name}
        if origin.namespace:
            call["namespace"] = origin.namespace
        if origin.type == "function":
            return self._open_item("fc", type="function_call", arguments="", **call)
        if origin.type == "custom":
            return self._open_item("ctc", type="custom_tool_call", input="", **call)
        return self._open_item(
            "tsc", type="tool_search_call", call_id=call_id, execution="client", arguments={}
        )

    def _open_item(self, id_prefix: str, **fields: object) -> bytes:
        index = len(self._items)
        item = {"id": f"{id_prefix}_{self._item_id_stem}{index}", "status": "in_progress", **fields}
        self._items.append(item)
        return self._event("output_item.added", output_index=index, item=item)

    def _add_part(self, **part: object) -> bytes:
        self._items[-1]["content"].append(part)
        return self._item_event("content_part.added", content_index=0, part=part)

    def _close_item(self, status: str) -> Iterator[bytes]:
        if not self._items:
            return
        item = self._items[-1]
        item["status"] = status
        if item["type"] == "function_call":
            yield self._item_event(
                "function_call_arguments.done", name=item["name"], arguments=item["arguments"]
            )
        elif item["type"] == "tool_search_call":
            item["arguments"] = _decode_arguments(self._pending_arguments)
        elif item["type"] == "custom_tool_call":
            arguments = _decode_arguments(self._pending_arguments)
            item["input"] = arguments.get(CUSTOM_TOOL_ARGUMENT, "")
            yield self._item_event("custom_tool_call_input.delta", delta=item["input"])
            yield self._item_event("custom_tool_call_input.done", input=item["input"])
        else:
            # Reasoning and a message each have one part.
            [part] = item["content"]
            final_fields = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield self._item_event(f"{part['type']}.done", content_index=0, **final_fields)
            yield self._item_event("content_part.done", content_index=0, part=part)
        yield self._event("output_item.done", output_index=len(self._items) - 1, item=item)

    def _item_event(self, event_name: str, **fields: object) -> bytes:
        """Return an event about the open item."""
        index = len(self._items) - 1
        return self._event(
            event_name, item_id=self._items[index]["id"], output_index=index, **fields
        )

    def _event(self, event_name: str, **fields: object) -> bytes:
        event_type = f"response.{event_name}"
        content = {"type": event_type, "sequence_number": next(self._sequence_numbers), **fields}
        return sse_event(content, event_type)


def _decode_arguments(chunks: list[str]) -> Json:
    """Return a call's arguments. Of one that was cut off inside a string, return what there is."""
    arguments = "".join(chunks)
    for ending in ("", "}", '"}'):
        with suppress(msgspec.DecodeError, RecursionError):
            return msgspec.json.decode(arguments + ending, type=Json)
    return {}
