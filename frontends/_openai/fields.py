"""Reads a request's fields. At any depth, each is honoured, refused, or named as ignored."""

import functools
from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, TypeAlias, TypeVar

import msgspec
from msgspec import inspect

from engine import InvalidRequestError, SamplingParams, Unsupported, ignored_fields
from frontends._openai.unsupported import UNSUPPORTED_FIELDS, instead
from frontends._server.errors import typed
from frontends._server.exchange import REQUEST_ID
from frontends._server.notices import current_notices

Json: TypeAlias = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]
Alternatives = Annotated[int, msgspec.Meta(ge=0, le=20)]

SAMPLING = frozenset(SamplingParams.__struct_fields__) - {"logprobs", "prediction"}


class RequestObject(msgspec.Struct, frozen=True):
    """An object of a request. `read_as` applies the rule for unknown fields to its other keys."""

    unsupported: ClassVar[Mapping[str, Unsupported]] = MappingProxyType({})


class _CacheOptions(RequestObject, frozen=True):
    unsupported = MappingProxyType({"prewarm": instead("a request for one token", False)})


class MediaFields(RequestObject, frozen=True, kw_only=True):
    """What every route with media takes. The engine checks the fields of type Any."""

    unsupported = UNSUPPORTED_FIELDS
    request_id: Any = None  # `own_id` reads it
    model: str | None = None
    cache_salt: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    prompt_cache_options: _CacheOptions | None = None

    def options(self) -> Json:
        """As keywords of the engine's calls."""
        names = ("cache_salt", "mm_processor_kwargs", "media_io_kwargs")
        return {name: whole_numbers(getattr(self, name)) for name in names}


class PromptFields(MediaFields, frozen=True, kw_only=True):
    """What every route with a prompt takes."""

    priority: Any = None
    add_special_tokens: Any = None
    truncate_prompt_tokens: Any = None
    truncation_side: Any = None

    def options(self) -> Json:
        names = ("priority", "add_special_tokens", "truncate_prompt_tokens", "truncation_side")
        return super().options() | {name: whole_numbers(getattr(self, name)) for name in names}


class StreamOptions(RequestObject, frozen=True):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class _ExtraArguments(RequestObject, frozen=True):
    """Holds what vLLM would pass to a logits processor. MinerU's bans repeated n-grams."""

    unsupported = MappingProxyType(
        dict.fromkeys(("ngram_size", "window_size", "whitelist_token_ids"), Unsupported())
    )
    no_repeat_ngram_size: int = 0


class GenerationFields(PromptFields, frozen=True, kw_only=True):
    """What every route that generates takes, beside the fields of `SamplingParams`."""

    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Any = None  # `split_sampling` reads this and the next
    vllm_xargs: Any = None


F = TypeVar("F", bound=MediaFields)


def read_fields(body: Json, kind: type[F], others: Collection[str] = ()) -> F:
    """`others` are the route's further fields, which are read elsewhere."""
    fields: F = read_as(body, kind, others=others)
    return fields


def read_as(value: object, expected: Any, where: str = "", others: Collection[str] = ()) -> Any:
    """Return `value` as the type `expected`, with the rule for unknown fields for each `RequestObject`.

    A null counts as a field that is left out.
    """
    objects: _Objects = []
    result = typed(_pruned(value, _type_info(expected), where, objects), expected, where)
    # This comes after `typed`, as a wrong `type` is the cause of the keys that come with it.
    for place, given, shape in objects:
        known = {*shape.__struct_fields__, *(others if place == where else ())}
        unknown = ignored_fields(given, known, shape.unsupported, place.lstrip("."))
        current_notices().add_unknown(unknown)
    return result


def read_prompts(given: str | list[object], param: str) -> list[str | list[int]]:
    """From a text, a list of token ids, or a list of either."""
    if not given:
        raise InvalidRequestError("must not be empty", param)
    if isinstance(given, str):
        return [given]
    if isinstance(given[0], int | float):
        return [typed(whole_numbers(given), list[int], param)]
    return list(typed(whole_numbers(given), list[str | list[int]], param))


def own_id(body: Json) -> str | None:
    """The id that the body gives its request."""
    id_: str | None = typed(body.get("request_id"), str | None, "request_id")
    if id_ and not REQUEST_ID.fullmatch(id_):
        raise InvalidRequestError("may have up to 256 visible ASCII characters", "request_id")
    return id_


def whole_numbers(value: Any) -> Any:
    """With 8 for 8.0, at any depth, as some languages have only one kind of number."""
    if isinstance(value, dict):
        return {key: whole_numbers(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return list(map(whole_numbers, value))
    whole = type(value) is float and value.is_integer() and abs(value) < 2**63
    return int(value) if whole else value


_Objects: TypeAlias = list[
    tuple[str, Json, type[RequestObject]]
]  # those with other keys, and their places
_type_info = functools.cache(inspect.type_info)


def _pruned(value: Any, kind: inspect.Type, where: str, objects: _Objects) -> Any:
    if isinstance(kind, inspect.IntType) and isinstance(value, float):
        return whole_numbers(value)
    if isinstance(kind, inspect.UnionType):
        for option in kind.types:
            value = _pruned(value, option, where, objects)
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        if isinstance(item := kind.item_type, inspect.StructType):
            return [_pruned(each, item, f"{where}[{n}]", objects) for n, each in enumerate(value)]
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        assert issubclass(kind.cls, RequestObject)
        fields = {field.name: field.type for field in kind.fields}
        if not value.keys() <= fields.keys():
            objects.append((where, value, kind.cls))
        return {
            key: _pruned(inner, fields[key], f"{where}.{key}", objects)
            for key, inner in value.items()
            if key in fields and inner is not None
        }
    return value


def _predicted(prediction: object) -> str:
    """Its text. Whatever else it holds is passed over, as a prediction changes no reply."""
    content = prediction.get("content") if isinstance(prediction, dict) else prediction
    parts = content if isinstance(content, list) else [{"text": content}]
    texts = (part.get("text") for part in parts if isinstance(part, dict))
    return "".join(text for text in texts if isinstance(text, str))


def split_sampling(body: Json) -> tuple[Json, Json]:
    """The keywords of `SamplingParams` that the body gives, and the rest of the body."""
    sampling = {name: body[name] for name in SAMPLING if body.get(name) is not None}
    sampling |= {name: whole_numbers(sampling[name]) for name in sampling.keys() - {"json_schema"}}
    for name in ("max_tokens", "thinking_token_budget"):
        if sampling.get(name) == -1:  # no bound, to llama.cpp's clients and to vLLM's
            sampling[name] = None
    if isinstance(stop := sampling.get("stop"), str | list):  # forms leave empty ones
        stops = [stop] if isinstance(stop, str) else stop
        sampling["stop"] = [each for each in stops if each not in ("", None)]
    if "logit_bias" in sampling:
        try:
            sampling["logit_bias"] = msgspec.convert(
                sampling["logit_bias"], dict[int, Any], str_keys=True
            )
        except msgspec.ValidationError:
            raise InvalidRequestError("must map token ids to numbers", "logit_bias") from None
    extra: _ExtraArguments | None = read_as(
        body.get("vllm_xargs"), _ExtraArguments | None, "vllm_xargs"
    )
    if extra and extra.no_repeat_ngram_size > 0:  # To MinerU, any other value means no ban.
        sampling.setdefault("no_repeat_ngram_size", extra.no_repeat_ngram_size)
    if predicted := _predicted(body.get("prediction")):
        sampling["prediction"] = predicted
    return sampling, {name: value for name, value in body.items() if name not in SAMPLING}
