"""What says how a model writes its calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from frontends._server.tool_calls.cursor import Cursor, Steps


class Notation(msgspec.Struct, frozen=True):
    """How an object and its values are written. By default, as JSON.

    A space that ends `after_key` or `separator` may be left out.
    """

    opening: str = "{"
    closing: str = "}"
    before_key: str = ""
    after_key: str = ": "
    separator: str = ", "
    bare_key: str | None = None  # a pattern. Other keys are written as strings
    quotes: tuple[str, str] | None = None  # around a string that has no escapes
    after_value: str = ""  # unless it is such a string
    inner: "Notation | None" = None  # of the objects and arrays in it, if that differs


class Function(msgspec.Struct, frozen=True):
    """`where` names the schema in errors. Only `strict` refuses what cannot be enforced."""

    name: str
    schema: dict[str, Any]
    strict: bool
    where: str
    argument_types: Mapping[str | None, set[str]] = {}  # for a notation whose strings are bare


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """Calls are `tag first call (between call)* last end_tag?`.

    Each is `start name after_name before_arguments arguments tail`, and its head is the first
    three of those. A tuple holds the ways to write one thing.
    """

    tag: str
    firsts: tuple[str, ...] = ("",)
    starts: tuple[str, ...] = ("",)
    after_name: str  # It is never empty, as one name may start with another.
    before_arguments: str = ""
    notation: Notation = Notation()
    tail: str = ""
    between: tuple[str, ...]
    last: str = ""
    end_tag: str | None = None  # with this, both tags may be left out
    # Reads one call's arguments, and writes them as JSON.
    read: Callable[[Cursor, Function, Callable[[str], None]], Steps[None]]


class Offer(msgspec.Struct, frozen=True):
    """What a reply may be."""

    format: CallFormat
    tokens: Mapping[str, int]  # the format's marks that are special tokens
    functions: Sequence[Function]
    required: bool
    parallel: bool
    answer: Function | None = None  # the schema of a reply without calls, if it has one
    grammar: str = ""  # for `SamplingParams`
    names: Mapping[str, str] = {}  # for `Job`: from places in the grammar to the caller's fields
    ignored: Sequence[str] = ()  # the places of the keywords that the grammar does not enforce
