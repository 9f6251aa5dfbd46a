"""Reads generation_config.json at start-up.

Each option that changes tokens is either applied or refused.
"""

import logging
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any

import msgspec

from engine._api.errors import InvalidRequestError, StartupError, checked
from engine._api.params import SamplingParams
from engine._api.settings import Settings
from engine._models.files import read_json

FILE = "generation_config.json"
_SAMPLING_OPTIONS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "no_repeat_ngram_size",
    "no_repeat_ngram_window_size",
)
_MAX_NEW_TOKENS = "max_new_tokens"
# Foveal cannot apply these options. Each is listed with the values at which it changes nothing.
_UNSUPPORTED: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {
        "num_beams": (1,),
        "penalty_alpha": (0,),
        "guidance_scale": (1,),
        "min_length": (0, 1),  # It counts the prompt, which always has a token.
        "encoder_repetition_penalty": (1,),
        "encoder_no_repeat_ngram_size": (0,),
        "token_healing": (False,),
        "sequence_bias": ([], {}),
        "constraints": (),
        "force_words_ids": (),
        "dola_layers": (),
        "forced_bos_token_id": (),
        "forced_eos_token_id": (),
        "exponential_decay_length_penalty": (),
        "watermarking_config": (),
    }
)
# `transformers` reads these only if `do_sample` is true.
_UNSUPPORTED_FILTERS: Mapping[str, tuple[object, ...]] = MappingProxyType(
    {"typical_p": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": ()}
)

_TokenIds = tuple[Annotated[int, msgspec.Meta(ge=0)], ...]
_Stop = Annotated[str, msgspec.Meta(min_length=1, max_length=256)]

log = logging.getLogger("foveal")


class TokenRules(msgspec.Struct, frozen=True):
    """The options that hold for every reply of a model. Each has its meaning in `transformers`."""

    suppress_tokens: _TokenIds = ()
    begin_suppress_tokens: _TokenIds = ()
    bad_words_ids: tuple[Annotated[_TokenIds, msgspec.Meta(min_length=1)], ...] = ()
    stop_strings: Annotated[tuple[_Stop, ...], msgspec.Meta(max_length=64)] = ()
    min_new_tokens: Annotated[int, msgspec.Meta(ge=0)] = 0


_RULE_OPTIONS = TokenRules.__struct_fields__


def read_generation(folder: Path) -> dict[str, Any]:
    """Return the checkpoint's options, from config.json if it has no file for them.

    As in `transformers`, the top level of config.json wins over its `text_config`.
    """
    if (folder / FILE).exists():
        return read_json(folder / FILE)
    config = read_json(folder / "config.json")
    return _without_nulls(config.get("text_config") or {}) | _without_nulls(config)


def end_tokens(folder: Path, config: Any) -> set[int]:
    """Return the end tokens that a checkpoint's files state. `config` is the loaded config.json."""
    stated = read_json(folder / FILE).get("eos_token_id")
    if stated is not None:
        return token_set(stated, f"model: {FILE}")
    raw_config = read_json(folder / "config.json")
    if raw_config.get("eos_token_id") is not None:
        stated = getattr(config, "eos_token_id", None)  # A family may have corrected it.
        if stated is None:
            stated = raw_config["eos_token_id"]
    else:
        stated = (raw_config.get("text_config") or {}).get("eos_token_id")
    return token_set(stated, "model: config.json")


def token_set(stated: object, source: str) -> set[int]:
    """Return the ids in an `eos_token_id`, which may be one id, a list of them, or null."""
    try:
        ids = checked(stated, int | list[int | None] | None, "eos_token_id")
    except InvalidRequestError as error:
        raise StartupError(f"{source}: {error}") from None
    if not isinstance(ids, list):
        ids = [ids]
    return {token for token in ids if token is not None}


def options_from_settings(settings: Settings) -> dict[str, Any]:
    """Return the options that the settings give, checked. A null removes the checkpoint's."""
    overrides = settings.override_generation_config
    known = (*_SAMPLING_OPTIONS, *_RULE_OPTIONS, _MAX_NEW_TOKENS)
    unknown = overrides.keys() - known
    if unknown:
        raise StartupError(
            f"override_generation_config: it takes {', '.join(known)}; "
            f"send {min(unknown)!r} with each request"
        )
    _check_values(overrides, "override_generation_config")
    if settings.generation_config in ("auto", "vllm"):
        return dict(overrides)
    path = Path(settings.generation_config).expanduser() / FILE
    if not path.is_file():
        raise StartupError(f"generation_config: there is no {path}; give auto, vllm or a folder")
    file_options = read_json(path)
    _refuse_unsupported(file_options, f"generation_config: {path}", "remove it")
    options = _with_greedy(file_options) | overrides
    _check_values(options, "generation_config")
    return options


def resolve_options(
    settings: Settings, checkpoint_options: Mapping[str, Any], overrides: Mapping[str, Any]
) -> tuple[dict[str, Any], TokenRules]:
    """Return the defaults for `SamplingParams` and the token rules, and log them.

    The checkpoint's token rules belong to the model as its end tokens do, so they apply whichever
    source the sampling defaults have.
    """
    applied_names: tuple[str, ...] = _RULE_OPTIONS
    if settings.generation_config == "auto":
        remedy = "set generation_config to vllm to serve the model without it"
        _refuse_unsupported(checkpoint_options, "model: its generation config", remedy)
        applied_names += _SAMPLING_OPTIONS
    applied = {
        name: value
        for name, value in _with_greedy(checkpoint_options).items()
        if name in applied_names
    }
    options = _without_nulls(applied | dict(overrides))
    _check_values(options, "model: its generation config")
    defaults = _sampling_defaults(options)
    if not defaults.get("no_repeat_ngram_size"):  # Older files list every option, with 0 for off.
        defaults.pop("no_repeat_ngram_size", None)
    rules = _token_rules(options)
    _log_options(defaults, rules)
    return defaults, rules


def _without_nulls(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def _with_greedy(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn `do_sample: false` into temperature 0.

    It is passed over in config.json, where old versions of `transformers` listed every default.
    A generation_config.json lists only what was set, even if it is marked `_from_model_config`.
    """
    is_model_config = "model_type" in options
    if options.get("do_sample") is False and not is_model_config:
        return {**options, "temperature": 0}
    return dict(options)


def _refuse_unsupported(options: Mapping[str, Any], source: str, remedy: str) -> None:
    """Refuse an option that would change tokens in `transformers`, and that we cannot apply."""
    unsupported = dict(_UNSUPPORTED)
    if options.get("do_sample"):
        unsupported |= _UNSUPPORTED_FILTERS
    for name, neutral_values in unsupported.items():
        value = options.get(name)
        if value is not None and value not in neutral_values:
            raise StartupError(f"{source} sets {name}, which Foveal cannot apply; {remedy}")


def _check_values(options: Mapping[str, Any], source: str) -> None:
    """Refuse an invalid value, under the name that it has in generation_config.json."""
    try:
        SamplingParams(**_sampling_defaults(options))
        _token_rules(options)
    except InvalidRequestError as error:
        raise StartupError(
            f"{source}: {str(error).replace('max_tokens', _MAX_NEW_TOKENS)}"
        ) from None


def _sampling_defaults(options: Mapping[str, Any]) -> dict[str, Any]:
    defaults = {name: options[name] for name in _SAMPLING_OPTIONS if name in options}
    if _MAX_NEW_TOKENS in options:
        defaults["max_tokens"] = options[_MAX_NEW_TOKENS]
    return defaults


def _token_rules(options: Mapping[str, Any]) -> TokenRules:
    values = _without_nulls({name: options.get(name) for name in _RULE_OPTIONS})
    if isinstance(values.get("stop_strings"), str):
        values["stop_strings"] = [values["stop_strings"]]
    types = {field.name: field.type for field in msgspec.structs.fields(TokenRules)}
    return TokenRules(**{name: checked(value, types[name], name) for name, value in values.items()})


def _log_options(defaults: Mapping[str, Any], rules: TokenRules) -> None:
    listed = ", ".join(f"{name}={value}" for name, value in defaults.items())
    log.info("Sampling defaults: %s", listed or "none, so temperature is 1")
    if defaults.get("top_k") == 1:
        log.info(
            "With top_k=1, temperature does nothing. Send top_k with it, or start with "
            "--generation-config vllm"
        )
    for name, value in msgspec.structs.asdict(rules).items():
        if value:
            log.info("Every reply follows %s=%.200s", name, str(value))
