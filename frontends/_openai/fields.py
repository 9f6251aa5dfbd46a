"""The fields of a chat request. One that would change the output is honoured or refused."""

from types import MappingProxyType
from typing import Annotated, Any

import msgspec

from engine import InvalidRequestError, SamplingParams

_SAMPLING = frozenset(SamplingParams.__struct_fields__) - {"logprobs", "logit_bias", "max_tokens"}
_NO_EFFECT = frozenset(
    {"user", "metadata", "store", "service_tier", "safety_identifier", "parallel_tool_calls"}
    | {"prompt_cache_key", "prompt_cache_retention", "prediction"}
)
# Not supported, but clients send them anyway with these values, which ask for nothing.
_NEUTRAL = MappingProxyType(
    {
        "n": (1,),
        "best_of": (1,),
        "tools": ([],),
        "tool_choice": ("none", "auto"),
        "response_format": ({"type": "text"},),
        "modalities": (["text"],),
        "skip_special_tokens": (True,),
        "add_generation_prompt": (True,),
    }
)


class StreamOptions(msgspec.Struct, frozen=True):
    include_usage: bool | None = None


class ChatRequest(msgspec.Struct, frozen=True):
    """The engine checks the fields of type Any."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Any = None
    max_completion_tokens: Annotated[int, msgspec.Meta(ge=1)] | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, msgspec.Meta(ge=0, le=20)] = 0
    logit_bias: dict[int, Any] | None = None
    cache_salt: Any = None
    mm_processor_kwargs: Any = None
    media_io_kwargs: Any = None


def read_fields(body: dict[str, Any]) -> tuple[ChatRequest, SamplingParams]:
    """Everything but `messages`. A null stands for a field left out."""
    own, sampling = {}, {}
    for name, value in body.items():
        if value is None or name in _NO_EFFECT or value in _NEUTRAL.get(name, ()):
            continue
        if name in _SAMPLING:
            sampling[name] = value
        elif name in ChatRequest.__struct_fields__:
            own[name] = value
        elif name != "messages":
            raise InvalidRequestError("this parameter or value is not supported", name[:100])
    try:
        chat = msgspec.convert(own, ChatRequest, str_keys=True)
    except msgspec.ValidationError as error:
        message, _, path = str(error).rpartition(" - at ")
        raise InvalidRequestError(message, path.partition("$.")[2].rstrip("`")) from None
    if chat.top_logprobs and not chat.logprobs:
        raise InvalidRequestError("needs logprobs to be true", "top_logprobs")
    return chat, SamplingParams(
        **sampling,
        max_tokens=chat.max_completion_tokens or chat.max_tokens,
        logprobs=chat.top_logprobs if chat.logprobs else None,
        logit_bias=chat.logit_bias,
    )
