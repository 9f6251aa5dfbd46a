"""Reads a request to `/v1/chat/completions`.

`/v1/responses` and `/v1/messages` translate their requests into chats, and read them here too.
This runs on the event loop for a small body without tools, and otherwise in a worker thread.
"""

from collections.abc import Collection
from types import MappingProxyType
from typing import Any

import msgspec

from engine import Engine, InvalidRequestError, SamplingParams, Unsupported
from frontends._openai.chat_choice import ChatChoiceWriter
from frontends._openai.completion_writer import CompletionWriter
from frontends._openai.fields import (
    GenerationFields,
    Json,
    NumTopLogprobs,
    PositiveInt,
    read_fields,
    text_of,
)
from frontends._openai.logprobs import prompt_fields
from frontends._openai.request_object import RequestObject
from frontends._openai.sampling import SAMPLING_FIELDS, split_sampling
from frontends._openai.structured_outputs import CONSTRAINT_FIELDS, OutputConstraint
from frontends._openai.tools import Tools, read_tool_choice, read_tools, translate_legacy_functions
from frontends._openai.unsupported import use_instead
from frontends._openai.writer import Writer
from frontends._server.choices import Job, check_choices, check_repeated_bytes
from frontends._server.errors import callers_name
from frontends._server.notices import current_notices
from frontends._server.numbers import whole_numbers
from frontends._server.status import adapter_option, model_info, served_name
from frontends._server.tool_calls.format import Offer
from frontends._server.tool_calls.offer import make_offer, show_tools
from frontends._server.tool_calls.parser import CallParser
from frontends._storage.file_parts import messages_with_files

_SYSTEM_ROLES = ("system", "developer")


class _Reasoning(RequestObject, frozen=True):
    unsupported = MappingProxyType(
        {
            "mode": Unsupported(("standard",)),
            "max_tokens": use_instead("thinking_token_budget"),
            "exclude": use_instead("include_reasoning", False),
        }
    )
    effort: Any = None
    enabled: bool | None = None  # OpenRouter's clients send this.


class _ChatFields(GenerationFields, frozen=True, kw_only=True):
    messages: list[Json]
    max_completion_tokens: PositiveInt | None = None
    logprobs: bool = False
    top_logprobs: NumTopLogprobs = 0
    tools: Tools = ()
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: Json | None = None
    reasoning_effort: Any = None
    reasoning: _Reasoning | None = None
    include_reasoning: bool = True
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    echo: bool = False
    truncation: Any = None
    keep_last_images: Any = None

    def engine_options(self) -> Json:
        """Return the fields that are keyword arguments of the engine's calls."""
        return super().engine_options() | {
            "add_generation_prompt": self.add_generation_prompt,
            "continue_final_message": self.continue_final_message,
            "truncation": self.truncation,
            "keep_last_images": whole_numbers(self.keep_last_images),
        }

    @property
    def may_drop_input(self) -> bool:
        """Return whether the chat may lose its oldest media or turns."""
        return self.truncation == "auto" or self.keep_last_images is not None

    def echoed_text(self) -> str:
        """Return the text that `echo` repeats, which is that of a final assistant's message."""
        if self.echo and self.messages and self.messages[-1].get("role") == "assistant":
            return text_of(self.messages[-1].get("content"))
        return ""

    def reasoning_options(self) -> tuple[Json, dict[str, str]]:
        """Return the engine's keyword arguments for reasoning, and the caller's names for them."""
        reasoning = self.reasoning or _Reasoning()
        template_kwargs = self.chat_template_kwargs
        if reasoning.enabled is not None:
            template_kwargs = {"enable_thinking": reasoning.enabled} | (template_kwargs or {})
        effort = self.reasoning_effort
        names = {}
        if reasoning.effort is not None:
            if effort not in (None, reasoning.effort):
                raise InvalidRequestError("differs from reasoning_effort", "reasoning.effort")
            effort = reasoning.effort
            names["reasoning_effort"] = "reasoning.effort"
        return {"chat_template_kwargs": template_kwargs, "reasoning_effort": effort}, names


