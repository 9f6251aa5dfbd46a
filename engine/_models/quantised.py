"""Recognises the published formats of quantised checkpoints, and unpacks their matrices.

The scheduler thread runs this while the model loads. A module counts as quantised if its tensors
are, so the configs' lists of exceptions are not read.

Every format becomes a `QuantisedMatrix`, which has one code in each byte and a row for each output.
The 4-bit formats pack eight codes into an int32 word. For a matrix of 16 outputs and 256 inputs,
in 2 groups of 128 inputs, they store:

    format               codes                    zero points                scales
    GPTQ                 qweight [32, 16]         qzeros [2, 2]              scales [2, 16]
    AWQ                  qweight [256, 2]         qzeros [2, 2]              scales [2, 16]
    compressed-tensors   weight_packed [16, 32]   weight_zero_point [2, 2]   weight_scale [16, 2]
    once unpacked        [16, 256]                [16, 2]                    [16, 2]

The word 0x76543210 has the nibbles 0, 1, ..., 7, lowest first. In GPTQ and compressed-tensors those
are the codes of eight adjacent inputs, in that order. In AWQ they belong to eight adjacent outputs,
which get the codes 0, 4, 1, 5, 2, 6, 3, 7. A code of 5 in a group whose zero point is 8 and whose
scale is 0.5 stands for the weight (5 - 8) * 0.5. The first GPTQ format stores that zero point as 7.
"""

from collections.abc import Mapping
from typing import Any, Protocol

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._ops.quantised_matrix import (
    FP8,
    MIN_GROUP_SIZE,
    Matrix,
    QuantisedMatrix,
    dequantise,
    per_channel_group_size,
)

# Tensors with these suffixes are not read. The scales serve engines that quantise activations or
# the KV cache with fixed scales, where we use more bits, or no scale.
UNUSED = (
    ".input_scale",
    ".activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".input_zero_point",
    ".weight_shape",
    "_proj_shape",
)
_SUPPORTED = "FP8, compressed-tensors FP8 and w4a16, and AWQ and GPTQ in 4 bits are"
_DEFAULT_BLOCK_SHAPE = (128, 128)
_CODES_PER_WORD = 8
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # A word's eight outputs have their codes in these nibbles.
_ONE_IN_EACH_NIBBLE = 0x11111111
_SYMMETRIC_ZERO_POINT = 8


class Scheme(msgspec.Struct, frozen=True):
    """How a checkpoint is quantised, as its config says."""

    method: str
    group_sizes: tuple[int, ...] = ()  # The config states these for 4-bit weights.
    # FP8 weights share a scale in blocks of this many outputs and inputs, if not in whole rows.
    block_shape: tuple[int, int] = _DEFAULT_BLOCK_SHAPE
    symmetric: bool = False  # GPTQ's zero points are then 8, whatever is stored.
    zeros_less_one: bool = False  # Each stored zero point is one less than the real one.


def find_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """Return the scheme that the content of `config.json` states, or None for full precision.

    Raise `StartupError` for any scheme that would be misread.
    """
    text_config = config.get("text_config") or {}
    quant_config = (
        config.get("quantization_config")
        or config.get("compression_config")
        or text_config.get("quantization_config")
    )
    if not quant_config:
        return None
    stated_method = quant_config.get("quant_method") or quant_config.get("quant_algo")
    method = str(stated_method or "an unnamed scheme").lower()
    if method == "compressed-tensors":
        return _compressed_tensors_scheme(quant_config)
    if method == "fp8":
        return _fp8_scheme(quant_config)
    if method == "awq":
        return _awq_scheme(quant_config)
    if method == "gptq":
        return _gptq_scheme(quant_config)
    raise _unsupported(method)


def refuse_modelopt(config: Mapping[str, Any]) -> None:
    """Raise `StartupError` if the content of `hf_quant_config.json` states a ModelOpt scheme."""
    algorithm = (config.get("quantization") or config).get("quant_algo")
    if algorithm:
        raise _unsupported(f"ModelOpt's {algorithm}")


