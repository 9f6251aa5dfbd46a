"""Writes quantised copies of a checkpoint in the published formats, and LoRA adapters for it."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
FP8 = torch.float8_e4m3fn
_FP8_MAX = 448
_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_NVFP4_GROUP_SIZE = 16
_LORA_ALPHA = 8
# AWQ packs each eight outputs into an int32 in this order.
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
# This matches the weights of the decoder's projections, and none of a vision or audio tower.
_PROJECTION = re.compile(
    r"(?!.*(vis|audio)).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z|feed_forward\.w\d)\.weight"
)


def read(folder: Path) -> Tensors:
    """Return all the tensors of a checkpoint, by name."""
    tensors: Tensors = {}
    for path in folder.glob("*.safetensors"):
        tensors |= load_file(path)
    return tensors


def write(source: Path, folder: Path, tensors: Tensors, **config: Any) -> Path:
    """Copy the checkpoint `source`, with these weights and these further fields in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, folder / "model.safetensors")
    config_path = folder / "config.json"
    source_config = json.loads(config_path.read_text())
    config_path.write_text(json.dumps(source_config | config))
    return folder


def quantise(
    tensors: Tensors,
    config: Mapping[str, Any],
    chosen: Callable[[str], object] = _PROJECTION.fullmatch,
) -> tuple[Tensors, Tensors]:
    """Quantise the matrices whose names `chosen` accepts, as the `quantization_config` says.

    Return the tensors of the quantised checkpoint, and those of a full-precision checkpoint that
    holds the same values, dequantised.
    """
    quantised = dict(tensors)
    dequantised = dict(tensors)
    for name in filter(chosen, tensors):
        weight = quantised.pop(name).float()
        prefix = name.removesuffix("weight")
        module_config = _config_of_module(config, prefix.removesuffix("."))
        dequantised[name], module_tensors = _quantise_matrix(weight, module_config)
        for suffix, tensor in module_tensors.items():
            quantised[prefix + suffix] = tensor
    return quantised, dequantised


def _config_of_module(config: Mapping[str, Any], module: str) -> Mapping[str, Any]:
    """Return the config with the overrides for this module, which are patterns of names."""
    overrides = config.get("extra_config") or config.get("quantized_layers") or {}
    for pattern, override in overrides.items():
        if re.fullmatch(pattern, module):
            return {**config, **override}
    return config


def _quantise_matrix(weight: Tensor, config: Mapping[str, Any]) -> tuple[Tensor, Tensors]:
    """Return the matrix as it dequantises, and the tensors that its module stores."""
    method = config["quant_method"]
    if method == "fp8":
        return fp8(weight, config["weight_block_size"], "weight_scale_inv")
    if method == "modelopt":
        return _modelopt(weight, config["quant_algo"])

    scheme = config
    if "config_groups" in config:  # This is the format of compressed-tensors.
        scheme = config["config_groups"]["group_0"]["weights"]
    if config.get("format") == "nvfp4-pack-quantized":
        return _nvfp4(weight, as_modelopt=False)
    if scheme.get("type") == "float":
        return _compressed_tensors_fp8(weight, per_channel=scheme["strategy"] == "channel")

    matrix = _quantise_to_integers(weight, scheme)
    if method == "awq" or config.get("packing_format") == "auto_round:auto_awq":
        return matrix.dequantised, _pack_awq(matrix)
    if method in ("gptq", "auto-round"):
        return matrix.dequantised, _pack_gptq(matrix, as_auto_round=method == "auto-round")
    if config["format"] == "int-quantized":
        return matrix.dequantised, _store_as_int8(matrix)
    return matrix.dequantised, _pack_compressed_tensors(matrix)


def _modelopt(weight: Tensor, algorithm: str) -> tuple[Tensor, Tensors]:
    """Quantise a matrix with one of ModelOpt's algorithms: FP8, W8A16 or a form of NVFP4."""
    if algorithm == "FP8":
        dequantised, tensors = _compressed_tensors_fp8(weight, per_channel=False)
        return dequantised, tensors | {"weight_scale": tensors["weight_scale"][0].float()}
    if algorithm == "W8A16":
        matrix = _quantise_to_integers(weight, {"bits": 8, "sym": True})
        scales = matrix.scales.flatten().float()
        return matrix.dequantised, _store_as_int8(matrix) | {"weight_scale": scales}
    return _nvfp4(weight, as_modelopt=True)


