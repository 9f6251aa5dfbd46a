"""Reads a request to `/v1/responses` by translating it into a chat.

This runs on the event loop for a small body without tools, and otherwise in a worker thread.
"""

from typing import Any

import msgspec

from engine import Engine, InvalidRequestError, Unsupported
from frontends._openai.chat import read_translated_chat
from frontends._openai.conversation import Recorder, fields_of, gather_items
from frontends._openai.fields import Json, without_keys
from frontends._openai.request_object import RequestObject, read_as
from frontends._openai.response_input import translate_input
from frontends._openai.response_tools import ResponseTools
from frontends._openai.response_writer import ResponseWriter
from frontends._openai.writer import Writer
from frontends._server.choices import Job
from frontends._server.notices import current_notices
from frontends._server.status import served_name
from frontends._server.tool_calls.parser import CallParser
from frontends._storage.tenants import current_storage

_UNSTORED_FIELDS = ("conversation", "continuation_id")
_CHAT_ONLY_FIELDS = (
    "messages",
    "n",
    "logprobs",
    "response_format",
    "max_tokens",
    "max_completion_tokens",
    "echo",
    "return_token_ids",
)
_ECHOED_FIELDS = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "temperature",
    "text",
    "top_p",
    "previous_response_id",
)
_INCLUDE_LOGPROBS = "message.output_text.logprobs"
# This maps a chat's names for fields to this API's.
_NAMES = {
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "response_format.json_schema": "text.format",
}


class _TextOptions(RequestObject, frozen=True):
    format: Json | None = None


class _ResponseFields(RequestObject, frozen=True):
    """The fields that a chat does not have, or has in another shape."""

    input: str | tuple[Json, ...] = ()
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Any = None
    text: _TextOptions | None = None
    tools: list[Json] | None = None
    tool_choice: str | Json | None = None
    # Apart from `_INCLUDE_LOGPROBS`, these name details of items that no reply here has.
    include: tuple[str, ...] = ()


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    """Return the job that a request for a response asks for, and the writer of its reply."""
    _refuse_unsupported_fields(body)
    field_names = _ResponseFields.__struct_fields__
    values = {name: body.get(name) for name in field_names}
    fields: _ResponseFields = read_as(values, _ResponseFields)

    # The input comes before the tools' fields, as its items may load more tools.
    tools = ResponseTools(fields.tools or [])
    items = gather_items(fields.previous_response_id or None, fields.input)
    item_fields = {path: fields_of(item) for path, item in items.items()}
    translation = translate_input(fields.instructions, item_fields, tools)
    tool_fields, tool_names = tools.chat_fields(fields.tool_choice)
    response_format = _translate_text_format(fields.text)
    current_notices().add_ignored(
        [
            f"include[{index}]"
            for index, name in enumerate(fields.include)
            if name != _INCLUDE_LOGPROBS
        ]
    )
    include_logprobs = _INCLUDE_LOGPROBS in fields.include
    if body.get("top_logprobs") and not include_logprobs:
        raise InvalidRequestError(f"needs {_INCLUDE_LOGPROBS} in include", "top_logprobs")

    chat = {
        **without_keys(body, field_names),
        "messages": translation.messages,
        "max_completion_tokens": fields.max_output_tokens,
        "response_format": response_format,
        "logprobs": include_logprobs,
        **tool_fields,
    }
    names = translation.names | _NAMES | tool_names
    job, chat_fields, offer = read_translated_chat(engine, chat, names, field_names)
    if offer and include_logprobs:
        raise InvalidRequestError("log-probabilities cannot be combined with tools", "include")

    echoed_fields = {
        "model": served_name(engine, chat_fields.model),
        "tools": fields.tools or [],
        "tool_choice": fields.tool_choice or "auto",
        "parallel_tool_calls": body.get("parallel_tool_calls") is not False,
        "truncation": chat_fields.truncation or "disabled",
        **{name: body.get(name) for name in _ECHOED_FIELDS},
    }
    recorder = None
    storage = current_storage()
    if fields.store and storage and storage.responses.max_bytes:
        recorder = Recorder(storage.responses, request_id, items, translation.messages_by_path)
        job = msgspec.structs.replace(job, on_start=recorder.begin)
    writer = ResponseWriter(
        CallParser(offer),
        request_id=request_id,
        recorder=recorder,
        echoed_fields=echoed_fields,
        include_reasoning=chat_fields.include_reasoning,
        tool_origins=tools.origins(),
    )
    return job, writer


def _refuse_unsupported_fields(body: Json) -> None:
    """Refuse the fields that name a conversation, and those that only a chat supports."""
    for name in _UNSTORED_FIELDS:
        if body.get(name):
            message = "conversations have no ids here; use previous_response_id"
            raise InvalidRequestError(message, name)
    for name in _CHAT_ONLY_FIELDS:
        if body.get(name):
            raise InvalidRequestError(Unsupported().message, name)
    if body.get("prompt_logprobs") is not None:  # Here even 0 asks for something.
        raise InvalidRequestError(Unsupported().message, "prompt_logprobs")


def _translate_text_format(text: _TextOptions | None) -> Json | None:
    """Return `text.format` as a chat's `response_format`, which nests a schema one level deeper."""
    text_format = text.format if text else None
    if not text_format or text_format.get("type") != "json_schema":
        return text_format
    if text_format.get("schema") is None:
        raise InvalidRequestError("this field is required", "text.format.schema")
    return {"type": "json_schema", "json_schema": without_keys(text_format, {"type"})}
