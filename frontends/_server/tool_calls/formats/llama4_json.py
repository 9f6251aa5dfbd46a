"""`{"name": "zoom", "parameters": {"area": "top"}}`"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json

FORMAT = CallFormat(
    tag="<|python_start|>",
    starts=('{"name": "', '{"type": "function", "name": "'),
    after_name='", "parameters": ',  # Without a tag, a name alone could be part of any JSON.
    tail="}",
    between=("", "\n", ", ", "; "),
    end_tag="<|python_end|>",
    read=read_json,
)
