"""Puts a chat through the model's template, and sees to it that nothing is left out.

Templates pass over what they do not expect, without a word. So each chat is first tried as an
outline, in which every text and call is a numbered mark, and is rearranged until all marks show.
"""

import re
import secrets
from collections.abc import Callable, Iterable
from functools import reduce
from typing import Any

from jinja2 import TemplateError

from engine._api.errors import InvalidRequestError
from engine._inputs.chat import Chat
from engine._inputs.rearrangements import REARRANGEMENTS, Rearrangement
from engine._models.families.family import Family
from media import check_cancelled


class Template:
    def __init__(self, family: Family) -> None:
        self._processor = family.processor
        self._takes_parts = bool(family.placeholders)  # a text model's takes one string
        self._secret = secrets.token_hex(6)

    def render(self, chat: Chat, tools: object, has_media: Callable[[str], bool]) -> str:
        """`has_media` says whether a text has a placeholder for each media part."""
        if not self._processor.chat_template:
            raise InvalidRequestError("the model has no chat template", "messages")
        if not self._takes_parts:
            chat = list(map(_as_one_text, chat))
        outline, marks = self._outline(chat)

        def fault(steps: Iterable[Rearrangement]) -> str | None:
            check_cancelled()
            try:
                text = self._apply(_after(steps, outline), tools)
            except InvalidRequestError as error:
                return str(error).removeprefix("messages: ")
            if not has_media(text):
                return "the model's chat template has no place for media in that role"
            shown = set(re.findall(rf"{self._secret}\d+x", text))
            lost = next((index for mark, index in marks.items() if mark not in shown), None)
            return None if lost is None else f"the model's chat template drops messages[{lost}]"

        steps: list[Rearrangement] = []
        if first := fault(steps):
            for step in REARRANGEMENTS:
                before = _after(steps, outline)
                if step(before) != before:
                    steps.append(step)
                    if not fault(steps):
                        break
            else:
                raise InvalidRequestError(first, "messages")
            for step in steps[-2::-1]:  # keep only those that it takes
                if not fault(fewer := [other for other in steps if other is not step]):
                    steps = fewer
        return self._apply(_after(steps, chat), tools)

    def _outline(self, chat: Chat) -> tuple[Chat, dict[str, int]]:
        """The chat's outline, and for each mark in it, the index of its message."""
        outline: Chat = []
        marks: dict[str, int] = {}

        def new_mark() -> str:
            mark = f"{self._secret}{len(marks)}x"
            marks[mark] = len(outline)
            return mark

        def marked(call: dict[str, Any]) -> dict[str, Any]:
            mark, given = new_mark(), call["function"]["arguments"]
            arguments = dict.fromkeys(given, mark) if isinstance(given, dict) else mark
            return call | {"function": {"name": mark, "arguments": arguments}}

        for message in chat:
            parts = [p | {"text": new_mark()} if p.get("text") else p for p in message["content"]]
            calls = [marked(call) for call in message.get("tool_calls", ())]
            outline.append(message | {"content": parts} | ({"tool_calls": calls} if calls else {}))
        return outline, marks

    def _apply(self, chat: Chat, tools: object) -> str:
        if not self._takes_parts:
            chat = list(map(_plain, chat))
        elif "is string" in str(self._processor.chat_template):
            # Given parts in other roles, some templates print them as JSON.
            chat = [message if message["role"] == "user" else _plain(message) for message in chat]
        try:
            return str(
                self._processor.apply_chat_template(
                    chat, tools=tools, add_generation_prompt=True, tokenize=False
                )
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            message = f"the model's chat template refused them: {str(error)[:200]}"
            raise InvalidRequestError(message, "messages") from None


def _after(steps: Iterable[Rearrangement], chat: Chat) -> Chat:
    return reduce(lambda so_far, step: step(so_far), steps, chat)


def _as_one_text(message: dict[str, Any]) -> dict[str, Any]:
    text = "\n".join(part["text"] for part in message["content"])
    return message | {"content": [{"type": "text", "text": text}]}


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """With a string for content, unless it has media."""
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}
