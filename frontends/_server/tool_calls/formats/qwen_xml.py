r"""Describes Qwen's tool calls in XML, which look like this:

`<tool_call>\n<function=zoom>\n<parameter=by>\n2\n</parameter>\n</function>\n</tool_call>`
"""

from functools import partial

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.tagged_arguments import read_tagged_arguments, tagged_notation

_NOTATION = tagged_notation(
    before_key="<parameter=", after_key=">\n", after_value="\n</parameter>\n"
)

FORMAT = CallFormat(
    tag="<tool_call>",
    after_tag=("\n",),
    before_name=("<function=",),
    after_name=">",
    before_arguments="\n",
    notation=_NOTATION,
    after_arguments="</function>\n</tool_call>",
    between_calls=("\n<tool_call>\n",),
    read_arguments=partial(read_tagged_arguments, _NOTATION, "</function>"),
)
