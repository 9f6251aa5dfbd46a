"""Says how one request samples, and when it stops. Any thread may use this module."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from engine._api.errors import InvalidRequestError, checked

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
_Fraction = Annotated[float, Meta(ge=0, le=1)]
_Penalty = Annotated[float, Meta(ge=-2, le=2)]
_TokenId = Annotated[int, Meta(ge=0)]
_Stop = Annotated[str, Meta(min_length=1, max_length=256)]
_CONSTRAINTS = ("json_schema", "regex", "grammar")


class RepetitionDetectionParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Ends a reply once a pattern of tokens has come `min_count` times running.

    A `max_pattern_size` of 0 turns it off.
    """

    max_pattern_size: int = 0
    min_pattern_size: int = 0
    min_count: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.min_pattern_size <= self.max_pattern_size <= 4096:
            raise InvalidRequestError("needs 0 <= min_pattern_size <= max_pattern_size <= 4096")
        if self.max_pattern_size and not 2 <= self.min_count <= 1 << 20:
            raise InvalidRequestError("needs a min_count from 2 to 1,048,576")


class NgramBanParams(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Bans a token that would repeat an n-gram of the reply's last `window_size` tokens.

    The tokens in `whitelist_token_ids` are never banned.
    """

    ngram_size: int
    window_size: int = 100
    whitelist_token_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        if not 1 <= self.ngram_size <= 4096:
            raise InvalidRequestError("needs an ngram_size from 1 to 4,096")
        if self.window_size < 1:
            raise InvalidRequestError("needs a window_size of 1 or more")
        if len(self.whitelist_token_ids) > 1024:
            raise InvalidRequestError("takes up to 1,024 whitelist_token_ids")
        # The copy keeps the caller's list from changing under the scheduler thread.
        msgspec.structs.force_setattr(self, "whitelist_token_ids", tuple(self.whitelist_token_ids))


class SamplingParams(msgspec.Struct, frozen=True, kw_only=True):
    """Says how a reply is sampled and when it ends. A wrong value raises `InvalidRequestError`.

    Left at None, `temperature`, `top_p`, `top_k`, `min_p` and `repetition_penalty` are the
    checkpoint's, and `max_tokens` is what the prompt leaves of the context.

    `logprobs` is the number of alternatives to report beside each token's own log-probability.
    `prompt_logprobs` is the same for the prompt's tokens, and `return_token_ids` gives their ids.

    One of `json_schema`, `regex` and `grammar` (GBNF, or llguidance's Lark) holds the reply to that
    form. That form and `stop` apply to what follows a thought, which is closed after
    `thinking_token_budget` tokens.

    A `prediction` is text that the reply is likely to repeat. It makes the reply faster, and does
    not change it.

    With `no_repeat_ngram_size`, no token may complete a run of that many which the prompt or the
    reply already has. 0 turns that off, and None takes the checkpoint's value.

    A run counts only if it lies within the last `no_repeat_ngram_window_size` tokens. 0 means all
    of the tokens, and None takes the checkpoint's value.

    `ngram_ban` is vLLM's form of that ban for OCR models. It does not look at the prompt, and it
    takes the place of the checkpoint's `no_repeat_ngram_size`.
    """

    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    min_tokens: Annotated[int, Meta(ge=0)] = 0
    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: _Fraction | None = None
    top_k: Annotated[int, Meta(ge=-1)] | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: Mapping[_TokenId, Annotated[float, Meta(ge=-100, le=100)]] | None = None
    seed: int | None = None
    stop: _Stop | Annotated[Sequence[_Stop], Meta(max_length=64)] = ()
    stop_token_ids: Annotated[Sequence[_TokenId], Meta(max_length=1024)] = ()
    ignore_eos: bool = False
    logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    json_schema: Mapping[str, Any] | None = None
    regex: str | None = None
    grammar: str | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    repetition_detection: RepetitionDetectionParams | None = None
    thinking_token_budget: Annotated[int, Meta(ge=0)] | None = None
    allowed_token_ids: Sequence[_TokenId] | None = None
    bad_words: Annotated[Sequence[_Stop], Meta(max_length=1024)] = ()
    prompt_logprobs: Annotated[int, Meta(ge=0, le=20)] | None = None
    return_token_ids: bool = False
    prediction: str | None = None
    no_repeat_ngram_size: Annotated[int, Meta(ge=0, le=4096)] | None = None
    no_repeat_ngram_window_size: Annotated[int, Meta(ge=0, le=4096)] | None = None
    ngram_ban: NgramBanParams | None = None

    def __post_init__(self) -> None:
        # Converting also copies, so the caller's lists cannot change under the scheduler thread.
        for field in _FIELDS:
            value = getattr(self, field.name)
            if value is not field.default:
                value = checked(value, field.type, field.name)
                msgspec.structs.force_setattr(self, field.name, value)
        names = constraints(self)
        if len(names) > 1:
            raise InvalidRequestError(f"cannot be given together with {names[0]}", names[1])


_FIELDS = msgspec.structs.fields(SamplingParams)
_TYPES = {field.name: field.type for field in _FIELDS}


def constraints(params: SamplingParams) -> list[str]:
    """Return the names of the fields that are set and hold the reply to a form."""
    return [name for name in _CONSTRAINTS if getattr(params, name) is not None]


def with_changes(params: SamplingParams, **changes: object) -> SamplingParams:
    """Return a copy with those fields changed. It shares the others, which may be large."""
    changed = copy(params)
    for name, value in changes.items():
        msgspec.structs.force_setattr(changed, name, checked(value, _TYPES[name], name))
    return changed


def with_defaults(params: SamplingParams, defaults: Mapping[str, object]) -> SamplingParams:
    """Return `params`, with each field that is None taken from `defaults`."""
    unset = {name: value for name, value in defaults.items() if getattr(params, name) is None}
    return with_changes(params, **unset)


def for_choice(params: SamplingParams, index: int) -> SamplingParams:
    """Return the parameters of one choice, with a seed of its own so that the choices differ."""
    if params.seed is None:
        return params
    return with_changes(params, seed=params.seed + index)
