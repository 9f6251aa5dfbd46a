r"""Describes GLM's tool calls, which look like this:

`<tool_call>zoom\n<arg_key>area</arg_key>\n<arg_value>top</arg_value>\n</tool_call>`
"""

from functools import partial

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.tagged_arguments import read_tagged_arguments, tagged_notation

_NOTATION = tagged_notation(
    before_key="<arg_key>", after_key="</arg_key>\n<arg_value>", after_value="</arg_value>\n"
)

FORMAT = CallFormat(
    tag="<tool_call>",
    after_name="\n",
    notation=_NOTATION,
    after_arguments="</tool_call>",
    between_calls=("\n<tool_call>",),
    read_arguments=partial(read_tagged_arguments, _NOTATION, "</tool_call>"),
)
