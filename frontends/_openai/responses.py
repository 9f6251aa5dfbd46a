"""`/v1/responses`, without stored state: the request is put as a chat."""

from typing import Any, Literal

from engine import Engine, InvalidRequestError, Unsupported
from frontends._openai.chat import read_job, renamed
from frontends._openai.fields import Json, RequestObject, read_as
from frontends._openai.response_tools import CUSTOM_KEY, SEARCH, ResponseTools, function_name
from frontends._openai.response_writer import ResponseWriter
from frontends._openai.writer import Writer
from frontends._server.choices import Job
from frontends._server.errors import typed
from frontends._server.notices import current_notices
from frontends._server.status import served_name
from frontends._server.tool_calls.parser import CallParser

_CHAT_ONLY = ("messages", "n", "logprobs", "response_format", "max_tokens", "max_completion_tokens")
_STATEFUL = ("previous_response_id", "conversation", "continuation_id")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "text", "top_p")
_LOGPROBS = "message.output_text.logprobs"


class _Text(RequestObject, frozen=True):
    format: Json | None = None


class _Own(RequestObject, frozen=True):
    """The fields that a chat does not have, or has in another shape."""

    input: str | tuple[Json, ...] = ()
    instructions: str | None = None
    max_output_tokens: Any = None
    text: _Text | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    include: tuple[str, ...] = ()  # all but one name details of items that no reply has


class _Item(RequestObject, frozen=True, kw_only=True):
    type: str
    id: str | None = None
    status: str | None = None


class _Call(_Item, frozen=True):
    call_id: str
    name: str
    arguments: str
    namespace: str | None = None


class _CustomCall(_Item, frozen=True):
    call_id: str
    name: str
    input: str
    namespace: str | None = None


class _SearchCall(_Item, frozen=True):
    arguments: Json | None = None
    call_id: str | None = None
    execution: Literal["client", "server"] = "client"


class _Words(RequestObject, frozen=True):
    text: str
    type: str | None = None


class _Thought(_Item, frozen=True):
    content: tuple[_Words, ...] = ()
    summary: tuple[_Words, ...] = ()


class _Result(_Item, frozen=True):
    output: Any
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None


class _Loaded(_Item, frozen=True):
    """Holds the tools that a search has found, or that the client adds in mid-conversation."""

    tools: list[Json]
    call_id: str | None = None
    execution: Literal["client", "server"] = "client"
    role: Literal["developer"] = "developer"


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    if name := next(filter(body.get, _STATEFUL), None):
        raise InvalidRequestError("nothing is stored; send the whole conversation as input", name)
    if name := next(filter(body.get, (*_CHAT_ONLY, "echo", "return_token_ids")), None):
        raise InvalidRequestError(Unsupported().message, name)
    if body.get("prompt_logprobs") is not None:
        raise InvalidRequestError(Unsupported().message, "prompt_logprobs")
    keys = _Own.__struct_fields__
    own: _Own = read_as({name: body.get(name) for name in keys}, _Own)
    toolbox = ResponseTools(own.tools or [])
    messages, names = _messages(own, toolbox)
    tool_fields, tool_names = toolbox.as_in_chat(own.tool_choice)
    form = own.text.format if own.text else None
    if form and form.get("type") == "json_schema" and form.get("schema") is None:
        raise InvalidRequestError("this field is required", "text.format.schema")
    if body.get("top_logprobs") and _LOGPROBS not in own.include:
        raise InvalidRequestError(f"needs {_LOGPROBS} in include", "top_logprobs")
    chat = {name: value for name, value in body.items() if name not in keys}
    chat |= {
        "messages": messages,
        "max_completion_tokens": own.max_output_tokens,
        "response_format": _nested(form, "json_schema"),
        "logprobs": _LOGPROBS in own.include,
        **tool_fields,
    }
    names |= {
        "max_completion_tokens": "max_output_tokens",
        "response_format": "text.format",
        "response_format.json_schema": "text.format",
        **tool_names,
    }
    with current_notices().translating(names):
        job, fields, offer = read_job(engine, chat, keys)
    if offer and chat["logprobs"]:
        raise InvalidRequestError("log-probabilities cannot be combined with tools", "include")
    head = {
        "model": served_name(engine, fields.model),
        "tools": own.tools or [],
        "tool_choice": own.tool_choice or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        **{name: body.get(name) for name in _ECHOED},
    }
    writer = ResponseWriter(
        request_id, head, CallParser(offer), fields.include_reasoning, toolbox.origins()
    )
    return renamed(job, names), writer


