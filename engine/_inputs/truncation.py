"""The options that say how a prompt starts and ends, and whether it may be cut."""

from dataclasses import replace
from typing import Annotated, Literal, Self

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._api.preprocessed import Input
from engine._inputs.fitting import Room
from engine._models.loader import Model
from engine._scheduler.sequence import Span

_CUT = "truncate_prompt_tokens"
_ENDING = 64  # tokens that a template writes after a chat's last text, at most


class Shaping(msgspec.Struct, frozen=True):
    """`room` is that of an empty prompt."""

    room: Room
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    add_special_tokens: bool | None = None  # None does as the model's processor would
    keep: int | None = None  # the tokens that a longer prompt is cut to
    side: Literal["left", "right"] = "left"

    @classmethod
    def read(cls, given: Input, room: Room) -> Self:
        opens, continues, special = (
            checked(getattr(given, name), bool | None, name)
            for name in ("add_generation_prompt", "continue_final_message", "add_special_tokens")
        )
        if opens and continues:
            message = "cannot be combined with add_generation_prompt"
            raise InvalidRequestError(message, "continue_final_message")
        keep = checked(
            given.truncate_prompt_tokens, Annotated[int, msgspec.Meta(ge=-1)] | None, _CUT
        )
        if keep == 0:
            raise InvalidRequestError("must be at least 1, or -1 for what fits", _CUT)
        side = checked(given.truncation_side, Literal["left", "right"] | None, "truncation_side")
        return cls(
            room,
            not continues if opens is None else opens,
            bool(continues),
            special,
            max(1, room.for_prompt) if keep == -1 else keep,
            side or ("left" if room.least_reply else "right"),
        )

    def check(self, tokens: int, exact: bool = False) -> None:
        """Of a prompt that is not cut yet."""
        if self.keep is None:
            self.room.check(tokens, exact)

    def room_beside(self, text: int) -> Room:
        """Return the room for media. A text that can be cut claims half of the context at most."""
        text = text if self.keep is None else min(text, self.room.context // 2)
        return msgspec.structs.replace(self.room, text=text)

    def fit(
        self, tokens: list[int], spans: list[Span], model: Model, chat: bool
    ) -> tuple[list[int], list[Span]]:
        """The whole prompt, cut if it may be and has to be."""
        if self.keep is not None and (excess := len(tokens) - self.keep) > 0:
            start = 0 if self.side == "left" else max(0, self.keep - _ending(tokens, model, chat))
            tokens, spans = _without(tokens, spans, range(start, start + excess))
        self.room.check(len(tokens), exact=True)
        return tokens, spans


def _ending(tokens: list[int], model: Model, chat: bool) -> int:
    """How many tokens close the prompt: special ones, and in a chat, all from the last turn's end.

    An embedding, a score or a reply depends on them, so they stay when the text is cut.
    """
    last = tokens[-_ENDING:]
    end = len(last)
    while end and last[end - 1] in model.tokenizer.special_ids:
        end -= 1
    turn_ends = [at for at in range(end) if last[at] in model.info.eos_token_ids]
    return len(last) - (turn_ends[-1] if chat and turn_ends else end)


def _without(tokens: list[int], spans: list[Span], cut: range) -> tuple[list[int], list[Span]]:
    if any(span.positions[0] < cut.stop and cut.start <= span.positions[-1] for span in spans):
        raise InvalidRequestError("only text can be cut, and media is in the way", _CUT)
    moved = [
        span
        if span.positions[0] < cut.start
        else replace(span, positions=[at - len(cut) for at in span.positions])
        for span in spans
    ]
    return tokens[: cut.start] + tokens[cut.stop :], moved
