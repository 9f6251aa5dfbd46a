"""The plain form in which a chat template takes a chat. Any thread may use this module.

A message's content is always a list of parts. A media part only marks a place, without its data:

    {"role": "user", "content": [{"type": "image", "image": ""}, {"type": "text", "text": "Hi"}]}
"""

from typing import Any

ContentPart = dict[str, Any]
Content = list[ContentPart]
ToolCall = dict[str, Any]
Message = dict[str, Any]
Chat = list[Message]

REASONING_KEYS = ("reasoning", "reasoning_content")  # A template may read either one.


def text_part(text: str) -> ContentPart:
    """Return a content part that holds this text."""
    return {"type": "text", "text": text}


def text_message(role: str, text: str) -> Message:
    """Return a message that holds nothing but this text."""
    return {"role": role, "content": [text_part(text)]}


def text_of(message: Message) -> str:
    """Return all of a message's texts as one string."""
    return "".join(part.get("text", "") for part in message["content"])


def has_only_text(message: Message) -> bool:
    """Return whether a message has no media part."""
    return all(part["type"] == "text" for part in message["content"])


def result_heading(call: str) -> str:
    """Return the line that introduces a tool's result where a user's message has to carry it."""
    return f"The result of {call}:\n"
