"""Finds out whether a prompt ends where the model is to speak. It runs in a text worker.

After some chats a template closes the model's turn and opens no other. The model would then write
the user's part, or nothing.
"""

from collections.abc import Callable

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.content import Chat, text_message

_QUESTION = "sample question"
_ANSWER = "sample answer"


class TurnDelimiters:
    """Knows the texts with which one template opens and closes the model's turn.

    In ChatML, these are `<|im_start|>assistant` and `<|im_end|>`. The opening is empty if the end
    of a user's turn opens the model's. Both are empty if sample chats do not reveal them.

    `render` takes a chat and `add_generation_prompt`. `call_tag` opens a call, if that is known.
    """

    def __init__(self, render: Callable[[Chat, bool], str], call_tag: str | None) -> None:
        self._call_tag = call_tag
        self._opening, self._closing = _find_delimiters(render)

    def ends_in_open_turn(self, chat: Chat, prompt: str) -> bool:
        """Return whether the chat's prompt leaves it to the model to speak next."""
        last_message = chat[-1]
        if not self._closing or last_message["role"] == "user":
            return True
        if not self._opening:
            return bool(last_message["role"] == "tool")
        if prompt.rstrip().endswith(self._opening):
            return True
        if "tool_calls" in last_message:  # Gemma 4's template has the model write the result.
            return False
        # The model may go on after its results, in the turn that holds its calls.
        _, _, unclosed_turn = prompt.rpartition(self._closing)
        if self._call_tag and self._call_tag in unclosed_turn:
            first_line_of_opening, _, _ = self._opening.partition("\n")
            return first_line_of_opening in unclosed_turn
        return bool(unclosed_turn.strip())


def _find_delimiters(render: Callable[[Chat, bool], str]) -> tuple[str, str]:
    """Return the opening and the closing of the model's turn, by rendering sample chats."""
    question = text_message("user", _QUESTION)
    answer = text_message("assistant", _ANSWER)
    try:
        with_generation_prompt = render([question], True)
        without_generation_prompt = render([question], False)
        with_answer = render([question, answer], False)
    except InvalidRequestError:
        return "", ""
    if _ANSWER not in with_answer:
        return "", ""
    _, _, after_answer = with_answer.rpartition(_ANSWER)
    closing = after_answer.strip()
    # A template may open a turn whether or not it is asked to, or never open one.
    if with_generation_prompt.rstrip().endswith(closing):
        return "", ""
    opening = with_generation_prompt.removeprefix(without_generation_prompt).strip()
    return opening, closing
