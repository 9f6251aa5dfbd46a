"""`[TOOL_CALLS][{"name": "zoom", "arguments": {"area": "top"}}]`"""

from frontends._server.tool_calls.format import CallFormat
from frontends._server.tool_calls.values import read_json

FORMAT = CallFormat(
    tag="[TOOL_CALLS]",
    firsts=("[", " ["),  # SentencePiece starts a text with a space
    starts=('{"name": "',),
    after_name='"',
    before_arguments=', "arguments": ',
    tail="}",
    between=(", ",),
    last="]",
    read=read_json,
)
