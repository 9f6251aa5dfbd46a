r"""`<tool_call>\n{"name": "zoom", "arguments": {"area": "top"}}\n</tool_call>`"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json

FORMAT = CallFormat(
    tag="<tool_call>",
    firsts=("\n",),
    starts=('{"name": "',),
    after_name='"',
    before_arguments=', "arguments": ',
    tail="}\n</tool_call>",
    between=("\n<tool_call>\n",),
    read=read_json,
)
