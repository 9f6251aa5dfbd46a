"""Puts turns of content blocks as the messages of a chat."""

from collections.abc import Iterator
from typing import Any, Literal

from engine import InvalidRequestError
from frontends._anthropic.signatures import hidden_in
from frontends._anthropic.tools import MessageTools
from frontends._openai.fields import Json, RequestObject, read_as
from frontends._server.errors import typed

_BILLING = "x-anthropic-billing-header"  # changes with each request, so nothing would be cached
_CHAT_PARTS = ("video_url", "audio_url", "input_audio", "image_embeds")  # this API has none

Content = str | tuple[Json, ...]
_Parts = Iterator[tuple[Json, str]]  # each with its place in the request


class Turn(RequestObject, frozen=True):
    role: Literal["user", "assistant", "system"]
    content: Content


class _Block(RequestObject, frozen=True, kw_only=True):
    type: str = "text"


class _Text(_Block, frozen=True):
    text: str


class _Source(RequestObject, frozen=True):
    type: Literal["base64", "url", "text", "content"]
    media_type: str | None = None  # Decoders go by the content.
    data: str | None = None
    url: str | None = None
    content: Content | None = None


class _Citations(RequestObject, frozen=True):
    enabled: bool = False

    def __post_init__(self) -> None:
        if self.enabled:
            raise ValueError("citations are not supported")


class _Media(_Block, frozen=True):
    source: _Source
    title: str = ""
    context: str = ""
    citations: _Citations | None = None
    detail: Any = None
    pages: Any = None


class _Found(_Block, frozen=True):
    source: str
    title: str
    content: tuple[_Text, ...]
    citations: _Citations | None = None


class _Thought(_Block, frozen=True):
    thinking: str
    signature: str = ""


class _Call(_Block, frozen=True):
    id: str
    name: str
    input: Json


class _Result(_Block, frozen=True):
    tool_use_id: str
    content: Content = ""
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"


class _Reference(_Block, frozen=True):
    tool_name: str


class _ChangedTool(RequestObject, frozen=True):
    type: Literal["tool_reference", "tool_definition"]
    name: str | None = None
    definition: Json | None = None


class _Change(_Block, frozen=True):
    tool: _ChangedTool


