"""Tells a model about tools, and holds its calls to one form with a grammar.

The form is Qwen's. Other models are held to it too, so one parser reads them all.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from engine import Engine, InvalidRequestError, UnavailableError
from frontends._openai.fields import Json
from frontends._server.errors import typed

TAG = "<tool_call>"
BEFORE_NAME, BEFORE_ARGUMENTS, CLOSING = '\n{"name": "', '", "arguments": ', "}\n</tool_call>"


class _Function(msgspec.Struct, frozen=True, omit_defaults=True):
    name: Annotated[str, msgspec.Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class _Tool(msgspec.Struct, frozen=True):
    type: Literal["function"]
    function: _Function


class _Subset(msgspec.Struct, frozen=True):
    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Allowed(msgspec.Struct, frozen=True):
    allowed_tools: _Subset


class _Invocation(msgspec.Struct, frozen=True):
    name: str
    arguments: str | Json


class _EarlierCall(msgspec.Struct, frozen=True):
    function: _Invocation
    id: str = ""


Tools = Annotated[tuple[_Tool, ...], msgspec.Meta(max_length=128)]


class Offer(msgspec.Struct, frozen=True):
    """The model is `shown` some tools, and may call the `allowed` ones."""

    shown: Sequence[_Tool]
    allowed: Sequence[_Function]
    required: bool
    parallel: bool

    def grammar(self, answer: Json | None) -> str:
        """`answer` is the schema of a reply without calls, if it has one."""
        tag, next_tag = _quoted(TAG), _quoted("\n" + TAG)
        calls = f"call ({next_tag} call)*" if self.parallel else "call"
        if self.required:
            rules = [f"start: {tag} {calls}"]
        elif answer is not None:
            rules = [f"start: answer | {tag} {calls}", f"answer: {_json(answer, True)}"]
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
        subset = typed(choice, _Allowed, "tool_choice").allowed_tools
        mode, chosen = subset.mode, subset.tools
    else:
        mode, chosen, parallel = "required", [typed(choice, _Tool, "tool_choice")], False
    names = dict.fromkeys(tool.function.name for tool in chosen)
    if unknown := names.keys() - functions.keys():
        raise InvalidRequestError(f"{min(unknown)!r} is not in tools", "tool_choice")
    if mode == "required" and not names:
        raise InvalidRequestError("there is no tool to call", "tool_choice")
    if mode == "none" or not names:
        return None
    return Offer(tools, [functions[name] for name in names], mode == "required", parallel)


def fit_to_model(
    engine: Engine, messages: list[Json], offer: Offer | None
) -> tuple[list[Json], list[Json] | None, Offer | None]:
    """The messages and the tools for the chat template, and the offer that the model can take."""
    if not (offer or any(m.get("tool_calls") or m.get("role") == "tool" for m in messages)):
        return messages, None, None
    if engine.info is None:
        raise UnavailableError("the model is not loaded")
    if engine.info.tool_call_format is not None:
        tools = [msgspec.to_builtins(tool) for tool in offer.shown] if offer else None
        return messages, tools, offer
    messages = _calls_as_text(messages)
    if offer is None or not messages:
        return messages, None, offer
    if not offer.required:
        raise InvalidRequestError(
            "this model's chat template has no tools, so it cannot decide whether to call one; "
            'use "required", a named choice or "none"',
            "tool_choice",
        )
    functions = "\n".join(msgspec.json.encode(tool.function).decode() for tool in offer.shown)
    about = f"You can call these functions:\n{functions}\n\n"
    messages[0] = _with_text(messages[0], "messages[0]", before=about)
    # A model that was not trained to call tools does not know when to stop calling them.
    return messages, None, msgspec.structs.replace(offer, parallel=False)


def _calls_as_text(messages: list[Json]) -> list[Json]:
    """In plain words: a small model would copy the form of a call into its next answer."""
    written = []
    names: dict[str, str] = {}
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        if message.get("role") == "tool":  # a template may pass over a role that it does not know
            id_ = typed(message.get("tool_call_id"), str | None, f"{where}.tool_call_id")
            source = f"The result of {names.get(id_, 'the call')}:\n"
            message = _with_text({**message, "role": "user"}, where, before=source)
        elif given := message.get("tool_calls"):
            calls = typed(given, list[_EarlierCall], f"{where}.tool_calls")
            names |= {call.id: call.function.name for call in calls}
            told = "".join(
                f"\nI called {call.function.name} with {call.function.arguments}." for call in calls
            )
            message = _with_text({**message, "tool_calls": None}, where, after=told)
        written.append(message)
    return written


def _with_text(message: Json, where: str, before: str = "", after: str = "") -> Json:
    """No part moves, so that errors still name the caller's own."""
    content = typed(message.get("content"), str | list[Json] | None, f"{where}.content") or ""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else list(content)
    texts = [n for n, part in enumerate(parts) if isinstance(part.get("text"), str)]
    if not texts:
        return {**message, "content": [*parts, {"type": "text", "text": before + after}]}
    at = texts[0 if before else -1]
    parts[at] = {**parts[at], "text": (before + parts[at]["text"] + after).lstrip("\n")}
    return {**message, "content": parts}
