"""Puts the fields of `/v1/messages` and of its `count_tokens` as those of a chat."""

from contextlib import AsyncExitStack
from types import MappingProxyType
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from engine import ContextLengthError, Engine, Unsupported
from frontends._anthropic.message_writer import MessageWriter
from frontends._anthropic.tools import MessageTools, ToolChoice
from frontends._anthropic.turns import ChatBuilder, Content, Turn
from frontends._openai.chat import read_job, renamed
from frontends._openai.fields import SAMPLING, Json, RequestObject, read_as
from frontends._openai.tokenize import counted
from frontends._openai.unsupported import UNSUPPORTED_FIELDS, instead
from frontends._openai.writer import Writer
from frontends._server.choices import Choices, Job
from frontends._server.errors import json_response
from frontends._server.notices import current_notices
from frontends._server.status import model_info, served_name
from frontends._server.tool_calls.parser import CallParser

# Passed on as they are. A chat's other fields ask for what this API's reply has no place for.
_SHARED = SAMPLING - {"max_tokens", "stop", "prompt_logprobs", "return_token_ids"} | {
    *("model", "stream", "priority", "cache_salt"),
    *("mm_processor_kwargs", "media_io_kwargs", "chat_template_kwargs"),
}
_NAMES = {
    "stop": "stop_sequences",
    "stop_token_ids": "stop_token_ids",
    "continue_final_message": "messages",
    "response_format": "output_config.format",
    "response_format.json_schema": "output_config.format",
}


class _Thinking(RequestObject, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    display: str = "summarized"


class _Format(RequestObject, frozen=True):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(RequestObject, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Fields(RequestObject, frozen=True):
    unsupported = MappingProxyType(
        {
            **UNSUPPORTED_FIELDS,
            **dict.fromkeys(("compaction", "prefill", "resumption", "thread"), Unsupported()),
            **dict.fromkeys(("logprobs", "prompt_logprobs"), Unsupported((False,))),
            **dict.fromkeys(("output_format", "response_format"), instead("output_config.format")),
            "n": Unsupported((1,)),
            "stop": instead("stop_sequences"),
        }
    )
    messages: Annotated[tuple[Turn, ...], msgspec.Meta(min_length=1)]
    system: Content = ""
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None  # 0 only warms the cache
    stop_sequences: tuple[str, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: _Thinking = _Thinking("disabled")
    output_config: _OutputConfig = _OutputConfig()


class _UpTo(Job, frozen=True):
    """Clients must send `max_tokens`, and agents send far more than a context may have left."""

    async def start(
        self, engine: Engine, stack: AsyncExitStack, request_id: str, deadline: float | None = None
    ) -> Choices:
        try:
            return await super().start(engine, stack, request_id, deadline)
        except ContextLengthError as error:
            if error.param != "max_tokens":
                raise
        params = msgspec.structs.replace(self.params, max_tokens=None)
        job = msgspec.structs.replace(self, params=params)
        return await job.start(engine, stack, request_id, deadline)


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    fields: _Fields = read_as(body, _Fields, others=_SHARED)
    toolbox = MessageTools(fields.tools)
    turns = ChatBuilder(fields.system, fields.messages, toolbox)
    tool_fields, tool_names = toolbox.as_in_chat(fields.tool_choice)
    form = fields.output_config.format
    chat = {
        **_thinking(engine, fields),
        "messages": turns.messages,
        "max_tokens": 1 if fields.max_tokens == 0 else fields.max_tokens,
        "stop": list(fields.stop_sequences),
        **tool_fields,
        "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.schema}},
    }
    if turns.messages and turns.messages[-1]["role"] == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    chat |= {name: body[name] for name in _SHARED if body.get(name) is not None}
    names = turns.names | tool_names | _NAMES
    if fields.thinking.display not in ("summarized", "omitted"):  # The thought is given whole.
        current_notices().add_ignored(["thinking.display"])
    with current_notices().translating(names):
        job, _, offer = read_job(engine, chat)
    hides = fields.thinking.display == "omitted"
    reply = MessageWriter(
        request_id,
        served_name(engine, chat.get("model")),
        CallParser(offer),
        fields.max_tokens,
        hides,
    )
    return _UpTo(**msgspec.structs.asdict(renamed(job, names))), reply


async def count_tokens(request: Request) -> Response:
    tokens = await counted(request, read)
    return json_response({"input_tokens": len(tokens.token_ids)})


def _thinking(engine: Engine, fields: _Fields) -> Json:
    """Only on request, as clients otherwise expect a text first. Agents ask it of any model."""
    if fields.thinking.type in ("disabled", "between_tools") or not model_info(engine).thinks:
        return {"reasoning_effort": "none"}
    reasoning = {"enabled": True, "effort": fields.output_config.effort}
    return {"reasoning": reasoning, "thinking_token_budget": fields.thinking.budget_tokens}
