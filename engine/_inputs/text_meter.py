"""Measures a prompt's text while it is read, so that a huge one is refused before it costs much.

It runs in a worker. Whatever a chat template could print counts: strings, numbers, and the
indentation of nested values.
"""

from engine._api.errors import ContextLengthError
from engine._inputs.fitting import Room
from engine._inputs.truncation import Shaping
from engine._models.tokenizer import Tokenizer

MOST_COUNTED = 1 << 22  # characters or tokens of a prompt that is only counted, or will be cut
_CHARACTERS_A_TOKEN = 16  # No real text has more on average.
# Bytes for the copies that rendering makes, and for the token ids.
_BYTES_A_CHARACTER = 48
_BYTES_A_VALUE = 256
# A text that needs no more than this is not counted, as each worker holds only one at a time.
UNRESERVED_BYTES = 12 << 20


class NeedsMemory(Exception):
    """The text may be rendered only once `size` bytes have been reserved for it."""

    def __init__(self, size: int) -> None:
        self.size = size


class TextMeter:
    def __init__(self, tokenizer: Tokenizer, shaping: Shaping) -> None:
        self._tokenizer = tokenizer
        self._shaping = shaping
        self._room = Room(shaping.room.context)
        self._characters = 0
        self._values = 0

    def add(self, characters: int) -> None:
        """Count one more value. Raise if the prompt is now sure to be too long."""
        self._characters += characters
        self._values += 1
        least = max(self._tokenizer.least_tokens(self._characters), self._values // 4)
        if self._characters + 64 * self._values <= MOST_COUNTED:
            self._shaping.check(least)
        else:
            self._room.check(least)
            self.check_length(self._characters)

    def check_length(self, characters: int) -> None:
        most = max(MOST_COUNTED, _CHARACTERS_A_TOKEN * self._room.context)
        if characters > most:
            why = f"its text has over {most:,} characters"
            raise ContextLengthError(self._room.overflow(why), "messages")

    def check_memory(self, reserved: int) -> None:
        size = _BYTES_A_CHARACTER * self._characters + _BYTES_A_VALUE * self._values
        if size > max(reserved, UNRESERVED_BYTES):
            raise NeedsMemory(size)
