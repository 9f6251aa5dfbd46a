"""`{"name": "zoom", "parameters": {"area": "top"}}`"""

from frontends._server.tool_calls.format import Format
from frontends._server.tool_calls.values import read_json

FORMAT = Format(
    tag="<|python_start|>",
    heads=('{"name": "%s", "parameters": ', '{"type": "function", "name": "%s", "parameters": '),
    tail="}",
    between=("", "\n", ", ", "; "),
    end_tag="<|python_end|>",
    read=read_json,
)
