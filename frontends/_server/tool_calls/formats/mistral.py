"""`[TOOL_CALLS]zoom[ARGS]{"area": "top"}`"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json

FORMAT = CallFormat(
    tag="[TOOL_CALLS]", after_name="[ARGS]", between=("[TOOL_CALLS]",), read=read_json
)
