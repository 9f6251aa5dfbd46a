"""`/v1/chat/completions`."""

from collections.abc import Collection
from typing import Any

import msgspec

from engine import Engine, InvalidRequestError, Logprob, Output, SamplingParams
from frontends._openai.calls import CallParser, Piece
from frontends._openai.envelope import Envelope, encoded, finite
from frontends._openai.fields import (
    SAMPLING,
    Alternatives,
    Count,
    Fields,
    Json,
    read_fields,
    split_sampling,
)
from frontends._openai.forms import Form, FormFields
from frontends._openai.tools import Offer, Tools, fit_to_model, from_functions, read_offer
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices
from frontends._server.errors import renaming
from frontends._server.status import served_name


class _ChatFields(Fields, frozen=True, kw_only=True):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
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


def read_job(
    engine: Engine, body: Json, others: Collection[str] = ()
) -> tuple[Job, Fields, Offer | None]:
    """`others` are the fields that another route has taken out of the body."""
    sampling, rest = split_sampling(body)
    chat = read_fields(rest, _ChatFields, {*others, *SAMPLING, *FormFields.__struct_fields__})
    served_name(engine, chat.model)
    check_choices(engine, chat.n, "n")
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    names = {}
    if chat.max_completion_tokens:
        sampling["max_tokens"] = chat.max_completion_tokens
        names["max_tokens"] = "max_completion_tokens"

    form = Form(rest, sampling)
    offer = read_offer(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
    messages, tools, offer = fit_to_model(engine, chat.messages, offer)
    if offer:
        form.check_beside_tools()
        sampling["grammar"] = offer.grammar(form.schema, form.strict)
        names |= offer.names() | {"grammar.answer.": form.place}
    else:
        keywords, own = form.alone()
        sampling, names = sampling | keywords, names | own

    params = SamplingParams(**sampling, logprobs=chat.top_logprobs if chat.logprobs else None)
    options = chat.options() | {"tools": tools}
    return Job([messages], params, chat.n, chat.stream, options, names), chat, offer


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
