"""`<tool_call>zoom<arg_key>area</arg_key><arg_value>top</arg_value></tool_call>`

Only the next tag's bracket ends a name. So here each such bracket belongs to what precedes it.
"""

from functools import partial

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.tagged_arguments import read_tagged, tagged

_NOTATION = tagged("arg_key>", "</arg_key><arg_value>", "</arg_value><")

FORMAT = CallFormat(
    tag="<tool_call>",
    after_name="<",
    notation=_NOTATION,
    tail="/tool_call>",
    between=("<tool_call>",),
    read=partial(read_tagged, _NOTATION, "/tool_call>"),
)
