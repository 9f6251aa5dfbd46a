"""Decides how far the media of a message is scaled down to fit. It runs on the event loop."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from engine._api.results import Adjustments
from engine._inputs.length.token_budget import DEFAULT_REPLY_TOKENS
from engine._inputs.media.plan import MediaItem, PlannedItem, count_embeddings

# A chat template usually writes this many tokens around one message.
_TEMPLATE_TOKENS = 32


class MessageBudget:
    """Sizes one message's media from the context and the tokens of that message's own text.

    Nothing else bears on it, so a later turn finds the same pixels in the caches. For example, in a
    context of 32,768 tokens, a video with a short question is left alone up to about 31,700. A
    larger one is scaled down to 24,544, which leaves a quarter for other turns and the reply.
    """

    def __init__(self, max_model_len: int, num_text_tokens: int) -> None:
        half = max_model_len // 2
        self._eighth = max(1, max_model_len // 8)

        text_tokens = min(_TEMPLATE_TOKENS + num_text_tokens, half)
        reply_tokens = min(DEFAULT_REPLY_TOKENS, self._eighth)
        self._threshold = max_model_len - text_tokens - reply_tokens

        # The text counts in whole eighths here, so that another question gives the same size.
        rounded_text_tokens = _TEMPLATE_TOKENS + num_text_tokens // self._eighth * self._eighth
        self._target = max_model_len * 3 // 4 - min(rounded_text_tokens, half)

    def must_scale(self, num_tokens: int) -> bool:
        """Return whether media of this many tokens is too large to be left alone."""
        return num_tokens > self._threshold

    def misses_target(self, num_tokens: int) -> bool:
        """Return whether media that was scaled down has still come out too large."""
        return num_tokens > self._target + self._eighth // 2

    def scalable_tokens(self, num_fixed_tokens: int) -> int:
        """Return the tokens for scalable media, beside those that cannot shrink."""
        remaining = self._target - num_fixed_tokens
        if num_fixed_tokens > self._target // 2:
            return max(remaining, (self._threshold - num_fixed_tokens) // 2)
        return remaining


class MessageMedia:
    """One message's media, at its full size and as it is fitted to the message's budget.

    A plan counts an item's embeddings. The marker tokens around those, such as row separators, are
    known only once the item is decoded. If they put the message over its budget, it is fitted a
    second time with the markers counted, and that size is final.
    """

    def __init__(self, full_size: list[PlannedItem], budget: MessageBudget) -> None:
        self.full_size = full_size
        self.fitted = full_size
        self._budget = budget
        self._scalable_sizes = [item.plan.cost.tokens for item in full_size if item.plan.scalable]
        self._num_marker_tokens = 0  # This is set only for a second fit.
        self.is_final = not self._scalable_sizes

    def max_tokens_per_item(self) -> int | None:
        """Return the tokens that each scalable item may keep, or None if nothing is to change."""
        num_tokens = count_embeddings(self.full_size) + self._num_marker_tokens
        if self.is_final or not self._budget.must_scale(num_tokens):
            return None
        num_fixed_tokens = num_tokens - sum(self._scalable_sizes)
        return equal_cap(self._scalable_sizes, self._budget.scalable_tokens(num_fixed_tokens))

    def min_tokens(self) -> int:
        """Return a lower bound on the media's final tokens, which allows for a second fit."""
        num_tokens = count_embeddings(self.fitted)
        may_be_refitted = not self.is_final and not self._num_marker_tokens
        if may_be_refitted and self._budget.must_scale(2 * num_tokens):
            return num_tokens // 2
        return num_tokens

    def review(self, decoded: Sequence[MediaItem]) -> None:
        """Make the size final, unless the decoded items show that a second fit is needed."""
        num_tokens = sum(item.num_tokens for item in decoded)
        if self.fitted is self.full_size:
            too_large = self._budget.must_scale(num_tokens)
        else:
            too_large = self._budget.misses_target(num_tokens)
        if self.is_final or self._num_marker_tokens or not too_large:
            self.is_final = True
        else:
            self._num_marker_tokens = max(1, num_tokens - count_embeddings(self.fitted))


def group_by_message(
    items: Sequence[PlannedItem], max_model_len: int, message_tokens: Mapping[int, int]
) -> list[MessageMedia]:
    """Return each message's media. `message_tokens` counts each message's text, by its index."""
    messages = []
    for index, group in groupby(items, lambda item: item.part.message):
        budget = MessageBudget(max_model_len, message_tokens.get(index, 0))
        messages.append(MessageMedia(list(group), budget))
    return messages


def scaling_adjustments(messages: Sequence[MessageMedia]) -> Adjustments:
    """Return which parts were scaled down or lost frames, so that the reply can say so."""
    scaled_media = {}
    dropped_frames = {}
    for message in messages:
        for full_size, fitted in zip(message.full_size, message.fitted, strict=True):
            num_dropped = full_size.plan.num_frames - fitted.plan.num_frames
            if num_dropped:
                dropped_frames[fitted.part.where] = num_dropped
            if num_dropped or fitted.plan.limited or fitted.plan.cost != full_size.plan.cost:
                scaled_media[fitted.part.where] = fitted.plan.cost.size
    return Adjustments(scaled_media, dropped_frames)


def equal_cap(sizes: Sequence[int], total: int) -> int:
    """Return the largest cap on each size under which they sum to at most `total`.

    Small items stay whole, and large ones share the rest evenly. For example, sizes of 900, 10 and
    500 in a total of 210 get a cap of 100, as 100 + 10 + 100 is 210.
    """
    remaining = total
    for index, size in enumerate(sorted(sizes)):
        share = remaining // (len(sizes) - index)
        if size > share:
            return share
        remaining -= size
    return max(sizes, default=0)
