"""Describes GLM's tool calls without line breaks, which look like this:

`<tool_call>zoom<arg_key>area</arg_key><arg_value>top</arg_value></tool_call>`


Only the `<` of the next tag ends a name. So in this format, every tag that can follow a name gives
its `<` to the mark before it.
"""

from functools import partial

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.tagged_arguments import read_tagged_arguments, tagged_notation

_NOTATION = tagged_notation(
    before_key="arg_key>", after_key="</arg_key><arg_value>", after_value="</arg_value><"
)

FORMAT = CallFormat(
    tag="<tool_call>",
    after_name="<",
    notation=_NOTATION,
    after_arguments="/tool_call>",
    between_calls=("<tool_call>",),
    read_arguments=partial(read_tagged_arguments, _NOTATION, "/tool_call>"),
)
