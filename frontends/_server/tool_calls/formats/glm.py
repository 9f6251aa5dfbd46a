r"""`<tool_call>zoom\n<arg_key>area</arg_key>\n<arg_value>top</arg_value>\n</tool_call>`"""

from functools import partial

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.tagged_arguments import read_tagged, tagged

_NOTATION = tagged("<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>\n")

FORMAT = CallFormat(
    tag="<tool_call>",
    after_name="\n",
    notation=_NOTATION,
    tail="</tool_call>",
    between=("\n<tool_call>",),
    read=partial(read_tagged, _NOTATION, "</tool_call>"),
)
