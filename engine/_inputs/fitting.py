"""Whether a prompt fits the context, and how far to scale its media down if not."""

from collections.abc import Sequence

import msgspec

from engine._api.errors import InvalidRequestError
from engine._models.families.family import Cost

_REPLY = 1024  # tokens left for a reply of no stated length, or a quarter of a short context


class Room(msgspec.Struct, frozen=True):
    """What a prompt's text and its reply leave of the context. Tokens are those of its media."""

    context: int
    text: int = 0
    max_tokens: int | None = None

    def check(self, tokens: int, exact: bool = False) -> None:
        if (total := self.text + tokens) >= self.context:
            raise InvalidRequestError(
                f"the prompt has {'' if exact else 'at least '}{total} tokens, which leaves no "
                f"room for a reply in the model's context of {self.context} tokens",
                "messages",
            )

    @property
    def for_media(self) -> int:
        return self.context - self.text - (self.max_tokens or self._usual_reply)

    def must_scale(self, tokens: int, scaled: bool = False) -> bool:
        """Only where the media is to blame: a long chat is refused, not its pictures blurred.

        Once it is `scaled`, it must also leave the reply that was asked for, or half the usual.
        """
        if scaled:
            return tokens > self.for_media + (0 if self.max_tokens else self._usual_reply // 2)
        return (
            self.text + tokens >= self.context
            and self.text <= self.context // 2
            and self.for_media > 0
        )

    @property
    def _usual_reply(self) -> int:
        return min(_REPLY, self.context // 4)


def cap(costs: Sequence[Cost], room: int) -> int:
    """The most that each picture or video may keep. Small ones stay whole, and large ones even."""
    scalable = sorted(cost.tokens for cost in costs if any(cost.size))
    room -= sum(cost.tokens for cost in costs) - sum(scalable)
    for index, tokens in enumerate(scalable):
        if tokens > (share := room // (len(scalable) - index)):
            return share
        room -= tokens
    return max(scalable, default=0)
