"""Reads how a checkpoint is quantised from its config, and refuses what would be misread.

The scheduler thread runs this before any weight is downloaded. The configs' lists of targets and
exceptions are not read, as each module's tensors show its own format.
"""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from engine._api.errors import StartupError
from engine._models.quantised import DEFAULT_BLOCK_SHAPE, Scheme
from engine._ops.quantised_matrix import MICRO_GROUP_SIZE

_SUPPORTED = (
    "FP8, NVFP4, compressed-tensors w8a8, w8a16 and w4a16, AWQ in 4 bits, and GPTQ and auto-round "
    "in 4 or 8 bits are"
)
_MODELOPT_ALGORITHMS = (
    "FP8",
    "FP8_BLOCK_SCALES",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "NVFP4",
    "W4A16_NVFP4",
    "W8A16",
)
# For each type and size of compressed-tensors' weights, this has the layouts that are read.
_COMPRESSED_LAYOUTS: Mapping[tuple[Any, Any], tuple[str, ...]] = MappingProxyType(
    {
        ("float", 8): ("float-quantized", "naive-quantized"),
        ("float", 4): ("nvfp4-pack-quantized",),
        ("int", 8): ("int-quantized", "naive-quantized", "pack-quantized"),
        ("int", 4): ("pack-quantized",),
    }
)
_AUTO_ROUND_GPTQ = ("auto", "auto_round:gptq", "auto_round:auto_gptq")
_AUTO_ROUND_GPTQ_V2 = ("auto_round", "auto_round:gptqmodel")
_AUTO_ROUND_AWQ = ("auto_round:awq", "auto_round:auto_awq")
_FULL_PRECISION_BITS = 16


def find_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme that the content of `config.json` states, or None for full precision.

    Raise `StartupError` for any scheme that would be misread.
    """
    quant_config = _quant_config(config)
    if not quant_config:
        return None
    method = str(quant_config.get("quant_method") or "").lower()
    if method.startswith("modelopt") or (not method and _modelopt_algorithm(quant_config)):
        return _modelopt_scheme(quant_config)
    if method == "compressed-tensors":
        return _compressed_tensors_scheme(quant_config)
    if method == "fp8":
        return _fp8_scheme(quant_config)
    if method == "awq":
        return _awq_scheme(quant_config)
    if method == "gptq":
        return _gptq_scheme(quant_config)
    if method == "auto-round":
        return _auto_round_scheme(quant_config)
    raise _unsupported(method or "an unnamed scheme")


def with_modelopt(config: dict[str, Any], hf_quant_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` with the scheme in ModelOpt's `hf_quant_config.json`, if it states none.

    A config may also keep the scheme of the FP8 checkpoint that ModelOpt started from, so the
    file's scheme is checked in any case.
    """
    if not _modelopt_algorithm(hf_quant_config):
        return config
    _modelopt_scheme(hf_quant_config)
    method = str(_quant_config(config).get("quant_method") or "modelopt")
    if not method.startswith("modelopt"):
        return config
    return config | {"quantization_config": {**hf_quant_config, "quant_method": "modelopt"}}


def _quant_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    text_config = config.get("text_config") or {}
    return (
        config.get("quantization_config")
        or config.get("compression_config")
        or text_config.get("quantization_config")
        or {}
    )


def _modelopt_algorithm(quant_config: Mapping[str, Any]) -> Any:
    return (quant_config.get("quantization") or quant_config).get("quant_algo")


def _modelopt_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    """Check ModelOpt's config, in the form of `config.json` or of `hf_quant_config.json`."""
    details = quant_config.get("quantization") or quant_config
    rules = [details]
    if details.get("quant_algo") == "MIXED_PRECISION" and details.get("quantized_layers"):
        rules = list(details["quantized_layers"].values())
    for rule in rules:
        algorithm = str(rule.get("quant_algo") or "unnamed algorithm")
        if algorithm.upper() not in _MODELOPT_ALGORITHMS:
            raise _unsupported(f"ModelOpt's {algorithm}")
        if "NVFP4" in algorithm.upper():
            _check_nvfp4_group("ModelOpt's", rule)
    return Scheme("modelopt")


def _check_nvfp4_group(owner: str, rule: Mapping[str, Any]) -> None:
    group_size = rule.get("group_size") or MICRO_GROUP_SIZE
    if group_size != MICRO_GROUP_SIZE:
        raise _unsupported(f"{owner} NVFP4 in groups of {group_size}")


def _fp8_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    fp8_format = quant_config.get("fmt", "e4m3")
    if fp8_format not in ("e4m3", "float8_e4m3fn"):
        raise _unsupported(f"FP8 of the form {fp8_format}")
    height, width = quant_config.get("weight_block_size") or DEFAULT_BLOCK_SHAPE
    return Scheme("fp8", block_shape=(height, width))


def _awq_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    rules = _rules(quant_config, "dynamic")
    _check_bits("awq", rules, allowed=(4,))
    layout = str(quant_config.get("version") or quant_config.get("format") or "gemm").lower()
    if layout != "gemm":
        raise _unsupported(f"awq in the {layout} layout")
    return Scheme("awq", _group_sizes(rules))