def _fp8_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    fp8_format = quant_config.get("fmt", "e4m3")
    if fp8_format != "e4m3":
        raise _unsupported(f"FP8 of the form {fp8_format}")
    height, width = quant_config.get("weight_block_size") or _DEFAULT_BLOCK_SHAPE
    return Scheme("fp8", block_shape=(height, width))


def _awq_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    rules = _four_bit_rules("awq", quant_config)
    layout = str(quant_config.get("version") or quant_config.get("format") or "gemm").lower()
    if layout != "gemm":
        raise _unsupported(f"awq in the {layout} layout")
    return Scheme("awq", _group_sizes(rules))


def _gptq_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    rules = _four_bit_rules("gptq", quant_config)
    stated_layout = quant_config.get("checkpoint_format") or quant_config.get("format")
    layout = str(stated_layout or "gptq").lower()
    if layout not in ("gptq", "gptq_v2") or quant_config.get("is_marlin_format"):
        raise _unsupported(f"gptq as {layout}")
    pack_dtype = quant_config.get("pack_dtype", "int32")
    if pack_dtype != "int32":
        raise _unsupported(f"gptq packed in {pack_dtype}")
    symmetric = all(rule.get("sym", True) for rule in rules)
    return Scheme("gptq", _group_sizes(rules), symmetric=symmetric, zeros_less_one=layout == "gptq")


