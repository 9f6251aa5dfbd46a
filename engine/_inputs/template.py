"""Puts a chat through the model's template, and sees to it that nothing is left out.

Templates pass over what they do not expect, without a word. So each chat is first tried as an
outline, in which every text and call is a numbered mark, and is rearranged until all marks show.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import reduce
from typing import Any

from jinja2 import TemplateError

from engine._api.errors import InvalidRequestError
from engine._inputs.chat import Chat
from engine._inputs.rearrangements import REARRANGEMENTS, Rearrangement
from engine._inputs.time_limit import OutOfTime, time_limit
from engine._inputs.variables import SWITCH, Variables
from engine._models.families.family import Family
from engine._models.marks import Marks, ThoughtMarks
from media import check_cancelled

# Some templates take time in proportion to the square of a chat's length.
_ALWAYS_QUICK = 2048  # messages and calls
_MOST_SECONDS = 10
_TEMPLATE_ERRORS = (
    *(TemplateError, TypeError, ValueError, RecursionError),
    *(ArithmeticError, AttributeError, LookupError),  # as its filters raise for odd values
)


class Template:
    def __init__(self, family: Family, marks: Marks | None = None) -> None:
        self._processor, self._marks = family.processor, marks or Marks()
        self._takes_parts = bool(family.placeholders)  # a text model's takes one string
        self._secret = secrets.token_hex(6)
        source = self._processor.chat_template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        self.variables = Variables(source, self._marks.thought is not None, self._renders)

    def _renders(self, variables: dict[str, Any]) -> bool:
        try:
            chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
            self._apply(chat, None, variables)
        except InvalidRequestError:
            return False
        return True

    def render(
        self,
        chat: Chat,
        tools: object,
        has_media: Callable[[str], bool],
        variables: Mapping[str, Any] | None = None,
        **ending: bool,
    ) -> str:
        """`has_media` says whether a text has a placeholder for each media part. `ending` is
        `add_generation_prompt` and `continue_final_message`."""
        if not self._processor.chat_template:
            raise InvalidRequestError("the model has no chat template", "messages")
        length = sum(1 + len(message.get("tool_calls", ())) for message in chat)
        if length <= _ALWAYS_QUICK:
            return self._render(chat, tools, has_media, variables or {}, ending)
        try:
            with time_limit(_MOST_SECONDS):
                return self._render(chat, tools, has_media, variables or {}, ending)
        except OutOfTime:
            message = f"the chat template needs over {_MOST_SECONDS} seconds for so many"
            raise InvalidRequestError(message, "messages") from None

    def _render(
        self,
        chat: Chat,
        tools: object,
        has_media: Callable[[str], bool],
        variables: Mapping[str, Any],
        ending: dict[str, bool],
    ) -> str:
        if not self._takes_parts:
            chat = list(map(_as_one_text, chat))
        if thought := self._marks.thought:
            chat = [_with_whole_answer(message, thought) for message in chat]
        outline, marks = self._outline(chat)
        known = self.variables.known(variables) | ending

        def fault(steps: Iterable[Rearrangement]) -> str | None:
            check_cancelled()
            try:
                text = self._apply(_after(steps, outline), tools, known)
            except InvalidRequestError as error:
                return str(error).removeprefix("messages: ")
            if not has_media(text):
                return "the model's chat template has no place for media in that role"
            if f"'text': '{self._secret}" in text:
                return "the model's chat template prints content parts as they are"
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
        text = self._apply(_after(steps, chat), tools, known)
        if thought and variables.get(SWITCH) is False and text.rstrip().endswith(thought.opening):
            return f"{text}\n{thought.closing}{thought.gap}"  # the template has no switch
        return text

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

    def _apply(self, chat: Chat, tools: object, variables: Mapping[str, Any]) -> str:
        renderer = self._processor
        if not self._takes_parts:
            chat = list(map(_plain, chat))
        elif self._marks.tools_in_tokenizer and (tools or any("tool_calls" in m for m in chat)):
            renderer, chat = renderer.tokenizer, self._with_media_as_text(chat, variables)
        elif re.search("is (not )?string", str(self._processor.chat_template)):
            # Given parts in other roles, some templates print them as JSON.
            # With tools, Llama 4's does that to a user's too.
            chat = [
                m if m["role"] == "user" and not (tools and len(m["content"]) == 1) else _plain(m)
                for m in chat
            ]
        try:
            options = {"add_generation_prompt": True, **variables}
            return str(renderer.apply_chat_template(chat, tools=tools, tokenize=False, **options))
        except _TEMPLATE_ERRORS as error:
            message = f"the model's chat template refused them: {str(error)[:200]}"
            raise InvalidRequestError(message, "messages") from None

    def _with_media_as_text(self, chat: Chat, variables: Mapping[str, Any]) -> Chat:
        """For a template that takes strings: each media part is what the processor's writes."""
        cut = {"type": "text", "text": f"{self._secret}cut"}
        media = [part for message in chat for part in message["content"] if part["type"] != "text"]
        content = [cut, *(each for part in media for each in (part, cut))]
        text = self._apply([{"role": "user", "content": content}], None, variables)
        written = iter(text.split(cut["text"])[1:-1])

        def as_text(part: dict[str, Any]) -> str:
            return str(part["text"]) if part["type"] == "text" else next(written, "")

        return [m | {"content": "".join(map(as_text, m["content"]))} for m in chat]


def _after(steps: Iterable[Rearrangement], chat: Chat) -> Chat:
    return reduce(lambda so_far, step: step(so_far), steps, chat)


def _with_whole_answer(message: dict[str, Any], marks: ThoughtMarks) -> dict[str, Any]:
    """Given no thought, Qwen's templates cut an answer at the closing mark, even at its mention."""
    text = "".join(part.get("text", "") for part in message["content"])
    has_thought = text.lstrip().startswith(marks.opening) or f"\n{marks.closing}" in text
    if message["role"] != "assistant" or has_thought or marks.closing not in text:
        return message
    return {"reasoning_content": ""} | message


def _as_one_text(message: dict[str, Any]) -> dict[str, Any]:
    text = "\n".join(part["text"] for part in message["content"])
    return message | {"content": [{"type": "text", "text": text}]}


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """With a string for content, unless it has media."""
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}
