"""A request's fields. At any depth, one that would change the output is honoured or refused."""

import functools
from collections.abc import Collection, Mapping
from difflib import get_close_matches
from types import MappingProxyType
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

import msgspec
from msgspec import inspect

from engine import InvalidRequestError, SamplingParams
from frontends._server.errors import typed
from frontends._server.exchange import REQUEST_ID

Json: TypeAlias = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]
Alternatives = Annotated[int, msgspec.Meta(ge=0, le=20)]

UNSUPPORTED = "this parameter or value is not supported"
SAMPLING = frozenset(SamplingParams.__struct_fields__) - {"logprobs", "prediction"}
# Not supported, but clients send them anyway with these values, which ask for nothing.
_NEUTRAL: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        **dict.fromkeys(("add_generation_prompt", "return_mm_kwargs"), (True,)),
        **dict.fromkeys(("background", "continue_final_message", "early_stopping"), (False,)),
        **dict.fromkeys(("echo", "return_prompt_text", "return_token_offsets"), (False,)),
        **dict.fromkeys(("return_tokens_as_token_ids", "use_beam_search"), (False,)),
        **dict.fromkeys(("return_token_strs", "watermarking", "stream"), (False,)),
        **dict.fromkeys(("best_of", "length_penalty", "num_beams", "repeat_penalty"), (1,)),
        **dict.fromkeys(("tfs_z", "typical_p"), (1,)),
        **dict.fromkeys(("mirostat", "n_probs", "no_repeat_ngram_size", "top_a"), (0,)),
        **dict.fromkeys(("max_tokens_per_doc", "max_tokens_per_query"), (0,)),
        **dict.fromkeys(("priority", "routed_experts_prompt_start"), (0,)),
        "include": (["reasoning.encrypted_content"],),
        "modalities": (["text"],),
        "reasoning_effort": ("none",),
        "truncation": ("disabled",),
        "verbosity": ("medium",),
    }
)
_EMPTY: tuple[object, ...] = ("", [], {})


class Shape(msgspec.Struct, frozen=True):
    """An object of a request. `read_as` refuses keys other than its fields and `no_effect`."""

    no_effect: ClassVar[tuple[str, ...]] = ()
    takes_any_key: ClassVar[bool] = False


class _Reasoning(Shape, frozen=True):
    no_effect = ("summary", "generate_summary", "context")  # only a chat has thoughts
    effort: Literal["none"] = "none"
    mode: Literal["standard"] = "standard"


class _CacheOptions(Shape, frozen=True):
    no_effect = ("mode", "ttl", "comparison_response_id")
    prewarm: bool = False

    def __post_init__(self) -> None:
        if self.prewarm:
            raise ValueError("prewarm is not supported; ask for one token instead")


class MediaFields(Shape, frozen=True, kw_only=True):
    """What every route with media takes. The engine checks the fields of type Any."""

    no_effect = (
        *("user", "metadata", "store", "service_tier", "safety_identifier", "prediction"),
        *("prompt_cache_key", "prompt_cache_retention", "cache_prompt", "session_id"),
        "request_id",  # see `own_id`
        *("guided_decoding_backend", "spaces_between_special_tokens", "stream_interval"),
    )
    model: str | None = None
    cache_salt: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None
    reasoning: _Reasoning | None = None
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


class StreamOptions(Shape, frozen=True):
    takes_any_key = True  # none could change the reply
    include_usage: bool = False
    continuous_usage_stats: bool = False


class Fields(PromptFields, frozen=True, kw_only=True):
    """What every route that generates takes, beside the fields of `SamplingParams`."""

    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


F = TypeVar("F", bound=MediaFields)


def read_fields(body: Json, kind: type[F], others: Collection[str] = ()) -> F:
    """`others` are the route's further fields, which are read elsewhere."""
    asked = {
        name: value
        for name, value in body.items()
        if name in kind.__struct_fields__
        or not (name in others or value in _EMPTY or value in _NEUTRAL.get(name, ()))
    }
    fields: F = read_as(asked, kind, others=others)
    return fields


def read_as(value: object, expected: Any, where: str = "", others: Collection[str] = ()) -> Any:
    """As `typed`, but in each `Shape` a null is a field left out, and an unknown key is refused."""
    unknown: _Unknown = []
    result = typed(_pruned(value, _type_info(expected), where, unknown), expected, where)
    if unknown:  # after `typed`, as a wrong `type` is the cause of the keys that come with it
        place, key, shape = unknown[0]
        known = {*shape.__struct_fields__, *shape.no_effect, *(others if place == where else ())}
        near = [] if key in _NEUTRAL else get_close_matches(key[:100], known, 1, cutoff=0.7)
        message = f"{UNSUPPORTED}; did you mean {near[0]}?" if near else UNSUPPORTED
        raise InvalidRequestError(message, f"{place}.{key}".lstrip(".")[:100])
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


_Unknown: TypeAlias = list[tuple[str, str, type[Shape]]]  # a place, a key, and what lacks it
_type_info = functools.cache(inspect.type_info)


def _pruned(value: Any, kind: inspect.Type, where: str, unknown: _Unknown) -> Any:
    if isinstance(kind, inspect.IntType) and isinstance(value, float):
        return whole_numbers(value)
    if isinstance(kind, inspect.UnionType):
        for option in kind.types:
            value = _pruned(value, option, where, unknown)
    elif isinstance(kind, inspect.CollectionType) and isinstance(value, list):
        if isinstance(item := kind.item_type, inspect.StructType):
            return [_pruned(each, item, f"{where}[{n}]", unknown) for n, each in enumerate(value)]
    elif isinstance(kind, inspect.StructType) and isinstance(value, dict):
        assert issubclass(kind.cls, Shape)
        fields = {field.name: field.type for field in kind.fields}
        given = [key for key in value if value[key] is not None and key not in kind.cls.no_effect]
        # Inside an object, a switch that is off asks for nothing. At the top, `_NEUTRAL` knows.
        odd = [key for key in given if key not in fields and not (where and value[key] is False)]
        unknown += [(where, key, kind.cls) for key in odd if not kind.cls.takes_any_key]
        return {
            key: _pruned(value[key], fields[key], f"{where}.{key}", unknown)
            for key in given
            if key in fields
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
    if predicted := _predicted(body.get("prediction")):
        sampling["prediction"] = predicted
    return sampling, {name: value for name, value in body.items() if name not in SAMPLING}