def _nvfp4(weight: Tensor, as_modelopt: bool) -> tuple[Tensor, Tensors]:
    """Quantise a matrix to NVFP4, as ModelOpt or else compressed-tensors stores it.

    Return the matrix as it dequantises, and its module's tensors.
    """
    magnitudes = torch.tensor(_FP4_MAGNITUDES)
    groups = weight.unflatten(1, (-1, _NVFP4_GROUP_SIZE))
    global_scale = weight.abs().max() / (magnitudes[-1] * _FP8_MAX)
    scales = (groups.abs().amax(-1, keepdim=True) / magnitudes[-1] / global_scale).to(FP8)
    steps = scales.float() * global_scale
    nearest = torch.bucketize(groups.abs() / steps, (magnitudes[1:] + magnitudes[:-1]) / 2)
    dequantised = (magnitudes[nearest] * groups.sign() * steps).flatten(1)
    codes = (nearest + 8 * (groups < 0)).flatten(1).byte()
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    tensors = {"weight_scale": scales[..., 0]}
    if as_modelopt:
        tensors["weight"] = packed
        tensors["weight_scale_2"] = global_scale
        tensors["input_scale"] = torch.ones([])
    else:
        tensors["weight_packed"] = packed
        tensors["weight_global_scale"] = 1 / global_scale.view(1)
        tensors["input_global_scale"] = torch.ones(1)
    return dequantised, tensors


def fp8(weight: Tensor, block: tuple[int, int], name: str) -> tuple[Tensor, Tensors]:
    """Quantise a matrix to FP8, with a scale for each block of this many rows and columns.

    Return the matrix as it dequantises, and its module's tensors, with the scales under `name`.
    """
    num_rows, num_columns = weight.shape
    block_of_row = torch.arange(num_rows) // block[0]
    block_of_column = torch.arange(num_columns) // block[1]
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = (peaks / _FP8_MAX).bfloat16()
    element_scales = scales.float()[block_of_row][:, block_of_column]
    codes = (weight / element_scales).clamp(-_FP8_MAX, _FP8_MAX).to(FP8)
    return codes.float() * element_scales, {"weight": codes, name: scales}


def _compressed_tensors_fp8(weight: Tensor, per_channel: bool) -> tuple[Tensor, Tensors]:
    """Quantise to FP8 with a scale for each output, or else with one for the whole matrix."""
    num_outputs, num_inputs = weight.shape
    rows_per_block = 1 if per_channel else num_outputs
    dequantised, tensors = fp8(weight, (rows_per_block, num_inputs), "weight_scale")
    if rows_per_block > 1:
        tensors["weight_scale"] = tensors["weight_scale"].view(1)
    tensors["input_scale"] = torch.ones(1)
    return dequantised, tensors


class _IntegerMatrix(NamedTuple):
    """A matrix in four or eight bits, before any format has packed it."""

    bits: int
    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zero_points: Tensor  # [outputs, groups]
    group_of_input: Tensor  # [inputs]
    is_symmetric: bool
    dequantised: Tensor  # [outputs, inputs]


