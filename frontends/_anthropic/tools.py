"""Translates the tools of `/v1/messages` into a chat's, with those that its turns add or remove.

This runs wherever the request is read, which is a worker thread if it has `tools`.
"""

from typing import Literal

import msgspec

from engine import InvalidRequestError
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as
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

    def as_chat_tool(self) -> Json:
        """Return the tool as a chat's function, with its examples in the description."""
        lines = [self.description] if self.description else []
        for example in self.input_examples:
            lines.append(f"Example: {msgspec.json.encode(example).decode()}")
        function = {
            "name": self.name,
            "description": "\n".join(lines) or None,
            "parameters": self.input_schema,
            "strict": self.strict,
        }
        return {"type": "function", "function": function}


class ToolChoice(RequestObject, frozen=True):
    """Anthropic's `tool_choice`, which says whether the model must call a tool, and which."""

    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        has_name = self.name is not None
        needs_name = self.type == "tool"
        if has_name != needs_name:
            raise ValueError("the type tool needs a name, and no other type takes one")

    def as_chat_choice(self) -> str | Json:
        """Return the same choice as a chat's `tool_choice`."""
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        if self.type == "any":
            return "required"
        return self.type


class MessageTools:
    """The tools of a request for a message, and which of them the model is shown.

    A deferred tool is hidden until a turn refers to it. A hosted tool is one that Anthropic's own
    servers provide, and is left out.
    """

    def __init__(self, tools: tuple[Json, ...]) -> None:
        self._tools: dict[str, tuple[_Tool, str]] = {}  # Each has its path in the request.
        self._hosted_names: set[str] = set()
        self._has_hosted_search = False
        self._visibility: dict[str, bool] = {}  # Turns have shown or hidden these tools.
        names = set()
        for index, tool in enumerate(tools):
            name = self.define(tool, f"tools[{index}]")
            if name and name in names:
                raise InvalidRequestError("two tools have the same name", "tools")
            names.add(name)

    def define(self, definition: Json, path: str) -> str | None:
        """Add or replace a tool, and return its name. Return None for a hosted tool."""
        tool_type = typed(definition.get("type"), str | None, f"{path}.type")
        if tool_type not in (None, "custom", "function") and "input_schema" not in definition:
            current_notices().add_ignored([path])
            self._hosted_names.add(str(definition.get("name")))
            if tool_type.startswith("tool_search"):
                self._has_hosted_search = True
            return None
        tool: _Tool = read_as(definition, _Tool, path)
        self._tools[tool.name] = (tool, path)
        return tool.name

    def set_visible(self, name: str, visible: bool, path: str) -> None:
        """Show a tool to the model or hide it, whether or not it is deferred."""
        if visible and name not in self._tools and name not in self._hosted_names:
            raise InvalidRequestError(f"no tool is named {name[:64]!r}", path)
        self._visibility[name] = visible

    def chat_fields(self, choice: ToolChoice) -> tuple[Json, dict[str, str]]:
        """Return a chat's fields for tools, and the caller's names for them."""
        if choice.name in self._hosted_names:
            raise InvalidRequestError("this server cannot run that tool", "tool_choice")
        chat_tools: list[Json] = []
        names = {"tool_choice.function": "tool_choice"}
        # The search that loads deferred tools may be a hosted one, which is left out, or be absent.
        all_deferred = all(tool.defer_loading for tool, _ in self._tools.values())
        shows_deferred = self._has_hosted_search or all_deferred
        for name, (tool, path) in self._tools.items():
            is_visible = self._visibility.get(name, shows_deferred or not tool.defer_loading)
            if is_visible or name == choice.name:
                chat_path = f"tools[{len(chat_tools)}]"
                names[chat_path] = path
                names[f"{chat_path}.function"] = path
                names[f"{chat_path}.function.parameters"] = f"{path}.input_schema"
                chat_tools.append(tool.as_chat_tool())
        fields = {
            "tools": chat_tools,
            "tool_choice": choice.as_chat_choice(),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        return fields, names
