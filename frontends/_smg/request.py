"""Reads SMG's `GenerateRequest`. Runs in a worker, and only once the model is loaded."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

import engine
from engine import InvalidRequestError, Layout, MediaInputs, RawPrompt, SamplingParams
from frontends._server.choices import Job
from frontends._server.grpc.constraints import constraint
from frontends._server.grpc.messages import bounded

if TYPE_CHECKING:
    from torch import Tensor

_MODALITIES = ("image", "image", "audio", "video")  # by number; unset means image
_PRIMARY_KEYS = {"image": "pixel_values", "video": "pixel_values_videos", "audio": "input_features"}
_DTYPES = {
    "float32": "<f4",
    "float16": "<f2",
    "bfloat16": "<i2",  # numpy has no such type, so torch is given the bits
    "int64": "<i8",
    "int32": "<i4",
    "uint32": "<u4",
}


def read_request(request: Any, context: int) -> Job:
    for name in ("kv_transfer_params", "kv_transfer_params_json"):
        if request.HasField(name):
            raise InvalidRequestError("prefill and decode cannot be served apart", name)
    if request.data_parallel_rank:
        raise InvalidRequestError("the only rank is 0", "data_parallel_rank")
    sampling = request.sampling_params
    return Job([_prompt(request, context)], _params(sampling), sampling.n or 1, request.stream)


def _params(given: Any) -> SamplingParams:
    for name in ("prompt_logprobs", "truncate_prompt_tokens"):
        if given.HasField(name):
            raise InvalidRequestError("is not supported", name)
    optional = ("temperature", "max_tokens", "seed", "logprobs")
    return SamplingParams(
        **{name: getattr(given, name) for name in optional if given.HasField(name)},
        **constraint(given, "constraint"),
        # The gateway has filled in the checkpoint's defaults, so a zero means "off".
        top_p=given.top_p or 1,
        top_k=given.top_k,
        min_p=given.min_p,
        repetition_penalty=given.repetition_penalty or 1,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        min_tokens=given.min_tokens,
        ignore_eos=given.ignore_eos,
        stop=bounded(given.stop, "stop"),
        stop_token_ids=bounded(given.stop_token_ids, "stop_token_ids"),
        logit_bias=dict(bounded(given.logit_bias.items(), "logit_bias")) or None,
    )


def _prompt(request: Any, context: int) -> RawPrompt | engine.Preprocessed:
    batches = [request.mm_inputs] if request.HasField("mm_inputs") else []
    batches += bounded(request.extra_mm_inputs, "extra_mm_inputs")
    references = bounded(request.media_refs.items, "media_refs")
    if batches and references:
        raise InvalidRequestError("cannot be sent together with mm_inputs", "media_refs")
    if not request.HasField("tokenized"):
        if batches or references or not request.HasField("text"):
            raise InvalidRequestError("is needed, or for a prompt without media, text", "tokenized")
        return RawPrompt(request.text, templated=True)
    ids = bounded(request.tokenized.input_ids, "input_ids", context)
    if not batches:
        kinds = [(_modality(item, "media_refs"), item.url) for item in references]
        return RawPrompt(ids, [{"type": kind, kind: url} for kind, url in kinds], templated=True)
    media: dict[Any, MediaInputs] = {}
    for batch in batches:
        modality = _modality(batch, "mm_inputs")
        if modality in media:
            raise InvalidRequestError(f"holds a second batch of {modality}", "extra_mm_inputs")
        media[modality] = _inputs(batch, modality, ids)
    return engine.Preprocessed(ids, media)


def _modality(message: Any, where: str) -> str:
    if message.modality not in range(len(_MODALITIES)):
        raise InvalidRequestError(f"unknown modality {message.modality}", where)
    return _MODALITIES[int(message.modality)]


def _inputs(batch: Any, modality: str, ids: list[int]) -> MediaInputs:
    primary = batch.encoder_input_key or _PRIMARY_KEYS[modality]
    # Where the gateway's names are not those of `transformers`.
    names = {"pixel_values": primary, "video_second_per_grid": "second_per_grid_ts"}
    names["pixel_position_ids"] = "image_position_ids"
    names["pixel_position_ids_videos"] = "video_position_ids"
    given = dict(bounded(batch.model_specific_tensors.items(), "model_specific_tensors"))
    if batch.HasField("pixel_values"):
        given["pixel_values"] = batch.pixel_values
    keys = dict.fromkeys(bounded(batch.batched_keys, "batched_keys"), Layout("batched"))
    keys |= {k: Layout("flat", sizes) for k, sizes in bounded(batch.flat_keys.items(), "flat_keys")}
    layouts = {names.get(key, key): layout for key, layout in keys.items()}
    tensors = {names.get(key, key): _tensor(tensor, key[:100]) for key, tensor in given.items()}
    ranges = bounded(batch.mm_placeholders, "mm_placeholders")
    if sum(place.length for place in ranges) > len(ids):
        raise InvalidRequestError(f"cover more than the {len(ids)} tokens", "mm_placeholders")
    placeholders = []
    for place in ranges:  # a range may hold structural tokens too, as Llama 4's does
        mask = [id_ == batch.im_token_id for id_ in ids[place.offset : place.offset + place.length]]
        masked = batch.HasField("im_token_id")
        placeholders.append(
            engine.Placeholder(place.offset, place.length, mask if masked else None)
        )
    return MediaInputs(
        placeholders,
        tensors,
        {name: layouts.get(name, Layout("shared")) for name in tensors},
        bounded(batch.mm_hashes, "mm_hashes") or None,
    )


def _tensor(given: Any, name: str) -> "Tensor":
    import torch

    if (payload := given.WhichOneof("payload")) != "inline":
        raise InvalidRequestError(
            f"the payload is {payload or 'missing'}, and only inline tensors are accepted; "
            "start the gateway with --multimodal-tensor-transport inline",
            name,
        )
    if given.dtype not in _DTYPES:
        raise InvalidRequestError(f"the dtype must be one of {', '.join(_DTYPES)}", name)
    dtype, data = np.dtype(_DTYPES[given.dtype]), given.inline
    shape = bounded(given.shape, f"{name}.shape", 8)
    if not data or len(data) != math.prod(shape) * dtype.itemsize:
        raise InvalidRequestError(f"{len(data)} bytes do not make {given.dtype} {shape}", name)
    # A copy, as torch wants memory that it may write. It can do little with uint32.
    array = np.frombuffer(data, dtype).astype(np.int64 if dtype.kind == "u" else dtype)
    tensor = torch.from_numpy(array.reshape(shape))
    return tensor.view(torch.bfloat16) if given.dtype == "bfloat16" else tensor