def _four_bit_rules(method: str, quant_config: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Return the config and its overrides for single modules. Refuse any that is not of 4 bits."""
    overrides = quant_config.get("dynamic") or {}
    rules = [quant_config] + [rule for rule in overrides.values() if rule]
    default_bits = quant_config.get("w_bit", 4)
    for bits in {rule.get("bits", default_bits) for rule in rules}:
        if bits != 4:
            raise _unsupported(f"{method} in {bits} bits")
    return rules


def _group_sizes(rules: list[Mapping[str, Any]]) -> tuple[int, ...]:
    return tuple(rule.get("group_size") or rule.get("q_group_size") or 128 for rule in rules)


def _compressed_tensors_scheme(quant_config: Mapping[str, Any]) -> Scheme:
    method = "compressed-tensors"
    if quant_config.get("transform_config"):
        raise _unsupported(f"{method} with transforms")
    sparsity_config = quant_config.get("sparsity_config") or {}
    sparsity = sparsity_config.get("format", "dense")
    if sparsity != "dense":
        raise _unsupported(f"{method} as {sparsity}")

    group_sizes = []
    block_shape = _DEFAULT_BLOCK_SHAPE
    config_groups = quant_config.get("config_groups") or {}
    for config_group in config_groups.values():
        weights = config_group.get("weights") or {}
        activations = config_group.get("input_activations") or {}
        layout = config_group.get("format") or quant_config.get("format")
        number_type = weights.get("type")
        bits = weights.get("num_bits")
        has_float_layout = layout in ("float-quantized", "naive-quantized")
        is_fp8 = number_type == "float" and bits == 8 and has_float_layout
        is_int4 = number_type == "int" and bits == 4 and layout == "pack-quantized"
        is_w4a16 = is_int4 and not activations
        if not (is_fp8 or is_w4a16):
            activation_bits = activations.get("num_bits", 16)
            raise _unsupported(f"{method} {layout}, w{bits}a{activation_bits} in {number_type}")
        group_sizes.append(weights.get("group_size") or -1)
        block_structure = weights.get("block_structure")
        if block_structure:
            block_shape = (int(block_structure[0]), int(block_structure[1]))
    return Scheme(method, tuple(group_sizes), block_shape)


def _unsupported(description: str) -> StartupError:
    return StartupError(
        f"model: it is quantised with {description}, which is not supported; {_SUPPORTED}"
    )


class StoredModule(Protocol):
    """The tensors of one module of a checkpoint. `Weights` implements this."""

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> list[int]:
        """Return the shape of a tensor without taking it."""

    def take(self, name: str, *shape: int) -> Tensor:
        """Remove and return a tensor, which must have this shape."""


def read_matrix(
    module: StoredModule,
    scheme: Scheme | None,
    device: torch.device,
    num_outputs: int,
    *input_shape: int,
) -> Matrix:
    """Take a module's matrix, in whichever format it is stored.

    A quantised matrix is unpacked on the device. Any other is still mapped from its file.
    """
    if scheme and "weight_packed" in module:
        return read_packed(module, scheme, "weight", device, num_outputs, *input_shape)
    if scheme and "qweight" in module:
        [num_inputs] = input_shape
        return _read_awq_or_gptq(module, scheme, device, num_outputs, num_inputs)
    weight = module.take("weight", num_outputs, *input_shape).flatten(1)
    return attach_fp8_scales(module, scheme, "weight", weight, device)


def _read_awq_or_gptq(
    module: StoredModule, scheme: Scheme, device: torch.device, num_outputs: int, num_inputs: int
) -> Matrix:
    num_groups = module.shape("scales")[0]
    scales = module.take("scales", num_groups, num_outputs).to(device).T
    packed_zeros = module.take("qzeros", num_groups, _num_words(num_outputs)).to(device)
    if scheme.method == "awq":
        packed_codes = module.take("qweight", num_inputs, _num_words(num_outputs)).to(device)
        codes = _unpack_awq(packed_codes).T
        zeros = _unpack_awq(packed_zeros).T
    else:
        packed_codes = module.take("qweight", _num_words(num_inputs), num_outputs).to(device)
        codes = _unpack_nibbles(packed_codes.T)[:, :num_inputs]
        if scheme.zeros_less_one:
            packed_zeros = packed_zeros + _ONE_IN_EACH_NIBBLE
        zeros = _unpack_nibbles(packed_zeros).T[:num_outputs]
    del packed_codes  # The steps that follow may need its memory.
    return _four_bit_matrix(module, scheme, codes, scales, zeros)


def read_packed(
    module: StoredModule, scheme: Scheme, name: str, device: torch.device, *shape: int
) -> Matrix:
    """Take the 4-bit compressed-tensors weight of this name, of [..., outputs, inputs]."""
    *expert_axes, num_outputs, num_inputs = shape

    def take(suffix: str, num_rows: int, num_columns: int) -> Tensor:
        return module.take(f"{name}_{suffix}", *expert_axes, num_rows, num_columns).to(device)

    codes = _unpack_nibbles(take("packed", num_outputs, _num_words(num_inputs)))[..., :num_inputs]
    num_groups = module.shape(f"{name}_scale")[-1]
    scales = take("scale", num_outputs, num_groups)
    zeros = None
    if f"{name}_zero_point" in module:
        packed_zeros = take("zero_point", _num_words(num_outputs), num_groups)
        zeros = _unpack_nibbles(packed_zeros.mT).mT[..., :num_outputs, :]
    return _four_bit_matrix(module, scheme, codes, scales, zeros)


def _four_bit_matrix(
    module: StoredModule, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> Matrix:
    """Build a matrix from unpacked codes, with its columns sorted by group."""
    if zeros is None or scheme.symmetric:
        zeros = torch.full_like(scales, _SYMMETRIC_ZERO_POINT, dtype=torch.uint8)
    num_inputs = codes.shape[-1]
    group_size = _find_group_size(scheme, num_inputs, num_groups=scales.shape[-1])
    matrix = QuantisedMatrix(codes=codes, scales=scales.float(), zeros=zeros, group=group_size)
    index_name = _first_present(module, "g_idx", "weight_g_idx")
    if index_name:
        input_groups = module.take(index_name, num_inputs).to(codes.device)
        matrix = _sort_by_group(matrix, input_groups)
    return _dequantise_if_unsupported(matrix)


def _find_group_size(scheme: Scheme, num_inputs: int, num_groups: int) -> int:
    """Return the first of the scheme's group sizes that gives this many groups."""
    if num_groups == 1:
        return per_channel_group_size(num_inputs)
    for group_size in scheme.group_sizes:
        if _ceil_div(num_inputs, group_size) == num_groups:
            return group_size
    raise StartupError(f"model: {num_groups} scales for {num_inputs} inputs fit no group_size")


def _unpack_nibbles(words: Tensor) -> Tensor:
    """Return eight codes for each int32 along the last axis, the lowest nibble first."""
    code_pairs = words.contiguous().view(torch.uint8)
    return torch.stack([code_pairs & 15, code_pairs >> 4], dim=-1).flatten(-2)


def _unpack_awq(words: Tensor) -> Tensor:
    """Return eight codes for each int32 of a row, in the order of their outputs."""
    nibbles = _unpack_nibbles(words).view(len(words), -1, _CODES_PER_WORD)
    return nibbles[..., _AWQ_NIBBLES].flatten(1)


def _sort_by_group(matrix: QuantisedMatrix, input_groups: Tensor) -> QuantisedMatrix:
    """Make each group's columns adjacent. `input_groups` has the group of each input.

    The groups are out of order if the inputs were quantised by their importance (act-order). For
    example, the groups [1, 0, 1, 0] give the columns in the order [1, 3, 0, 2].
    """
    sorted_groups = torch.arange(len(input_groups), device=input_groups.device) // matrix.group
    if input_groups.min() < 0 or input_groups.long().equal(sorted_groups):
        return matrix
    order = input_groups.argsort(stable=True)
    if not input_groups[order].long().equal(sorted_groups):
        raise StartupError("model: the groups of a quantised weight differ in size")
    return msgspec.structs.replace(matrix, codes=matrix.codes[:, order], order=order)


def attach_fp8_scales(
    module: StoredModule,
    scheme: Scheme | None,
    name: str,
    weight: Tensor,
    device: torch.device,
    transposed: bool = False,
) -> Matrix:
    """Return an FP8 weight together with its scales, and a full-precision one as it is.

    `weight` is [..., outputs, inputs], and was taken under `name`. With `transposed`, the
    checkpoint stores it and its scales with those two axes swapped.
    """
    if weight.dtype.itemsize > 1:
        return weight
    scale_name = _first_present(module, f"{name}_scale_inv", f"{name}_scale")
    if weight.dtype is not FP8 or scheme is None or scale_name is None:
        raise StartupError(f"model: a weight is of the type {weight.dtype}, with no known scheme")
    scales = module.take(scale_name, *module.shape(scale_name)).to(device, torch.float32)
    *expert_axes, num_outputs, num_inputs = weight.shape
    if scales.ndim < weight.ndim:
        scales = scales.reshape(*expert_axes, -1, 1)
    elif transposed:
        scales = scales.mT

    block_height, group_size = _find_fp8_block_shape(scheme, scales, num_outputs, num_inputs)
    scale_rows = torch.arange(num_outputs, device=device) // block_height
    scales = scales[..., scale_rows, :]
    codes = weight.view(torch.uint8).to(device)
    matrix = QuantisedMatrix(codes=codes, scales=scales, zeros=None, group=group_size)
    return _dequantise_if_unsupported(matrix)


def _find_fp8_block_shape(
    scheme: Scheme, scales: Tensor, num_outputs: int, num_inputs: int
) -> tuple[int, int]:
    """Return how many outputs and how many inputs share each of these scales."""
    num_rows, num_groups = scales.shape[-2:]
    if num_rows == 1:
        height = num_outputs
    elif num_rows == num_outputs:
        height = 1
    else:
        height = scheme.block_shape[0]

    if num_groups == 1:
        width = per_channel_group_size(num_inputs)
    elif height > 1:
        width = scheme.block_shape[1]
    else:
        width = num_inputs // num_groups

    shape = (num_rows, num_groups)
    if shape != (_ceil_div(num_outputs, height), _ceil_div(num_inputs, width)):
        raise StartupError(f"model: scales of shape {shape} do not fit {(num_outputs, num_inputs)}")
    return height, width


def _dequantise_if_unsupported(matrix: QuantisedMatrix) -> Matrix:
    """Dequantise a matrix whose group size the kernels do not take, and keep any other."""
    return dequantise(matrix) if matrix.group % MIN_GROUP_SIZE else matrix


def _first_present(module: StoredModule, *names: str) -> str | None:
    return next((name for name in names if name in module), None)


def _num_words(num_codes: int) -> int:
    return _ceil_div(num_codes, _CODES_PER_WORD)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
