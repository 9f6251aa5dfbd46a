"""Tells a model about tools, and holds its calls to one form with a grammar.

The form is Qwen's. Other models are shown it in their messages, so one parser reads them all.
"""

import json
from collections.abc import Sequence
from typing import Annotated, Literal

import msgspec

from engine import Engine, InvalidRequestError, UnavailableError
from frontends._openai.fields import Json, typed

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


def show_tools(
    engine: Engine, messages: list[Json], offer: Offer | None
) -> tuple[list[Json], list[Json] | None]:
    """The messages and the tools for the chat template."""
    if not (offer or any(m.get("tool_calls") or m.get("role") == "tool" for m in messages)):
        return messages, None
    if engine.info is None:
        raise UnavailableError("the model is not loaded")
    if engine.info.tool_call_format is not None:
        return messages, [msgspec.to_builtins(tool) for tool in offer.shown] if offer else None
    if offer and not offer.required:
        raise InvalidRequestError(
            "this model's chat template has no tools, so it cannot decide whether to call one; "
            'use "required", a named choice or "none"',
            "tool_choice",
        )
    return _as_text(messages, offer), None


def _as_text(messages: list[Json], offer: Offer | None) -> list[Json]:
    """Text is only ever added at a message's end, so errors still name the caller's parts."""
    written, names = [], {}
    for index, message in enumerate(messages):
        where, notes, role = f"messages[{index}]", [], message.get("role")
        for call in typed(
            message.get("tool_calls") or [], list[_EarlierCall], f"{where}.tool_calls"
        ):
            names[call.id] = call.function.name
            notes.append(_call_text(call.function.name, call.function.arguments))
        if role == "tool":  # a template may pass over a role that it does not know
            id_ = typed(message.get("tool_call_id"), str | None, f"{where}.tool_call_id")
            role = "user"
            notes.append(f"(That is what {names.get(id_, 'the tool')} returned.)")
        if offer and index == 0:
            functions = (msgspec.json.encode(tool.function).decode() for tool in offer.shown)
            example = _call_text("NAME", "{...}")
            notes += ["You can call these functions:", *functions, "Call one like this:", example]
        if notes:
            content = typed(message.get("content"), str | list[Json] | None, f"{where}.content")
            parts = [_text(content)] if content and isinstance(content, str) else content or []
            note = _text("\n".join(["", *notes] if parts else notes))
            message = {"role": role, "name": message.get("name"), "content": [*parts, note]}
        written.append(message)
    return written


def _call_text(name: str, arguments: str | Json) -> str:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return TAG + BEFORE_NAME + name + BEFORE_ARGUMENTS + text + CLOSING


def _text(text: str) -> Json:
    return {"type": "text", "text": text}
