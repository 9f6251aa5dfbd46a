"""Defines and reads the request fields that several routes share.

This runs wherever the request is read: on the event loop for a small body, and else in a worker
thread.
"""

from collections.abc import Collection
from types import MappingProxyType
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec
from starlette.datastructures import State

from engine import InvalidRequestError
from frontends._openai.request_object import RequestObject, read_as
from frontends._openai.unsupported import UNSUPPORTED_FIELDS, use_instead
from frontends._server.errors import typed
from frontends._server.exchange import REQUEST_ID
from frontends._server.numbers import whole_numbers

Json: TypeAlias = dict[str, Any]
PositiveInt = Annotated[int, msgspec.Meta(ge=1)]
NumTopLogprobs = Annotated[int, msgspec.Meta(ge=0, le=20)]


class _CacheOptions(RequestObject, frozen=True):
    unsupported = MappingProxyType({"prewarm": use_instead("a request for one token", False)})


class MediaFields(RequestObject, frozen=True, kw_only=True):
    """The fields of every route that takes media. The engine checks those of the type `Any`."""

    unsupported = UNSUPPORTED_FIELDS
    request_id: Any = None  # `request_id_in_body` reads this.
    model: str | None = None
    cache_salt: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    prompt_cache_options: _CacheOptions | None = None

    def engine_options(self) -> Json:
        """Return the fields that are keyword arguments of the engine's calls."""
        names = ("cache_salt", "mm_processor_kwargs", "media_io_kwargs")
        return {name: whole_numbers(getattr(self, name)) for name in names}


class PromptFields(MediaFields, frozen=True, kw_only=True):
    """The fields of every route that takes a prompt."""

    priority: Any = None
    add_special_tokens: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None

    def engine_options(self) -> Json:
        """Return the fields that are keyword arguments of the engine's calls."""
        names = ("priority", "add_special_tokens", "truncate_prompt_tokens", "truncation_side")
        options = {name: whole_numbers(getattr(self, name)) for name in names}
        return super().engine_options() | options


class StreamOptions(RequestObject, frozen=True):
    """The `stream_options`, which say when a streamed reply reports its usage."""

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationFields(PromptFields, frozen=True, kw_only=True):
    """The fields of every route that generates, apart from those of `SamplingParams`."""

    n: PositiveInt = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # `split_sampling` reads these two.
    prediction: Any = None
    vllm_xargs: Any = None


F = TypeVar("F", bound=MediaFields)


def read_fields(body: Json, struct: type[F], other_fields: Collection[str] = ()) -> F:
    """Return a body's fields as `struct`. The route reads its `other_fields` elsewhere."""
    fields: F = read_as(body, struct, other_fields=other_fields)
    return fields


def read_prompts(value: str | list[object], param: str) -> list[str | list[int]]:
    """Return the prompts in a field that holds a text, a list of token ids, or a list of either."""
    if not value:
        raise InvalidRequestError("must not be empty", param)
    if isinstance(value, str):
        return [value]
    if isinstance(value[0], int | float):
        return [typed(whole_numbers(value), list[int], param)]
    return list(typed(whole_numbers(value), list[str | list[int]], param))


def text_of(content: object) -> str:
    """Return the text of a `content` that is a string or a list of parts, and skip all else."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        return ""
    texts = (part.get("text") for part in content if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))


def without_keys(value: Json, keys: Collection[str]) -> Json:
    """Return a copy of an object that lacks these keys."""
    return {key: inner for key, inner in value.items() if key not in keys}


def request_id_in_body(body: Json) -> str | None:
    """Return the id that the body gives its request, if it gives one."""
    request_id: str | None = typed(body.get("request_id"), str | None, "request_id")
    if request_id and not REQUEST_ID.fullmatch(request_id):
        raise InvalidRequestError("may have up to 256 visible ASCII characters", "request_id")
    return request_id


def adopt_request_id(state: State, body: Json) -> None:
    """Give an HTTP request the id in its body, unless its `x-request-id` header has named it."""
    request_id = request_id_in_body(body)
    if request_id and not state.named:
        state.request_id = request_id
