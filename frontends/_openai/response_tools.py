"""Puts the tools of `/v1/responses` as a chat's functions, and remembers what each one was.

Models know only functions. So a namespace's members get its name before theirs, a custom tool
becomes a function of one string, and so does the search for deferred tools that a client runs.
"""

from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json, RequestObject, read_as
from frontends._server.errors import typed
from frontends._server.notices import current_notices

SEARCH = "tool_search"
CUSTOM_KEY = "input"  # the one argument of a custom tool's function


class ToolOrigin(msgspec.Struct, frozen=True):
    """Describes the tool that a function stands for."""

    type: str
    name: str
    namespace: str | None = None


class _Namespace(RequestObject, frozen=True):
    type: str
    name: str
    tools: list[Json]
    description: str = ""


class _Format(RequestObject, frozen=True):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Custom(RequestObject, frozen=True):
    type: str
    name: str
    description: str = ""
    format: _Format = _Format()


class _Search(RequestObject, frozen=True):
    type: str
    execution: str
    description: str = ""
    parameters: Json | None = None


class _Entry(msgspec.Struct, frozen=True):
    function: Json
    origin: ToolOrigin
    where: str
    deferred: bool


def function_name(name: str, namespace: str | None) -> str:
    return f"{namespace}__{name}" if namespace else name


class ResponseTools:
    """Holds the request's tools, and those that its input has loaded since."""

    def __init__(self, tools: list[Json]) -> None:
        self._entries: dict[str, _Entry] = {}
        for name, entry in _read_all(tools, "tools"):
            if name in self._entries:
                raise InvalidRequestError("two tools have the same name", "tools")
            self._entries[name] = entry

    def load(self, tools: list[Json], where: str) -> list[str]:
        """Add the tools that an input item brings, which are never deferred. Return their names."""
        loaded = dict(_read_all(tools, where))
        for name, entry in loaded.items():
            self._entries[name] = msgspec.structs.replace(entry, deferred=False)
        return list(loaded)

    def origins(self) -> dict[str, ToolOrigin]:
        return {name: entry.origin for name, entry in self._entries.items()}

    def as_in_chat(self, choice: str | Json | None) -> tuple[Json, dict[str, str]]:
        """Return a chat's `tools` and `tool_choice`, and the places that the caller knows."""
        chosen: list[str] = []
        names = {"tool_choice.function": "tool_choice", "tool_choice.allowed_tools": "tool_choice"}
        if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
            listed = typed(choice.get("tools"), list[Json], "tool_choice.tools")
            references = [
                reference
                for number, tool in enumerate(listed)
                for reference in self._references(tool, f"tool_choice.tools[{number}]")
            ]
            chosen = [reference["function"]["name"] for reference in references]
            subset = {key: value for key, value in choice.items() if key != "type"}
            choice = {"type": "allowed_tools", "allowed_tools": subset | {"tools": references}}
        elif isinstance(choice, dict):
            references = self._references(choice, "tool_choice")
            if not references:
                raise InvalidRequestError("this server cannot run that tool", "tool_choice")
            chosen = [reference["function"]["name"] for reference in references]
            subset = {"mode": "required", "tools": references}
            several = {"type": "allowed_tools", "allowed_tools": subset}
            choice = several if choice.get("type") == "namespace" else references[0]

        # Without a search, nothing could load a deferred tool.
        can_load = any(entry.origin.type == SEARCH for entry in self._entries.values())
        shown = [
            entry
            for name, entry in self._entries.items()
            if not (entry.deferred and can_load) or name in chosen
        ]
        for number, entry in enumerate(shown):
            names[f"tools[{number}]"] = entry.where
            names[f"tools[{number}].function"] = entry.where
        tools = [{"type": "function", "function": entry.function} for entry in shown]
        return {"tools": tools, "tool_choice": choice}, names

    def _references(self, tool: Json, where: str) -> list[Json]:
        """Return the functions that a `tool_choice` means. A hosted tool has none."""
        kind = typed(tool.get("type"), str, f"{where}.type")
        if kind not in ("function", "custom", "namespace"):
            names = [name for name, entry in self._entries.items() if entry.origin.type == kind]
        elif (reference := read_as(tool, _Reference, where)).type == "namespace":
            entries = self._entries.items()
            names = [name for name, entry in entries if entry.origin.namespace == reference.name]
        else:
            names = [function_name(reference.name, reference.namespace)]
        return [{"type": "function", "function": {"name": name}} for name in names]


class _Reference(RequestObject, frozen=True):
    type: str
    name: str
    namespace: str | None = None


def _read_all(
    tools: list[Json], where: str, namespace: _Namespace | None = None
) -> Iterator[tuple[str, _Entry]]:
    for number, given in enumerate(tools):
        place = f"{where}[{number}]"
        kind = typed(given.get("type"), str, f"{place}.type")
        deferred = typed(given.get("defer_loading"), bool | None, f"{place}.defer_loading")
        tool = {key: value for key, value in given.items() if key != "defer_loading"}
        if kind == "namespace" and namespace is None:
            group: _Namespace = read_as(tool, _Namespace, place)
            members = [{"defer_loading": deferred} | member for member in group.tools]
            yield from _read_all(members, f"{place}.tools", group)
            continue
        function = _as_function(kind, tool, place)
        if function is None:
            current_notices().add_ignored([place])
            continue
        own_name = typed(function.get("name"), str, f"{place}.name")
        origin = ToolOrigin(kind, own_name, namespace.name if namespace else None)
        name = function_name(own_name, origin.namespace)
        function = function | {"name": name}
        if namespace and namespace.description and number == 0:
            about = typed(function.get("description"), str | None, f"{place}.description")
            function["description"] = _joined(namespace.description, about)
        yield name, _Entry(function, origin, place, bool(deferred))


def _as_function(kind: str, tool: Json, where: str) -> Json | None:
    """Return None for a tool that only OpenAI's own servers and models can use."""
    if kind == "function":
        return {key: value for key, value in tool.items() if key != "type"}
    if kind == "custom":
        return _custom_function(read_as(tool, _Custom, where), where)
    if kind == SEARCH and tool.get("execution") == "client":
        search: _Search = read_as(tool, _Search, where)
        return {"name": SEARCH, "description": search.description, "parameters": search.parameters}
    if "parameters" in tool:  # It is a function, and its type is misspelt.
        raise InvalidRequestError("must be function", f"{where}.type")
    return None


def _custom_function(tool: _Custom, where: str) -> Json:
    about = None
    if tool.format.type == "grammar":
        current_notices().add_ignored([f"{where}.format"])  # It is shown, but not enforced.
        about = f"The {CUSTOM_KEY} must fit this {tool.format.syntax}:\n{tool.format.definition}"
    parameters: dict[str, Any] = {
        "type": "object",
        "properties": {CUSTOM_KEY: {"type": "string"}},
        "required": [CUSTOM_KEY],
    }
    return {
        "name": tool.name,
        "description": _joined(tool.description, about),
        "parameters": parameters,
    }


def _joined(*texts: str | None) -> str:
    return "\n\n".join(filter(None, texts))
