"""Translates a request's sampling fields into the keyword arguments of `SamplingParams`.

This runs wherever the request is read: on the event loop for a small body, and else in a worker
thread. `SamplingParams` checks the values.
"""

from typing import Any

import msgspec

from engine import InvalidRequestError, NgramBanParams, SamplingParams
from frontends._openai.fields import Json, text_of, without_keys
from frontends._openai.request_object import RequestObject, read_as
from frontends._server.numbers import whole_numbers

# The two that are left out have other shapes in a request than they have in `SamplingParams`.
SAMPLING_FIELDS = frozenset(SamplingParams.__struct_fields__) - {"logprobs", "prediction"}


class _ExtraArguments(RequestObject, frozen=True):
    """The `vllm_xargs`, which vLLM passes to a logits processor. Two such ban repeated n-grams."""

    no_repeat_ngram_size: int = 0  # This is MinerU's, and the others are DeepSeek-OCR's.
    ngram_size: int | None = None
    window_size: int = 100
    whitelist_token_ids: tuple[int, ...] = ()


def split_sampling(body: Json) -> tuple[Json, Json]:
    """Return the keyword arguments of `SamplingParams` that the body gives, and the rest of it."""
    sampling = {name: body[name] for name in SAMPLING_FIELDS if body.get(name) is not None}
    for name in sampling.keys() - {"json_schema"}:
        sampling[name] = whole_numbers(sampling[name])
    for name in ("max_tokens", "thinking_token_budget"):
        if sampling.get(name) == -1:  # To llama.cpp's clients and to vLLM's, this means no bound.
            sampling[name] = None
    if isinstance(sampling.get("stop"), str | list):
        sampling["stop"] = _read_stop(sampling["stop"])
    if "logit_bias" in sampling:
        sampling["logit_bias"] = _read_logit_bias(sampling["logit_bias"])

    extra: _ExtraArguments | None = read_as(
        body.get("vllm_xargs"), _ExtraArguments | None, "vllm_xargs"
    )
    if extra and extra.no_repeat_ngram_size > 0:  # To MinerU, any other value means no ban.
        sampling.setdefault("no_repeat_ngram_size", extra.no_repeat_ngram_size)
    if extra and extra.ngram_size is not None:
        sampling.setdefault("ngram_ban", _read_ngram_ban(extra.ngram_size, extra))
    predicted_text = _read_prediction(body.get("prediction"))
    if predicted_text:
        sampling["prediction"] = predicted_text
    return sampling, without_keys(body, SAMPLING_FIELDS)


def _read_ngram_ban(ngram_size: int, extra: _ExtraArguments) -> NgramBanParams:
    try:
        return NgramBanParams(ngram_size, extra.window_size, extra.whitelist_token_ids)
    except InvalidRequestError as error:
        raise InvalidRequestError(str(error), "vllm_xargs") from None


def _read_stop(stop: str | list[object]) -> list[object]:
    """Return the stop strings without the empty ones, which a form's blank boxes leave."""
    stops = [stop] if isinstance(stop, str) else stop
    return [text for text in stops if text not in ("", None)]


def _read_logit_bias(logit_bias: object) -> dict[int, Any]:
    """Return the biases by token id. In JSON, the ids are strings."""
    try:
        return msgspec.convert(logit_bias, dict[int, Any], str_keys=True)
    except msgspec.ValidationError:
        raise InvalidRequestError("must map token ids to numbers", "logit_bias") from None


def _read_prediction(prediction: object) -> str:
    """Return a prediction's text. Anything else in it is ignored, as it changes no reply."""
    if isinstance(prediction, dict):
        return text_of(prediction.get("content"))
    return text_of(prediction)
