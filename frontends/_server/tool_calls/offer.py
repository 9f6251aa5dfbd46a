"""Offers functions to the loaded model. This is where a protocol starts."""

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
    required: bool,
    parallel: bool,
    answer: Function | None = None,
) -> Offer:
    """A model with no known format is told of the tools in words, and can be made to call one.

    Its grammar then borrows Qwen's marks. Nothing that it writes freely is ever read as a call.
    """
    info = model_info(engine)
    if info.tool_call_format is None and not required:
        raise InvalidRequestError(
            "this model's chat template has no tools, or an unknown format of calls, so the model "
            "cannot decide whether to call one; "
            'use "required" (in /v1/messages, "any"), a named choice or "none"',
            "tool_choice",
        )
    form = resolve_name(f"{__package__}.formats.{info.tool_call_format or 'qwen'}:FORMAT")
    # A model that was not trained to call tools does not know when to stop calling them.
    parallel = parallel and info.tool_call_format is not None
    return with_grammar(Offer(form, info.tool_call_tokens, functions, required, parallel, answer))


def show_tools(
    engine: Engine, messages: list[_Json], tools: list[_Json]
) -> tuple[list[_Json], list[_Json] | None]:
    """The messages and the `tools` for the engine. Both are in the form of OpenAI's chat."""
    if model_info(engine).tool_call_format is not None or not messages:
        return messages, tools
    functions = "\n".join(msgspec.json.encode(tool["function"]).decode() for tool in tools)
    about = f"You can call these functions:\n{functions}\n\n"
    return [_opened_with(about, messages[0]), *messages[1:]], None


def _opened_with(text: str, message: _Json) -> _Json:
    """No part moves, so that errors still name the caller's own."""
    content = typed(message.get("content"), str | list[_Json] | None, "messages[0].content")
    if content is None and message.get("role") == "user":
        return message  # for the engine to refuse
    if not isinstance(content, list):
        return {**message, "content": text + (content or "")}
    for at, part in enumerate(content):
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            opened = {**part, "text": text + part["text"]}
            return {**message, "content": [*content[:at], opened, *content[at + 1 :]]}
    return {**message, "content": [*content, {"type": "text", "text": text}]}
