"""Says whether a prompt fits the context, and how far a message's media is scaled down to fit."""

from collections.abc import Sequence

import msgspec

from engine._api.errors import ContextLengthError

_REPLY = 1024  # tokens left for a reply of no stated length, unless the context is short
_TEMPLATE = 32  # tokens that a chat template usually writes around one message


class Room(msgspec.Struct, frozen=True):
    """What a prompt's text and its reply leave of the context. Tokens are those of its media."""

    context: int
    text: int = 0
    max_tokens: int | None = None
    counting: bool = False  # the prompt is only counted, so it need not fit
    least_reply: int = 1  # or 0, for a prompt that gets none

    def check(self, tokens: int, exact: bool = False) -> None:
        if (total := self.text + tokens) + self.least_reply > self.context and not self.counting:
            why = f"it has {'' if exact else 'at least '}{total} tokens"
            why += ", with no room for a reply" * self.least_reply
            raise ContextLengthError(self.overflow(why), "messages")

    def overflow(self, why: str) -> str:
        """In words that LiteLLM, LangChain and Anthropic's clients look for."""
        limit = f"this model's maximum context length is {self.context} tokens"
        return f"the prompt is too long, as {why}, and {limit}"

    def fits(self, tokens: int) -> bool:
        return (
            self.counting or self.text + tokens + (self._asked or self.least_reply) <= self.context
        )

    @property
    def _asked(self) -> int | None:
        """`max_tokens`, unless it would leave the media too little. It is then refused itself."""
        room = self.context - self.text - (self.max_tokens or 0)
        return self.max_tokens if room >= self.context // 4 else None

    @property
    def for_prompt(self) -> int:
        usual_reply = min(_REPLY, self.context // 4) if self.least_reply else 0
        return self.context - (self.max_tokens or usual_reply)


class MessageBudget:
    """Sizes one message's media from the context and the tokens of that message's own text.

    Nothing else bears on it, so a later turn finds the same pixels in the caches. For example, in a
    context of 32,768 tokens, a video with a short question is left alone up to about 31,700. A
    larger one is scaled down to 24,544, which leaves a quarter for other turns and the reply.
    """

    def __init__(self, context: int, text: int) -> None:
        self._context = context
        self._text = min(_TEMPLATE + text, context // 2)
        self._eighth = max(1, context // 8)
        # The text counts in whole eighths, so that another question gives the same size.
        taken = _TEMPLATE + text // self._eighth * self._eighth
        self._target = context * 3 // 4 - min(taken, context // 2)

    def must_scale(self, tokens: int) -> bool:
        return tokens > self._most

    def is_missed_by(self, tokens: int) -> bool:
        """Return whether media that was scaled down has still come out too large."""
        return tokens > self._target + self._eighth // 2

    def for_scalable(self, fixed: int) -> int:
        """Return the tokens for scalable media, beside `fixed` tokens that cannot shrink."""
        if fixed > self._target // 2:
            return max(self._target - fixed, (self._most - fixed) // 2)
        return self._target - fixed

    @property
    def _most(self) -> int:
        return self._context - self._text - min(_REPLY, self._eighth)


def cap(sizes: Sequence[int], room: int) -> int:
    """The most that each may keep for all to fit. Small ones stay whole, and large ones even."""
    for index, tokens in enumerate(sorted(sizes)):
        if tokens > (share := room // (len(sizes) - index)):
            return share
        room -= tokens
    return max(sizes, default=0)
