"""`/v1/chat/completions`."""

from typing import Any, Literal

import msgspec

from engine import Engine, InvalidRequestError, Logprob, Output, SamplingParams
from frontends._openai.calls import CallParser, Piece
from frontends._openai.envelope import Envelope, encoded, finite
from frontends._openai.fields import (
    Alternatives,
    Count,
    Fields,
    Json,
    Shape,
    read_fields,
    split_sampling,
)
from frontends._openai.tools import Offer, Tools, fit_to_model, from_functions, read_offer
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices
from frontends._server.errors import renaming
from frontends._server.status import served_name

_CONSTRAINTS = ("json_schema", "regex", "grammar")


class _Schema(Shape, frozen=True):
    no_effect = ("name", "description", "type")
    schema: Json | None = None
    strict: bool = False


class _Format(Shape, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None
    schema: Json | None = None  # beside `json_object`, as llama.cpp takes it

    def read(self) -> tuple[Json | None, bool, str]:
        """The reply's schema if it has one, whether that is strict, and its place."""
        if self.type == "json_schema" and self.json_schema is None:
            raise InvalidRequestError("this field is required", "response_format.json_schema")
        for name, kind in (("json_schema", "json_schema"), ("schema", "json_object")):
            if getattr(self, name) is not None and self.type != kind:
                raise InvalidRequestError(f"needs the type {kind}", f"response_format.{name}")
        given = self.json_schema or _Schema(self.schema)
        schema = {"type": "object"} if given.schema is None else given.schema
        place = "json_schema.schema" if self.json_schema else "schema"
        return None if self.type == "text" else schema, given.strict, f"response_format.{place}."


class _ChatFields(Fields, frozen=True, kw_only=True):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    response_format: _Format = _Format()
    tools: Tools = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    body, older = _with_tools(body)
    with renaming(older):
        job, fields, offer = read_job(engine, body)
    job = renamed(job, older)
    choices = [_Choice(fields.stream, CallParser(offer), bool(older)) for _ in range(fields.n)]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return job, Envelope(fields, choices, f"chatcmpl-{request_id}", kind, served_name(engine))


def _with_tools(body: Json) -> tuple[Json, dict[str, str]]:
    """With any `functions` and `function_call` as tools, and then what the caller knows them as."""
    rest = dict(body)
    functions, choice = rest.pop("functions", None), rest.pop("function_call", None)
    if functions in (None, []) and choice in (None, "none", "auto"):
        return rest, {}
    if rest.get("tools") or rest.get("tool_choice"):
        name = "functions" if functions else "function_call"
        raise InvalidRequestError("cannot be combined with tools or tool_choice", name)
    rest |= from_functions(functions, choice)
    names = {f"tools[{n}].function": f"functions[{n}]" for n in range(len(rest["tools"]))}
    chooser = "function_call" if choice else "functions"
    names |= {"tools": "functions", "tool_choice": chooser, "tool_choice.function": chooser}
    return rest, names


def renamed(job: Job, names: dict[str, str]) -> Job:
    """For a request that was put as a chat. `names` leads from a chat's fields to its own."""

    def own(place: str) -> str:
        known = max(filter(place.startswith, names), key=len, default="")
        return names.get(known, "") + place.removeprefix(known)

    return msgspec.structs.replace(job, names=names | {k: own(v) for k, v in job.names.items()})


def read_job(engine: Engine, body: Json) -> tuple[Job, Fields, Offer | None]:
    sampling, rest = split_sampling(body)
    chat = read_fields(rest, _ChatFields)
    served_name(engine, chat.model)
    check_choices(engine, chat.n, "n")
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    names = {}
    if chat.max_completion_tokens:
        sampling["max_tokens"] = chat.max_completion_tokens
        names["max_tokens"] = "max_completion_tokens"

    schema, strict, place = chat.response_format.read()
    offer = read_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
    messages, tools, offer = fit_to_model(engine, chat.messages, offer)
    if (offer or schema is not None) and (others := sampling.keys() & _CONSTRAINTS):
        raise InvalidRequestError("cannot be combined with tools or response_format", min(others))
    if offer:
        sampling["grammar"] = offer.grammar(schema, strict)
        names |= offer.names() | {"grammar.answer.": place}
    elif schema is not None:
        sampling["json_schema"] = schema if strict else _lenient(schema)
        names |= {"json_schema": "response_format", "json_schema.": place}

    params = SamplingParams(**sampling, logprobs=chat.top_logprobs if chat.logprobs else None)
    options = chat.options() | {"tools": tools}
    return Job([messages], params, chat.n, chat.stream, options, names), chat, offer


def _lenient(schema: Json) -> Json:
    """With llguidance's option to pass over what cannot be enforced."""
    options = schema.get("x-guidance")
    return schema | {"x-guidance": {"lenient": True, **(options if type(options) is dict else {})}}


class _Choice:
    def __init__(self, streamed: bool, parser: CallParser, older: bool) -> None:
        self._key = "function_call" if older else "tool_calls"
        self._streamed = streamed
        self._parser = parser
        self._role = {"role": "assistant"}

    def __call__(self, output: Output) -> Json:
        text, pieces = self._parser.feed(output)
        called = self._parser.calls > 0
        message: Json = {**self._role, "content": (text or None) if called else text}
        self._role = {}
        if pieces:
            calls = [self._call(piece) for piece in pieces]
            message[self._key] = calls if self._key == "tool_calls" else calls[0]["function"]
        logprobs = output.logprobs and {
            "content": [encoded(logprob(token)) for token in output.logprobs]
        }
        done = output.finish_reason == "stop" and called and self._parser.between_calls
        return {
            "delta" if self._streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": self._key if done else output.finish_reason,
        }

    def _call(self, piece: Piece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
        return {"index": piece.index, **call} if self._streamed else call


def logprob(token: Logprob) -> Json:
    return _logprob(token) | {"top_logprobs": list(map(_logprob, token.top))}


def _logprob(token: Logprob) -> Json:
    return {"token": token.token, "logprob": finite(token), "bytes": list(token.bytes)}
