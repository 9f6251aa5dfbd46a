"""Truncates a prompt as `truncate_prompt_tokens` asks. The truncating runs in a worker."""

import dataclasses
from typing import Literal, Self

import msgspec

from engine._api.errors import InvalidRequestError
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.request import ValidatedRequest
from engine._models.loader import Model
from engine._scheduler.sequence import Span

# A chat template writes at most this many tokens after a chat's last text.
_MAX_CLOSING_TOKENS = 64


class Truncation(msgspec.Struct, frozen=True):
    """Says what becomes of a long prompt: it is truncated to `max_length`, or else refused."""

    budget: TokenBudget  # It counts no text yet.
    max_length: int | None
    side: Literal["left", "right"]

    @classmethod
    def for_request(cls, request: ValidatedRequest, budget: TokenBudget) -> Self:
        """Return the request's truncation, with the defaults that depend on its reply filled in."""
        max_length = request.truncate_prompt_tokens
        if max_length == -1:
            max_length = max(1, budget.max_prompt_tokens)
        side = request.truncation_side
        if side is None:
            side = "left" if budget.min_reply_tokens else "right"
        return cls(budget, max_length, side)

    def check(self, num_tokens: int, exact: bool = False) -> None:
        """Raise if a prompt of this length is too long, and will not be truncated."""
        if self.max_length is None:
            self.budget.check(num_tokens, exact)

    def media_budget(self, num_text_tokens: int) -> TokenBudget:
        """Return the media's budget. Text that may be truncated claims at most half the context."""
        if self.max_length is not None:
            num_text_tokens = min(num_text_tokens, self.budget.max_model_len // 2)
        return msgspec.structs.replace(self.budget, num_text_tokens=num_text_tokens)

    def apply(
        self, token_ids: list[int], spans: list[Span], model: Model, is_chat: bool
    ) -> tuple[list[int], list[Span]]:
        """Return the prompt, truncated if it may and must be. Raise if it still does not fit."""
        if self.max_length is not None and len(token_ids) > self.max_length:
            start = 0
            if self.side == "right":
                start = max(0, self.max_length - _num_closing_tokens(token_ids, model, is_chat))
            num_removed = len(token_ids) - self.max_length
            token_ids, spans = _remove(token_ids, spans, range(start, start + num_removed))
        self.budget.check(len(token_ids), exact=True)
        return token_ids, spans


def _num_closing_tokens(token_ids: list[int], model: Model, is_chat: bool) -> int:
    """Count the special tokens that close a prompt, and in a chat, all from the last turn's end.

    An embedding, a score or a reply depends on them, so they stay when the text is truncated.
    """
    tail = token_ids[-_MAX_CLOSING_TOKENS:]
    text_end = len(tail)
    while text_end and tail[text_end - 1] in model.tokenizer.special_ids:
        text_end -= 1
    turn_ends = [index for index in range(text_end) if tail[index] in model.info.eos_token_ids]
    if is_chat and turn_ends:
        return len(tail) - turn_ends[-1]
    return len(tail) - text_end


def _remove(
    token_ids: list[int], spans: list[Span], removed: range
) -> tuple[list[int], list[Span]]:
    """Remove a range of text tokens, and move the spans that follow it."""
    moved_spans = []
    for span in spans:
        if span.positions[-1] < removed.start:
            moved_spans.append(span)
        elif span.positions[0] >= removed.stop:
            positions = [position - len(removed) for position in span.positions]
            moved_spans.append(dataclasses.replace(span, positions=positions))
        else:
            message = "only text can be cut, and media is in the way"
            raise InvalidRequestError(message, "truncate_prompt_tokens")
    return token_ids[: removed.start] + token_ids[removed.stop :], moved_spans
