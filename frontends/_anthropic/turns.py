"""Translates Anthropic's turns of content blocks into the messages of a chat.

Turns of one role that follow each other become one message, and each `tool_result` becomes a
message of its own. This runs wherever the request is read.
"""

from typing import Literal

from engine import InvalidRequestError
from frontends._anthropic.content import (
    Content,
    ContentBlock,
    PartsWithPaths,
    TextBlock,
    blocks_of,
    text_part,
    translate_block,
)
from frontends._anthropic.signatures import reasoning_in
from frontends._anthropic.tools import MessageTools
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as

# A system block that starts with this changes with each request, so nothing would be cached.
_BILLING_HEADER = "x-anthropic-billing-header"


class Turn(RequestObject, frozen=True):
    """One entry of a request's `messages`."""

    role: Literal["user", "assistant", "system"]
    content: Content


class _ThinkingBlock(ContentBlock, frozen=True):
    thinking: str
    signature: str = ""


class _ToolUseBlock(ContentBlock, frozen=True):
    id: str
    name: str
    input: Json


class _ToolResultBlock(ContentBlock, frozen=True):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _ToolReferenceBlock(ContentBlock, frozen=True):
    tool_name: str


class _ChangedTool(RequestObject, frozen=True):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: Json | None = None


class _ToolChangeBlock(ContentBlock, frozen=True):
    tool: _ChangedTool


def translate_turns(
    system: Content, turns: tuple[Turn, ...], tools: MessageTools
) -> tuple[list[Json], dict[str, str]]:
    """Return the chat's messages, and the caller's names for them. Turns may change `tools`."""
    translator = _TurnTranslator(tools)
    translator.add_system_prompt(system)
    for index, turn in enumerate(turns):
        turn_path = f"messages[{index}]"
        for block, path in blocks_of(turn.content or "", f"{turn_path}.content"):
            translator.add_block(turn.role, turn_path, block, path)
    translator.join_reasoning()
    return translator.messages, translator.names


class _TurnTranslator:
    """A builder of a chat's messages, which takes one content block at a time."""

    def __init__(self, tools: MessageTools) -> None:
        self.messages: list[Json] = []
        self.names: dict[str, str] = {}  # This maps paths in the chat to those in the request.
        self._tools = tools

    def add_system_prompt(self, system: Content) -> None:
        """Add the request's `system` as one message, unless it is empty."""
        texts = [
            read_as(block, TextBlock, path).text for block, path in blocks_of(system, "system")
        ]
        prompt = "\n\n".join(text for text in texts if not text.startswith(_BILLING_HEADER))
        if prompt:
            self._add_parts("system", "system", text_part(prompt, "system"))

    def add_block(self, role: str, turn_path: str, block: Json, path: str) -> None:
        """Translate the next block, which is at `path` in the turn at `turn_path`."""
        match role, block.get("type"):
            case "assistant", "thinking":
                thinking: _ThinkingBlock = read_as(block, _ThinkingBlock, path)
                text = thinking.thinking or reasoning_in(thinking.signature, f"{path}.signature")
                self._current_message(role, turn_path).setdefault("reasoning", []).append(text)
            case "assistant", "redacted_thinking":
                pass  # Only Anthropic can read it.
            case "assistant", "tool_use":
                tool_use: _ToolUseBlock = read_as(block, _ToolUseBlock, path)
                function = {"name": tool_use.name, "arguments": tool_use.input}
                call = {"id": tool_use.id, "type": "function", "function": function}
                self._current_message(role, turn_path).setdefault("tool_calls", []).append(call)
            case "user", "tool_result":
                self._add_tool_result(read_as(block, _ToolResultBlock, path), path)
            case _, "tool_addition" | "tool_removal":
                note = self._change_tool(read_as(block, _ToolChangeBlock, path), path)
                if note:
                    self._add_parts(role, turn_path, text_part(note, path))
            case _:
                self._add_parts(role, turn_path, translate_block(block, path))

    def join_reasoning(self) -> None:
        """Make one text of each message's thinking blocks, once all the blocks have been added."""
        for message in self.messages:
            if "reasoning" in message:
                message["reasoning"] = "\n\n".join(message["reasoning"])

    def _add_tool_result(self, result: _ToolResultBlock, path: str) -> None:
        message = self._new_message("tool", path)
        message["tool_call_id"] = result.tool_use_id
        if result.is_error or result.status == "failed":
            # No chat template has a mark for a failed call, so the text says it.
            self._add_parts("tool", path, text_part("Error: ", path))
        for block, block_path in blocks_of(result.content or "", f"{path}.content"):
            if block.get("type") == "tool_reference":
                name = read_as(block, _ToolReferenceBlock, block_path).tool_name
                self._tools.set_visible(name, True, f"{block_path}.tool_name")
                parts = text_part(f"You can now call {name}.\n", block_path)
            else:
                parts = translate_block(block, block_path)
            self._add_parts("tool", path, parts)

    def _change_tool(self, change: _ToolChangeBlock, path: str) -> str | None:
        """Add or remove a tool, and return a note for the model. A hosted tool gets no note."""
        if change.tool.definition is not None:
            name = self._tools.define(change.tool.definition, f"{path}.tool.definition")
            if name is None:
                return None
        elif change.tool.name is not None:
            name = change.tool.name
        else:
            raise InvalidRequestError("it needs a name or a definition", f"{path}.tool")
        is_addition = change.type == "tool_addition"
        self._tools.set_visible(name, is_addition, f"{path}.tool")
        if is_addition:
            return f"You can now call {name}.\n"
        return f"You can no longer call {name}.\n"

    def _current_message(self, role: str, path: str) -> Json:
        """Return the last message if it has this role, or else a new one."""
        if self.messages and self.messages[-1]["role"] == role:
            return self.messages[-1]
        return self._new_message(role, path)

    def _new_message(self, role: str, path: str) -> Json:
        self.names[f"messages[{len(self.messages)}]"] = path
        message = {"role": role, "content": []}
        self.messages.append(message)
        return message

    def _add_parts(self, role: str, message_path: str, parts: PartsWithPaths) -> None:
        for part, path in parts:
            content = self._current_message(role, message_path)["content"]
            # Text has been checked in full, so no later error can name it.
            if part["type"] != "text":
                chat_path = f"messages[{len(self.messages) - 1}].content[{len(content)}]"
                self.names[chat_path] = path
                self.names[f"{chat_path}.{part['type']}"] = path
            content.append(part)
