"""Describes how a model writes its tool calls, and which calls a request allows.

These are frozen records, which the grammar's writer and the parser share across threads.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import msgspec

from frontends._server.tool_calls.cursor import Cursor, Parsing


class Notation(msgspec.Struct, frozen=True, kw_only=True):
    """The syntax of an object and its values. The defaults describe JSON.

    An object is `opening (before_key key after_key value after_value)* closing`, with `separator`
    between its members. The model may leave out a space that ends `after_key` or `separator`.
    """

    opening: str = "{"
    closing: str = "}"
    before_key: str = ""
    after_key: str = ": "
    separator: str = ", "
    # Keys that match this pattern are written without quotes. Other keys are written as strings.
    bare_key: str | None = None
    # If these are set, a string is bare: it stands between these two marks, and has no escapes.
    quotes: tuple[str, str] | None = None
    # This follows every value but a bare string, whose closing quote takes its place.
    after_value: str = ""
    # Nested objects and arrays have this notation, if theirs differs.
    inner: "Notation | None" = None


class Function(msgspec.Struct, frozen=True):
    """A function that the model may call, with the JSON schema of its arguments."""

    name: str
    schema: dict[str, Any]
    # A keyword that cannot be enforced is refused if the function is strict, and else ignored.
    strict: bool
    # Errors give this as the schema's path in the request.
    path: str
    # A parser of tagged arguments needs each one's JSON types. None stands for any unlisted key.
    argument_types: Mapping[str | None, set[str]] = {}


class CallFormat(msgspec.Struct, frozen=True, kw_only=True):
    """The syntax of one family's tool calls. A tuple lists the ways to write one thing.

        calls = tag after_tag call (between_calls call)* after_calls end_tag?
        call  = before_name name after_name before_arguments arguments after_arguments

    For example, Mistral's JSON format divides like this:

        [TOOL_CALLS]  [          {"name": "   zoom  "           , "arguments":    {}
        tag           after_tag  before_name  name  after_name  before_arguments  arguments

        }                ]
        after_arguments  after_calls
    """

    tag: str
    after_tag: tuple[str, ...] = ("",)
    before_name: tuple[str, ...] = ("",)
    after_name: str  # It is never empty, as one name may start with another.
    before_arguments: str = ""
    notation: Notation = Notation()
    after_arguments: str = ""
    between_calls: tuple[str, ...]
    after_calls: str = ""
    end_tag: str | None = None  # In a format that has one, the model may leave out both tags.
    # This reads one call's arguments from the cursor, and writes them as JSON.
    read_arguments: Callable[[Cursor, Function, Callable[[str], None]], Parsing[None]]

    @property
    def is_list(self) -> bool:
        """Whether the calls are the items of one list, so that no text can stand between them."""
        return bool(self.after_calls)

    def leads(self) -> list[str]:
        """Return every text that may stand between the tag and the first function's name."""
        return [first + second for first in self.after_tag for second in self.before_name]


class Offer(msgspec.Struct, frozen=True):
    """The calls that one request allows. `with_grammar` fills in the last three fields."""

    format: CallFormat
    # These are the ids of those marks of the format that are special tokens.
    special_tokens: Mapping[str, int]
    functions: Sequence[Function]
    required: bool  # The reply must call a function.
    parallel: bool  # The reply may have several calls.
    # If this is set, a reply without calls must fit its schema.
    answer: Function | None = None
    # This is the Lark grammar for `SamplingParams`.
    grammar: str = ""
    # This is for `Job.names`. It maps paths in the grammar to the caller's fields.
    names: Mapping[str, str] = {}
    # These are the paths of the schema keywords that the grammar does not enforce.
    ignored: Sequence[str] = ()
