"""Tells apart the values of vLLM's flags, where only some of them ask for what Foveal lacks.

It runs on the main thread.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

ValueTest = Callable[[Any], bool]


def one_of(*values: object) -> ValueTest:
    """Return a test that a flag has one of these values."""
    return lambda value: value in values


def all_among(*words: str) -> ValueTest:
    """Return a test that a flag with several values has no others than these."""
    return lambda value: isinstance(value, list) and set(value) <= set(words)


def is_zero(value: Any) -> bool:
    """Return whether it is the number 0, however that is written."""
    with suppress(ValueError):
        return float(value) == 0
    return False


def _parse_object(value: Any) -> dict[str, Any] | None:
    """Return the JSON object that a value spells, or None if it spells none."""
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(value, type=dict[str, Any])
    return None


def overrides_nothing(value: Any) -> bool:
    """Return whether `--hf-overrides` only makes vLLM rerank as Foveal does, or cut embeddings."""
    config = _parse_object(value)
    if config is None:
        return False
    # Each harmless key is removed, and nothing may remain.
    config.pop("is_matryoshka", None)
    config.pop("matryoshka_dimensions", None)
    is_reranker = config.pop("is_original_qwen3_reranker", None)
    classifier_tokens = config.pop("classifier_from_token", None)
    if classifier_tokens not in (None, ["no", "yes"]):
        return False
    if is_reranker or classifier_tokens:
        match config.get("architectures"):
            case [str(name)] if name.endswith("ForSequenceClassification"):
                del config["architectures"]
    return not config


def chooses_only_a_backend(value: Any) -> bool:
    """Return whether `--structured-outputs-config` leaves the grammars as Foveal has them."""
    config = _parse_object(value)
    if config is None:
        return False
    if not config.get("disable_any_whitespace", True):
        return False
    other_keys = config.keys() - {"disable_any_whitespace", "backend", "reasoning_parser"}
    return not any(config[key] for key in other_keys)


def keeps_attention_causal(value: Any) -> bool:
    """Return whether `--attention-config` leaves out its one key that changes what tokens see."""
    config = _parse_object(value) or {}
    return not config.get("use_non_causal")


def only_offloads(value: Any) -> bool:
    """Return whether `--kv-transfer-config` keeps blocks on this machine, for this server."""
    config = _parse_object(value) or {}
    return config.get("kv_connector") in ("OffloadingConnector", "SimpleCPUOffloadConnector")
