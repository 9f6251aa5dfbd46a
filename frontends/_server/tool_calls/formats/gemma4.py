"""`<|tool_call>call:zoom{area:<|"|>top<|"|>,level:2}<tool_call|>`"""

from msgspec.structs import replace

from frontends._server.tool_calls.format import CallFormat, Notation
from frontends._server.tool_calls.values import BARE_KEY, read_value

_QUOTE = '<|"|>'
_OBJECT = Notation(after_key=":", separator=",", bare_key=BARE_KEY, quotes=(_QUOTE, _QUOTE))

FORMAT = CallFormat(
    tag="<|tool_call>",
    starts=("call:",),
    after_name="{",
    notation=replace(_OBJECT, opening="", inner=_OBJECT),
    tail="<tool_call|>",
    between=("<|tool_call>",),
    read=lambda text, function, write: read_value(text, write, _QUOTE, opened=True),
)
