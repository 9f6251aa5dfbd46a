"""A request's fields. One that would change the output is honoured or refused."""

from types import MappingProxyType
from typing import Annotated, Any, TypeAlias, TypeVar

import msgspec

from engine import InvalidRequestError, SamplingParams
from frontends._server.errors import typed

Json: TypeAlias = dict[str, Any]
Count = Annotated[int, msgspec.Meta(ge=1)]
Alternatives = Annotated[int, msgspec.Meta(ge=0, le=20)]

_SAMPLING = frozenset(SamplingParams.__struct_fields__) - {"logprobs"}
_NO_EFFECT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    | {"prompt_cache_key", "prompt_cache_retention"}
)
# Not supported, but clients send them anyway with these values, which ask for nothing.
_NEUTRAL = MappingProxyType(
    {
        "add_generation_prompt": (True,),
        "background": (False,),
        "best_of": (1,),
        "include": ([], ["reasoning.encrypted_content"]),
        "modalities": (["text"],),
        "reasoning": ({}, {"effort": "none"}),
        "reasoning_effort": ("none",),
        "skip_special_tokens": (True,),
        "suffix": ("",),
        "truncation": ("disabled",),
        "verbosity": ("medium",),
    }
)


class MediaFields(msgspec.Struct, frozen=True, kw_only=True):
    """What every route with media takes. The engine checks the fields of type Any."""

    model: str | None = None
    cache_salt: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None

    def options(self) -> Json:
        """As keywords of the engine's calls."""
        names = ("cache_salt", "mm_processor_kwargs", "media_io_kwargs")
        return {name: getattr(self, name) for name in names}


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class Fields(MediaFields, frozen=True, kw_only=True):
    """What every route that generates takes, beside the fields of `SamplingParams`."""

    n: Count = 1
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()


F = TypeVar("F", bound=MediaFields)


def read_fields(body: Json, kind: type[F]) -> F:
    """A null stands for a field left out."""
    own = {}
    for name, value in body.items():
        if name in kind.__struct_fields__ and value is not None:
            own[name] = value
        elif not (value is None or name in _NO_EFFECT or value in _NEUTRAL.get(name, ())):
            raise InvalidRequestError("this parameter or value is not supported", name[:100])
    fields: F = typed(own, kind)
    return fields


def split_sampling(body: Json) -> tuple[Json, Json]:
    """The keywords of `SamplingParams` that the body gives, and the rest of the body."""
    sampling = {name: body[name] for name in _SAMPLING if body.get(name) is not None}
    if "logit_bias" in sampling:
        try:
            sampling["logit_bias"] = msgspec.convert(
                sampling["logit_bias"], dict[int, Any], str_keys=True
            )
        except msgspec.ValidationError:
            raise InvalidRequestError("must map token ids to numbers", "logit_bias") from None
    return sampling, {name: value for name, value in body.items() if name not in _SAMPLING}
