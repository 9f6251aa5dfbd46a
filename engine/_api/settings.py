"""The one declaration of every setting. Keywords, flags and variables all come from it."""

import json
import os
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import msgspec
from msgspec import Meta, field

from engine._api.errors import StartupError
from media import Policy

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Text = Annotated[str, Meta(min_length=1)]
Modality = Literal["image", "video", "audio"]

_MIB, _GIB = 1 << 20, 1 << 30
_POLICY = Policy()


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What an engine runs with. Build it with `Settings.resolve`."""

    model: Annotated[Text, "Hub name or folder of the model"] = (
        "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    )
    served_model_name: Annotated[Text | None, "The model's name in the API, if not `model`"] = None
    device: Annotated[Literal["auto", "cpu", "cuda"], "Where the model runs"] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], "The type of the arithmetic"
    ] = "auto"
    quantization: Annotated[Literal["int8"] | None, "Store the decoder's weights in int8"] = None
    encode_only: Annotated[bool, "Load only the towers, and refuse to generate"] = False
    threads: Annotated[Count | None, "Compute threads, if not one for each usable core"] = None

    max_model_len: Annotated[
        Count | None, "Tokens in a prompt and its reply, if not the most that fit"
    ] = None
    max_num_seqs: Annotated[Count, "Requests that run at once"] = 128
    max_num_batched_tokens: Annotated[Count, "Most tokens in one step"] = 2048
    max_requests: Annotated[Count, "Requests admitted, running or waiting"] = 1024
    request_timeout: Annotated[Seconds | None, "Seconds that a request may take"] = None
    stall_timeout: Annotated[Seconds, "Seconds without progress that count as a fatal hang"] = 120
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0)], "Seconds that running requests get to finish at shutdown"
    ] = 30

    kv_cache_memory_bytes: Annotated[
        Count | None, "Size of the KV cache, if not from the model and the free memory"
    ] = None
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)], "Share of a GPU's memory to use"
    ] = 0.9
    enable_prefix_caching: Annotated[bool, "Reuse the KV blocks of a repeated prefix"] = True
    encoder_cache_bytes: Annotated[Amount, "Size of the cache of encoded tiles"] = 256 * _MIB
    encoder_cache_items: Annotated[
        Amount, "Largest pictures that this cache grows to hold, unless its size is given"
    ] = 4
    mm_processor_cache_gb: Annotated[
        Annotated[float, Meta(ge=0, le=1e6)], "Size of the cache of preprocessed media, in GiB"
    ] = 0.5

    mm_processor_kwargs: Annotated[dict[str, Any], "Default preprocessing options"] = field(
        default_factory=dict
    )
    media_io_kwargs: Annotated[dict[str, Any], "Default video sampling"] = field(
        default_factory=dict
    )
    jpeg_draft: Annotated[bool, "Decode a huge JPEG at reduced scale"] = True
    limit_mm_per_prompt: Annotated[
        dict[Modality, Amount], "Most items of each modality in a request"
    ] = field(default_factory=dict)
    max_media_items: Annotated[Amount, "Most media items in a request"] = 256
    media_memory_bytes: Annotated[
        Count, "Memory for all requests' bodies, files, decoding and tensors"
    ] = 2 * _GIB
    cpu_workers: Annotated[Count | None, "Threads that decode media, if not `threads`"] = None
    io_workers: Annotated[Count, "Threads that read files and look up names"] = 8
    allowed_local_media_path: Annotated[Text | None, "Folder that paths may point into"] = None
    allowed_media_domains: Annotated[
        tuple[Text, ...], "The only hosts that URLs may reach, if not every public one"
    ] = ()
    max_media_bytes: Annotated[Count, "Size of one download or file"] = _POLICY.max_media_bytes
    max_downloads: Annotated[Count, "Downloads at once; a quarter for one request"] = (
        _POLICY.max_downloads
    )
    max_redirects: Annotated[Amount, "Redirects in one download"] = _POLICY.max_redirects
    fetch_timeout: Annotated[Seconds, "Seconds for a whole download"] = _POLICY.fetch_timeout
    max_pixels: Annotated[Count, "Pixels in an image or frame"] = _POLICY.max_pixels
    max_video_seconds: Annotated[Seconds, "Length of a video"] = _POLICY.max_video_seconds
    max_audio_seconds: Annotated[Seconds, "Length of a sound"] = _POLICY.max_audio_seconds

    api_key: Annotated[Text | None, "Bearer token for every route but the health checks"] = None
    allowed_origins: Annotated[
        tuple[Text, ...], "Web origins that may call the API from a browser"
    ] = ()
    grpc_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None, "Port of the gRPC server, if there is one"
    ] = None
    grpc_host: Annotated[Text, "Address that the gRPC server binds to"] = "127.0.0.1"
    max_body_bytes: Annotated[Count, "Size of an HTTP body, a gRPC message or a batch line"] = (
        128 * _MIB
    )
    max_json_depth: Annotated[Count, "Nesting of a JSON body"] = 64
    max_json_elements: Annotated[Count, "Values in a JSON body"] = 1_000_000
    max_connections: Annotated[Count, "Connections served at once, on each port"] = 4096
    client_timeout: Annotated[Seconds, "Seconds that an upload or a reader may stall"] = 60

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """Take each setting from `given`, else from `FOVEAL_<NAME>`, else its default.

        Any of them may be a string, as on a command line.
        """
        fields = {f.name: f.type for f in msgspec.structs.fields(cls)}
        if unknown := given.keys() - fields.keys():
            raise StartupError(f"{min(unknown)}: there is no such setting")
        variables = {name: os.environ.get(f"FOVEAL_{name.upper()}") for name in fields}
        values = {name: text for name, text in variables.items() if text} | given
        if "encoder_cache_bytes" in values:
            values.setdefault("encoder_cache_items", 0)
        settings = cls(**{name: _parse(name, v, fields[name]) for name, v in values.items()})
        folder = settings.allowed_local_media_path
        if folder is not None and not os.path.isdir(folder):
            raise StartupError(f"allowed_local_media_path: {folder!r} is not a folder")
        return settings

    @classmethod
    def descriptions(cls) -> Mapping[str, str]:
        """Each setting's name, and a line about it."""
        return {f.name: f.type.__metadata__[-1] for f in msgspec.structs.fields(cls)}

    def __repr__(self) -> str:
        shown = msgspec.structs.asdict(self) | {"api_key": self.api_key and "..."}
        return f"Settings({', '.join(f'{name}={value!r}' for name, value in shown.items())})"


def media_policy(settings: Settings) -> Policy:
    return Policy(**{name: getattr(settings, name) for name in Policy.__struct_fields__})


def _parse(name: str, value: object, expected: Any) -> Any:
    try:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, str):
            value = _from_text(name, value, get_origin(get_args(expected)[0]))
        return msgspec.convert(value, expected, strict=False)
    except (msgspec.ValidationError, ValueError) as error:
        raise StartupError(f"{name}: {value!r} is not valid: {error}") from None


def _from_text(name: str, text: str, container: object) -> object:
    if container is tuple:
        return [item.strip() for item in text.split(",") if item.strip()]
    if container is dict:
        if text.lstrip().startswith("{"):
            return json.loads(text)
        pairs = [pair.partition("=") for pair in text.split(",")]
        return {key.strip(): json.loads(value) for key, _, value in pairs}
    if name.endswith("_bytes") and (size := re.fullmatch(r"([\d.]+) ?([KMG])(i?)B?", text, re.I)):
        return int(float(size[1]) * (1024 if size[3] else 1000) ** " KMG".index(size[2].upper()))
    return text
