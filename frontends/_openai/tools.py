"""Reads a chat's `tools` and `tool_choice`, and the older `functions` and `function_call`.

A request that has tools is read in a worker thread.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as
from frontends._server.errors import typed
from frontends._server.notices import current_notices
from frontends._server.tool_calls.format import Function

Tools = Annotated[tuple[Json, ...], msgspec.Meta(max_length=1024)]


class _Function(RequestObject, frozen=True, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(RequestObject, frozen=True):
    type: Literal["function"]
    function: _Function


class _AllowedTools(RequestObject, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _AllowedToolsChoice(RequestObject, frozen=True):
    type: str
    allowed_tools: _AllowedTools


class AllowedCalls(msgspec.Struct, frozen=True, kw_only=True):
    """The functions that the model may call, out of all that it is shown."""

    functions: Sequence[Function]
    required: bool
    parallel: bool


def read_tools(tools: Sequence[Json]) -> dict[int, _Tool]:
    """Return the functions by their indices. A hosted tool, such as a search, is left out."""
    tools_by_index = {}
    for index, tool in enumerate(tools):
        if _is_hosted(tool):
            current_notices().add_ignored([f"tools[{index}]"])
        else:
            tools_by_index[index] = read_as(tool, _Tool, f"tools[{index}]")
    return tools_by_index


def _is_hosted(tool: Json) -> bool:
    """Return whether a provider's server would run this tool, as the caller defines none."""
    tool_type = tool.get("type")
    has_definition = bool(tool.keys() & {"custom", "function", "input_schema", "parameters"})
    return isinstance(tool_type, str) and tool_type != "function" and not has_definition


def read_tool_choice(
    tools_by_index: Mapping[int, _Tool], choice: object, parallel: bool
) -> AllowedCalls | None:
    """Return the calls that `tool_choice` allows, or None if the model may call nothing."""
    functions = _functions_by_name(tools_by_index)
    if not isinstance(choice, dict):
        mode = typed(choice, Literal["none", "auto", "required"], "tool_choice")
        chosen_tools = list(tools_by_index.values())
    elif choice.get("type") == "allowed_tools":
        allowed_tools = read_as(choice, _AllowedToolsChoice, "tool_choice").allowed_tools
        mode = allowed_tools.mode
        chosen_tools = allowed_tools.tools
    else:
        # A named function is called exactly once.
        mode = "required"
        chosen_tools = [read_as(choice, _Tool, "tool_choice")]
        parallel = False

    chosen_names = dict.fromkeys(tool.function.name for tool in chosen_tools)
    unknown_names = chosen_names.keys() - functions.keys()
    if unknown_names:
        raise InvalidRequestError(f"{min(unknown_names)!r} is not in tools", "tool_choice")
    if mode == "required" and not chosen_names:
        raise InvalidRequestError("there is no tool to call", "tool_choice")
    if mode == "none" or not chosen_names:
        return None
    return AllowedCalls(
        functions=[functions[name] for name in chosen_names],
        required=mode == "required",
        parallel=parallel,
    )


def _functions_by_name(tools_by_index: Mapping[int, _Tool]) -> dict[str, Function]:
    functions = {}
    for index, tool in tools_by_index.items():
        definition = tool.function
        if definition.name in functions:
            raise InvalidRequestError("two tools have the same name", "tools")
        functions[definition.name] = Function(
            name=definition.name,
            schema=definition.parameters or {},
            strict=bool(definition.strict),
            path=f"tools[{index}].function.parameters",
        )
    return functions


def translate_legacy_functions(body: Json) -> tuple[Json, dict[str, str]]:
    """Return the body with any `functions` and `function_call` as `tools` and `tool_choice`.

    Also return the caller's names for the new fields. There are none if nothing was translated.
    """
    body = dict(body)
    functions = body.pop("functions", None)
    function_call = body.pop("function_call", None)
    if functions in (None, []) and function_call in (None, "none", "auto"):
        return body, {}
    if body.get("tools") or body.get("tool_choice"):
        param = "functions" if functions else "function_call"
        raise InvalidRequestError("cannot be combined with tools or tool_choice", param)

    functions = typed(functions, list[Any], "functions")
    body["tools"] = [{"type": "function", "function": function} for function in functions]
    if isinstance(function_call, dict):
        body["tool_choice"] = {"type": "function", "function": function_call}
    else:
        body["tool_choice"] = function_call
    body["parallel_tool_calls"] = False

    choice_param = "function_call" if function_call else "functions"
    names = {
        "tools": "functions",
        "tool_choice": choice_param,
        "tool_choice.function": choice_param,
    }
    for index in range(len(functions)):
        names[f"tools[{index}].function"] = f"functions[{index}]"
    return body, names
