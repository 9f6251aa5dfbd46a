"""`/v1/responses`, without stored state: the request is put as a chat."""

from typing import Any, Literal

import msgspec

from engine import Engine, InvalidRequestError
from frontends._openai.calls import CallParser
from frontends._openai.chat import read_job
from frontends._openai.fields import Json
from frontends._openai.response_items import ResponseItems
from frontends._openai.writer import Writer
from frontends._server.choices import Job
from frontends._server.errors import renaming, typed
from frontends._server.status import served_name

_CHAT_ONLY = ("messages", "n", "logprobs", "response_format", "max_tokens", "max_completion_tokens")
_STATEFUL = ("previous_response_id", "conversation")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p")


class _Text(msgspec.Struct, frozen=True):
    format: Json | None = None
    verbosity: Literal["medium"] | None = None


class _Own(msgspec.Struct, frozen=True):
    """The fields that a chat does not have, or has in another shape."""

    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: Any = None
    text: _Text | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None


class _Call(msgspec.Struct, frozen=True):
    call_id: str
    name: str
    arguments: str


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    if name := next(filter(body.get, _STATEFUL), None):
        raise InvalidRequestError("nothing is stored; send the whole conversation as input", name)
    if name := next(filter(body.get, _CHAT_ONLY), None):
        raise InvalidRequestError("this parameter or value is not supported", name)
    own: _Own = typed(body, _Own)
    messages, names = _messages(own)
    chat = {name: value for name, value in body.items() if name not in _Own.__struct_fields__}
    chat |= {
        "messages": messages,
        "max_completion_tokens": own.max_output_tokens,
        "response_format": _nested(own.text.format if own.text else None, "json_schema"),
        "tools": [_nested(tool, "function") for tool in own.tools or ()],
        "tool_choice": _tool_choice(own.tool_choice),
    }
    names |= {
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "response_format.json_schema": "text.format",
        **{f"tools[{n}].function": f"tools[{n}]" for n in range(len(chat["tools"]))},
        "tool_choice.function": "tool_choice",
    }
    with renaming(names):
        job, _, offer = read_job(engine, chat)
    names |= {ours: names.get(chats, chats) for ours, chats in job.names.items()}
    head = {
        "model": served_name(engine),
        "tools": own.tools or [],
        "tool_choice": own.tool_choice or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        **{name: body.get(name) for name in _ECHOED},
    }
    writer = ResponseItems(request_id, head, CallParser(offer))
    return msgspec.structs.replace(job, names=names), writer


def _nested(value: Json | None, kind: str) -> Json | None:
    """A chat keeps the details of a tool or a format under the name of its type."""
    return {"type": kind, kind: value} if value and value.get("type") == kind else value


def _tool_choice(choice: str | Json | None) -> str | Json | None:
    if not isinstance(choice, dict):
        return choice
    if choice.get("type") != "allowed_tools":
        return _nested(choice, "function")
    tools = typed(choice.get("tools"), list[Json], "tool_choice.tools")
    return _nested({**choice, "tools": [_nested(t, "function") for t in tools]}, "allowed_tools")


def _messages(own: _Own) -> tuple[list[Json], dict[str, str]]:
    """The chat's messages, and what the caller knows each as."""
    messages: list[Json] = []
    if own.instructions:
        messages.append({"role": "system", "content": own.instructions})
    names = {"messages": "input"}
    items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
    for index, item in enumerate(items):
        where, place = f"input[{index}]", f"messages[{len(messages)}]"
        names[place] = where
        match item.get("type") or "message":
            case "message":
                content = _content(item.get("content"), f"{where}.content")
                messages.append({"role": item.get("role"), "content": content})
            case "function_call":
                call: _Call = typed(item, _Call, where)
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant"})
                function = {"name": call.name, "arguments": call.arguments}
                messages[-1].setdefault("tool_calls", []).append(
                    {"id": call.call_id, "type": "function", "function": function}
                )
            case "function_call_output":
                names[f"{place}.content"] = f"{where}.output"
                names[f"{place}.tool_call_id"] = f"{where}.call_id"
                content = _content(item.get("output"), f"{where}.output")
                id_ = item.get("call_id")
                messages.append({"role": "tool", "tool_call_id": id_, "content": content})
            case _:
                kinds = "message, function_call or function_call_output"
                raise InvalidRequestError(f"must be {kinds}", f"{where}.type")
    return messages, names


def _content(given: object, where: str) -> str | list[Json]:
    content = typed(given, str | list[Json], where)
    if isinstance(content, str):
        return content
    return [_part(part, f"{where}[{number}]") for number, part in enumerate(content)]


def _part(part: Json, where: str) -> Json:
    match part.get("type"):
        case "input_text" | "output_text":
            return {"type": "text", "text": part.get("text")}
        case "input_image" if part.get("image_url"):
            detail = "high" if part.get("detail") == "original" else part.get("detail")
            return {"type": "image_url", "image_url": part["image_url"], "detail": detail}
        case "input_image" | "input_file":
            raise InvalidRequestError("files are not supported; give an image_url", where)
    return part  # a chat's own parts, such as video_url, which this API has no name for
