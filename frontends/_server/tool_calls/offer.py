"""Offers functions to the loaded model. A protocol's support for tools starts here.

Writing a grammar can take seconds, so this runs in the worker thread that reads the request.
"""

from collections.abc import Sequence
from pkgutil import resolve_name
from typing import Any

import msgspec

from engine import Engine, InvalidRequestError
from frontends._server.errors import typed
from frontends._server.status import model_info
from frontends._server.tool_calls.format import Function, Offer
from frontends._server.tool_calls.grammar import with_grammar

_Json = dict[str, Any]


def make_offer(
    engine: Engine,
    functions: Sequence[Function],
    *,
    required: bool,
    parallel: bool,
    answer: Function | None = None,
) -> Offer:
    """Return an offer of these functions in the model's format, with its grammar.

    A model with no known format can only be forced to call, and its grammar then borrows Qwen's
    format. Nothing that such a model writes freely is ever read as a call.
    """
    info = model_info(engine)
    has_format = info.tool_call_format is not None
    if not has_format and not required:
        raise InvalidRequestError(
            "this model's chat template has no tools, or an unknown format of calls, so the model "
            "cannot decide whether to call one; "
            'use "required" (in /v1/messages, "any"), a named choice or "none"',
            "tool_choice",
        )
    format_name = info.tool_call_format or "qwen"
    offer = Offer(
        format=resolve_name(f"{__package__}.formats.{format_name}:FORMAT"),
        special_tokens=info.tool_call_tokens,
        functions=functions,
        required=required,
        # A model that was not trained to call tools does not know when to stop calling them.
        parallel=parallel and has_format,
        answer=answer,
    )
    return with_grammar(offer)


def show_tools(
    engine: Engine, messages: list[_Json], tools: list[_Json]
) -> tuple[list[_Json], list[_Json] | None]:
    """Return the messages and the `tools` for the engine, both in the form of OpenAI's chat.

    A model with no known format is told of the tools in words, at the start of the first message.
    """
    if model_info(engine).tool_call_format is not None or not messages:
        return messages, tools
    functions = "\n".join(msgspec.json.encode(tool["function"]).decode() for tool in tools)
    introduction = f"You can call these functions:\n{functions}\n\n"
    return [_prepend_text(introduction, messages[0]), *messages[1:]], None


def _prepend_text(text: str, message: _Json) -> _Json:
    """Return a copy of the message whose text starts with `text`.

    No content part changes its index, so that an error still names the part that the caller sent.
    """
    content = typed(message.get("content"), str | list[_Json] | None, "messages[0].content")
    if content is None and message.get("role") == "user":
        return message  # The engine will refuse it.
    if not isinstance(content, list):
        return {**message, "content": text + (content or "")}
    parts = list(content)
    for index, part in enumerate(parts):
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            parts[index] = {**part, "text": text + part["text"]}
            break
    else:
        parts.append({"type": "text", "text": text})
    return {**message, "content": parts}