class ChatBuilder:
    """`names` leads from places in `messages` to those in the request."""

    def __init__(self, system: Content, turns: tuple[Turn, ...], toolbox: MessageTools) -> None:
        self._toolbox = toolbox
        self.messages: list[Json] = []
        self.names: dict[str, str] = {}
        texts = [read_as(block, _Text, place).text for block, place in _blocks(system, "system")]
        if joined := "\n\n".join(text for text in texts if not text.startswith(_BILLING)):
            self._add("system", "system", _text(joined, "system"))
        for index, turn in enumerate(turns):
            where = f"messages[{index}]"
            for block, place in _blocks(turn.content or "", f"{where}.content"):
                self._take(turn.role, block, where, place)
        for message in self.messages:
            if "reasoning" in message:
                message["reasoning"] = "\n\n".join(message["reasoning"])

    def _take(self, role: str, block: Json, where: str, place: str) -> None:
        match role, block.get("type"):
            case "assistant", "thinking":
                thought: _Thought = read_as(block, _Thought, place)
                text = thought.thinking or hidden_in(thought.signature, f"{place}.signature")
                self._message(role, where).setdefault("reasoning", []).append(text)
            case "assistant", "redacted_thinking":
                pass  # only Anthropic can read it
            case "assistant", "tool_use":
                call: _Call = read_as(block, _Call, place)
                function = {"name": call.name, "arguments": call.input}
                made = {"id": call.id, "type": "function", "function": function}
                self._message(role, where).setdefault("tool_calls", []).append(made)
            case "user", "tool_result":
                result: _Result = read_as(block, _Result, place)
                self._open("tool", place)["tool_call_id"] = result.tool_use_id
                if result.is_error or result.status == "failed":  # no template has a mark for it
                    self._add("tool", place, _text("Error: ", place))
                for inner, inner_place in _blocks(result.content or "", f"{place}.content"):
                    self._add("tool", place, self._result_parts(inner, inner_place))
            case _, "tool_addition" | "tool_removal":
                self._add(role, where, self._change_tool(read_as(block, _Change, place), place))
            case _:
                self._add(role, where, _parts(block, place))

    def _result_parts(self, block: Json, where: str) -> _Parts:
        if block.get("type") != "tool_reference":
            return _parts(block, where)
        name = read_as(block, _Reference, where).tool_name
        self._toolbox.show(name)
        return _text(f"You can now call {name}.\n", where)

    def _change_tool(self, change: _Change, where: str) -> _Parts:
        name = change.tool.name
        if change.tool.definition is not None:
            name = self._toolbox.define(change.tool.definition, f"{where}.tool.definition")
        elif name is None:
            raise InvalidRequestError("it needs a name or a definition", f"{where}.tool")
        if name is None:
            return iter(())
        added = change.type == "tool_addition"
        self._toolbox.show(name, added)
        return _text(f"You can {'now' if added else 'no longer'} call {name}.\n", where)

    def _message(self, role: str, where: str) -> Json:
        """Turns of one role that follow each other are one."""
        same = self.messages and self.messages[-1]["role"] == role
        return self.messages[-1] if same else self._open(role, where)

    def _open(self, role: str, where: str) -> Json:
        self.names[f"messages[{len(self.messages)}]"] = where
        self.messages.append({"role": role, "content": []})
        return self.messages[-1]

    def _add(self, role: str, where: str, parts: _Parts) -> None:
        for part, place in parts:
            content = self._message(role, where)["content"]
            if part["type"] != "text":  # which cannot be wrong any more
                own = f"messages[{len(self.messages) - 1}].content[{len(content)}]"
                self.names[own] = self.names[f"{own}.{part['type']}"] = place
            content.append(part)


def _blocks(content: Content, where: str) -> _Parts:
    if isinstance(content, str):
        return _text(content, where)
    return ((block, f"{where}[{number}]") for number, block in enumerate(content))


def _text(text: str, where: str) -> _Parts:
    yield {"type": "text", "text": text}, where


def _content(content: Content, where: str) -> _Parts:
    for block, place in _blocks(content, where):
        yield from _parts(block, place)


def _parts(block: Json, where: str) -> _Parts:
    kind = typed(block.get("type"), str, f"{where}.type")
    if kind == "text":
        yield from _text(read_as(block, _Text, where).text, where)
    elif kind in ("image", "document"):
        yield from _media(block, where)
    elif kind == "search_result":
        found: _Found = read_as(block, _Found, where)
        lines = [found.title, found.source, *(each.text for each in found.content)]
        yield from _text("\n".join(lines) + "\n\n", where)
    elif kind in _CHAT_PARTS:
        yield block, where
    else:
        raise InvalidRequestError(f"a block of type {kind[:40]!r} is not supported here", where)


def _media(block: Json, where: str) -> _Parts:
    inside = f"{where}.source"
    if typed(block.get("source") or {}, Json, inside).get("type") == "file":
        raise InvalidRequestError("no files are stored here; send base64 or a URL", inside)
    media: _Media = read_as(block, _Media, where)
    kind = media.source.type
    field = kind if kind in ("url", "content") else "data"
    if (value := getattr(media.source, field)) is None:
        raise InvalidRequestError("this field is required", f"{inside}.{field}")
    if heading := "".join(f"{line}\n" for line in (media.title, media.context) if line):
        yield from _text(heading, where)
    if kind in ("base64", "url"):
        source = {"file_data" if kind == "base64" else "url": value}
        yield {"type": "file", "file": source, "detail": media.detail, "pages": media.pages}, where
    elif media.detail or media.pages or block["type"] == "image":
        raise InvalidRequestError("must be base64 or url", f"{inside}.type")
    else:
        yield from _content(value, f"{inside}.{field}")
        yield from _text("\n\n", where)  # or the question would run on from the last word
