"""Puts the tools of `/v1/messages` as a chat's, and follows those that its turns load or remove."""

from typing import Literal

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json, RequestObject, read_as
from frontends._server.errors import typed
from frontends._server.notices import current_notices


class _Tool(RequestObject, frozen=True):
    name: str
    input_schema: Json
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_examples: tuple[Json, ...] = ()
    strict: bool | None = None
    defer_loading: bool = False

    def as_function(self) -> Json:
        examples = (f"Example: {msgspec.json.encode(e).decode()}" for e in self.input_examples)
        about = "\n".join(filter(None, [self.description, *examples])) or None
        function = {"name": self.name, "description": about, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class ToolChoice(RequestObject, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        if (self.name is None) == (self.type == "tool"):
            raise ValueError("the type tool needs a name, and no other type takes one")

    def as_in_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class MessageTools:
    """A deferred tool is hidden from the model until a turn refers to it."""

    def __init__(self, tools: tuple[Json, ...]) -> None:
        self._tools: dict[str, tuple[_Tool, str]] = {}  # each with its place
        self._hosted: set[object] = set()
        self._is_shown: dict[str, bool] = {}
        self._has_hosted_search = False
        for number, tool in enumerate(tools):
            known = len(self._tools)
            if self.define(tool, f"tools[{number}]") and len(self._tools) == known:
                raise InvalidRequestError("two tools have the same name", "tools")

    def define(self, given: Json, where: str) -> str | None:
        """Add a tool, and return its name. One of Anthropic's own is left out, and has none."""
        kind = typed(given.get("type"), str | None, f"{where}.type")
        if kind not in (None, "custom") and "input_schema" not in given:
            current_notices().add_ignored([where])
            self._hosted.add(str(given.get("name")))
            self._has_hosted_search |= kind.startswith("tool_search")
            return None
        tool: _Tool = read_as(given, _Tool, where)
        self._tools[tool.name] = tool, where
        return tool.name

    def show(self, name: str, shown: bool = True) -> None:
        self._is_shown[name] = shown

    def as_in_chat(self, choice: ToolChoice) -> tuple[Json, dict[str, str]]:
        """Return a chat's fields for tools, and the places that the caller knows."""
        if choice.name in self._hosted:
            raise InvalidRequestError("this server cannot run that tool", "tool_choice")
        tools: list[Json] = []
        names = {"tool_choice.function": "tool_choice"}
        for name, (tool, where) in self._tools.items():
            # Anthropic's own search is left out, so it could not load a deferred tool.
            usual = self._has_hosted_search or not tool.defer_loading
            if self._is_shown.get(name, usual) or name == choice.name:
                place = f"tools[{len(tools)}]"
                names[place] = where
                names[f"{place}.function"] = where
                names[f"{place}.function.parameters"] = f"{where}.input_schema"
                tools.append(tool.as_function())
        fields = {
            "tools": tools,
            "tool_choice": choice.as_in_chat(),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        return fields, names
