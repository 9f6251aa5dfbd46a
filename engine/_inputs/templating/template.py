"""Puts a chat through the model's template, and sees to it that nothing is left out.

Templates pass over what they do not expect, without a word. So each chat is first tried as an
outline, in which every text and call is a numbered mark, and is rearranged until all marks show and
the prompt ends in an open turn.
"""

import re
import secrets
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, reduce
from typing import Any

from jinja2 import TemplateError

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.parts import Chat
from engine._inputs.templating.open_turn import TurnEnds
from engine._inputs.templating.rearrangements import (
    AROUND_TAGS,
    AT_END,
    REARRANGEMENTS,
    Rearrangement,
)
from engine._inputs.templating.time_limit import OutOfTime, time_limit
from engine._inputs.templating.tool_schemas import sample_tool, written_out
from engine._inputs.templating.turn_repairs import TEXT_BEFORE_CALLS
from engine._inputs.templating.variables import SWITCH, Variables
from engine._models.families.family import Family
from engine._models.marks import MISTRAL_THOUGHT, Marks, ThoughtMarks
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
        self._processor, self._marks = family.hf_processor, marks or Marks()
        self._takes_parts = bool(family.placeholders)  # a text model's takes one string
        self._secret = secrets.token_hex(6)
        source = self._processor.chat_template or ""
        source = "".join(source.values()) if isinstance(source, dict) else source
        takes_thinking_parts = re.search(r"""== ?['"]thinking['"]""", source) is not None
        self._thinks_in_parts = takes_thinking_parts and "reasoning_content" not in source
        self.variables = Variables(source, self._marks.thought is not None, self._renders)

    @cached_property
    def _hides(self) -> tuple[bool, bool]:
        """Whether the template hides the parts of a schema behind `$ref`, and those in `anyOf`."""
        referred = f"{self._secret}referred"
        optional = f"{self._secret}optional"
        chat = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
        try:
            text = self._apply(chat, [sample_tool(referred, optional)], {})
        except InvalidRequestError:
            return True, True
        return referred not in text, optional not in text

    def _readable(self, tools: object) -> object:
        """Return the tools with their schemas in a form that the template shows."""
        if not isinstance(tools, list) or not any(self._hides):
            return tools
        references, unions = self._hides
        try:
            return [written_out(tool, references, unions) for tool in tools]
        except RecursionError:
            raise InvalidRequestError("something is nested too deeply", "tools") from None

    def _turn_ends(self, chat: Chat, variables: Mapping[str, Any]) -> TurnEnds | None:
        """Return how the template ends turns, unless this prompt's end needs no check."""
        if chat[-1]["role"] == "user" or not variables.get("add_generation_prompt", True):
            return None
        if variables.get("continue_final_message"):
            return None

        def render(sample: Chat, opened: bool) -> str:
            return self._apply(sample, None, {**variables, "add_generation_prompt": opened})

        calls = self._marks.calls
        return TurnEnds(render, calls.tokens[0] if calls else None)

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
        tools = self._readable(tools)
        turn_ends = self._turn_ends(chat, known)

        def fault(steps: Iterable[Rearrangement]) -> str | None:
            check_cancelled()
            rearranged = _after(steps, outline)
            try:
                text = self._apply(rearranged, tools, known)
            except InvalidRequestError as error:
                return str(error).removeprefix("messages: ")
            if not has_media(text):
                return "the model's chat template has no place for media in that role"
            if f"'text': '{self._secret}" in text:
                return "the model's chat template prints content parts as they are"
            shown = set(re.findall(rf"{self._secret}\d+x", text))
            lost = next((index for mark, index in marks.items() if mark not in shown), None)
            if lost is not None:
                return f"the model's chat template drops messages[{lost}]"
            if turn_ends and not turn_ends.is_open(rearranged, text):
                return "the model's chat template opens no turn for the reply"
            return None

        usable = [
            step
            for step in REARRANGEMENTS
            if (self._marks.calls or step not in AROUND_TAGS) and (turn_ends or step not in AT_END)
        ]
        steps = _fewest_steps(usable, outline, fault)
        text = self._apply(_after(steps, chat), tools, known)
        if variables.get(SWITCH) is False:
            return self._without_thought(text, known)
        return text

    def _without_thought(self, text: str, variables: Mapping[str, Any]) -> str:
        """Close the thought in the prompt, where the template has no switch for it."""
        thought = self._marks.thought
        if thought is None:
            return text
        if text.rstrip().endswith(thought.opening):
            return f"{text}\n{thought.closing}{thought.gap}"
        opens_turn = variables.get("add_generation_prompt", True)
        if thought == MISTRAL_THOUGHT and opens_turn and not self.variables.has_switch:
            return text + thought.opening + thought.closing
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
        """Return the prompt. Text that is to precede a message's calls bypasses the template."""
        texts: list[str] = []
        marked: Chat = []
        for message in chat:
            if TEXT_BEFORE_CALLS in message:
                first, *others = message["tool_calls"]
                name = f"{self._secret}t{len(texts)}t{first['function']['name']}"
                texts.append(message[TEXT_BEFORE_CALLS])
                first = first | {"function": first["function"] | {"name": name}}
                message = message | {"tool_calls": [first, *others]}
            marked.append(message)
        prompt = self._run_template(marked, tools, variables)
        return self._with_texts(prompt, texts) if texts else prompt

    def _with_texts(self, prompt: str, texts: list[str]) -> str:
        """Put each text before the tag that precedes its mark, and remove the marks."""
        assert self._marks.calls is not None
        tag = self._marks.calls.tokens[0]
        unplaced = dict(enumerate(texts))  # A template may repeat a call's name in its result.
        pieces = re.split(rf"{self._secret}t(\d+)t", prompt)
        for index in range(1, len(pieces), 2):
            before, found, after = pieces[index - 1].rpartition(tag)
            if found:
                pieces[index - 1] = before + unplaced.pop(int(pieces[index]), "") + tag + after
        return "".join(pieces[::2])

    def _run_template(self, chat: Chat, tools: object, variables: Mapping[str, Any]) -> str:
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
        if self._thinks_in_parts:
            chat = list(map(_with_thought_as_part, chat))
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


