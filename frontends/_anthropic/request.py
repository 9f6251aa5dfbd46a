"""Reads a request to `/v1/messages` or its `count_tokens`, by translating it into a chat.

This runs on the event loop for a small body without tools, and otherwise in a worker thread.
"""

from contextlib import AsyncExitStack
from types import MappingProxyType
from typing import Annotated, Literal

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from engine import ContextLengthError, Engine, Unsupported
from frontends._anthropic.content import Content
from frontends._anthropic.message_writer import MessageWriter
from frontends._anthropic.tools import MessageTools, ToolChoice
from frontends._anthropic.turns import Turn, translate_turns
from frontends._openai.chat import read_translated_chat
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as
from frontends._openai.sampling import SAMPLING_FIELDS
from frontends._openai.tokenize import tokenize_prompt
from frontends._openai.unsupported import UNSUPPORTED_FIELDS, use_instead
from frontends._openai.writer import Writer
from frontends._server.choices import Choices, Job
from frontends._server.errors import json_response
from frontends._server.notices import current_notices
from frontends._server.status import model_info, served_name
from frontends._server.tool_calls.parser import CallParser

# These go into the chat as they are. Its other fields are translated, or ask for something that
# this API's reply has no place for.
_PASSED_SAMPLING = SAMPLING_FIELDS - {"max_tokens", "stop", "prompt_logprobs", "return_token_ids"}
_PASSED_FIELDS = _PASSED_SAMPLING | {
    "model",
    "stream",
    "priority",
    "cache_salt",
    "mm_processor_kwargs",
    "media_io_kwargs",
    "chat_template_kwargs",
    "truncation",
    "keep_last_images",
}
_CHAT_CONSTRAINTS = (
    "guided_choice",
    "guided_grammar",
    "guided_json",
    "guided_regex",
    "structured_outputs",
)
# This maps a chat's names for fields to this API's.
_NAMES = {
    "stop": "stop_sequences",
    "stop_token_ids": "stop_token_ids",  # Names match by prefix, so `stop` would rename this too.
    "continue_final_message": "messages",
    "response_format": "output_config.format",
    "response_format.json_schema": "output_config.format",
}


class _ThinkingConfig(RequestObject, frozen=True):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None
    display: str = "summarized"


class _OutputFormat(RequestObject, frozen=True):
    type: Literal["json_schema"]
    schema: Json


class _OutputConfig(RequestObject, frozen=True):
    effort: Literal["low", "medium", "high", "xhigh", "max"] | None = None
    format: _OutputFormat | None = None


class _MessageFields(RequestObject, frozen=True):
    unsupported = MappingProxyType(
        {
            **UNSUPPORTED_FIELDS,
            **dict.fromkeys(_CHAT_CONSTRAINTS, use_instead("output_config.format")),
            **dict.fromkeys(("reasoning", "reasoning_effort"), use_instead("thinking")),
            **dict.fromkeys(("truncate_prompt_tokens", "vllm_xargs"), Unsupported()),
            "parallel_tool_calls": use_instead("tool_choice.disable_parallel_tool_use", True),
            **dict.fromkeys(("compaction", "prefill", "resumption", "thread"), Unsupported()),
            "logprobs": Unsupported((False,)),
            "prompt_logprobs": Unsupported((False,)),
            "output_format": use_instead("output_config.format"),
            "response_format": use_instead("output_config.format"),
            "n": Unsupported((1,)),
            "stop": use_instead("stop_sequences"),
        }
    )
    messages: Annotated[tuple[Turn, ...], msgspec.Meta(min_length=1)]
    system: Content = ""
    max_tokens: Annotated[int, msgspec.Meta(ge=0)] | None = None  # 0 only warms the cache.
    stop_sequences: tuple[str, ...] = ()
    tools: tuple[Json, ...] = ()
    tool_choice: ToolChoice = ToolChoice("auto")
    thinking: _ThinkingConfig = _ThinkingConfig("disabled")
    output_config: _OutputConfig = _OutputConfig()


class _JobWithSoftMaxTokens(Job, frozen=True):
    """A job that runs to the end of the context if its `max_tokens` does not fit.

    Clients must send `max_tokens`, and agents send far more than a context may have left.
    """

    async def start(
        self, engine: Engine, stack: AsyncExitStack, request_id: str, deadline: float | None = None
    ) -> Choices:
        """Start the job, and try again without `max_tokens` if that was refused."""
        try:
            return await super().start(engine, stack, request_id, deadline)
        except ContextLengthError as error:
            if error.param != "max_tokens":
                raise
        params = msgspec.structs.replace(self.params, max_tokens=None)
        job = msgspec.structs.replace(self, params=params)
        return await job.start(engine, stack, request_id, deadline)


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    """Return the job that a request for a message asks for, and the writer of its reply."""
    fields: _MessageFields = read_as(body, _MessageFields, other_fields=_PASSED_FIELDS)
    chat, names = _translate_request(engine, fields)
    for name in _PASSED_FIELDS:
        if body.get(name) is not None:
            chat[name] = body[name]
    # "omitted" hides the reasoning. With any other value it is shown in full.
    if fields.thinking.display not in ("summarized", "omitted"):
        current_notices().add_ignored(["thinking.display"])
    job, chat_fields, offer = read_translated_chat(engine, chat, names)
    writer = MessageWriter(
        CallParser(offer),
        request_id=request_id,
        model=served_name(engine, chat_fields.model),
        max_tokens=fields.max_tokens,
        hide_reasoning=fields.thinking.display == "omitted",
    )
    return _JobWithSoftMaxTokens(**msgspec.structs.asdict(job)), writer


async def count_tokens(request: Request) -> Response:
    """Return the number of tokens in the request's prompt."""
    tokens = await tokenize_prompt(request, read)
    return json_response({"input_tokens": len(tokens.token_ids)})


def _translate_request(engine: Engine, fields: _MessageFields) -> tuple[Json, dict[str, str]]:
    """Return a chat's body for these fields, and the caller's names for the chat's fields."""
    # The turns come before the tools' fields, as they may add or remove tools.
    tools = MessageTools(fields.tools)
    messages, message_names = translate_turns(fields.system, fields.messages, tools)
    tool_fields, tool_names = tools.chat_fields(fields.tool_choice)
    chat = {
        **_reasoning_fields(engine, fields),
        "messages": messages,
        # The engine needs at least one token, which the writer then drops.
        "max_tokens": 1 if fields.max_tokens == 0 else fields.max_tokens,
        "stop": list(fields.stop_sequences),
        **tool_fields,
    }
    if fields.output_config.format:
        json_schema = {"schema": fields.output_config.format.schema}
        chat["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    if messages and messages[-1]["role"] == "assistant":
        chat["continue_final_message"] = True
        chat["add_generation_prompt"] = False
    return chat, message_names | tool_names | _NAMES


def _reasoning_fields(engine: Engine, fields: _MessageFields) -> Json:
    """Return a chat's fields for reasoning.

    The model reasons only on request, as clients otherwise expect a text block first. Agents ask
    any model to reason, so a model that cannot is not an error.
    """
    if fields.thinking.type in ("disabled", "between_tools") or not model_info(engine).thinks:
        return {"reasoning_effort": "none"}
    return {
        "reasoning": {"enabled": True, "effort": fields.output_config.effort},
        "thinking_token_budget": fields.thinking.budget_tokens,
    }
