"""Describes LFM2's tool calls, which have Llama 4's Python syntax, but always stand between tags:

`<|tool_call_start|>[zoom(area="top", level=2), clock()]<|tool_call_end|>`
"""

from msgspec.structs import replace

from frontends._server.tool_calls.formats import llama4_pythonic

FORMAT = replace(
    llama4_pythonic.FORMAT,
    tag="<|tool_call_start|>",
    after_calls="]<|tool_call_end|>",
    end_tag=None,
)
