"""Makes a chat's outline, whose prompt shows what a template drops. It runs in a text worker."""

import re

from engine._inputs.chat.content import Chat, Message, ToolCall


class Outline:
    """A copy of a chat in which every text and every call is a numbered marker.

    With the nonce "ab12", the texts "Be brief." and "Hi" become "ab120x" and "ab121x". The nonce is
    random, so nothing that a caller or a template writes passes for a marker.
    """

    def __init__(self, chat: Chat, nonce: str) -> None:
        self._nonce = nonce
        self._message_index_by_marker: dict[str, int] = {}
        self.chat = [self._outline_message(message, index) for index, message in enumerate(chat)]

    def find_fault(self, prompt: str) -> str | None:
        """Return how a prompt that was rendered from the outline fails to show it, if it does."""
        if f"'text': '{self._nonce}" in prompt:
            return "the model's chat template prints content parts as they are"
        shown_markers = set(re.findall(rf"{self._nonce}\d+x", prompt))
        for marker, message_index in self._message_index_by_marker.items():
            if marker not in shown_markers:
                return f"the model's chat template drops messages[{message_index}]"
        return None

    def _outline_message(self, message: Message, index: int) -> Message:
        content = []
        for part in message["content"]:
            if part.get("text"):
                part = part | {"text": self._new_marker(index)}
            content.append(part)
        outlined = message | {"content": content}
        calls = message.get("tool_calls")
        if calls:
            outlined["tool_calls"] = [self._outline_call(call, index) for call in calls]
        return outlined

    def _outline_call(self, call: ToolCall, message_index: int) -> ToolCall:
        """Return the call with one marker as its name and as the value of each argument."""
        marker = self._new_marker(message_index)
        arguments = call["function"]["arguments"]
        outlined = dict.fromkeys(arguments, marker) if isinstance(arguments, dict) else marker
        return call | {"function": {"name": marker, "arguments": outlined}}

    def _new_marker(self, message_index: int) -> str:
        marker = f"{self._nonce}{len(self._message_index_by_marker)}x"
        self._message_index_by_marker[marker] = message_index
        return marker
