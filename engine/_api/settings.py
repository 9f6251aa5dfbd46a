"""The one declaration of every setting, from which keywords, flags and variables all come.

The string beside each type is the setting's help. Any thread may read the settings.
"""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from difflib import get_close_matches
from typing import Annotated, Any, Literal, Self

import msgspec
from msgspec import Meta, field

from engine._api.errors import StartupError
from engine._api.setting_parser import parse_setting
from media import Policy

Count = Annotated[int, Meta(ge=1)]
Amount = Annotated[int, Meta(ge=0)]
Seconds = Annotated[float, Meta(gt=0, le=1e9)]
Text = Annotated[str, Meta(min_length=1)]
Texts = Text | Annotated[tuple[Text, ...], Meta(min_length=1)]
Modality = Literal["image", "video", "audio"]

_MIB = 1 << 20
_GIB = 1 << 30
_POLICY = Policy()
_ORIGIN = re.compile(r"""\*|null|[a-z][a-z\d+.-]*://[^/\s*?#@,"']*/*""", re.IGNORECASE)
# These variables are the tests' own, or what Kubernetes sets for a service named foveal.
_NOT_OURS = re.compile(r"FOVEAL_(TEST_|(\w+_)?(SERVICE_(HOST|PORT)|PORT_\d|PORT=\w+://))")


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """The values that an engine runs with. Build it with `Settings.resolve`."""

    model: Annotated[Text, "Hub name or folder of the model"] = (
        "HuggingFaceTB/SmolVLM2-500M-Video-Instruct"
    )
    revision: Annotated[Text | None, "Branch, tag or commit on the hub, if not `main`"] = None
    download_dir: Annotated[Text | None, "Folder for downloads, if not the hub's cache"] = None
    served_model_name: Annotated[
        Texts | None, "The model's name or names in the API, if not `model`"
    ] = None
    device: Annotated[
        Annotated[str, Meta(pattern=r"^(auto|cpu|cuda|cuda:\d+)$")],
        "Where the model runs: `cpu`, `cuda` or `cuda:N`",
    ] = "auto"
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], "The type of the arithmetic"
    ] = "auto"
    quantization: Annotated[
        Literal["int8", "int4", "fp8"] | None, "Store the decoder's 16-bit weights in 8 or 4 bits"
    ] = None
    lora_modules: Annotated[
        dict[Text, Text], "LoRA adapters: for each name, a hub name or a folder"
    ] = field(default_factory=dict)
    allow_runtime_lora: Annotated[bool, "Let callers load and unload LoRA adapters"] = False
    model_impl: Annotated[
        Literal["auto", "general", "transformers"],
        "`general` forces the general family, and `transformers` that library's text model too",
    ] = "auto"
    encode_only: Annotated[bool, "Load only the towers, and refuse to generate"] = False
    language_model_only: Annotated[bool, "Load no tower, and refuse all media"] = False
    threads: Annotated[Count | None, "Compute threads, if not one for each usable core"] = None
    enforce_eager: Annotated[bool, "Use no CUDA graphs"] = False
    gpu_kernels: Annotated[
        Literal["triton", "torch"], "`torch` is far slower, and runs where Triton's kernels cannot"
    ] = "triton"

    tensor_parallel_size: Annotated[Count, "Ranks that share the weights, on all machines"] = 1
    nnodes: Annotated[Count, "Machines over which those ranks are spread"] = 1
    node_rank: Annotated[Amount, "This machine's number. Only 0 takes requests"] = 0
    master_addr: Annotated[Text | None, "Machine 0's address, if not the loopback"] = None
    master_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)], "The port at `master_addr` where ranks meet"
    ] = 29501

    chat_template: Annotated[
        Text | None, "Jinja text, or a file or folder with a template, in place of the checkpoint's"
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any], "Variables for the template, where a request sets none"
    ] = field(default_factory=dict)
    allow_special_tokens: Annotated[
        bool, "Parse special tokens that callers type in a chat, except those of media"
    ] = False
    generation_config: Annotated[
        Text, "Source of sampling defaults: `auto` is the checkpoint, `vllm` none, or a folder"
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], "Sampling defaults that replace those, and `max_new_tokens`"
    ] = field(default_factory=dict)
    seed: Annotated[Amount | None, "Seeds the requests that have no seed, in order of arrival"] = (
        None
    )

    max_model_len: Annotated[
        Count | None, "Tokens in a prompt and its reply, if not the most that fit"
    ] = None
    max_num_seqs: Annotated[Count, "Requests that run at once"] = 128
    max_num_batched_tokens: Annotated[Count, "Most tokens in one step"] = 2048
    num_speculative_tokens: Annotated[
        Annotated[int, Meta(ge=0, le=63)], "Most draft tokens for a sequence in a step; 0 is off"
    ] = 15
    max_requests: Annotated[Count, "Requests admitted, running or waiting"] = 1024
    request_timeout: Annotated[Seconds | None, "Seconds that a request may take"] = None
    stall_timeout: Annotated[Seconds, "Seconds without progress that count as a fatal hang"] = 120
    shutdown_timeout: Annotated[
        Annotated[float, Meta(ge=0)], "Seconds that running requests get to finish at shutdown"
    ] = 30

    kv_cache_memory_bytes: Annotated[
        Count | None, "Size of the KV cache, if not from the model and the free memory"
    ] = None
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], "`fp8` halves the keys and values on a GPU"
    ] = "auto"
    gpu_memory_utilization: Annotated[
        Annotated[float, Meta(gt=0, le=1)], "Share of a GPU's memory to use"
    ] = 0.9
    engines_per_device: Annotated[
        Count, "Engines that share the GPU's or the host's memory, of which this takes one part"
    ] = 1
    enable_prefix_caching: Annotated[bool, "Reuse the KV blocks of a repeated prefix"] = True
    encoder_cache_bytes: Annotated[Amount, "Size of the cache of encoded tiles"] = 256 * _MIB
    encoder_cache_items: Annotated[
        Amount, "Largest images that this cache grows to hold, unless its size is given"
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
    scale_media_to_fit: Annotated[bool, "Scale down media that would not fit"] = True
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
    max_media_bytes: Annotated[Count, "Size of one download or file, except a local video"] = (
        _POLICY.max_media_bytes
    )
    max_downloads: Annotated[Count, "Downloads at once; a quarter for one request"] = (
        _POLICY.max_downloads
    )
    max_redirects: Annotated[Amount, "Redirects in one download"] = _POLICY.max_redirects
    fetch_timeout: Annotated[Seconds, "Seconds for a whole download"] = _POLICY.fetch_timeout
    max_pixels: Annotated[Count, "Pixels in an image or frame"] = _POLICY.max_pixels
    max_video_seconds: Annotated[Seconds, "Length of a video"] = _POLICY.max_video_seconds
    max_audio_seconds: Annotated[Seconds, "Length of an audio clip"] = _POLICY.max_audio_seconds
    page_timeout: Annotated[Seconds, "Seconds to draw a PDF's page, or to count its pages"] = (
        _POLICY.page_timeout
    )

    api_key: Annotated[
        Texts | None, "Bearer token or tokens for every route but the health checks"
    ] = None
    allowed_origins: Annotated[
        tuple[Text, ...], "Web origins that may call the API, or name this server, in a browser"
    ] = ()
    grpc_port: Annotated[
        Annotated[int, Meta(ge=1, le=65535)] | None, "Port of the gRPC server, if there is one"
    ] = None
    grpc_host: Annotated[Text, "Address that the gRPC server binds to"] = "127.0.0.1"
    max_body_bytes: Annotated[Count, "Size of an HTTP body, a gRPC message or a batch line"] = (
        128 * _MIB
    )
    response_store_bytes: Annotated[
        Amount, "Memory for each key's stored responses; 0 stores none"
    ] = 256 * _MIB
    response_store_seconds: Annotated[Seconds, "Seconds for which a response is stored"] = 86_400
    file_store_bytes: Annotated[Amount, "Disk space for each key's uploaded files"] = 8 * _GIB
    file_store_dir: Annotated[
        Text | None, "Folder that keeps uploaded files, if they are not to be removed at exit"
    ] = None
    max_json_depth: Annotated[Count, "Nesting of a JSON body"] = 64
    max_json_elements: Annotated[Count, "Values in a JSON body"] = 1_000_000
    max_connections: Annotated[Count, "Connections served at once, on each port"] = 4096
    client_timeout: Annotated[Seconds, "Seconds that an upload or a reader may stall"] = 60
    vllm_metrics: Annotated[bool, "Add vLLM's metrics to `/metrics`, which then needs no key"] = (
        False
    )
    log_level: Annotated[
        Literal["debug", "info", "warning", "error", "critical"] | None,
        "The least that a server logs, if not `info`",
    ] = None
    log_format: Annotated[
        Literal["text", "json"], "`json` makes each line of a server's log an object"
    ] = "text"
    otlp_traces_endpoint: Annotated[
        Text | None, "OpenTelemetry collector to which a server sends each request's spans"
    ] = None

    @classmethod
    def resolve(cls, **given: object) -> Self:
        """Take each setting from `given`, else from `FOVEAL_<NAME>`, else its default.

        Any of them may be a string, as on a command line. `VLLM_API_KEY` stands in for
        `FOVEAL_API_KEY`.
        """
        types = {setting.name: setting.type for setting in msgspec.structs.fields(cls)}
        unknown = given.keys() - types.keys()
        if unknown:
            raise StartupError(f"{min(unknown)}: there is no such setting")
        _warn_of_unknown_variables([name.upper() for name in types])
        values = _read_variables(types) | given
        if "encoder_cache_bytes" in values:  # A cache whose size is given does not grow.
            values.setdefault("encoder_cache_items", 0)
        parsed = {name: parse_setting(name, value, types[name]) for name, value in values.items()}
        settings = cls(**parsed)
        _check_access(settings)
        _check_ranks(settings)
        _check_model(settings)
        return settings

    @classmethod
    def descriptions(cls) -> Mapping[str, str]:
        """Return a line about each setting, by its name."""
        settings = msgspec.structs.fields(cls)
        return {setting.name: setting.type.__metadata__[-1] for setting in settings}

    @property
    def served_model_names(self) -> tuple[str, ...]:
        """Return every name that a request may use. Replies give the first."""
        names = self.served_model_name or self.model
        return (names,) if isinstance(names, str) else names

    def __repr__(self) -> str:
        shown = msgspec.structs.asdict(self)
        if self.api_key:
            shown["api_key"] = "..."
        arguments = ", ".join(f"{name}={value!r}" for name, value in shown.items())
        return f"Settings({arguments})"


def media_policy(settings: Settings) -> Policy:
    """Return the limits on media, which have the same names as their settings."""
    return Policy(**{name: getattr(settings, name) for name in Policy.__struct_fields__})


def _read_variables(names: Iterable[str]) -> dict[str, object]:
    """Return the text of each setting whose environment variable is set and not empty."""
    values: dict[str, object] = {}
    for name in names:
        text = os.environ.get(f"FOVEAL_{name.upper()}")
        if name == "api_key" and not text:
            text = os.environ.get("VLLM_API_KEY")
        if text:
            values[name] = text
    return values


def _warn_of_unknown_variables(names: Collection[str]) -> None:
    for variable, text in os.environ.items():
        if not variable.startswith("FOVEAL_") or _NOT_OURS.match(f"{variable}={text}"):
            continue
        name = variable.removeprefix("FOVEAL_")
        if name in names:
            continue
        close = get_close_matches(name.upper(), names, n=1, cutoff=0.65)
        hint = f" Did you mean FOVEAL_{close[0]}?" if close else ""
        logging.getLogger("foveal").warning("%s is no setting, and is ignored.%s", variable, hint)


def _check_access(settings: Settings) -> None:
    folder = settings.allowed_local_media_path
    if folder is not None and not os.path.isdir(folder):
        raise StartupError(f"allowed_local_media_path: {folder!r} is not a folder")
    for origin in settings.allowed_origins:
        if not _ORIGIN.fullmatch(origin):
            raise StartupError(
                f"allowed_origins: {origin!r} is neither * nor an origin, such as "
                "https://app.example or http://localhost:3000"
            )


def _check_ranks(settings: Settings) -> None:
    if settings.tensor_parallel_size % settings.nnodes:
        raise StartupError("nnodes: it must divide tensor_parallel_size, which counts all ranks")
    if settings.node_rank >= settings.nnodes:
        raise StartupError(f"node_rank: it must be under nnodes, which is {settings.nnodes}")
    if settings.nnodes > 1 and not settings.master_addr:
        raise StartupError("master_addr: several machines need the address of the first")


def _check_model(settings: Settings) -> None:
    if settings.language_model_only and settings.encode_only:
        raise StartupError("language_model_only: with encode_only, nothing would be loaded")
    taken = settings.lora_modules.keys() & set(settings.served_model_names)
    if taken:
        raise StartupError(f"lora_modules: {min(taken)!r} is the model's own name")
