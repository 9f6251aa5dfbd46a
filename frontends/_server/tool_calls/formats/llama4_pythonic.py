"""`[zoom(area="top", level=2), clock()]`"""

from frontends._server.tool_calls.format import CallFormat, Notation
from frontends._server.tool_calls.values import BARE_KEY, read_value

FORMAT = CallFormat(
    tag="<|python_start|>",
    firsts=("[",),
    after_name="(",
    notation=Notation("", ")", after_key="=", bare_key=BARE_KEY, inner=Notation()),
    between=(", ", ","),
    last="]",
    end_tag="<|python_end|>",
    read=lambda text, function, write: read_value(text, write, opened=True),
)
