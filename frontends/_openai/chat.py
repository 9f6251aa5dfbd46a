"""`/v1/chat/completions`."""

from typing import Any, Literal

import msgspec

from engine import Engine, InvalidRequestError, Logprob, Output, SamplingParams
from frontends._openai.calls import CallParser, Piece
from frontends._openai.envelope import Envelope, encoded, finite
from frontends._openai.fields import Alternatives, Count, Fields, Json, read_fields, split_sampling
from frontends._openai.tools import Offer, Tools, fit_to_model, read_offer
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices
from frontends._server.status import served_name

_CONSTRAINTS = ("json_schema", "regex", "grammar")


class _Schema(msgspec.Struct, frozen=True):
    schema: Json


class _Format(msgspec.Struct, frozen=True):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _Schema | None = None

    def schema(self) -> Json | None:
        if self.type != "json_schema":
            return {"type": "object"} if self.type == "json_object" else None
        if self.json_schema is None:
            raise InvalidRequestError("this field is required", "response_format.json_schema")
        return self.json_schema.schema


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
    job, fields, offer = read_job(engine, body)
    choices = [_Choice(fields.stream, CallParser(offer)) for _ in range(fields.n)]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return job, Envelope(fields, choices, f"chatcmpl-{request_id}", kind, served_name(engine))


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

    schema = chat.response_format.schema()
    offer = read_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
    messages, tools, offer = fit_to_model(engine, chat.messages, offer)
    if (offer or schema is not None) and (others := sampling.keys() & _CONSTRAINTS):
        raise InvalidRequestError("cannot be combined with tools or response_format", min(others))
    if offer:
        sampling["grammar"], names["grammar"] = offer.grammar(schema), "tools"
    elif schema is not None:
        sampling["json_schema"], names["json_schema"] = schema, "response_format"

    params = SamplingParams(**sampling, logprobs=chat.top_logprobs if chat.logprobs else None)
    options = chat.options() | {"tools": tools}
    return Job([messages], params, chat.n, chat.stream, options, names), chat, offer


class _Choice:
    def __init__(self, streamed: bool, parser: CallParser) -> None:
        self._streamed = streamed
        self._parser = parser
        self._role = {"role": "assistant"}

    def __call__(self, output: Output) -> Json:
        text, pieces = self._parser.feed(output)
        called = self._parser.calls > 0
        message: Json = {**self._role, "content": (text or None) if called else text}
        self._role = {}
        if pieces:
            message["tool_calls"] = [self._call(piece) for piece in pieces]
        logprobs = output.logprobs and {
            "content": [
                encoded(_logprob(token) | {"top_logprobs": list(map(_logprob, token.top))})
                for token in output.logprobs
            ]
        }
        done = output.finish_reason == "stop" and called and self._parser.between_calls
        return {
            "delta" if self._streamed else "message": message,
            "logprobs": logprobs,
            "finish_reason": "tool_calls" if done else output.finish_reason,
        }

    def _call(self, piece: Piece) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
        return {"index": piece.index, **call} if self._streamed else call


def _logprob(token: Logprob) -> Json:
    return {"token": token.token, "logprob": finite(token), "bytes": list(token.bytes)}
