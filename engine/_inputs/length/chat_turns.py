"""Divides a caller's chat into turns, and leaves out the oldest. It runs in a text worker.

A turn starts with a user's message, or with an assistant's that follows a tool's result. So a call
stays with its result, and an agent that works on one task for ever still has turns to lose.

The messages are not validated here. Those that are kept are read later, as any chat's are.
"""

import re
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from engine._inputs.length.chat_cuts import Cut

_SYSTEM_ROLES = ("system", "developer")
_TOOL_ROLES = ("tool", "function")
_TEXT_TYPES = ("text", "refusal")
_IMAGE_TYPES = ("image", "image_url", "image_embeds", "file")
_PATH_START = re.compile(r"messages\[\d+\](\.content\[\d+\])?")


class MediaPlace(NamedTuple):
    """A media part as the caller sent it, with its indices in the chat and in its message."""

    message: int
    part: int
    raw_part: Mapping[str, Any]

    @property
    def where(self) -> str:
        return f"messages[{self.message}].content[{self.part}]"

    @property
    def is_image(self) -> bool:
        return self.raw_part.get("type") in _IMAGE_TYPES


class ShortChat(msgspec.Struct, frozen=True):
    """What is left of a chat. `dropped` has the paths of the rest, from the oldest on."""

    messages: list[Any]
    dropped: list[str]
    original_paths: dict[str, str]

    def original_path(self, path: str) -> str:
        """Return the path that a place in this chat had in the caller's."""
        match = _PATH_START.match(path)
        if match is None:
            return path
        message_path = match[0].removesuffix(match[1] or "")
        start = match[0] if match[0] in self.original_paths else message_path
        return self.original_paths.get(start, start) + path.removeprefix(start)


class ChatTurns:
    """A chat's system prompt, its turns, and the media parts of each."""

    def __init__(self, messages: Sequence[Any]) -> None:
        self._messages = messages
        self._roles = [_fields(message).get("role") for message in messages]
        self._num_system = next(
            (index for index, role in enumerate(self._roles) if role not in _SYSTEM_ROLES),
            len(messages),
        )
        self._starts = [self._num_system]
        for index in range(self._num_system + 1, len(messages)):
            role = self._roles[index]
            if role == "user" or (role == "assistant" and self._roles[index - 1] in _TOOL_ROLES):
                self._starts.append(index)
        self.system_media = list(self._media_of(range(self._num_system)))
        self.media = list(self._media_of(range(self._num_system, len(messages))))

    @property
    def num_turns(self) -> int:
        return len(self._starts)

    def turn_of(self, place: MediaPlace) -> int:
        return bisect_right(self._starts, place.message) - 1

    def system_texts(self) -> list[str]:
        """Return the text of each message of the system prompt."""
        return [_text_of(message) for message in self._messages[: self._num_system]]

    def texts(self, turn: int) -> list[str]:
        """Return the text of each message of a turn."""
        end = self._starts[turn + 1] if turn + 1 < self.num_turns else None
        return [_text_of(message) for message in self._messages[self._starts[turn] : end]]

    def shortened(self, cut: Cut, old_images: Sequence[MediaPlace]) -> ShortChat:
        """Return the chat without what the cut drops, and without these images either."""
        start = self._starts[cut.turns]
        kept = {*range(self._num_system), *range(start, len(self._messages))}
        if cut.turns and self._roles[start] != "user":
            # The agent is still at work on the last thing that a user asked for.
            kept.update([index for index in range(start) if self._roles[index] == "user"][-1:])
        dropped_parts = {place.where for place in (*self.media[: cut.media], *old_images)}

        short = ShortChat([], [], {})
        for index, message in enumerate(self._messages):
            if index in kept:
                _add_message(short, message, f"messages[{index}]", dropped_parts)
            else:
                short.dropped.append(f"messages[{index}]")
        return short

    def _media_of(self, indices: range) -> Iterator[MediaPlace]:
        for message in indices:
            for index, part in enumerate(_parts_of(self._messages[message])):
                if isinstance(part, Mapping) and part.get("type") not in _TEXT_TYPES:
                    yield MediaPlace(message, index, part)


def _add_message(short: ShortChat, message: Any, path: str, dropped_parts: set[str]) -> None:
    new_path = f"messages[{len(short.messages)}]"
    short.original_paths[new_path] = path
    parts = _parts_of(message)
    kept_parts: list[Any] = []
    for index, part in enumerate(parts):
        part_path = f"{path}.content[{index}]"
        if part_path in dropped_parts:
            short.dropped.append(part_path)
        else:
            short.original_paths[f"{new_path}.content[{len(kept_parts)}]"] = part_path
            kept_parts.append(part)
    if len(kept_parts) < len(parts):
        message = {**message, "content": kept_parts}
    short.messages.append(message)


def _fields(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _list(value: object) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else ()


def _parts_of(message: object) -> Sequence[Any]:
    return _list(_fields(message).get("content"))


def _text_of(message: object) -> str:
    """Return the text that any template shows of a message. Most leave out an earlier thought."""
    fields = _fields(message)
    values = [fields.get("content")]
    values += [_fields(part).get("text") for part in _parts_of(message)]
    for call in _list(fields.get("tool_calls")):
        function = _fields(_fields(call).get("function"))
        values += [function.get("name"), str(function.get("arguments", ""))]
    return "".join(value for value in values if isinstance(value, str))
