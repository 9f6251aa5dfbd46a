"""Reads OpenEngine's `GenerateRequest`. Runs in a worker."""

import uuid
from typing import Any

from google.protobuf.json_format import MessageToDict

from engine import InvalidRequestError, RawPrompt, SamplingParams
from frontends._server.choices import Job
from frontends._server.grpc.constraints import constraint
from frontends._server.grpc.messages import bounded

_MODALITIES = ("image", "video", "audio")  # by number, from 1
_MAX_EXTRA_BYTES = 1 << 16


def read_request(request: Any, context: int) -> Job:
    unsupported = {
        "lora_name": request.lora_name,
        "kv.session": request.kv.HasField("session"),
        "response.return_prompt_logprobs": request.response.return_prompt_logprobs,
        "response.output_candidates": request.response.output_candidates.WhichOneof("selection")
        not in (None, "top_n"),
        "guided.backend": request.guided.backend not in ("", "llguidance"),
    }
    for name, given in unsupported.items():
        if given:
            raise InvalidRequestError("is not supported", name)
    if request.WhichOneof("input") is None:
        raise InvalidRequestError("a request needs prompt or token_ids")
    content = request.prompt or bounded(request.token_ids.ids, "token_ids", context)
    media = [_part(item, f"media[{i}]") for i, item in enumerate(bounded(request.media, "media"))]
    sampling = {field.name: value for field, value in request.sampling.ListFields()}
    n = sampling.pop("num_sequences", 1)
    params = _params(request, sampling)
    names = {"grammar": request.guided.WhichOneof("guide") or "grammar"}
    prompt = RawPrompt(content, media, templated=True)
    return Job([prompt], params, n, True, _options(request), names)


def _part(item: Any, where: str) -> dict[str, Any]:
    """`uuid` is not read: the caches go by the content, so no label can confuse two pictures."""
    modality = item.mime_type.partition("/")[0]
    if item.modality:
        modality = dict(enumerate(_MODALITIES, 1)).get(item.modality)
    if modality not in _MODALITIES:
        raise InvalidRequestError("the modality must be image, video or audio", where)
    if (source := item.WhichOneof("source")) is None:
        raise InvalidRequestError("needs url, data_uri or raw_bytes", where)
    return {"type": modality, modality: getattr(item, source)}


def _params(request: Any, sampling: dict[str, Any]) -> SamplingParams:
    stopping, response = request.stopping, request.response
    conditions = bounded(stopping.conditions, "stopping.conditions")
    return SamplingParams(
        **sampling,
        **constraint(request.guided, "guide"),
        max_tokens=stopping.max_tokens if stopping.HasField("max_tokens") else None,
        min_tokens=stopping.min_tokens,
        ignore_eos=stopping.ignore_eos,
        stop=[c.stop_text for c in conditions if c.HasField("stop_text")],
        stop_token_ids=[c.stop_token_id for c in conditions if c.HasField("stop_token_id")],
        include_stop_str_in_output=stopping.include_stop_in_output,
        logprobs=response.output_candidates.top_n if response.return_output_logprobs else None,
    )


def _options(request: Any) -> dict[str, Any]:
    # Under a salt that nobody else has, nothing is reused.
    salt = uuid.uuid4().hex if request.kv.bypass_prefix_cache else request.kv.cache_salt or None
    options: dict[str, Any] = {"cache_salt": salt}
    for name in ("mm_processor_kwargs", "media_io_kwargs"):
        if name in request.extra.fields:
            value = request.extra.fields[name]
            if value.ByteSize() > _MAX_EXTRA_BYTES:
                raise InvalidRequestError("is too large", f"extra.{name}")
            try:
                options[name] = _whole_numbers(MessageToDict(value))
            except ValueError:
                raise InvalidRequestError("numbers must be finite", f"extra.{name}") from None
    return options


def _whole_numbers(value: Any) -> Any:
    """A `Struct` holds every number as a double."""
    if isinstance(value, dict):
        return {key: _whole_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value
