"""Translates the `input` of `/v1/responses` into the messages of a chat.

This API has an item each for reasoning, a message and a call, which a chat puts in one assistant's
message. The translation runs wherever the request is read.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from engine import InvalidRequestError
from frontends._openai.fields import Json, without_keys
from frontends._openai.request_object import RequestObject, read_as
from frontends._openai.response_tools import (
    CUSTOM_TOOL_ARGUMENT,
    TOOL_SEARCH,
    ResponseTools,
    function_name,
)
from frontends._server.errors import typed


class _Item(RequestObject, frozen=True, kw_only=True):
    type: str
    id: str | None = None
    status: str | None = None


class _FunctionCall(_Item, frozen=True):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomToolCall(_Item, frozen=True):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _ToolSearchCall(_Item, frozen=True):
    arguments: Json | None = None
    call_id: str | None = None
    execution: Literal["client", "server"] = "client"


class _ReasoningPart(RequestObject, frozen=True):
    text: str
    type: str | None = None


class _Reasoning(_Item, frozen=True):
    content: tuple[_ReasoningPart, ...] = ()
    summary: tuple[_ReasoningPart, ...] = ()


class _CallOutput(_Item, frozen=True):
    output: Any
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class _LoadedTools(_Item, frozen=True):
    """The tools that a search has found, or that the client adds in mid-conversation."""

    tools: list[Json]
    call_id: str | None = None
    execution: Literal["client", "server"] = "client"
    role: Literal["developer"] = "developer"


class Translation(NamedTuple):
    """A chat's messages, the caller's names for them, and the message that each item went into."""

    messages: list[Json]
    names: dict[str, str]
    messages_by_path: dict[str, int]


def translate_input(
    instructions: str | None, items_by_path: Mapping[str, Json], tools: ResponseTools
) -> Translation:
    """Translate the items, which may add to `tools`."""
    translator = _InputTranslator(tools)
    if instructions:
        translator.messages.append({"role": "system", "content": instructions})
    messages_by_path = {}
    for path, item in items_by_path.items():
        translator.add_item(item, path)
        precedes_message = item.get("type") in ("reasoning", "additional_tools")
        messages_by_path[path] = len(translator.messages) - (0 if precedes_message else 1)
    translator.attach_calls()
    return Translation(translator.messages, translator.names, messages_by_path)


class _InputTranslator:
    """A builder of a chat's messages, which takes one input item at a time."""

    def __init__(self, tools: ResponseTools) -> None:
        self.messages: list[Json] = []
        self.names = {"messages": "input"}
        self._tools = tools
        self._calls_by_message: dict[int, list[Json]] = {}
        self._pending_reasoning: list[str] = []  # This belongs to the assistant's next message.

    def add_item(self, item: Json, path: str) -> None:
        """Translate the next item."""
        # If this item adds no message, the next item overwrites this entry.
        message_path = f"messages[{len(self.messages)}]"
        self.names[message_path] = path
        match item.get("type") or "message":
            case "reasoning":
                reasoning: _Reasoning = read_as(item, _Reasoning, path)
                parts = reasoning.content or reasoning.summary
                self._pending_reasoning.extend(part.text for part in parts)
                return
            case "additional_tools":
                loaded: _LoadedTools = read_as(item, _LoadedTools, path)
                self._tools.load(loaded.tools, f"{path}.tools")
                return
            case "message":
                message = without_keys(item, _Item.__struct_fields__)
                message["content"] = _translate_content(item.get("content"), f"{path}.content")
                self.messages.append(message)
            case "function_call" | "custom_tool_call" | "tool_search_call":
                self._add_call(_translate_call(item, path))
            case "function_call_output" | "custom_tool_call_output":
                self.names[f"{message_path}.content"] = f"{path}.output"
                self.messages.append(_translate_call_output(item, path))
            case "tool_search_output":
                self._add_search_output(read_as(item, _LoadedTools, path), path)
            case item_type:
                reason = f"an item of type {str(item_type)[:40]!r} is not supported here"
                raise InvalidRequestError(reason, f"{path}.type")
        self._attach_reasoning()

    def attach_calls(self) -> None:
        """Put the calls in their messages, once all the items have been added."""
        for index, calls in self._calls_by_message.items():
            if self.messages[index].get("tool_calls"):
                raise InvalidRequestError("cannot be combined with function_call items", "input")
            self.messages[index]["tool_calls"] = calls

    def _add_call(self, call: Json) -> None:
        if not self.messages or self.messages[-1].get("role") != "assistant":
            self.messages.append({"role": "assistant"})
        self._calls_by_message.setdefault(len(self.messages) - 1, []).append(call)

    def _add_search_output(self, output: _LoadedTools, path: str) -> None:
        loaded_names = ", ".join(self._tools.load(output.tools, f"{path}.tools"))
        content = f"You can now call: {loaded_names}" if loaded_names else "No tool was found."
        self.messages.append({"role": "tool", "content": content, "tool_call_id": output.call_id})

    def _attach_reasoning(self) -> None:
        """Give the pending reasoning to the last message if that is the assistant's, or drop it."""
        paragraphs = self._pending_reasoning
        self._pending_reasoning = []
        message = self.messages[-1]
        if not paragraphs or message.get("role") != "assistant":
            return
        if message.get("reasoning"):
            paragraphs.insert(0, str(message["reasoning"]))
        message["reasoning"] = "\n\n".join(paragraphs)