def _quantise_to_integers(weight: Tensor, scheme: Mapping[str, Any]) -> _IntegerMatrix:
    num_inputs = weight.shape[1]
    bits = scheme.get("bits") or scheme["num_bits"]
    top_code = 2**bits - 1
    group_size = scheme["group_size"] if scheme.get("group_size", -1) > 0 else num_inputs
    group_of_input = torch.arange(num_inputs) // group_size
    if scheme.get("desc_act"):
        # The size is the seed, so that modules which share an input also share its order.
        generator = torch.Generator().manual_seed(num_inputs)
        group_of_input = group_of_input[torch.randperm(num_inputs, generator=generator)]

    num_groups = int(group_of_input.max()) + 1
    groups = [weight[:, group_of_input == index] for index in range(num_groups)]
    maxima = torch.stack([group.amax(1) for group in groups], 1)
    minima = torch.stack([group.amin(1) for group in groups], 1)
    is_symmetric = bool(scheme.get("sym") or scheme.get("symmetric"))
    # The scales are rounded to the fp16 in which they are stored before they are used.
    if is_symmetric:
        scales = (torch.maximum(maxima, -minima) / (top_code // 2)).half().float()
        zero_points = torch.full_like(scales, 2 ** (bits - 1))
    else:
        scales = ((maxima - minima) / top_code).half().float()
        zero_points = (-minima / scales).round().clamp(0, top_code)

    element_scales = scales[:, group_of_input]
    element_zero_points = zero_points[:, group_of_input]
    codes = (weight / element_scales + element_zero_points).round().clamp(0, top_code)
    return _IntegerMatrix(
        bits=bits,
        codes=codes,
        scales=scales.half(),
        zero_points=zero_points,
        group_of_input=group_of_input,
        is_symmetric=is_symmetric,
        dequantised=(codes - element_zero_points) * element_scales,
    )


def _pack_rows(codes: Tensor, bits: int = 4) -> Tensor:
    """Pack the codes of each row into int32 words, with the first in the lowest bits."""
    codes_per_word = 32 // bits
    num_padding = -codes.shape[1] % codes_per_word
    padded = torch.nn.functional.pad(codes.long(), (0, num_padding))
    by_word: Tensor = padded.unflatten(1, (-1, codes_per_word))
    return (by_word << torch.arange(0, 32, bits)).sum(-1).int()


def _pack_gptq(matrix: _IntegerMatrix, as_auto_round: bool) -> Tensors:
    zero_points = matrix.zero_points.T
    # GPTQ stores each zero point less one. Some symmetric checkpoints store 8 all the same, since
    # nothing reads it.
    if as_auto_round or not matrix.is_symmetric:
        zero_points = zero_points - 1
    tensors = {
        "qweight": _pack_rows(matrix.codes, matrix.bits).T,
        "qzeros": _pack_rows(zero_points, matrix.bits),
        "scales": matrix.scales.T,
    }
    if not as_auto_round:
        tensors["g_idx"] = matrix.group_of_input.int()
    return tensors


def _store_as_int8(matrix: _IntegerMatrix) -> Tensors:
    tensors = {"weight": (matrix.codes - 128).to(torch.int8), "weight_scale": matrix.scales}
    if not matrix.is_symmetric:
        tensors["weight_zero_point"] = (matrix.zero_points - 128).to(torch.int8)
    return tensors


def _pack_awq(matrix: _IntegerMatrix) -> Tensors:
    first_of_each_eight = torch.arange(0, len(matrix.codes), 8)
    order = (first_of_each_eight[:, None] + torch.tensor(_AWQ_ORDER)).flatten()
    return {
        "qweight": _pack_rows(matrix.codes[order].T),
        "qzeros": _pack_rows(matrix.zero_points[order].T),
        "scales": matrix.scales.T,
    }


def _pack_compressed_tensors(matrix: _IntegerMatrix) -> Tensors:
    tensors = {
        "weight_packed": _pack_rows(matrix.codes, matrix.bits),
        "weight_shape": torch.tensor(matrix.codes.shape),
    }
    if not matrix.is_symmetric:
        tensors["weight_zero_point"] = _pack_rows(matrix.zero_points.T, matrix.bits).T
    tensors["weight_scale"] = matrix.scales
    return tensors


def adapter(
    tensors: Tensors, folder: Path, rank: int, seed: int, targets: str = "", **config: Any
) -> Tensors:
    """Write a random LoRA adapter in PEFT's format, and return `tensors` with it merged in.

    It adapts each projection, other than an expert's, in whose name the pattern `targets` occurs.
    """
    generator = torch.Generator().manual_seed(seed)
    rank_divisor = rank**0.5 if config.get("use_rslora") else rank
    merged = dict(tensors)
    lora_tensors: Tensors = {}
    for name, weight in sorted(tensors.items()):
        if not _PROJECTION.fullmatch(name) or "experts" in name or not re.search(targets, name):
            continue
        num_outputs, num_inputs = weight.shape
        lora_a = torch.randn(rank, num_inputs, generator=generator) / num_inputs**0.5
        lora_b = torch.randn(num_outputs, rank, generator=generator) * 0.1
        module = f"base_model.model.{name.removesuffix('.weight')}"
        lora_tensors[f"{module}.lora_A.weight"] = lora_a
        lora_tensors[f"{module}.lora_B.weight"] = lora_b
        merged[name] = weight.float() + lora_b @ lora_a * _LORA_ALPHA / rank_divisor

    folder.mkdir(parents=True)
    save_file(lora_tensors, folder / "adapter_model.safetensors")
    config |= {"peft_type": "LORA", "r": rank, "lora_alpha": _LORA_ALPHA}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
