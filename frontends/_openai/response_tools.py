"""Translates the tools of `/v1/responses` into a chat's functions, and remembers what each was.

Models know only functions. So a namespace's members get its name before theirs, a custom tool
becomes a function of one string, and the search for deferred tools that a client runs becomes a
function too. A request that has tools is read in a worker thread.
"""

from collections.abc import Iterator
from typing import Literal

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json, without_keys
from frontends._openai.request_object import RequestObject, read_as
from frontends._server.errors import typed
from frontends._server.notices import current_notices

TOOL_SEARCH = "tool_search"  # This is both the tool's type and the name of its function.
CUSTOM_TOOL_ARGUMENT = "input"  # This is the one argument of a custom tool's function.


class ToolOrigin(msgspec.Struct, frozen=True):
    """The tool that a function stands for."""

    type: str
    name: str
    namespace: str | None = None


class _Namespace(RequestObject, frozen=True):
    type: str
    name: str
    tools: list[Json]
    description: str = ""


class _CustomToolFormat(RequestObject, frozen=True):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _CustomTool(RequestObject, frozen=True):
    type: str
    name: str
    description: str = ""
    format: _CustomToolFormat = _CustomToolFormat()


class _SearchTool(RequestObject, frozen=True):
    type: str
    execution: str
    description: str = ""
    parameters: Json | None = None


class _ToolReference(RequestObject, frozen=True):
    type: str
    name: str
    namespace: str | None = None


class _TranslatedTool(msgspec.Struct, frozen=True, kw_only=True):
    function: Json
    origin: ToolOrigin
    path: str
    deferred: bool  # A deferred tool is hidden from the model until a search loads it.


def function_name(name: str, namespace: str | None) -> str:
    """Return the name of the function that stands for a tool."""
    return f"{namespace}__{name}" if namespace else name


class ResponseTools:
    """The tools of a response: the request's own, and those that its input has loaded since."""

    def __init__(self, tools: list[Json]) -> None:
        self._tools: dict[str, _TranslatedTool] = {}  # The keys are the functions' names.
        for name, tool in _translate_tools(tools, "tools"):
            if name in self._tools:
                raise InvalidRequestError("two tools have the same name", "tools")
            self._tools[name] = tool

    def load(self, tools: list[Json], path: str) -> list[str]:
        """Add the tools that an input item brings, which are never deferred. Return their names."""
        loaded = dict(_translate_tools(tools, path))
        for name, tool in loaded.items():
            self._tools[name] = msgspec.structs.replace(tool, deferred=False)
        return list(loaded)

    def origins(self) -> dict[str, ToolOrigin]:
        """Return the tool that each function stands for, by the function's name."""
        return {name: tool.origin for name, tool in self._tools.items()}

    def chat_fields(self, choice: str | Json | None) -> tuple[Json, dict[str, str]]:
        """Return a chat's `tools` and `tool_choice`, and the caller's names for them."""
        chosen_names: list[str] = []
        if isinstance(choice, dict):
            choice, chosen_names = self._translate_choice(choice)

        # Without a search, nothing could load a deferred tool, so all are shown.
        has_search = any(tool.origin.type == TOOL_SEARCH for tool in self._tools.values())
        chat_tools: list[Json] = []
        names = {"tool_choice.function": "tool_choice", "tool_choice.allowed_tools": "tool_choice"}
        for name, tool in self._tools.items():
            if tool.deferred and has_search and name not in chosen_names:
                continue
            chat_path = f"tools[{len(chat_tools)}]"
            names[chat_path] = tool.path
            names[f"{chat_path}.function"] = tool.path
            chat_tools.append({"type": "function", "function": tool.function})
        return {"tools": chat_tools, "tool_choice": choice}, names

    def _translate_choice(self, choice: Json) -> tuple[Json, list[str]]:
        """Return a chat's form of a `tool_choice` that names tools, and those functions' names."""
        if choice.get("type") == "allowed_tools":
            references = typed(choice.get("tools"), list[Json], "tool_choice.tools")
            names = []
            for index, reference in enumerate(references):
                names += self._resolve(reference, f"tool_choice.tools[{index}]")
            return _allowed_tools_choice(names, without_keys(choice, {"type"})), names

        names = self._resolve(choice, "tool_choice")
        if not names:
            raise InvalidRequestError("this server cannot run that tool", "tool_choice")
        if choice.get("type") == "namespace":
            return _allowed_tools_choice(names, {"mode": "required"}), names
        return _named_choice(names[0]), names

    def _resolve(self, value: Json, path: str) -> list[str]:
        """Return the names of the functions that a reference means. A hosted tool has none."""
        tool_type = typed(value.get("type"), str, f"{path}.type")
        tools = self._tools.items()
        if tool_type not in ("function", "custom", "namespace"):
            return [name for name, tool in tools if tool.origin.type == tool_type]
        reference: _ToolReference = read_as(value, _ToolReference, path)
        if tool_type == "namespace":
            return [name for name, tool in tools if tool.origin.namespace == reference.name]
        return [function_name(reference.name, reference.namespace)]


