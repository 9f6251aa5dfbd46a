"""Converts one setting's value, which may be text from a flag or a variable, to its type.

It also takes vLLM's spellings. Any thread may use this module.
"""

import json
import os
import re
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, get_args, get_origin

import msgspec

from engine._api.errors import StartupError

# A checkpoint's own scheme is found from its config, so naming one asks for nothing.
_STORED_SCHEMES = (
    "awq",
    "awq_marlin",
    "gptq",
    "gptq_marlin",
    "compressed-tensors",
    "moe_wna16",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "auto-round",
    "inc",
)
# This maps a setting and another spelling of a value to the value.
_SYNONYMS: Mapping[tuple[str, str], str | None] = MappingProxyType(
    {
        ("dtype", "half"): "float16",
        ("dtype", "float"): "float32",
        ("model_impl", "vllm"): "auto",
        ("kv_cache_dtype", "fp8_e4m3"): "fp8",
        ("kv_cache_dtype", "fp8_e5m2"): "fp8",
        ("kv_cache_dtype", "bfloat16"): "auto",
        ("kv_cache_dtype", "float16"): "auto",
        **{("quantization", scheme): None for scheme in _STORED_SCHEMES},
        ("max_model_len", "auto"): None,
        ("max_model_len", "-1"): None,
        ("log_level", "trace"): "debug",
    }
)
_BYTE_EXPONENTS = MappingProxyType({"K": 1, "M": 2, "G": 3})
_TOKEN_MULTIPLIERS = MappingProxyType({"k": 1e3, "m": 1e6, "K": 1 << 10, "M": 1 << 20})


def parse_setting(name: str, value: object, expected: Any) -> Any:
    """Return the value as the setting's annotated type, or raise a `StartupError`."""
    try:
        if name == "lora_modules":
            value = _parse_adapters(value)
        elif isinstance(value, os.PathLike):
            value = os.fspath(value)
        elif isinstance(value, str):
            bare_type = get_args(expected)[0]
            value = _parse_text(name, value, get_origin(bare_type))
        if name == "limit_mm_per_prompt" and isinstance(value, dict):
            value = {modality: _item_count(limit) for modality, limit in value.items()}
        return msgspec.convert(value, expected, strict=False)
    except (msgspec.ValidationError, TypeError, ValueError) as error:
        shown = "the value" if name == "api_key" else repr(value)
        hint = "; the kinds are int8, int4 and fp8" if name == "quantization" else ""
        raise StartupError(f"{name}: {shown} is not valid: {error}{hint}") from None


def _item_count(limit: object) -> object:
    """Return a modality's limit, which vLLM also writes as `{"count": 4}`."""
    return limit.get("count", limit) if isinstance(limit, dict) else limit


def _parse_text(name: str, text: str, container: object) -> object:
    """Return what the text stands for, or the text itself if msgspec can convert that."""
    if (name, text.lower()) in _SYNONYMS:
        return _SYNONYMS[name, text.lower()]
    if container is tuple:
        return _parse_list(text)
    if container is dict:
        return _parse_dict(text)
    if name.endswith("_bytes"):
        return _parse_bytes(text)
    if name.endswith(("_len", "_tokens")):
        return _parse_tokens(text)
    if name == "log_level":
        return text.lower()
    return text


def _parse_list(text: str) -> object:
    """Read a JSON list of strings, or items with commas between them."""
    if re.match(r'\s*\[\s*["\]]', text):  # An IPv6 address starts with a bracket too.
        return json.loads(text)
    return [item.strip() for item in text.split(",") if item.strip()]


def _parse_dict(text: str) -> object:
    """Read a JSON object, or pairs such as `image=4,video=1`."""
    if text.lstrip().startswith("{"):
        return json.loads(text)
    pairs = [pair.partition("=") for pair in text.split(",")]
    return {key.strip(): json.loads(value) for key, _, value in pairs}


def _parse_bytes(text: str) -> object:
    """Read a size such as `500MB` or `2GiB`."""
    match = re.fullmatch(r"([\d.]+) ?([KMG])(i?)B?", text, re.IGNORECASE)
    if match is None:
        return _parse_grouped_digits(text)
    number, prefix, binary = match.groups()
    base = 1024 if binary else 1000
    return int(float(number) * base ** _BYTE_EXPONENTS[prefix.upper()])


def _parse_tokens(text: str) -> object:
    """Read a count such as `8k`, which is 8,000, or `8K`, which is 8,192."""
    match = re.fullmatch(r"([\d.]+)([kKmM])", text)
    if match is None:
        return _parse_grouped_digits(text)
    number, suffix = match.groups()
    return round(float(number) * _TOKEN_MULTIPLIERS[suffix])


def _parse_grouped_digits(text: str) -> object:
    """Read a number such as `32_768`."""
    return int(text) if re.fullmatch(r"\d+(_\d+)+", text) else text


def _parse_adapters(value: Any) -> dict[str, str]:
    """Read adapters from `name=path` or from JSON, of which there may be a list."""
    if isinstance(value, str):
        if value.lstrip().startswith(("{", "[")):
            value = json.loads(value)
        else:
            value = [pair.split("=", 1) for pair in value.split(",")]
    if isinstance(value, Mapping):
        # vLLM's JSON describes one adapter, where ours maps each name to its path.
        is_vllms = {"name", "path"} <= value.keys() <= {"name", "path", "base_model_name"}
        value = [(value["name"], value["path"])] if is_vllms else value.items()
    pairs: list[Any] = []
    for entry in value:
        if isinstance(entry, str | Mapping):
            pairs.extend(_parse_adapters(entry).items())
        else:
            pairs.append(entry)
    if any(len(pair) != 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
        raise ValueError("give each adapter once, as name=path")
    return {name: os.fspath(path) for name, path in pairs}
