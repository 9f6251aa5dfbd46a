r"""`<tool_call>\n<function=zoom>\n<parameter=by>\n2\n</parameter>\n</function>\n</tool_call>`"""

from functools import partial

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.tagged_arguments import read_tagged, tagged

_NOTATION = tagged("<parameter=", ">\n", "\n</parameter>\n")

FORMAT = CallFormat(
    tag="<tool_call>",
    firsts=("\n",),
    starts=("<function=",),
    after_name=">",
    before_arguments="\n",
    notation=_NOTATION,
    tail="</function>\n</tool_call>",
    between=("\n<tool_call>\n",),
    read=partial(read_tagged, _NOTATION, "</function>"),
)
