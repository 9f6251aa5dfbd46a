"""Describes Mistral's tool calls, which look like this:

`[TOOL_CALLS]zoom[ARGS]{"area": "top"}`
"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json_arguments

FORMAT = CallFormat(
    tag="[TOOL_CALLS]",
    after_name="[ARGS]",
    between_calls=("[TOOL_CALLS]",),
    read_arguments=read_json_arguments,
)
