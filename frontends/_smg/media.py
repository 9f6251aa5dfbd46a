"""Reads the media of an SMG request: URLs, or tensors that the gateway has preprocessed.

It runs in a worker thread, and only once the model is loaded.
"""

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from engine import InvalidRequestError, Layout, MediaInputs, Placeholder
from frontends._server.grpc.messages import bounded_list

if TYPE_CHECKING:
    from torch import Tensor

# The keys are the values of the protocol's enum, in which 0 means unset.
_MODALITIES = {0: "image", 1: "image", 2: "audio", 3: "video"}
# The gateway sends the encoder's input as `pixel_values`, whatever the modality.
_ENCODER_INPUT_NAMES = {
    "image": "pixel_values",
    "video": "pixel_values_videos",
    "audio": "input_features",
}
# This maps the gateway's other tensor names to those of `transformers`, where they differ.
_TENSOR_NAMES = {
    "video_second_per_grid": "second_per_grid_ts",
    "pixel_position_ids": "image_position_ids",
    "pixel_position_ids_videos": "video_position_ids",
}
_NUMPY_DTYPES = {
    "float32": "<f4",
    "float16": "<f2",
    "bfloat16": "<i2",  # numpy has no such type, so torch is given the bits.
    "int64": "<i8",
    "int32": "<i4",
    "uint32": "<u4",
}
_MAX_DIMENSIONS = 8


def read_media_ref(reference: Any) -> dict[str, Any]:
    """Return the engine's content part for an item of `media_refs`."""
    modality = _read_modality(reference, "media_refs")
    return {"type": modality, modality: reference.url}


def read_preprocessed(batches: list[Any], token_ids: list[int]) -> dict[Any, MediaInputs]:
    """Return the engine's inputs for each modality, from at most one batch of tensors for each."""
    media: dict[Any, MediaInputs] = {}
    for batch in batches:
        modality = _read_modality(batch, "mm_inputs")
        if modality in media:
            raise InvalidRequestError(f"holds a second batch of {modality}", "extra_mm_inputs")
        media[modality] = _read_batch(batch, modality, token_ids)
    return media


def _read_modality(message: Any, param: str) -> str:
    if message.modality not in _MODALITIES:
        raise InvalidRequestError(f"unknown modality {message.modality}", param)
    return _MODALITIES[message.modality]


def _read_batch(batch: Any, modality: str, token_ids: list[int]) -> MediaInputs:
    encoder_input_name = batch.encoder_input_key or _ENCODER_INPUT_NAMES[modality]
    renames = {**_TENSOR_NAMES, "pixel_values": encoder_input_name}

    messages = dict(bounded_list(batch.model_specific_tensors.items(), "model_specific_tensors"))
    if batch.HasField("pixel_values"):
        messages["pixel_values"] = batch.pixel_values
    declared_layouts = _read_layouts(batch, renames)
    tensors = {}
    for name, message in messages.items():
        tensors[renames.get(name, name)] = _read_tensor(message, param=name[:100])

    layouts = {name: declared_layouts.get(name, Layout("shared")) for name in tensors}
    placeholders = _read_placeholders(batch, token_ids)
    hashes = bounded_list(batch.mm_hashes, "mm_hashes") or None
    return MediaInputs(placeholders, tensors, layouts, hashes)


def _read_layouts(batch: Any, renames: dict[str, str]) -> dict[str, Layout]:
    """Return how tensors are divided among the batch's items, for those that the batch declares."""
    layouts = {}
    for name in bounded_list(batch.batched_keys, "batched_keys"):
        layouts[name] = Layout("batched")
    for name, sizes_name in bounded_list(batch.flat_keys.items(), "flat_keys"):
        layouts[name] = Layout("flat", sizes_name)
    return {renames.get(name, name): layout for name, layout in layouts.items()}


def _read_placeholders(batch: Any, token_ids: list[int]) -> list[Placeholder]:
    spans = bounded_list(batch.mm_placeholders, "mm_placeholders")
    if sum(span.length for span in spans) > len(token_ids):
        raise InvalidRequestError(f"cover more than the {len(token_ids)} tokens", "mm_placeholders")
    placeholders = []
    for span in spans:
        is_embed = None
        if batch.HasField("im_token_id"):
            # A span may contain structural tokens too, as Llama 4's does.
            span_ids = token_ids[span.offset : span.offset + span.length]
            is_embed = [token_id == batch.im_token_id for token_id in span_ids]
        placeholders.append(Placeholder(span.offset, span.length, is_embed))
    return placeholders


def _read_tensor(message: Any, param: str) -> "Tensor":
    import torch

    payload = message.WhichOneof("payload")
    if payload != "inline":
        raise InvalidRequestError(
            f"the payload is {payload or 'missing'}, and only inline tensors are accepted; "
            "start the gateway with --multimodal-tensor-transport inline",
            param,
        )
    if message.dtype not in _NUMPY_DTYPES:
        raise InvalidRequestError(f"the dtype must be one of {', '.join(_NUMPY_DTYPES)}", param)
    dtype = np.dtype(_NUMPY_DTYPES[message.dtype])
    data = message.inline
    shape = bounded_list(message.shape, f"{param}.shape", _MAX_DIMENSIONS)
    if not data or len(data) != math.prod(shape) * dtype.itemsize:
        raise InvalidRequestError(f"{len(data)} bytes do not make {message.dtype} {shape}", param)

    # torch can do little with uint32. It also needs writable memory, so `astype` always copies.
    target_dtype = np.int64 if message.dtype == "uint32" else dtype
    array = np.frombuffer(data, dtype).astype(target_dtype)
    tensor = torch.from_numpy(array.reshape(shape))
    return tensor.view(torch.bfloat16) if message.dtype == "bfloat16" else tensor
