"""Describes Mistral's tool calls as a JSON list, which look like this:

`[TOOL_CALLS][{"name": "zoom", "arguments": {"area": "top"}}]`
"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json_arguments

FORMAT = CallFormat(
    tag="[TOOL_CALLS]",
    after_tag=("[", " ["),  # SentencePiece starts a text with a space.
    before_name=('{"name": "',),
    after_name='"',
    before_arguments=', "arguments": ',
    after_arguments="}",
    between_calls=(", ",),
    after_calls="]",
    read_arguments=read_json_arguments,
)
