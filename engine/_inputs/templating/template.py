"""Puts a chat through the model's template, and sees to it that nothing is left out.

Templates pass over what they do not expect, without a word. So each chat is first tried as an
outline, in which every text and call is a numbered marker. The outline is rearranged until all
markers show and the prompt ends in an open turn. The chat is then rearranged in the same way, and
rendered. This runs in a text worker.
"""

import secrets
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.content import Chat, Message, text_message, text_of, text_part
from engine._inputs.templating.jinja_renderer import JinjaRenderer
from engine._inputs.templating.open_turn import TurnDelimiters
from engine._inputs.templating.outline import Outline
from engine._inputs.templating.rearrangements import Rearrangement, candidate_rearrangements
from engine._inputs.templating.search import fewest_rearrangements, rearrange
from engine._inputs.templating.time_limit import TimeLimitExceeded, time_limit
from engine._inputs.templating.tool_schemas import HiddenKeywords, sample_tool, simplify_tool
from engine._inputs.templating.variables import ENABLE_THINKING, Variables
from engine._models.families.family import Family
from engine._models.marks import MISTRAL_THOUGHT, Marks, ThoughtMarks
from media import check_cancelled

# Some templates take time in proportion to the square of a chat's length. So a chat that has more
# messages and calls than this is rendered under a time limit.
_MAX_UNTIMED_LENGTH = 2048
_MAX_RENDER_SECONDS = 10