def _nested(value: Json | None, kind: str) -> Json | None:
    """A chat keeps the details of a format under the name of its type."""
    if not value or value.get("type") != kind:
        return value
    return {"type": kind, kind: {key: inner for key, inner in value.items() if key != "type"}}


def _messages(own: _Own, toolbox: ResponseTools) -> tuple[list[Json], dict[str, str]]:
    """The chat's messages, and what the caller knows each as."""
    messages: list[Json] = []
    if own.instructions:
        messages.append({"role": "system", "content": own.instructions})
    names, calls = {"messages": "input"}, dict[int, list[Json]]()
    items = [{"role": "user", "content": own.input}] if isinstance(own.input, str) else own.input
    thoughts: list[str] = []  # of the assistant's next message
    for index, item in enumerate(items):
        where, place = f"input[{index}]", f"messages[{len(messages)}]"
        names[place] = where
        match item.get("type") or "message":
            case "message":
                content = _content(item.get("content"), f"{where}.content")
                rest = {key: item[key] for key in item if key not in _Item.__struct_fields__}
                messages.append(rest | {"content": content})
            case "reasoning":
                thought: _Thought = read_as(item, _Thought, where)
                thoughts += [part.text for part in thought.content or thought.summary]
                continue
            case "function_call" | "custom_tool_call" | "tool_search_call":
                if not messages or messages[-1].get("role") != "assistant":
                    messages.append({"role": "assistant"})
                calls.setdefault(len(messages) - 1, []).append(_call(item, where))
            case "function_call_output" | "custom_tool_call_output":
                names[f"{place}.content"] = f"{where}.output"
                result: _Result = read_as(item, _Result, where)
                content = _content(result.output, f"{where}.output")
                name = result.name and function_name(result.name, result.namespace)
                source = {"tool_call_id": result.call_id, "name": name}
                messages.append({"role": "tool", "content": content, **source})
            case "tool_search_output":
                found: _Loaded = read_as(item, _Loaded, where)
                loaded = ", ".join(toolbox.load(found.tools, f"{where}.tools"))
                content = f"You can now call: {loaded}" if loaded else "No tool was found."
                messages.append({"role": "tool", "content": content, "tool_call_id": found.call_id})
            case "additional_tools":
                toolbox.load(read_as(item, _Loaded, where).tools, f"{where}.tools")
                continue
            case kind:
                message = f"an item of type {str(kind)[:40]!r} is not supported here"
                raise InvalidRequestError(message, f"{where}.type")
        if thoughts and messages[-1].get("role") == "assistant":
            earlier = messages[-1].get("reasoning")
            messages[-1]["reasoning"] = "\n\n".join([str(earlier)] * bool(earlier) + thoughts)
        thoughts = []
    for at, added in calls.items():
        if messages[at].get("tool_calls"):
            raise InvalidRequestError("cannot be combined with function_call items", "input")
        messages[at]["tool_calls"] = added
    return messages, names


def _call(item: Json, where: str) -> Json:
    """Return any kind of call as a chat's call of the function that stands for its tool."""
    call: _Call | _CustomCall | _SearchCall
    if item["type"] == "function_call":
        call = read_as(item, _Call, where)
    elif item["type"] == "custom_tool_call":
        call = read_as(item, _CustomCall, where)
    else:
        call = read_as(item, _SearchCall, where)
    name = SEARCH if isinstance(call, _SearchCall) else function_name(call.name, call.namespace)
    arguments = {CUSTOM_KEY: call.input} if isinstance(call, _CustomCall) else call.arguments
    function = {"name": name, "arguments": arguments}
    return {"id": call.call_id, "type": "function", "function": function}


def _content(given: object, where: str) -> str | list[Json]:
    content = typed(given, str | list[Json], where)
    if isinstance(content, str):
        return content
    return [_part(part, f"{where}[{number}]") for number, part in enumerate(content)]


def _part(part: Json, where: str) -> Json:
    match part.get("type"):
        case "input_text" | "output_text":
            return {**part, "type": "text"}
        case "input_image" if part.get("image_url"):
            return {**part, "type": "image_url"}
        case "input_audio" if part.get("audio_url"):
            return {**part, "type": "audio_url"}
        case "input_file":
            own = {"file_data": "file_data", "file_url": "url", "file_id": "file_id"}
            file = {name: part.get(key) for key, name in own.items()}
            return {**{k: v for k, v in part.items() if k not in own}, "type": "file", "file": file}
        case "input_image":
            raise InvalidRequestError("no files are stored here; give an image_url", where)
    return part  # a chat's own parts, such as video_url, which this API has no name for
