r"""Describes Qwen's tool calls in JSON, which look like this:

`<tool_call>\n{"name": "zoom", "arguments": {"area": "top"}}\n</tool_call>`
"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json_arguments

FORMAT = CallFormat(
    tag="<tool_call>",
    after_tag=("\n",),
    before_name=('{"name": "',),
    after_name='"',
    before_arguments=', "arguments": ',
    after_arguments="}\n</tool_call>",
    between_calls=("\n<tool_call>\n",),
    read_arguments=read_json_arguments,
)
