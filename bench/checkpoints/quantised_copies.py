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
_LORA_ALPHA = 8
# AWQ packs each eight outputs into an int32 in this order.
_AWQ_ORDER = (0, 2, 4, 6, 1, 3, 5, 7)
# This matches the weights of the decoder's projections, and none of a vision or audio tower.
_PROJECTION = re.compile(r"(?!.*(vis|audio)).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)\.weight")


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
        dequantised[name], module_tensors = _quantise_matrix(weight, config)
        prefix = name.removesuffix("weight")
        for suffix, tensor in module_tensors.items():
            quantised[prefix + suffix] = tensor
    return quantised, dequantised


def _quantise_matrix(weight: Tensor, config: Mapping[str, Any]) -> tuple[Tensor, Tensors]:
    """Return the matrix as it dequantises, and the tensors that its module stores."""
    method = config["quant_method"]
    if method == "fp8":
        return fp8(weight, config["weight_block_size"], "weight_scale_inv")

    scheme = config
    if "config_groups" in config:  # This is the format of compressed-tensors.
        scheme = config["config_groups"]["group_0"]["weights"]
    if scheme.get("type") == "float":
        return _compressed_tensors_fp8(weight, per_channel=scheme["strategy"] == "channel")

    int4 = _quantise_int4(weight, scheme)
    if method == "gptq":
        return int4.dequantised, _pack_gptq(int4)
    if method == "awq":
        return int4.dequantised, _pack_awq(int4)
    return int4.dequantised, _pack_compressed_tensors(int4)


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


class _Int4Matrix(NamedTuple):
    """A matrix in four bits, before any format has packed it."""

    codes: Tensor  # [outputs, inputs]
    scales: Tensor  # [outputs, groups]
    zero_points: Tensor  # [outputs, groups]
    group_of_input: Tensor  # [inputs]
    is_symmetric: bool
    dequantised: Tensor  # [outputs, inputs]


def _quantise_int4(weight: Tensor, scheme: Mapping[str, Any]) -> _Int4Matrix:
    num_inputs = weight.shape[1]
    group_size = scheme["group_size"] if scheme["group_size"] > 0 else num_inputs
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
        scales = (torch.maximum(maxima, -minima) / 7).half().float()
        zero_points = torch.full_like(scales, 8)
    else:
        scales = ((maxima - minima) / 15).half().float()
        zero_points = (-minima / scales).round().clamp(0, 15)

    element_scales = scales[:, group_of_input]
    element_zero_points = zero_points[:, group_of_input]
    codes = (weight / element_scales + element_zero_points).round().clamp(0, 15)
    return _Int4Matrix(
        codes=codes,
        scales=scales.half(),
        zero_points=zero_points,
        group_of_input=group_of_input,
        is_symmetric=is_symmetric,
        dequantised=(codes - element_zero_points) * element_scales,
    )


def _pack_rows(codes: Tensor) -> Tensor:
    """Pack each eight codes of a row into an int32, with the first in the lowest four bits."""
    num_padding = -codes.shape[1] % 8
    padded = torch.nn.functional.pad(codes.long(), (0, num_padding))
    eights: Tensor = padded.unflatten(1, (-1, 8))
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def _pack_gptq(matrix: _Int4Matrix) -> Tensors:
    zero_points = _pack_rows(matrix.zero_points.T)
    # GPTQ stores each zero point less one. Some symmetric checkpoints store 8 all the same, since
    # nothing reads it.
    if not matrix.is_symmetric:
        zero_points = zero_points - 0x11111111
    return {
        "qweight": _pack_rows(matrix.codes).T,
        "qzeros": zero_points,
        "g_idx": matrix.group_of_input.int(),
        "scales": matrix.scales.T,
    }


def _pack_awq(matrix: _Int4Matrix) -> Tensors:
    first_of_each_eight = torch.arange(0, len(matrix.codes), 8)
    order = (first_of_each_eight[:, None] + torch.tensor(_AWQ_ORDER)).flatten()
    return {
        "qweight": _pack_rows(matrix.codes[order].T),
        "qzeros": _pack_rows(matrix.zero_points[order].T),
        "scales": matrix.scales.T,
    }


def _pack_compressed_tensors(matrix: _Int4Matrix) -> Tensors:
    tensors = {
        "weight_packed": _pack_rows(matrix.codes),
        "weight_shape": torch.tensor(matrix.codes.shape),
    }
    if not matrix.is_symmetric:
        tensors["weight_zero_point"] = _pack_rows(matrix.zero_points.T).T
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
