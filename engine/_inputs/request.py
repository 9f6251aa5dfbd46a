"""Validates a request's options, once, so that every later stage can trust their types.

It runs on the event loop, or in a text worker if `may_be_large` says so. The prompt itself is not
read here: `prompts.py` checks it in a worker, where it is measured as it is read.
"""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec

from engine._api.errors import InvalidRequestError, checked
from engine._api.options import UncheckedRequest
from engine._api.params import ReasoningEffort
from engine._api.preprocessed import Preprocessed, Prompt, RawPrompt
from engine._inputs.retrieval import TextPair
from media import content_hash

if TYPE_CHECKING:
    from engine._models.adapter_identity import Adapter

_CacheSalt = Annotated[str, msgspec.Meta(max_length=1024)]
_TruncationLength = Annotated[int, msgspec.Meta(ge=-1)]
_CONTAINERS = ("tools", "chat_template_kwargs", "mm_processor_kwargs", "media_io_kwargs")
_CHAT_ONLY = ("tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message")


class ValidatedRequest(msgspec.Struct, frozen=True, kw_only=True):
    """A prompt with its validated options, which are those of `RequestOptions`."""

    prompt: Prompt | TextPair
    tools: list[dict[str, Any]] | None
    chat_template_kwargs: dict[str, Any] | None
    reasoning_effort: ReasoningEffort | None
    add_generation_prompt: bool
    continue_final_message: bool
    add_special_tokens: bool | None  # None does as the model's processor would.
    truncate_prompt_tokens: int | None  # -1 stands for as many as fit.
    truncation_side: Literal["left", "right"] | None
    truncation: Literal["auto", "disabled"] | None
    keep_last_images: int | None
    mm_processor_kwargs: dict[str, Any]
    media_io_kwargs: dict[str, Any]
    cache_salt: str | None
    priority: int
    adapter: Adapter | None
    publish_kv_events: bool
    tenant: str | None  # It comes from `Engine.tenant`, and never from an option.

    @property
    def salt(self) -> str | None:
        """Return what separates the request from others in every cache: its salt and tenant."""
        if self.tenant is None:
            return self.cache_salt
        return content_hash((self.tenant, self.cache_salt))

    @property
    def tower_key(self) -> str | None:
        """Return the hash of what the request's adapter changes in the towers, if anything."""
        return self.adapter.tower_key if self.adapter else None


def may_be_large(request: UncheckedRequest) -> bool:
    """Return whether the time that validation takes depends on how much the caller sent."""
    return any(request.options.get(name) is not None for name in _CONTAINERS)


def validate_request(
    request: UncheckedRequest, tenant: str | None, adapters: Mapping[str, Adapter]
) -> ValidatedRequest:
    """Return the typed request, or raise an `InvalidRequestError` that names the wrong option."""
    options: Mapping[str, object] = request.options

    def option(name: str, expected: Any) -> Any:
        value = options.get(name)
        return None if value is None else checked(value, expected | None, name)

    adapter_name = read_adapter_name(options, adapters)
    adapter = None if adapter_name is None else adapters[adapter_name]

    add_generation_prompt = option("add_generation_prompt", bool)
    continue_final_message = bool(option("continue_final_message", bool))
    if add_generation_prompt is None:
        add_generation_prompt = not continue_final_message
    elif add_generation_prompt and continue_final_message:
        message = "cannot be combined with add_generation_prompt"
        raise InvalidRequestError(message, "continue_final_message")

    truncate_prompt_tokens = option("truncate_prompt_tokens", _TruncationLength)
    if truncate_prompt_tokens == 0:
        message = "must be at least 1, or -1 for what fits"
        raise InvalidRequestError(message, "truncate_prompt_tokens")

    truncation = option("truncation", Literal["auto", "disabled"])
    keep_last_images = option("keep_last_images", Annotated[int, msgspec.Meta(ge=0)])
    if truncation == "auto" and truncate_prompt_tokens is not None:
        raise InvalidRequestError("cannot be combined with truncate_prompt_tokens", "truncation")

    tools = None
    chat_template_kwargs = None
    reasoning_effort = None
    if isinstance(request.prompt, RawPrompt | Preprocessed):
        _refuse_chat_options(options)
    elif not isinstance(request.prompt, TextPair):  # A reranker's own template takes none of them.
        tools = option("tools", list[dict[str, Any]])
        chat_template_kwargs = option("chat_template_kwargs", dict[str, Any])
        reasoning_effort = option("reasoning_effort", ReasoningEffort)

    return ValidatedRequest(
        prompt=request.prompt,
        tools=tools,
        chat_template_kwargs=chat_template_kwargs,
        reasoning_effort=reasoning_effort,
        add_generation_prompt=add_generation_prompt,
        continue_final_message=continue_final_message,
        add_special_tokens=option("add_special_tokens", bool),
        truncate_prompt_tokens=truncate_prompt_tokens,
        truncation_side=option("truncation_side", Literal["left", "right"]),
        truncation=truncation,
        keep_last_images=keep_last_images,
        mm_processor_kwargs=option("mm_processor_kwargs", dict[str, Any]) or {},
        media_io_kwargs=option("media_io_kwargs", dict[str, Any]) or {},
        cache_salt=option("cache_salt", _CacheSalt),
        priority=option("priority", int) or 0,
        adapter=adapter,
        publish_kv_events=bool(option("publish_kv_events", bool)),
        tenant=tenant,
    )


def read_adapter_name(options: Mapping[str, object], names: Container[str]) -> str | None:
    """Return the `adapter` option, or raise if it is none of these names."""
    if options.get("adapter") is None:
        return None
    name: str = checked(options["adapter"], str, "adapter")
    if name not in names:
        message = f"there is none named {name[:100]!r} among the adapters that are loaded"
        raise InvalidRequestError(message, "adapter")
    return name


def _refuse_chat_options(options: Mapping[str, object]) -> None:
    """Refuse what is meant for the chat template, as a prompt that skips it would not show it."""
    for name in _CHAT_ONLY:
        if options.get(name):
            raise InvalidRequestError("this prompt gets no chat template", name)
    if options.get("truncation") == "auto":
        raise InvalidRequestError("only a chat has turns to drop", "truncation")
    if options.get("keep_last_images") is not None:
        raise InvalidRequestError("only a chat can lose images", "keep_last_images")
