"""Measures JSON as its bytes arrive, without parsing it. It runs on the thread that reads them."""

import numpy as np

from engine import InvalidRequestError, Settings

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))
# Read as int8, an opening bracket becomes +1 and a closing one -1.
_BRACKETS_TO_DEPTH_CHANGES = bytes.maketrans(b"[{]}", b"\x01\x01\xff\xff")
_DIGITS_TO_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)
# Parsing a number takes time in proportion to the square of its length. So the digits of numbers
# this long have a limit.
_LONG_NUMBER = b"0" * 64

# These are upper bounds of what CPython allocates.
_ELEMENT_BYTES = 48  # This covers a number and its slot in a container.
_CONTAINER_BYTES = 144
_STRING_HEADER_BYTES = 96

# A string's cost is the number of bytes that are allocated for each of its bytes in the JSON.
_ASCII_COST = 1
# Escapes need a second buffer.
_ESCAPED_COST = 3
# One emoji makes every character take four bytes, by way of a copy with smaller characters.
_UNICODE_COST = 8


class JsonMeter:
    """Counts the values, the depth and the memory of a JSON document before it is parsed.

    The decoder would hold the GIL for seconds over a few megabytes of `[],`, and need 25 times
    their size. `parsed_bytes` is an upper bound of what it allocates.

    For example, the chunk `{"a,b":[1,2]}` splits at its quotes into `{`, `a,b` and `:[1,2]}`. Every
    other piece lies outside the strings, which gives `{:[1,2]}`. That has two containers and one
    comma, so three elements. Its brackets change the depth by +1, +1, -1, -1, so the deepest is 2.
    """

    def __init__(self) -> None:
        self.num_elements = 0
        self.max_depth = 0
        self.num_long_digits = 0
        self.parsed_bytes = 0

        # The rest is the state that one chunk leaves for the next.
        self._depth = 0
        self._in_string = False
        self._ends_in_backslash = False
        self._uncounted_digits = b""
        # The tail is all that follows the last quote so far.
        self._tail_length = 0
        self._tail_cost = _ASCII_COST

    def feed(self, chunk: bytes) -> None:
        """Add the next chunk of the document, which may be cut at any byte."""
        if not chunk:
            return
        chunk = self._mask_escapes(chunk)
        pieces = chunk.split(b'"')
        num_quotes = len(pieces) - 1
        first_outside = 1 if self._in_string else 0
        outside_strings = b"".join(pieces[first_outside::2])
        if num_quotes % 2 == 1:
            self._in_string = not self._in_string

        self._count_structure(outside_strings)
        self._count_long_digits(outside_strings)
        self.parsed_bytes += num_quotes * _STRING_HEADER_BYTES // 2
        self._count_text(chunk, pieces)

    def check(self, settings: Settings) -> None:
        """Raise `InvalidRequestError` if the document so far is over a limit."""
        if self.max_depth > settings.max_json_depth:
            raise InvalidRequestError(f"the JSON nests deeper than {settings.max_json_depth}")
        limit = settings.max_json_elements
        if self.num_elements > limit:
            raise InvalidRequestError(f"the JSON has over {limit:,} values")
        if self.num_long_digits > limit:
            raise InvalidRequestError(f"the JSON has over {limit:,} digits in very long numbers")

    def _mask_escapes(self, chunk: bytes) -> bytes:
        """Replace each escaped quote or backslash with a dot, so that every quote is a delimiter.

        An escape keeps its length, and its leading backslash for `_string_cost` to find.
        """
        if self._ends_in_backslash:
            chunk = b"\\" + chunk
        if b"\\" in chunk:
            chunk = chunk.replace(b"\\\\", b"\\.").replace(b'\\"', b"\\.")
            self._ends_in_backslash = chunk.endswith(b"\\")
        return chunk

    def _count_structure(self, outside_strings: bytes) -> None:
        depth_changes = outside_strings.translate(_BRACKETS_TO_DEPTH_CHANGES, _NOT_BRACKETS)
        num_containers = depth_changes.count(1)
        num_elements = outside_strings.count(b",") + num_containers
        self.num_elements += num_elements
        self.parsed_bytes += num_elements * _ELEMENT_BYTES + num_containers * _CONTAINER_BYTES
        if depth_changes:
            depths = self._depth + np.frombuffer(depth_changes, np.int8).cumsum()
            self.max_depth = max(self.max_depth, int(depths.max()))
            self._depth = int(depths[-1])

    def _count_long_digits(self, outside_strings: bytes) -> None:
        """Count digits in whole runs of 64, and carry an unfinished run over to the next chunk."""
        zeroed = self._uncounted_digits + outside_strings.translate(_DIGITS_TO_ZEROS)
        self.num_long_digits += zeroed.count(_LONG_NUMBER) * len(_LONG_NUMBER)
        num_trailing_digits = len(zeroed) - len(zeroed.rstrip(b"0"))
        self._uncounted_digits = _LONG_NUMBER[: num_trailing_digits % len(_LONG_NUMBER)]

    def _count_text(self, chunk: bytes, pieces: list[bytes]) -> None:
        """Add the memory of the chunk's text, where `pieces` is the chunk split at its quotes.

        A string that spans chunks has a cost of its own, so an emoji in a question does not raise
        the cost of a base64 image. All that lies between the first and last quote shares one cost.
        """
        # The first piece continues the tail. If it raises the cost, the earlier bytes pay too.
        first = pieces[0]
        cost = max(self._tail_cost, _string_cost(first))
        self.parsed_bytes += self._tail_length * (cost - self._tail_cost)
        self.parsed_bytes += len(first) * cost
        self._tail_length += len(first)
        self._tail_cost = cost
        if len(pieces) == 1:
            return

        last = pieces[-1]
        middle = chunk[len(first) : len(chunk) - len(last)]
        self.parsed_bytes += len(middle) * _string_cost(middle)
        self._tail_length = len(last)
        self._tail_cost = _string_cost(last)
        self.parsed_bytes += self._tail_length * self._tail_cost


def _string_cost(text: bytes) -> int:
    """Return how many bytes the decoder may allocate for each byte of `text`."""
    if not text.isascii():
        return _UNICODE_COST
    if b"\\" not in text:
        return _ASCII_COST
    return _UNICODE_COST if b"\\u" in text else _ESCAPED_COST
