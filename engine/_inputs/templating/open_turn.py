"""Finds out whether a prompt ends where the model is to speak.

After some chats a template closes the model's turn and opens no other. The model would then write
the user's part, or nothing.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine._api.errors import InvalidRequestError
from engine._inputs.chat.parts import Chat

_QUESTION = "sample question"
_ANSWER = "sample answer"


class TurnEnds:
    """Knows how one template ends turns.

    `render` takes a chat and `add_generation_prompt`. `call_tag` opens a call, if that is known.
    """

    def __init__(self, render: Callable[[Chat, bool], str], call_tag: str | None) -> None:
        self._call_tag = call_tag
        self._closing = ""  # of the model's turn
        self._opening = ""  # It is empty if the end of a user's turn opens the model's.
        question = _message("user", _QUESTION)
        with suppress(InvalidRequestError):
            asked = render([question], True)
            unasked = render([question], False)
            answered = render([question, _message("assistant", _ANSWER)], False)
            _, shown, closing = answered.rpartition(_ANSWER)
            # A template may open a turn whether or not it is asked to, or never open one.
            if shown and not asked.rstrip().endswith(closing.strip()):
                self._closing = closing.strip()
                self._opening = asked.removeprefix(unasked).strip()

    def is_open(self, chat: Chat, prompt: str) -> bool:
        """Return whether the chat's prompt leaves it to the model to speak next."""
        last = chat[-1]
        if not self._closing or last["role"] == "user":
            return True
        if not self._opening:
            return bool(last["role"] == "tool")
        if prompt.rstrip().endswith(self._opening):
            return True
        if "tool_calls" in last:  # Gemma 4's template would have the model write the result.
            return False
        # The model may go on after its results, in the turn that holds its calls.
        _, _, turn = prompt.rpartition(self._closing)
        if self._call_tag and self._call_tag in turn:
            return self._opening.partition("\n")[0] in turn
        return bool(turn.strip())


def _message(role: str, text: str) -> dict[str, Any]:
    return {"role": role, "content": [{"type": "text", "text": text}]}
