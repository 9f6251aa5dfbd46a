"""Describes Gemma 4's tool calls, which look like this:

`<|tool_call>call:zoom{area:<|"|>top<|"|>,level:2}<tool_call|>`
"""

from msgspec.structs import replace

from frontends._server.tool_calls.format import CallFormat, Notation
from frontends._server.tool_calls.values import BARE_KEY, read_value

_QUOTE = '<|"|>'
_OBJECT = Notation(after_key=":", separator=",", bare_key=BARE_KEY, quotes=(_QUOTE, _QUOTE))

FORMAT = CallFormat(
    tag="<|tool_call>",
    before_name=("call:",),
    after_name="{",
    notation=replace(_OBJECT, opening="", inner=_OBJECT),
    after_arguments="<tool_call|>",
    between_calls=("<|tool_call>",),
    read_arguments=lambda cursor, function, write: read_value(cursor, write, _QUOTE, opened=True),
)