def _gptq_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    rules = _rules(quant_config, "dynamic")
    _check_bits("gptq", rules, allowed=(4, 8))
    stated_layout = quant_config.get("checkpoint_format") or quant_config.get("format")
    layout = str(stated_layout or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or quant_config.get("is_marlin_format"):
        raise _unsupported(f"gptq as {layout}")
    pack_dtype = quant_config.get("pack_dtype", "int32")
    if pack_dtype != "int32":
        raise _unsupported(f"gptq packed in {pack_dtype}")
    symmetric = all(rule.get("sym", True) for rule in rules)
    return Scheme("gptq", _group_sizes(rules), symmetric=symmetric, zeros_less_one=layout == "gptq")


def _auto_round_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    """Return the scheme whose layout auto-round has borrowed."""
    for field in ("rotation_config", "hadamard_config", "spinquant_config"):
        if quant_config.get(field):
            raise _unsupported(f"auto-round with a {field}")
    rules = _rules(quant_config, "extra_config")
    layout = quant_config.get("packing_format") or quant_config.get("backend") or "auto"
    data_types = {str(rule.get("data_type", "int")) for rule in rules}
    if layout == "auto_round:llm_compressor" and data_types == {"nv_fp"}:
        for rule in rules:
            _check_nvfp4_group("auto-round's", rule)
        return Scheme("compressed-tensors")
    if layout in ("auto_round:fp8", "auto_round:fp8_static") and data_types == {"fp"}:
        _check_bits("auto-round's FP8", rules, allowed=(8,))
        return _fp8_scheme(quant_config)
    if data_types != {"int"}:
        raise _unsupported(f"auto-round in {' and '.join(sorted(data_types))}, as {layout}")

    if layout in _AUTO_ROUND_AWQ:
        _check_bits("auto-round's awq", rules, allowed=(4,))
        return Scheme("awq", _group_sizes(rules))
    if layout not in _AUTO_ROUND_GPTQ + _AUTO_ROUND_GPTQ_V2:
        raise _unsupported(f"auto-round packed as {layout}")
    _check_bits("auto-round", rules, allowed=(4, 8))
    return Scheme("gptq", _group_sizes(rules), zeros_less_one=layout in _AUTO_ROUND_GPTQ)


def _rules(quant_config: Mapping[str, Any], field: str) -> list[Mapping[str, Any]]:
    """Return the config, and what it becomes for each quantised module that `field` overrides."""
    overrides = quant_config.get(field) or {}
    rules = [quant_config]
    for override in overrides.values():
        stated = {name: value for name, value in (override or {}).items() if value is not None}
        if stated.get("bits", 0) < _FULL_PRECISION_BITS:
            rules.append({**quant_config, **stated})
    return rules


def _check_bits(method: str, rules: list[Mapping[str, Any]], allowed: tuple[int, ...]) -> None:
    for rule in rules:
        bits = rule.get("bits", rule.get("w_bit", 4))
        if bits not in allowed:
            raise _unsupported(f"{method} in {bits} bits")


def _group_sizes(rules: list[Mapping[str, Any]]) -> tuple[int, ...]:
    sizes = [rule.get("group_size") or rule.get("q_group_size") or 128 for rule in rules]
    return tuple(dict.fromkeys(sizes))


def _compressed_tensors_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    method = "compressed-tensors"
    if quant_config.get("transform_config"):
        raise _unsupported(f"{method} with transforms")
    sparsity_config = quant_config.get("sparsity_config") or {}
    sparsity = sparsity_config.get("format", "dense")
    if sparsity != "dense":
        raise _unsupported(f"{method} as {sparsity}")

    group_sizes = []
    block_shape = DEFAULT_BLOCK_SHAPE
    config_groups = quant_config.get("config_groups") or {}
    for config_group in config_groups.values():
        weights = config_group.get("weights")
        if not weights:  # The group quantises only activations, such as those of attention.
            continue
        activations = config_group.get("input_activations") or {}
        layout = config_group.get("format") or quant_config.get("format")
        number_type = weights.get("type")
        bits = weights.get("num_bits")
        is_known = layout in _COMPRESSED_LAYOUTS.get((number_type, bits), ())
        is_w4a8 = number_type == "int" and bits == 4 and bool(activations)
        if is_w4a8 or not is_known:
            activation_bits = activations.get("num_bits", 16)
            raise _unsupported(f"{method} {layout}, w{bits}a{activation_bits} in {number_type}")
        if layout == "nvfp4-pack-quantized":
            _check_nvfp4_group(method, weights)
        elif layout == "pack-quantized":
            group_sizes.append(weights.get("group_size") or -1)
        block_structure = weights.get("block_structure")
        if block_structure:
            block_shape = (int(block_structure[0]), int(block_structure[1]))
    return Scheme(method, tuple(group_sizes), block_shape)


def _unsupported(description: str) -> StartupError:
    return StartupError(
        f"model: it is quantised with {description}, which is not supported; {_SUPPORTED}"
    )
