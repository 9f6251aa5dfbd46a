"""Measures a prompt's text while it is read, so that a huge one is refused before it costs much.

It runs in a worker. Whatever a chat template could print counts: strings, numbers, and the
indentation of nested values.
"""

from engine._api.errors import ContextLengthError
from engine._inputs.length.token_budget import TokenBudget
from engine._inputs.length.truncation import Truncation
from engine._models.tokenizer import Tokenizer

# A prompt that is only counted, or will be truncated, may have this many characters or tokens.
MAX_COUNTED_LENGTH = 1 << 22
_MAX_CHARACTERS_PER_TOKEN = 16  # No real text has more on average.
# These bytes cover the copies that rendering makes, and the token ids.
_BYTES_PER_CHARACTER = 48
_BYTES_PER_VALUE = 256
# A text that needs no more than this reserves nothing, as each worker holds only one at a time.
UNRESERVED_BYTES = 12 << 20


class NeedsMemory(Exception):
    """The text may be rendered only once `size` bytes have been reserved for it."""

    def __init__(self, size: int) -> None:
        self.size = size


class TextMeter:
    """Counts the values and characters of one prompt, for which `reserved_bytes` are reserved."""

    def __init__(self, tokenizer: Tokenizer, truncation: Truncation, reserved_bytes: int) -> None:
        self._tokenizer = tokenizer
        self._truncation = truncation
        self._reserved_bytes = reserved_bytes
        self._whole_context = TokenBudget(truncation.budget.max_model_len)
        self._num_characters = 0
        self._num_values = 0

    def add(self, num_characters: int) -> None:
        """Count one more value. Raise if the prompt is now sure to be too long."""
        self._num_characters += num_characters
        self._num_values += 1
        min_tokens = max(self._tokenizer.least_tokens(self._num_characters), self._num_values // 4)
        if self._num_characters + 64 * self._num_values <= MAX_COUNTED_LENGTH:
            self._truncation.check(min_tokens)
        else:
            # At this size, even a prompt that is only counted or truncated must be able to fit.
            self._whole_context.check(min_tokens)
            self.check_length(self._num_characters)

    def check_length(self, num_characters: int) -> None:
        """Raise if no prompt may have this many characters."""
        max_model_len = self._whole_context.max_model_len
        limit = max(MAX_COUNTED_LENGTH, _MAX_CHARACTERS_PER_TOKEN * max_model_len)
        if num_characters > limit:
            reason = f"its text has over {limit:,} characters"
            raise ContextLengthError(self._whole_context.overflow_message(reason), "messages")

    def check_memory(self) -> None:
        """Raise `NeedsMemory` if rendering what was counted needs more than has been reserved."""
        size = _BYTES_PER_CHARACTER * self._num_characters + _BYTES_PER_VALUE * self._num_values
        if size > max(self._reserved_bytes, UNRESERVED_BYTES):
            raise NeedsMemory(size)