def read(engine: Engine, body: Json, request_id: str) -> tuple[Job, Writer]:
    """Return the job that a chat completion asks for, and the writer of its reply."""
    body, legacy_names = translate_legacy_functions(body)
    job, fields, offer = read_translated_chat(engine, body, legacy_names)
    echoed_text = fields.echoed_text()
    check_repeated_bytes(engine, fields.n, len(echoed_text.encode()))
    choice_writers = [
        ChatChoiceWriter(
            CallParser(offer),
            streamed=fields.stream,
            include_reasoning=fields.include_reasoning,
            include_token_ids=job.params.return_token_ids,
            legacy_functions=bool(legacy_names),
            echoed_text=echoed_text,
        ).write
        for _ in range(fields.n)
    ]
    writer = CompletionWriter(
        fields,
        choice_writers,
        completion_id=f"chatcmpl-{request_id}",
        object_type="chat.completion.chunk" if fields.stream else "chat.completion",
        model=served_name(engine, fields.model),
        top_level_fields=prompt_fields,
    )
    return job, writer


def read_translated_chat(
    engine: Engine, body: Json, names: dict[str, str], other_fields: Collection[str] = ()
) -> tuple[Job, _ChatFields, Offer | None]:
    """Return a chat's job, its fields, and the offer of its tools if the model may call any.

    The chat may be a translation of what the caller sent. `names` maps the chat's fields to the
    caller's, for errors and notices. `other_fields` are those that the translation took out.
    """
    with current_notices().translating(names):
        job, fields, offer = _read_chat(engine, body, other_fields)
    # The job's names lead from the engine to the chat, and must now lead on to the caller.
    job_names = {path: callers_name(chat_name, names) for path, chat_name in job.names.items()}
    return msgspec.structs.replace(job, names=names | job_names), fields, offer


def _read_chat(
    engine: Engine, body: Json, other_fields: Collection[str]
) -> tuple[Job, _ChatFields, Offer | None]:
    sampling, rest = split_sampling(body)
    fields = read_fields(rest, _ChatFields, {*other_fields, *SAMPLING_FIELDS, *CONSTRAINT_FIELDS})
    adapter = adapter_option(engine, fields.model)
    check_choices(engine, fields.n, "n")
    if fields.top_logprobs and not fields.logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    reasoning_options, names = fields.reasoning_options()
    if fields.max_completion_tokens:
        sampling["max_tokens"] = fields.max_completion_tokens
        names["max_tokens"] = "max_completion_tokens"

    with_files = messages_with_files(fields.messages, "messages", fields.may_drop_input)
    fields = msgspec.structs.replace(fields, messages=with_files)
    constraint = OutputConstraint(rest, sampling)
    offer, messages, tools = _offer_tools(engine, fields, constraint)
    if offer:
        sampling["grammar"] = offer.grammar
        names.update(offer.names)
    else:
        constraint_kwargs, constraint_names = constraint.sampling_kwargs()
        sampling.update(constraint_kwargs)
        names.update(constraint_names)

    num_logprobs = fields.top_logprobs if fields.logprobs else None
    job = Job(
        prompts=[messages],
        params=SamplingParams(**sampling, logprobs=num_logprobs),
        n=fields.n,
        streamed=fields.stream,
        options=fields.engine_options() | adapter | reasoning_options | {"tools": tools},
        names=names,
    )
    return job, fields, offer


def _offer_tools(
    engine: Engine, fields: _ChatFields, constraint: OutputConstraint
) -> tuple[Offer | None, list[Json], list[Json] | None]:
    """Return the offer of a chat's tools, and the messages and the `tools` for the engine.

    If the model may call nothing, there is no offer, and it is shown no tools.
    """
    tools_by_index = read_tools(fields.tools)
    allowed = read_tool_choice(tools_by_index, fields.tool_choice, fields.parallel_tool_calls)
    if allowed is None:
        return None, fields.messages, None
    offer = make_offer(
        engine,
        allowed.functions,
        required=allowed.required,
        parallel=allowed.parallel,
        answer=constraint.as_answer(),
    )
    all_tools = msgspec.to_builtins(list(tools_by_index.values()))
    starts_with_system = any(first.get("role") in _SYSTEM_ROLES for first in fields.messages[:1])
    is_told_in_words = model_info(engine).tool_call_format is None
    if fields.truncation == "auto" and is_told_in_words and not starts_with_system:
        message = "this model is told of tools in the first message, which must be a system prompt"
        raise InvalidRequestError(message, "truncation")
    messages, tools = show_tools(engine, fields.messages, all_tools)
    current_notices().add_ignored(offer.ignored)
    return offer, messages, tools
