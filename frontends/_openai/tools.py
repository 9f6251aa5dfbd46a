"""OpenAI's `tools` and `tool_choice`."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json, RequestObject, read_as
from frontends._server.errors import typed
from frontends._server.notices import current_notices
from frontends._server.tool_calls.format import Function


class _Function(RequestObject, frozen=True, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(RequestObject, frozen=True):
    type: Literal["function"]
    function: _Function


class _Subset(RequestObject, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Allowed(RequestObject, frozen=True):
    type: str
    allowed_tools: _Subset


Tools = Annotated[tuple[Json, ...], msgspec.Meta(max_length=1024)]


def read_tools(given: Sequence[Json]) -> dict[int, _Tool]:
    """Return the functions by their indices. A hosted tool, such as a search, is left out."""
    tools = {}
    for index, tool in enumerate(given):
        kind = tool.get("type")
        if (
            isinstance(kind, str)
            and kind != "function"
            and not tool.keys() & {"function", "custom"}
        ):
            current_notices().add_ignored([f"tools[{index}]"])
        else:
            tools[index] = read_as(tool, _Tool, f"tools[{index}]")
    return tools


class AllowedCalls(msgspec.Struct, frozen=True):
    """The functions that the model may call, out of all that it is shown."""

    allowed: Sequence[Function]
    required: bool
    parallel: bool


def read_choice(
    numbered: Mapping[int, _Tool], choice: object, parallel: bool
) -> AllowedCalls | None:
    """None if the model may call nothing."""
    tools: Sequence[_Tool] = list(numbered.values())
    functions = {}
    for index, tool in numbered.items():
        own = tool.function
        where = f"tools[{index}].function.parameters"
        functions[own.name] = Function(own.name, own.parameters or {}, bool(own.strict), where)
    if len(functions) < len(tools):
        raise InvalidRequestError("two tools have the same name", "tools")
    if not isinstance(choice, dict):
        mode, chosen = typed(choice, Literal["none", "auto", "required"], "tool_choice"), tools
    elif choice.get("type") == "allowed_tools":
        subset = read_as(choice, _Allowed, "tool_choice").allowed_tools
        mode, chosen = subset.mode, subset.tools
    else:
        mode, chosen, parallel = "required", [read_as(choice, _Tool, "tool_choice")], False
    names = dict.fromkeys(tool.function.name for tool in chosen)
    if unknown := names.keys() - functions.keys():
        raise InvalidRequestError(f"{min(unknown)!r} is not in tools", "tool_choice")
    if mode == "required" and not names:
        raise InvalidRequestError("there is no tool to call", "tool_choice")
    if mode == "none" or not names:
        return None
    return AllowedCalls([functions[name] for name in names], mode == "required", parallel)


def from_functions(functions: object, choice: object) -> Json:
    """The fields that stand for the older `functions` and `function_call`."""
    tools = [{"type": "function", "function": f} for f in typed(functions, list[Any], "functions")]
    if isinstance(choice, dict):
        choice = {"type": "function", "function": choice}
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}
