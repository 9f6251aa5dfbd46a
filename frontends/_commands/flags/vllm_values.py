"""Tells apart the values of vLLM's flags, where only some of them ask for what Foveal lacks."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import msgspec

ValueTest = Callable[[Any], bool]


def one_of(*values: object) -> ValueTest:
    """Return a test for these values."""
    return lambda value: value in values


def all_among(*words: str) -> ValueTest:
    """Return a test that a flag with several values has no others than these."""
    return lambda value: isinstance(value, list) and set(value) <= set(words)


def is_zero(value: Any) -> bool:
    """Return whether it is the number 0, however that is written."""
    with suppress(ValueError):
        return float(value) == 0
    return False


def _object(value: Any) -> dict[str, Any] | None:
    with suppress(msgspec.DecodeError):
        return msgspec.json.decode(value, type=dict[str, Any])
    return None


def overrides_nothing(value: Any) -> bool:
    """Return whether `--hf-overrides` only makes vLLM rerank as Foveal does, or cut embeddings."""
    given = _object(value)
    if given is None:
        return False
    given.pop("is_matryoshka", None)
    given.pop("matryoshka_dimensions", None)
    is_reranker = given.pop("is_original_qwen3_reranker", None)
    tokens = given.pop("classifier_from_token", None)
    if tokens not in (None, ["no", "yes"]):
        return False
    if is_reranker or tokens:
        match given.get("architectures"):
            case [str(name)] if name.endswith("ForSequenceClassification"):
                del given["architectures"]
    return not given


def chooses_only_a_backend(value: Any) -> bool:
    """Return whether `--structured-outputs-config` leaves the grammars as Foveal has them."""
    given = _object(value)
    if given is None:
        return False
    if not given.pop("disable_any_whitespace", True):
        return False
    return not any(given[key] for key in given.keys() - {"backend", "reasoning_parser"})


def keeps_attention_causal(value: Any) -> bool:
    """Return whether `--attention-config` leaves out its one key that changes what tokens see."""
    return not (_object(value) or {}).get("use_non_causal")


def only_offloads(value: Any) -> bool:
    """Return whether `--kv-transfer-config` keeps blocks on this machine, for this server."""
    given = _object(value) or {}
    return given.get("kv_connector") in ("OffloadingConnector", "SimpleCPUOffloadConnector")
