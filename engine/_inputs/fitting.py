"""Whether a prompt fits the context, and how far to scale its media down if not."""

from collections.abc import Sequence

import msgspec

from engine._api.errors import ContextLengthError

_REPLY = 1024  # tokens left for a reply of no stated length, or a quarter of a short context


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
        return self.context - (self.max_tokens or self._usual_reply * self.least_reply)

    @property
    def for_media(self) -> int:
        return self.context - self.text - (self._asked or self._usual_reply)

    def must_scale(self, tokens: int, scaled: bool = False) -> bool:
        """Only where the media is to blame: a long chat is refused, not its pictures blurred.

        Once it is `scaled`, it must leave at least half of the usual reply.
        """
        reply = self._asked or (self._usual_reply // 2 if scaled else self.least_reply)
        return self.text + tokens + reply > self.context and self.text <= self.context // 2

    @property
    def _usual_reply(self) -> int:
        return min(_REPLY, self.context // 4)


def cap(sizes: Sequence[int], room: int) -> int:
    """The most that each may keep for all to fit. Small ones stay whole, and large ones even."""
    for index, tokens in enumerate(sorted(sizes)):
        if tokens > (share := room // (len(sizes) - index)):
            return share
        room -= tokens
    return max(sizes, default=0)
