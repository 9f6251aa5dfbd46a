"""Rearrangements that each touch only one kind of odd turn, and leave the others as they are.

They are tried before those that tell all calls in words, which would cost a model its own format.
"""

import hashlib
import re
from collections import deque
from typing import Any

from engine._inputs.chat.call_results import missing_result
from engine._inputs.chat.parts import Chat

_Message = dict[str, Any]

# This key of a message holds text that goes into the prompt directly before its first call's tag.
TEXT_BEFORE_CALLS = "text_before_calls"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def _content(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}]


def _has_only_text(message: _Message) -> bool:
    return all(part["type"] == "text" for part in message["content"])


def _text_of(message: _Message) -> str:
    return "".join(part.get("text", "") for part in message["content"])


def arguments_as_objects(chat: Chat) -> Chat:
    """Wrap arguments that are no JSON object, such as those of a call that was cut off."""

    def wrapped(call: dict[str, Any]) -> dict[str, Any]:
        function = call["function"]
        if isinstance(function["arguments"], dict):
            return call
        return call | {"function": function | {"arguments": {"arguments": function["arguments"]}}}

    return [
        m | {"tool_calls": list(map(wrapped, m["tool_calls"]))} if "tool_calls" in m else m
        for m in chat
    ]


def short_ids(chat: Chat) -> Chat:
    """Give each call and result an id of nine letters and digits, as Mistral's templates demand.

    An id depends on no later message, so that a growing chat keeps its cached prefix.
    """
    changed = []
    unanswered = deque[str]()
    for index, message in enumerate(chat):
        if "tool_calls" in message:
            calls = [
                call | {"id": _short_id(call.get("id", f"{index}.{number}"))}
                for number, call in enumerate(message["tool_calls"])
            ]
            unanswered = deque(call["id"] for call in calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            own = _short_id(message.get("tool_call_id", str(index)))
            # Results are already in the order of their calls.
            message = message | {"tool_call_id": unanswered.popleft() if unanswered else own}
        changed.append(message)
    return changed


def _short_id(given: str) -> str:
    if _SHORT_ID.fullmatch(given):
        return given
    return hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]


def empty_answers_as_spaces(chat: Chat) -> Chat:
    """Put a space in each answer that has nothing, such as one that ended within its thought."""

    def is_empty(message: _Message) -> bool:
        if message["role"] != "assistant" or "tool_calls" in message:
            return False
        return _has_only_text(message) and not _text_of(message)

    return [m | {"content": _content(" ")} if is_empty(m) else m for m in chat]


def last_text_before_calls(chat: Chat) -> Chat:
    """Do as `texts_before_calls` does, to the message whose results end the chat."""
    index = len(chat) - 1
    while index > 0 and chat[index]["role"] == "tool":
        index -= 1
    return [*chat[:index], _with_text_before_calls(chat[index]), *chat[index + 1 :]]


def texts_before_calls(chat: Chat) -> Chat:
    """Take the text beside calls out of the template's hands, to go where the model wrote it."""
    return list(map(_with_text_before_calls, chat))


def _with_text_before_calls(message: _Message) -> _Message:
    if "tool_calls" not in message or not _has_only_text(message) or not _text_of(message):
        return message
    return message | {"content": _content(""), TEXT_BEFORE_CALLS: _text_of(message).strip()}


def stray_results_as_text(chat: Chat) -> Chat:
    """Tell each result that follows no call in words, as a user's message."""
    changed = []
    unanswered = 0
    for message in chat:
        if message["role"] != "tool":
            unanswered = len(message.get("tool_calls", ()))
        elif unanswered:
            unanswered -= 1
        else:
            heading = f"The result of {message.get('name', 'the call')}:\n"
            content = _content(heading) + message["content"]
            if _has_only_text(message):
                content = _content(heading + _text_of(message))
            message = {"role": "user", "content": content}
        changed.append(message)
    return changed


def all_calls_answered(chat: Chat) -> Chat:
    """Give each call that has no result a stand-in for one."""
    changed: Chat = []
    unanswered = deque[dict[str, Any]]()
    for message in chat:
        if message["role"] != "tool":
            changed += map(missing_result, unanswered)
            unanswered = deque(message.get("tool_calls", ()))
        elif unanswered:
            unanswered.popleft()
        changed.append(message)
    return [*changed, *map(missing_result, unanswered)]


def answers_before_users(chat: Chat) -> Chat:
    """Put a blank answer between calls or their results and a user who speaks next."""
    changed: Chat = []
    for message in chat:
        in_calls = changed and (changed[-1]["role"] == "tool" or "tool_calls" in changed[-1])
        if in_calls and message["role"] == "user":
            changed.append({"role": "assistant", "content": _content(" ")})
        changed.append(message)
    return changed