def _fewest_steps(
    usable: list[Rearrangement],
    outline: Chat,
    fault: Callable[[list[Rearrangement]], str | None],
) -> list[Rearrangement]:
    """Add steps in turn until the outline has no fault, and then drop those that it can spare."""
    first = fault([])
    if first is None:
        return []
    steps: list[Rearrangement] = []
    for step in usable:
        changed = step(outline)
        if changed == outline:
            continue
        outline = changed
        steps.append(step)
        if not fault(steps):
            break
    else:
        raise InvalidRequestError(first, "messages")
    for step in steps[-2::-1]:
        fewer = [other for other in steps if other is not step]
        if not fault(fewer):
            steps = fewer
    return steps


def _after(steps: Iterable[Rearrangement], chat: Chat) -> Chat:
    return reduce(lambda so_far, step: step(so_far), steps, chat)


def _with_whole_answer(message: dict[str, Any], marks: ThoughtMarks) -> dict[str, Any]:
    """Given no thought, Qwen's templates cut an answer at the closing mark, even at its mention."""
    text = "".join(part.get("text", "") for part in message["content"])
    has_thought = text.lstrip().startswith(marks.opening) or f"\n{marks.closing}" in text
    if message["role"] != "assistant" or has_thought or marks.closing not in text:
        return message
    return {"reasoning_content": ""} | message


def _with_thought_as_part(message: dict[str, Any]) -> dict[str, Any]:
    """Mistral's earlier templates look for a thought only among the parts of the content."""
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    content = message["content"]
    if isinstance(content, str):
        content = [{"type": "text", "text": content}]
    thought = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thought, *content]}


def _as_one_text(message: dict[str, Any]) -> dict[str, Any]:
    text = "\n".join(part["text"] for part in message["content"])
    return message | {"content": [{"type": "text", "text": text}]}


def _plain(message: dict[str, Any]) -> dict[str, Any]:
    """With a string for content, unless it has media."""
    if any(part["type"] != "text" for part in message["content"]):
        return message
    return message | {"content": "".join(part["text"] for part in message["content"])}
