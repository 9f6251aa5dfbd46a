"""Runs a model's Jinja template on a chat, in the form that it takes. It runs in a text worker.

Nothing here checks what the template makes of the chat. `template.py` does that.
"""

import re
from collections.abc import Mapping
from typing import Any

from jinja2 import TemplateError

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.content import Chat, Message, has_only_text, text_of, text_part
from engine._inputs.templating.turn_repairs import TEXT_BEFORE_CALLS
from engine._models.families.family import Family
from engine._models.marks import Marks

# Besides Jinja's own error, these are what a template and its filters raise for odd values.
_TEMPLATE_ERRORS = (
    TemplateError,
    TypeError,
    ValueError,
    RecursionError,
    ArithmeticError,
    AttributeError,
    LookupError,
)


class JinjaRenderer:
    """Calls `apply_chat_template`, with each message's content as a string or as parts.

    `nonce` is a random string, which starts each marker that is passed through the template.
    """

    def __init__(self, family: Family, marks: Marks, nonce: str) -> None:
        self._processor = family.hf_processor
        self._marks = marks
        self._nonce = nonce
        self.takes_parts = bool(family.placeholders)  # A text model's template takes one string.
        self.call_tag = marks.calls.tokens[0] if marks.calls else None
        source = self._processor.chat_template or ""
        if isinstance(source, dict):  # A checkpoint may have several named templates.
            source = "".join(source.values())
        self.source: str = source
        reads_thinking_parts = re.search(r"""== ?['"]thinking['"]""", source) is not None
        self._needs_thinking_parts = reads_thinking_parts and "reasoning_content" not in source

    def render(self, chat: Chat, tools: object, variables: Mapping[str, Any]) -> str:
        """Return the prompt, or raise an `InvalidRequestError` if the template refuses the chat.

        Text that is to precede a message's calls bypasses the template. A marker in the name of the
        first call shows where it belongs, here for the text "Let me see.":

            rendered:  <tool_call>{"name": "<nonce>t0tzoom"
            returned:  Let me see.<tool_call>{"name": "zoom"
        """
        texts: list[str] = []
        marked_chat: Chat = []
        for message in chat:
            if TEXT_BEFORE_CALLS in message:
                message = _with_marked_first_call(message, f"{self._nonce}t{len(texts)}t")
                texts.append(message[TEXT_BEFORE_CALLS])
            marked_chat.append(message)
        prompt = self._apply_template(marked_chat, tools, variables)
        if texts:
            return self._insert_texts_before_calls(prompt, texts)
        return prompt

    def _insert_texts_before_calls(self, prompt: str, texts: list[str]) -> str:
        """Put each text before the call tag that precedes its marker, and remove the markers."""
        assert self.call_tag is not None
        # Each text is placed once, though a template may repeat a call's name in its result.
        unplaced = dict(enumerate(texts))
        # Because of the group, the result alternates between segments and the markers' numbers.
        split = re.split(rf"{self._nonce}t(\d+)t", prompt)
        segments = split[::2]
        for index, text_number in enumerate(split[1::2]):
            before, tag, after = segments[index].rpartition(self.call_tag)
            if tag:
                text = unplaced.pop(int(text_number), "")
                segments[index] = before + text + tag + after
        return "".join(segments)

    def _apply_template(self, chat: Chat, tools: object, variables: Mapping[str, Any]) -> str:
        renderer = self._processor
        if not self.takes_parts:
            chat = [_with_string_content(message) for message in chat]
        elif self._marks.tools_in_tokenizer and (tools or _has_calls(chat)):
            renderer = self._processor.tokenizer
            chat = self._with_media_as_text(chat, variables)
        elif re.search("is (not )?string", str(self._processor.chat_template)):
            chat = _with_strings_where_safer(chat, has_tools=bool(tools))
        if self._needs_thinking_parts:
            chat = [_with_thinking_part(message) for message in chat]
        options = {"add_generation_prompt": True, **variables}
        try:
            return str(renderer.apply_chat_template(chat, tools=tools, tokenize=False, **options))
        except _TEMPLATE_ERRORS as error:
            reason = f"the model's chat template refused them: {str(error)[:200]}"
            raise InvalidRequestError(reason, "messages") from None

    def _with_media_as_text(self, chat: Chat, variables: Mapping[str, Any]) -> Chat:
        """Return the chat with strings as its contents, for the tokenizer's template."""
        media_texts = iter(self._render_media_parts(chat, variables))
        converted = []
        for message in chat:
            texts = []
            for part in message["content"]:
                if part["type"] == "text":
                    texts.append(part["text"])
                else:
                    texts.append(next(media_texts, ""))
            converted.append(message | {"content": "".join(texts)})
        return converted

    def _render_media_parts(self, chat: Chat, variables: Mapping[str, Any]) -> list[str]:
        """Return what the processor's template writes for each of the chat's media parts."""
        separator = f"{self._nonce}cut"
        content = [text_part(separator)]
        for message in chat:
            for part in message["content"]:
                if part["type"] != "text":
                    content += [part, text_part(separator)]
        prompt = self.render([{"role": "user", "content": content}], None, variables)
        return prompt.split(separator)[1:-1]


def _has_calls(chat: Chat) -> bool:
    return any("tool_calls" in message for message in chat)


def _with_marked_first_call(message: Message, marker: str) -> Message:
    """Return the message with the marker before the name of its first call."""
    first_call, *other_calls = message["tool_calls"]
    function = first_call["function"]
    marked_function = function | {"name": marker + function["name"]}
    marked_call = first_call | {"function": marked_function}
    return message | {"tool_calls": [marked_call, *other_calls]}


def _with_string_content(message: Message) -> Message:
    """Return the message with one string as its content, unless it has media."""
    if not has_only_text(message):
        return message
    return message | {"content": text_of(message)}


def _with_strings_where_safer(chat: Chat, has_tools: bool) -> Chat:
    """Prepare a chat for a template that takes both strings and parts.

    Some of these print parts as JSON in any role but the user's. With tools, Llama 4's does that
    to a user's too.
    """
    converted = []
    for message in chat:
        is_single_part = len(message["content"]) == 1
        if message["role"] != "user" or (has_tools and is_single_part):
            message = _with_string_content(message)
        converted.append(message)
    return converted


def _with_thinking_part(message: Message) -> Message:
    """Put an answer's reasoning among its parts, where Mistral's earlier templates look for it."""
    if message["role"] != "assistant" or not message.get("reasoning_content"):
        return message
    content = message["content"]
    if isinstance(content, str):
        content = [text_part(content)]
    thinking_part = {"type": "thinking", "thinking": message["reasoning_content"]}
    return message | {"content": [thinking_part, *content]}
