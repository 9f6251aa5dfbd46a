"""Escapes the special tokens in a caller's values, and measures them. It runs in a text worker."""

from collections.abc import Callable
from typing import Any

_INDENT_PER_LEVEL = 4  # Some templates print a value as JSON, indented by so many characters.


class Escaper:
    """Copies a JSON value with each of its strings escaped.

    Before it copies a value, it tells `count` how many characters that may take in a prompt. So
    `count` can raise before a huge value has cost much.
    """

    def __init__(self, escape: Callable[[str], str], count: Callable[[int], None]) -> None:
        self._escape = escape
        self._count = count

    def __call__(self, value: Any, depth: int = 0) -> Any:
        """Return the escaped copy of a value that lies `depth` levels inside another."""
        indent = _INDENT_PER_LEVEL * depth
        if isinstance(value, str):
            self._count(indent + len(value))
            return self._escape(value)
        num_digits = value.bit_length() // 3 if isinstance(value, int) else 0
        self._count(indent + num_digits)
        if isinstance(value, dict):
            return {self(key): self(inner, depth + 1) for key, inner in value.items()}
        if isinstance(value, list | tuple):
            return [self(item, depth + 1) for item in value]
        return value