def _named_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def _allowed_tools_choice(names: list[str], other_fields: Json) -> Json:
    tools = [_named_choice(name) for name in names]
    return {"type": "allowed_tools", "allowed_tools": other_fields | {"tools": tools}}


def _translate_tools(
    tools: list[Json], list_path: str, namespace: _Namespace | None = None
) -> Iterator[tuple[str, _TranslatedTool]]:
    """Yield each tool with its function's name. A namespace yields its members."""
    for index, tool in enumerate(tools):
        path = f"{list_path}[{index}]"
        tool_type = typed(tool.get("type"), str, f"{path}.type")
        deferred = typed(tool.get("defer_loading"), bool | None, f"{path}.defer_loading")
        definition = without_keys(tool, {"defer_loading"})
        if tool_type == "namespace" and namespace is None:
            group: _Namespace = read_as(definition, _Namespace, path)
            members = [{"defer_loading": deferred} | member for member in group.tools]
            yield from _translate_tools(members, f"{path}.tools", group)
            continue
        function = _as_function(tool_type, definition, path)
        if function is None:
            current_notices().add_ignored([path])
            continue

        origin = ToolOrigin(
            type=tool_type,
            name=typed(function.get("name"), str, f"{path}.name"),
            namespace=namespace.name if namespace else None,
        )
        name = function_name(origin.name, origin.namespace)
        function["name"] = name
        # A chat has no place for a namespace's description, so its first member carries it.
        if namespace and namespace.description and index == 0:
            description = typed(function.get("description"), str | None, f"{path}.description")
            function["description"] = _join_paragraphs(namespace.description, description)
        translated = _TranslatedTool(
            function=function, origin=origin, path=path, deferred=bool(deferred)
        )
        yield name, translated


def _as_function(tool_type: str, tool: Json, path: str) -> Json | None:
    """Return a new function for a tool, or None if only OpenAI's servers and models can use it."""
    if tool_type == "function":
        return without_keys(tool, {"type"})
    if tool_type == "custom":
        return _custom_tool_function(read_as(tool, _CustomTool, path), path)
    if tool_type == TOOL_SEARCH and tool.get("execution") == "client":
        search: _SearchTool = read_as(tool, _SearchTool, path)
        return {
            "name": TOOL_SEARCH,
            "description": search.description,
            "parameters": search.parameters,
        }
    if "parameters" in tool:  # It is a function, and its type is misspelt.
        raise InvalidRequestError("must be function", f"{path}.type")
    return None


def _custom_tool_function(tool: _CustomTool, path: str) -> Json:
    """Return a function of one string, which stands for a tool that takes free text."""
    grammar_note = None
    if tool.format.type == "grammar":
        current_notices().add_ignored([f"{path}.format"])  # It is shown, but not enforced.
        syntax = tool.format.syntax
        grammar_note = (
            f"The {CUSTOM_TOOL_ARGUMENT} must fit this {syntax}:\n{tool.format.definition}"
        )
    return {
        "name": tool.name,
        "description": _join_paragraphs(tool.description, grammar_note),
        "parameters": {
            "type": "object",
            "properties": {CUSTOM_TOOL_ARGUMENT: {"type": "string"}},
            "required": [CUSTOM_TOOL_ARGUMENT],
        },
    }


def _join_paragraphs(*paragraphs: str | None) -> str:
    return "\n\n".join(paragraph for paragraph in paragraphs if paragraph)
