"""Describes Llama 4's tool calls in JSON, which look like this:

`{"name": "zoom", "parameters": {"area": "top"}}`
"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json_arguments

FORMAT = CallFormat(
    tag="<|python_start|>",
    before_name=('{"name": "', '{"type": "function", "name": "'),
    # This includes the next key, because without a tag a name alone could be part of any JSON.
    after_name='", "parameters": ',
    after_arguments="}",
    between_calls=("", "\n", ", ", "; "),
    end_tag="<|python_end|>",
    read_arguments=read_json_arguments,
)
