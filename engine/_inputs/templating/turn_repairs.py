"""Rearrangements that each touch only one kind of odd turn, and leave the others as they are.

They are tried before those that tell all calls in words, which would cost a model its own format.
They run in a text worker, and none changes the chat that it is given.
"""

import hashlib
import re
from collections import deque

from engine._inputs.chat.call_results import missing_result
from engine._inputs.chat.content import (
    Chat,
    Message,
    ToolCall,
    has_only_text,
    result_heading,
    text_message,
    text_of,
    text_part,
)

# This key of a message holds text that goes into the prompt directly before its first call's tag.
TEXT_BEFORE_CALLS = "text_before_calls"
_SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


def wrap_non_object_arguments(chat: Chat) -> Chat:
    """Wrap arguments that are no JSON object, such as those of a call that was cut off."""
    repaired = []
    for message in chat:
        if "tool_calls" in message:
            calls = [_with_object_arguments(call) for call in message["tool_calls"]]
            message = message | {"tool_calls": calls}
        repaired.append(message)
    return repaired


def _with_object_arguments(call: ToolCall) -> ToolCall:
    function = call["function"]
    if isinstance(function["arguments"], dict):
        return call
    wrapped = {"arguments": function["arguments"]}
    return call | {"function": function | {"arguments": wrapped}}


def shorten_call_ids(chat: Chat) -> Chat:
    """Give each call and result an id of nine letters and digits, as Mistral's templates demand.

    An id depends on no later message, so that a growing chat keeps its cached prefix.
    """
    repaired = []
    unanswered_ids = deque[str]()
    for message_index, message in enumerate(chat):
        if "tool_calls" in message:
            calls = []
            for call_index, call in enumerate(message["tool_calls"]):
                call_id = call.get("id", f"{message_index}.{call_index}")
                calls.append(call | {"id": _short_id(call_id)})
            unanswered_ids = deque(call["id"] for call in calls)
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            if unanswered_ids:  # Results are already in the order of their calls.
                call_id = unanswered_ids.popleft()
            else:
                call_id = _short_id(message.get("tool_call_id", str(message_index)))
            message = message | {"tool_call_id": call_id}
        repaired.append(message)
    return repaired


def _short_id(call_id: str) -> str:
    if _SHORT_ID.fullmatch(call_id):
        return call_id
    return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]


def fill_empty_answers(chat: Chat) -> Chat:
    """Put a space in each answer that has nothing, such as one that ended within its thought."""
    repaired = []
    for message in chat:
        is_answer = message["role"] == "assistant" and "tool_calls" not in message
        if is_answer and has_only_text(message) and not text_of(message):
            message = message | {"content": [text_part(" ")]}
        repaired.append(message)
    return repaired


def move_last_text_before_calls(chat: Chat) -> Chat:
    """Do as `move_texts_before_calls` does, but only to the message whose results end the chat."""
    index = len(chat) - 1
    while index > 0 and chat[index]["role"] == "tool":
        index -= 1
    repaired = list(chat)
    repaired[index] = _with_text_before_calls(chat[index])
    return repaired


def move_texts_before_calls(chat: Chat) -> Chat:
    """Take the text beside calls out of the template's hands, to go where the model wrote it."""
    return [_with_text_before_calls(message) for message in chat]


def _with_text_before_calls(message: Message) -> Message:
    if "tool_calls" not in message or not has_only_text(message):
        return message
    text = text_of(message)
    if not text:
        return message
    return message | {"content": [text_part("")], TEXT_BEFORE_CALLS: text.strip()}


def write_stray_results_as_text(chat: Chat) -> Chat:
    """Turn each result that follows no call into a user's message."""
    repaired = []
    num_unanswered = 0
    for message in chat:
        if message["role"] != "tool":
            num_unanswered = len(message.get("tool_calls", ()))
        elif num_unanswered:
            num_unanswered -= 1
        else:
            message = _as_user_message(message)
        repaired.append(message)
    return repaired


def _as_user_message(result: Message) -> Message:
    heading = result_heading(result.get("name", "the call"))
    if has_only_text(result):
        return text_message("user", heading + text_of(result))
    return {"role": "user", "content": [text_part(heading), *result["content"]]}


def add_missing_results(chat: Chat) -> Chat:
    """Give each call that has no result a stand-in for one."""
    repaired: Chat = []
    unanswered_calls = deque[ToolCall]()
    for message in chat:
        if message["role"] != "tool":
            repaired += map(missing_result, unanswered_calls)
            unanswered_calls = deque(message.get("tool_calls", ()))
        elif unanswered_calls:
            unanswered_calls.popleft()
        repaired.append(message)
    repaired += map(missing_result, unanswered_calls)
    return repaired


def add_answers_before_users(chat: Chat) -> Chat:
    """Put a blank answer between calls or their results and a user who speaks next."""
    repaired: Chat = []
    follows_tool_use = False
    for message in chat:
        if follows_tool_use and message["role"] == "user":
            repaired.append(text_message("assistant", " "))
        repaired.append(message)
        follows_tool_use = message["role"] == "tool" or "tool_calls" in message
    return repaired
