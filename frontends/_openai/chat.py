"""`/v1/chat/completions`."""

from collections.abc import Collection
from types import MappingProxyType
from typing import Any

import msgspec

from engine import Engine, InvalidRequestError, Logprob, Output, SamplingParams, Unsupported
from frontends._openai.completion_writer import CompletionWriter, about_prompt, encoded, finite
from frontends._openai.fields import (
    SAMPLING,
    Alternatives,
    Count,
    GenerationFields,
    Json,
    RequestObject,
    read_fields,
    split_sampling,
)
from frontends._openai.structured_outputs import ConstraintFields, OutputConstraint
from frontends._openai.tools import Tools, from_functions, read_choice, read_tools
from frontends._openai.unsupported import instead
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices, check_repeated
from frontends._server.errors import callers_name
from frontends._server.notices import current_notices
from frontends._server.status import adapter_option, served_name
from frontends._server.tool_calls.format import Function, Offer
from frontends._server.tool_calls.offer import make_offer, show_tools
from frontends._server.tool_calls.parser import CallDelta, CallParser


class _Thinking(RequestObject, frozen=True):
    unsupported = MappingProxyType(
        {
            "mode": Unsupported(("standard",)),
            "max_tokens": instead("thinking_token_budget"),
            "exclude": instead("include_reasoning", False),
        }
    )
    effort: Any = None
    enabled: bool | None = None  # as OpenRouter's clients say it


class _ChatFields(GenerationFields, frozen=True, kw_only=True):
    messages: list[Json]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Tools = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    reasoning_effort: Any = None
    reasoning: _Thinking | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    echo: bool = False

    def options(self) -> Json:
        names = ("add_generation_prompt", "continue_final_message")
        return super().options() | {name: getattr(self, name) for name in names}

    def echoed(self) -> str:
        """With `echo`, the text of the last message if that is the assistant's."""
        last = self.messages[-1] if self.echo and self.messages else {}
        content = last.get("content") if last.get("role") == "assistant" else ""
        parts = content if isinstance(content, list) else [{"text": content}]
        texts = (part.get("text") for part in parts if isinstance(part, dict))
        return "".join(text for text in texts if isinstance(text, str))

    def thinking(self) -> tuple[Json, dict[str, str]]:
        """As keywords of the engine's calls, and what the caller knows those as."""
        own, variables = self.reasoning or _Thinking(), self.chat_template_kwargs
        if own.enabled is not None:
            variables = {"enable_thinking": own.enabled} | (variables or {})
        if own.effort is not None and self.reasoning_effort not in (None, own.effort):
            raise InvalidRequestError("differs from reasoning_effort", "reasoning.effort")
        effort = self.reasoning_effort if own.effort is None else own.effort
        names = {} if own.effort is None else {"reasoning_effort": "reasoning.effort"}
        return {"chat_template_kwargs": variables, "reasoning_effort": effort}, names


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    body, older = _with_tools(body)
    with current_notices().translating(older):
        job, fields, offer = read_job(engine, body)
    job = renamed(job, older)
    with_ids = job.params.return_token_ids
    echo = fields.echoed()
    check_repeated(engine, fields.n, len(echo.encode()))
    choices = [
        _Choice(fields, CallParser(offer), bool(older), with_ids, echo) for _ in range(fields.n)
    ]
    kind = "chat.completion.chunk" if fields.stream else "chat.completion"
    return job, CompletionWriter(
        fields,
        choices,
        f"chatcmpl-{request_id}",
        kind,
        served_name(engine, fields.model),
        about_prompt,
    )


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
    own = {place: callers_name(name, names) for place, name in job.names.items()}
    return msgspec.structs.replace(job, names=names | own)


def read_job(
    engine: Engine, body: Json, others: Collection[str] = ()
) -> tuple[Job, _ChatFields, Offer | None]:
    """`others` are the fields that another route has taken out of the body."""
    sampling, rest = split_sampling(body)
    chat = read_fields(rest, _ChatFields, {*others, *SAMPLING, *ConstraintFields.__struct_fields__})
    adapter = adapter_option(engine, chat.model)
    check_choices(engine, chat.n, "n")
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    thinking, names = chat.thinking()
    if chat.max_completion_tokens:
        sampling["max_tokens"] = chat.max_completion_tokens
        names["max_tokens"] = "max_completion_tokens"

    form = OutputConstraint(rest, sampling)
    messages, tools, offer = chat.messages, None, None
    functions = read_tools(chat.tools)
    if choice := read_choice(functions, chat.tool_choice, chat.parallel_tool_calls):
        form.check_beside_tools()
        place = form.place.removesuffix(".")
        answer = None if form.schema is None else Function("", form.schema, form.strict, place)
        offer = make_offer(engine, choice.allowed, choice.required, choice.parallel, answer)
        messages, tools = show_tools(engine, messages, msgspec.to_builtins([*functions.values()]))
        current_notices().add_ignored(offer.ignored)
        sampling["grammar"], names = offer.grammar, {**names, **offer.names}
    else:
        keywords, own = form.alone()
        sampling, names = sampling | keywords, names | own

    params = SamplingParams(**sampling, logprobs=chat.top_logprobs if chat.logprobs else None)
    options = chat.options() | adapter | thinking | {"tools": tools}
    return Job([messages], params, chat.n, chat.stream, options, names), chat, offer


class _Choice:
    def __init__(
        self, fields: _ChatFields, parser: CallParser, older: bool, with_ids: bool, echo: str
    ) -> None:
        self._key = "function_call" if older else "tool_calls"
        self._streamed, self._with_thought = fields.stream, fields.include_reasoning
        self._parser, self._with_ids, self._echo = parser, with_ids, echo
        self._role = {"role": "assistant"}

    def __call__(self, output: Output) -> Json:
        text, pieces = self._parser.feed(output)
        text, self._echo = self._echo + text, ""
        called = self._parser.calls > 0
        message: Json = {**self._role, "content": (text or None) if called else text}
        self._role = {}
        if output.reasoning and self._with_thought:  # vLLM's name, and SGLang's
            message |= dict.fromkeys(("reasoning", "reasoning_content"), output.reasoning)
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
            **({"token_ids": output.token_ids} if self._with_ids else {}),
        }

    def _call(self, piece: CallDelta) -> Json:
        call: Json = {"function": {"arguments": piece.arguments}}
        if piece.name:
            call |= {"id": piece.id, "type": "function"}
            call["function"]["name"] = piece.name
        return {"index": piece.index, **call} if self._streamed else call


def logprob(token: Logprob) -> Json:
    return _logprob(token) | {"top_logprobs": list(map(_logprob, token.top))}


def _logprob(token: Logprob) -> Json:
    return {"token": token.token, "logprob": finite(token), "bytes": list(token.bytes)}
