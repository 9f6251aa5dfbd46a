"""Tells a model about tools, and holds its calls to one form with a grammar.

The form is Qwen's. Other models are held to it too, so one parser reads them all.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

import msgspec

from engine import Engine, InvalidRequestError, UnavailableError
from frontends._openai.fields import Json, Shape, read_as
from frontends._server.errors import typed

TAG = "<tool_call>"
BEFORE_NAME, BEFORE_ARGUMENTS, CLOSING = '\n{"name": "', '", "arguments": ', "}\n</tool_call>"


class _Function(Shape, frozen=True, omit_defaults=True):
    no_effect = (
        "cache_control",
        "output_schema",
        "defer_loading",
        "allowed_callers",
        "async",
        "type",
        "return",
    )
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(Shape, frozen=True):
    no_effect = ("cache_control",)
    type: Literal["function"]
    function: _Function


class _Subset(Shape, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Allowed(Shape, frozen=True):
    type: str
    allowed_tools: _Subset


Tools = Annotated[tuple[_Tool, ...], msgspec.Meta(max_length=128)]


class Offer(msgspec.Struct, frozen=True):
    """The model is `shown` some tools, and may call the `allowed` ones."""

    shown: Sequence[_Tool]
    allowed: Sequence[_Function]
    required: bool
    parallel: bool

    def grammar(self, answer: Json | None, strict: bool) -> str:
        """`answer` is the schema of a reply without calls, if it has one, and `strict` is its."""
        tag, next_tag = _quoted(TAG), _quoted("\n" + TAG)
        calls = f"call ({next_tag} call)*" if self.parallel else "call"
        if self.required:
            rules = [f"start: {tag} {calls}"]
        elif answer is not None:
            rules = [f"start: answer | {tag} {calls}", f"answer: {_json(answer, strict)}"]
        else:
            rules = [
                f"start: TEXT | lead {calls}",
                f"lead[lazy]: TEXT {tag}",
                r"TEXT: /(.|\n)*/",
            ]
        options = []
        for number, function in enumerate(self.allowed):
            head = _quoted(BEFORE_NAME + function.name + BEFORE_ARGUMENTS)
            options.append(f"{head} arguments{number}")
            schema = _json(self._arguments(function), bool(function.strict))
            rules.append(f"arguments{number}: {schema}")
        return "\n".join([*rules, f"call: ({' | '.join(options)}) {_quoted(CLOSING)}"])

    def names(self) -> dict[str, str]:
        """From the engine's name for a place in the grammar to the caller's."""
        places = {tool.function.name: index for index, tool in enumerate(self.shown)}
        return {"grammar": "tools"} | {
            f"grammar.arguments{number}.": f"tools[{places[function.name]}].function.parameters."
            for number, function in enumerate(self.allowed)
        }

    def _arguments(self, function: _Function) -> Json:
        if not (self.required or function.strict):
            return {"type": "object"}  # a schema would also fix the order of the keys
        schema = {"type": "object", **(function.parameters or {"properties": {}})}
        # A schema allows keys that it does not list, but a function does not take them.
        closed = "properties" in schema and not schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"}
        return {"additionalProperties": False, **schema} if closed else schema


def _quoted(text: str) -> str:
    return json.dumps(text)


def _json(schema: Json, strict: bool) -> str:
    """Unless `strict`, a keyword that cannot be enforced is passed over."""
    # No line breaks: the parser relies on that, and a small model can get lost in white space.
    options = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
    return "%json " + json.dumps({**schema, "x-guidance": {**options, "lenient": not strict}})


def read_offer(tools: Sequence[_Tool], choice: object, parallel: bool) -> Offer | None:
    """None if the model may call nothing."""
    functions = {tool.function.name: tool.function for tool in tools}
    if len(functions) < len(tools):
        raise InvalidRequestError("two tools have the same name", "tools")
    if not isinstance(choice, dict):
        mode, chosen = typed(choice, Literal["none", "auto", "required"], "tool_choice"), tools
    elif choice.get("type") == "allowed_tools":
        subset = read_as(choice, _Allowed, "tool_choice").allowed_tools
        mode, chosen = subset.mode, subset.tools
    else:
        mode, chosen, parallel = "required", [read_as(choice, _Tool, "tool_choice")], False
    names = dict.fromkeys(tool.function.name for tool in chosen)
    if unknown := names.keys() - functions.keys():
        raise InvalidRequestError(f"{min(unknown)!r} is not in tools", "tool_choice")
    if mode == "required" and not names:
        raise InvalidRequestError("there is no tool to call", "tool_choice")
    if mode == "none" or not names:
        return None
    return Offer(tools, [functions[name] for name in names], mode == "required", parallel)


def from_functions(functions: object, choice: object) -> Json:
    """The fields that stand for the older `functions` and `function_call`."""
    tools = [{"type": "function", "function": f} for f in typed(functions, list[Any], "functions")]
    if isinstance(choice, dict):
        choice = {"type": "function", "function": choice}
    return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": False}


def fit_to_model(
    engine: Engine, messages: list[Json], offer: Offer | None
) -> tuple[list[Json], list[Json] | None, Offer | None]:
    """The messages and the tools for the chat template, and the offer that the model can take."""
    if offer is None or not messages:
        return messages, None, offer
    if engine.info is None:
        raise UnavailableError("the model is not loaded")
    if engine.info.tool_call_format is not None:
        return messages, [msgspec.to_builtins(tool) for tool in offer.shown], offer
    if not offer.required:
        raise InvalidRequestError(
            "this model's chat template has no tools, so it cannot decide whether to call one; "
            'use "required", a named choice or "none"',
            "tool_choice",
        )
    functions = "\n".join(msgspec.json.encode(tool.function).decode() for tool in offer.shown)
    about = f"You can call these functions:\n{functions}\n\n"
    messages = [_opened_with(about, messages[0]), *messages[1:]]
    # A model that was not trained to call tools does not know when to stop calling them.
    return messages, None, msgspec.structs.replace(offer, parallel=False)


def _opened_with(text: str, message: Json) -> Json:
    """No part moves, so that errors still name the caller's own."""
    content = typed(message.get("content"), str | list[Json] | None, "messages[0].content")
    if content is None and message.get("role") == "user":
        return message  # for the engine to refuse
    if not isinstance(content, list):
        return {**message, "content": text + (content or "")}
    for at, part in enumerate(content):
        if part.get("type") == "text" and isinstance(part.get("text"), str):
            opened = {**part, "text": text + part["text"]}
            return {**message, "content": [*content[:at], opened, *content[at + 1 :]]}
    return {**message, "content": [*content, {"type": "text", "text": text}]}
