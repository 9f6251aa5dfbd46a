"""Translates OpenEngine's `GenerateRequest` into a job. It runs in a worker thread."""

import uuid
from typing import Any

from google.protobuf.json_format import MessageToDict

from engine import InvalidRequestError, RawPrompt, SamplingParams
from frontends._server.choices import Job
from frontends._server.grpc.constraints import read_constraint
from frontends._server.grpc.messages import bounded_list
from frontends._server.numbers import whole_numbers

# The keys are the values of the protocol's enum, in which 0 means unset.
_MODALITIES = {1: "image", 2: "video", 3: "audio"}
_MAX_EXTRA_BYTES = 1 << 16


def read_request(request: Any, max_model_len: int) -> Job:
    """Return the job for a `GenerateRequest`, which always streams."""
    _refuse_unsupported(request)
    prompt = _read_prompt(request, max_model_len)
    # Apart from `num_sequences`, the fields that are set have the names of `SamplingParams`.
    sampling = {field.name: value for field, value in request.sampling.ListFields()}
    n = sampling.pop("num_sequences", 1)
    return Job(
        prompts=[prompt],
        params=_read_sampling_params(request, sampling),
        n=n,
        streamed=True,
        options=_read_options(request),
        names={"grammar": request.guided.WhichOneof("guide") or "grammar"},
    )


def _refuse_unsupported(request: Any) -> None:
    candidate_selection = request.response.output_candidates.WhichOneof("selection")
    is_used = {
        "lora_name": bool(request.lora_name),
        "kv.session": request.kv.HasField("session"),
        "response.return_prompt_logprobs": request.response.return_prompt_logprobs,
        "response.output_candidates": candidate_selection not in (None, "top_n"),
        "guided.backend": request.guided.backend not in ("", "llguidance"),
    }
    for name, used in is_used.items():
        if used:
            raise InvalidRequestError("is not supported", name)


def _read_prompt(request: Any, max_model_len: int) -> RawPrompt:
    if request.WhichOneof("input") is None:
        raise InvalidRequestError("a request needs prompt or token_ids")
    content = request.prompt or bounded_list(request.token_ids.ids, "token_ids", max_model_len)
    items = bounded_list(request.media, "media")
    media = [_read_media_item(item, f"media[{index}]") for index, item in enumerate(items)]
    return RawPrompt(content, media, templated=True)


def _read_media_item(item: Any, param: str) -> dict[str, Any]:
    """Return the engine's content part for a media item.

    The item's `uuid` is not read. The caches hash the content, so no label can confuse two images.
    """
    if item.modality:
        modality = _MODALITIES.get(item.modality, "")
    else:
        modality = item.mime_type.partition("/")[0]
    if modality not in _MODALITIES.values():
        raise InvalidRequestError("the modality must be image, video or audio", param)
    source_field = item.WhichOneof("source")
    if source_field is None:
        raise InvalidRequestError("needs url, data_uri or raw_bytes", param)
    return {"type": modality, modality: getattr(item, source_field)}


def _read_sampling_params(request: Any, sampling: dict[str, Any]) -> SamplingParams:
    stopping = request.stopping
    response = request.response
    stop_strings = []
    stop_token_ids = []
    for condition in bounded_list(stopping.conditions, "stopping.conditions"):
        if condition.HasField("stop_text"):
            stop_strings.append(condition.stop_text)
        if condition.HasField("stop_token_id"):
            stop_token_ids.append(condition.stop_token_id)
    return SamplingParams(
        **sampling,
        **read_constraint(request.guided, "guide"),
        max_tokens=stopping.max_tokens if stopping.HasField("max_tokens") else None,
        min_tokens=stopping.min_tokens,
        ignore_eos=stopping.ignore_eos,
        stop=stop_strings,
        stop_token_ids=stop_token_ids,
        include_stop_str_in_output=stopping.include_stop_in_output,
        logprobs=response.output_candidates.top_n if response.return_output_logprobs else None,
    )


def _read_options(request: Any) -> dict[str, Any]:
    """Return the request's keywords for `Engine.streams`."""
    cache_salt = request.kv.cache_salt or None
    if request.kv.bypass_prefix_cache:
        # Under a salt that no other request has, nothing is reused.
        cache_salt = uuid.uuid4().hex
    options: dict[str, Any] = {"cache_salt": cache_salt}
    for name in ("mm_processor_kwargs", "media_io_kwargs"):
        if name in request.extra.fields:
            options[name] = _read_extra(request.extra.fields[name], f"extra.{name}")
    return options


def _read_extra(value: Any, param: str) -> Any:
    """Return a protobuf `Value` as plain Python data."""
    if value.ByteSize() > _MAX_EXTRA_BYTES:
        raise InvalidRequestError("is too large", param)
    try:
        return whole_numbers(MessageToDict(value))
    except ValueError:
        raise InvalidRequestError("numbers must be finite", param) from None
