"""Puts the fields of `/v1/messages` and of its `count_tokens` as those of a chat."""

from contextlib import AsyncExitStack
from typing import Annotated, Any, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from engine import ContextLengthError, Engine, InvalidRequestError
from frontends._anthropic.reply import Reply
from frontends._anthropic.turns import Chat, Content, Turn
from frontends._openai.chat import read_job, renamed
from frontends._openai.fields import SAMPLING, Count, Json, Shape, read_as
from frontends._openai.tokenize import counted
from frontends._openai.writer import Writer
from frontends._server.choices import Choices, Job
from frontends._server.errors import json_response, renaming
from frontends._server.status import model_info, served_name
from frontends._server.tool_calls.parser import CallParser

# Passed on as they are. A chat's other fields ask for what this API's reply has no place for.
_SHARED = SAMPLING - {"max_tokens", "stop", "prompt_logprobs", "return_token_ids"} | {
    *("model", "stream", "priority", "cache_salt"),
    *("mm_processor_kwargs", "media_io_kwargs", "chat_template_kwargs"),
}


class _Tool(Shape, frozen=True):
    no_effect = ("cache_control", "allowed_callers", "defer_loading", "eager_input_streaming")
    name: str
    input_schema: Json
    type: Literal["custom"] = "custom"
    description: str | None = None
    input_examples: tuple[Json, ...] = ()
    strict: bool | None = None

    def as_function(self) -> Json:
        examples = (f"Example: {msgspec.json.encode(e).decode()}" for e in self.input_examples)
        about = "\n".join(filter(None, [self.description, *examples])) or None
        function = {"name": self.name, "description": about, "parameters": self.input_schema}
        return {"type": "function", "function": function | {"strict": self.strict}}


class _ToolChoice(Shape, frozen=True):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    def __post_init__(self) -> None:
        if (self.name is None) == (self.type == "tool"):
            raise ValueError("the type tool needs a name, and no other type takes one")

    def as_in_chat(self) -> str | Json:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(Shape, frozen=True):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    display: Literal["summarized", "omitted"] = "summarized"


class _Format(Shape, frozen=True):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(Shape, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _Format | None = None


class _Fields(Shape, frozen=True):
    no_effect = (
        *("metadata", "service_tier", "speed", "inference_geo", "cache_control"),
        *("context_management", "diagnostics"),
    )
    messages: Annotated[tuple[Turn, ...], msgspec.Meta(min_length=1)]
    system: Content = ""
    max_tokens: Count | None = None
    stop_sequences: tuple[str, ...] = ()
    tools: tuple[_Tool, ...] = ()
    tool_choice: _ToolChoice = _ToolChoice("auto")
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
    _refuse_server_tools(body.get("tools"))
    own = {name: value for name, value in body.items() if name not in _SHARED}
    fields: _Fields = read_as(own, _Fields, others=_SHARED)
    turns, form = Chat(fields.system, fields.messages), fields.output_config.format
    chat = {
        **_thinking(engine, fields),
        "messages": turns.messages,
        "max_tokens": fields.max_tokens,
        "stop": list(fields.stop_sequences),
        "tools": [tool.as_function() for tool in fields.tools],
        "tool_choice": fields.tool_choice.as_in_chat(),
        "parallel_tool_calls": not fields.tool_choice.disable_parallel_tool_use,
        "response_format": form and {"type": "json_schema", "json_schema": {"schema": form.schema}},
    }
    if turns.messages and turns.messages[-1]["role"] == "assistant":
        chat |= {"continue_final_message": True, "add_generation_prompt": False}
    chat |= {name: body[name] for name in _SHARED if body.get(name) is not None}
    names = turns.names | _names(len(fields.tools))
    with renaming(names):
        job, _, offer = read_job(engine, chat)
    hides = fields.thinking.display == "omitted"
    reply = Reply(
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


def _refuse_server_tools(tools: Any) -> None:
    for index, tool in enumerate(tools if isinstance(tools, list) else ()):
        if isinstance(tool, dict) and tool.get("type") not in (None, "custom"):
            message = "Anthropic's own tools are not served; give a tool with an input_schema"
            raise InvalidRequestError(message, f"tools[{index}].type")


def _thinking(engine: Engine, fields: _Fields) -> Json:
    """Only on request, as clients otherwise expect a text first. Agents ask it of any model."""
    if fields.thinking.type == "disabled" or not model_info(engine).thinks:
        return {"reasoning_effort": "none"}
    reasoning = {"enabled": True, "effort": fields.output_config.effort}
    return {"reasoning": reasoning, "thinking_token_budget": fields.thinking.budget_tokens}


def _names(tools: int) -> dict[str, str]:
    names = {
        "stop": "stop_sequences",
        "stop_token_ids": "stop_token_ids",
        "continue_final_message": "messages",
        "response_format": "output_config.format",
        "response_format.json_schema": "output_config.format",
        "tool_choice.function": "tool_choice",
    }
    for place in (f"tools[{index}]" for index in range(tools)):
        names |= {
            f"{place}.function": place,
            f"{place}.function.parameters": f"{place}.input_schema",
        }
    return names
