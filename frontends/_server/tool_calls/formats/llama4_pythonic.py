"""Describes Llama 4's tool calls in Python's syntax, which look like this:

`[zoom(area="top", level=2), clock()]`
"""

from frontends._server.tool_calls.format import CallFormat, Notation
from frontends._server.tool_calls.values import BARE_KEY, read_value

FORMAT = CallFormat(
    tag="<|python_start|>",
    after_tag=("[",),
    after_name="(",
    notation=Notation(opening="", closing=")", after_key="=", bare_key=BARE_KEY, inner=Notation()),
    between_calls=(", ", ","),
    after_calls="]",
    end_tag="<|python_end|>",
    read_arguments=lambda cursor, function, write: read_value(cursor, write, opened=True),
)