def _translate_call(item: Json, path: str) -> Json:
    """Return any kind of call as a chat's call of the function that stands for its tool."""
    if item["type"] == "function_call":
        call = read_as(item, _FunctionCall, path)
        name = function_name(call.name, call.namespace)
        arguments = call.arguments
    elif item["type"] == "custom_tool_call":
        call = read_as(item, _CustomToolCall, path)
        name = function_name(call.name, call.namespace)
        arguments = {CUSTOM_TOOL_ARGUMENT: call.input}
    else:
        call = read_as(item, _ToolSearchCall, path)
        name = TOOL_SEARCH
        arguments = call.arguments
    function = {"name": name, "arguments": arguments}
    return {"id": call.call_id, "type": "function", "function": function}


def _translate_call_output(item: Json, path: str) -> Json:
    """Return a call's output as a tool's message."""
    result: _CallOutput = read_as(item, _CallOutput, path)
    name = result.name
    if name:
        name = function_name(name, result.namespace)
    return {
        "role": "tool",
        "content": _translate_content(result.output, f"{path}.output"),
        "tool_call_id": result.call_id,
        "name": name,
    }


def _translate_content(value: object, path: str) -> str | list[Json]:
    content = typed(value, str | list[Json], path)
    if isinstance(content, str):
        return content
    return [_translate_part(part, f"{path}[{index}]") for index, part in enumerate(content)]


def _translate_part(part: Json, path: str) -> Json:
    match part.get("type"):
        case "input_text" | "output_text":
            return {**part, "type": "text"}
        case "input_image" if part.get("image_url") and part.get("file_id"):
            raise InvalidRequestError("it needs an image_url or a file_id, and not both", path)
        case "input_image" if part.get("image_url"):
            return {**part, "type": "image_url"}
        case "input_image" if part.get("file_id"):
            source = {"file_id": part["file_id"]}
            return {**without_keys(part, {"file_id"}), "type": "image_url", "image_url": source}
        case "input_image":
            raise InvalidRequestError("it needs an image_url or a file_id", path)
        case "input_audio" if part.get("audio_url"):
            return {**part, "type": "audio_url"}
        case "input_file":
            other_fields = dict(part)
            file = {
                "file_data": other_fields.pop("file_data", None),
                "url": other_fields.pop("file_url", None),
                "file_id": other_fields.pop("file_id", None),
            }
            return {**other_fields, "type": "file", "file": file}
    # A chat's own parts pass through, such as `video_url`, which this API has no name for.
    return part