class Template:
    """Renders chats with one chat template, and works around what that template cannot show."""

    def __init__(self, family: Family, marks: Marks | None = None) -> None:
        marks = marks or Marks()
        self._processor = family.hf_processor
        self._thought_marks = marks.thought
        self._nonce = secrets.token_hex(6)
        self._jinja = JinjaRenderer(family, marks, self._nonce)
        self.variables = Variables(
            self._jinja.source, thinks=marks.thought is not None, accepts=self._accepts_variables
        )

    def render(
        self,
        chat: Chat,
        tools: object,
        shows_all_media: Callable[[str], bool],
        variables: Mapping[str, Any] | None = None,
        **ending: bool,
    ) -> str:
        """Return a prompt that shows all of the chat, or raise an `InvalidRequestError`.

        `shows_all_media` says whether a prompt has a placeholder for each media part. `ending` may
        set `add_generation_prompt` and `continue_final_message`.
        """
        if not self._processor.chat_template:
            raise InvalidRequestError("the model has no chat template", "messages")
        variables = variables or {}
        num_calls = sum(len(message.get("tool_calls", ())) for message in chat)
        if len(chat) + num_calls <= _MAX_UNTIMED_LENGTH:
            return self._render(chat, tools, shows_all_media, variables, ending)
        try:
            with time_limit(_MAX_RENDER_SECONDS):
                return self._render(chat, tools, shows_all_media, variables, ending)
        except TimeLimitExceeded:
            reason = f"the chat template needs over {_MAX_RENDER_SECONDS} seconds for so many"
            raise InvalidRequestError(reason, "messages") from None

    def _render(
        self,
        chat: Chat,
        tools: object,
        shows_all_media: Callable[[str], bool],
        variables: Mapping[str, Any],
        ending: dict[str, bool],
    ) -> str:
        if not self._jinja.takes_parts:
            chat = [_with_one_text_part(message) for message in chat]
        if self._thought_marks:
            chat = [_with_uncut_answer(message, self._thought_marks) for message in chat]
        options = self.variables.without_unread(variables) | ending
        tools = self._simplify_tools(tools)

        rearrangements = self._choose_rearrangements(chat, tools, shows_all_media, options)
        prompt = self._jinja.render(rearrange(chat, rearrangements), tools, options)
        if variables.get(ENABLE_THINKING) is False:
            return self._close_thought(prompt, options)
        return prompt

    def _choose_rearrangements(
        self,
        chat: Chat,
        tools: object,
        shows_all_media: Callable[[str], bool],
        options: Mapping[str, Any],
    ) -> list[Rearrangement]:
        """Return the rearrangements that the chat needs, by trying them on its outline."""
        outline = Outline(chat, self._nonce)
        delimiters = self._turn_delimiters(chat, options)

        def find_fault(trial: Chat) -> str | None:
            check_cancelled()
            try:
                prompt = self._jinja.render(trial, tools, options)
            except InvalidRequestError as error:
                return str(error).removeprefix("messages: ")
            if not shows_all_media(prompt):
                return "the model's chat template has no place for media in that role"
            fault = outline.find_fault(prompt)
            if fault:
                return fault
            if delimiters and not delimiters.ends_in_open_turn(trial, prompt):
                return "the model's chat template opens no turn for the reply"
            return None

        candidates = candidate_rearrangements(
            knows_call_tag=self._jinja.call_tag is not None, needs_open_turn=delimiters is not None
        )
        return fewest_rearrangements(candidates, outline.chat, find_fault)

    def _turn_delimiters(self, chat: Chat, options: Mapping[str, Any]) -> TurnDelimiters | None:
        """Return how the template delimits turns, or None if this prompt's end needs no check."""
        if chat[-1]["role"] == "user" or not options.get("add_generation_prompt", True):
            return None
        if options.get("continue_final_message"):
            return None

        def render_sample(sample: Chat, add_generation_prompt: bool) -> str:
            sample_options = {**options, "add_generation_prompt": add_generation_prompt}
            return self._jinja.render(sample, None, sample_options)

        return TurnDelimiters(render_sample, self._jinja.call_tag)

    def _close_thought(self, prompt: str, options: Mapping[str, Any]) -> str:
        """End the prompt in an empty thought, where the template has no switch for thinking."""
        marks = self._thought_marks
        if marks is None:
            return prompt
        if prompt.rstrip().endswith(marks.opening):
            return f"{prompt}\n{marks.closing}{marks.gap}"
        opens_turn = options.get("add_generation_prompt", True)
        if marks == MISTRAL_THOUGHT and opens_turn and not self.variables.can_disable_thinking:
            return prompt + marks.opening + marks.closing
        return prompt

    def _simplify_tools(self, tools: object) -> object:
        """Return the tools with their schemas in a form that the template shows."""
        if not isinstance(tools, list):
            return tools
        hidden = self._hidden_keywords
        if not (hidden.references or hidden.unions):
            return tools
        try:
            return [simplify_tool(tool, hidden) for tool in tools]
        except RecursionError:
            raise InvalidRequestError("something is nested too deeply", "tools") from None

    @cached_property
    def _hidden_keywords(self) -> HiddenKeywords:
        """Return what the template hides of a tool's schema, by rendering a sample tool."""
        in_reference = f"{self._nonce}referred"
        in_union = f"{self._nonce}optional"
        tools = [sample_tool(in_reference, in_union)]
        try:
            prompt = self._jinja.render([text_message("user", "Hi")], tools, {})
        except InvalidRequestError:
            return HiddenKeywords(references=True, unions=True)
        return HiddenKeywords(references=in_reference not in prompt, unions=in_union not in prompt)

    def _accepts_variables(self, variables: dict[str, Any]) -> bool:
        try:
            self._jinja.render([text_message("user", "Hi")], None, variables)
        except InvalidRequestError:
            return False
        return True


def _with_one_text_part(message: Message) -> Message:
    """Return the message with its texts as the lines of one part."""
    text = "\n".join(part["text"] for part in message["content"])
    return message | {"content": [text_part(text)]}


def _with_uncut_answer(message: Message, marks: ThoughtMarks) -> Message:
    """Give an answer an empty thought if it only mentions the mark that closes one.

    Where an answer has no `reasoning_content`, Qwen's templates cut it at that mark.
    """
    if message["role"] != "assistant":
        return message
    text = text_of(message)
    has_thought = text.lstrip().startswith(marks.opening) or f"\n{marks.closing}" in text
    if has_thought or marks.closing not in text:
        return message
    return {"reasoning_content": ""} | message
