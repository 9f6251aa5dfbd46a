"""Measures JSON as its bytes arrive, without building anything."""

import numpy as np

from engine import InvalidRequestError, Settings

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
_STEPS = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DIGITS = bytes.maketrans(b"123456789", b"0" * 9)
# Parsing a number takes time in proportion to the square of its length. So the digits of numbers
# this long have a limit.
_LONG_NUMBER = b"0" * 64
# Bytes that CPython needs at most for a number and its slot, a dict or list, and a string's header.
_ELEMENT, _CONTAINER, _STRING = 48, 144, 96
# Bytes for each byte of a string. Escapes take a second buffer, and one emoji makes every
# character four bytes wide, by way of a narrower copy.
_PLAIN, _ESCAPED, _WIDE = 1, 3, 8


class JsonGauge:
    """The decoder would hold the GIL for seconds over a few megabytes of `[],`, and need 25 times
    their size. `parsed_bytes` is at least what it allocates."""

    def __init__(self) -> None:
        self.elements = self.deepest = self.parsed_bytes = self._depth = 0
        self.long_digits = 0
        self._in_string = self._escaped = False
        self._digits = b""  # that ended the last chunk, and are not counted yet
        self._open_length, self._open_width = 0, _PLAIN  # of what follows the last quote

    def feed(self, chunk: bytes) -> None:
        if not chunk:
            return
        if self._escaped or b"\\" in chunk:
            # Of the same length, and still with a backslash for `_width` to find.
            chunk = (b"\\" * self._escaped + chunk).replace(b"\\\\", b"\\.").replace(b'\\"', b"\\.")
            self._escaped = chunk.endswith(b"\\")
        pieces = chunk.split(b'"')
        outside = b"".join(pieces[self._in_string :: 2])
        self._in_string ^= len(pieces) % 2 == 0
        brackets = outside.translate(_STEPS, _NOT_BRACKETS)
        containers = brackets.count(1)
        elements = outside.count(b",") + containers
        self.elements += elements
        self.long_digits += self._long_digits(outside)
        self.parsed_bytes += elements * _ELEMENT + containers * _CONTAINER
        self.parsed_bytes += (len(pieces) - 1) * _STRING // 2
        self._weigh_text(chunk, pieces)
        if brackets:
            depths = self._depth + np.frombuffer(brackets, np.int8).cumsum()
            self.deepest, self._depth = max(self.deepest, int(depths.max())), int(depths[-1])

    def _long_digits(self, outside: bytes) -> int:
        digits = self._digits + outside.translate(_DIGITS)
        at_end = len(digits) - len(digits.rstrip(b"0"))
        self._digits = _LONG_NUMBER[: at_end % len(_LONG_NUMBER)]
        return digits.count(_LONG_NUMBER) * len(_LONG_NUMBER)

    def _weigh_text(self, chunk: bytes, pieces: list[bytes]) -> None:
        """A long string has its own width, so an emoji in a question does not widen an image."""
        first, last = pieces[0], pieces[-1]
        width = max(self._open_width, _width(first))
        self.parsed_bytes += self._open_length * (width - self._open_width) + len(first) * width
        self._open_length, self._open_width = self._open_length + len(first), width
        if len(pieces) > 1:
            between = chunk[len(first) : len(chunk) - len(last)]
            self._open_length, self._open_width = len(last), _width(last)
            self.parsed_bytes += len(between) * _width(between) + len(last) * self._open_width

    def check(self, settings: Settings) -> None:
        if self.deepest > settings.max_json_depth:
            raise InvalidRequestError(f"the JSON nests deeper than {settings.max_json_depth}")
        most = settings.max_json_elements
        if self.elements > most:
            raise InvalidRequestError(f"the JSON has over {most:,} values")
        if self.long_digits > most:
            raise InvalidRequestError(f"the JSON has over {most:,} digits in very long numbers")


def _width(text: bytes) -> int:
    if not text.isascii():
        return _WIDE
    if b"\\" not in text:
        return _PLAIN
    return _WIDE if b"\\u" in text else _ESCAPED
