"""Unpacks the matrices of quantised checkpoints, in each published format.

The scheduler thread runs this while the model loads. A module counts as quantised if its tensors
are, and they also show its format, so a checkpoint may mix formats.

Every format becomes a `QuantisedMatrix`, which has one code in each byte and a row for each output.
The int4 formats pack eight codes into an int32 word. For a matrix of 16 outputs and 256 inputs,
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
In 8 bits, GPTQ and compressed-tensors put four codes in a word, in the same way.

NVFP4 has two codes in a byte, lowest first, an FP8 scale for each 16 inputs, and a global scale.
The two libraries that write it differ in their names, and in what the global scale does:

    library              codes [16, 128]   scales [16, 16]   global scale
    ModelOpt             weight            weight_scale      weight_scale_2 multiplies
    compressed-tensors   weight_packed     weight_scale      weight_global_scale divides
"""

import math
from types import MappingProxyType
from typing import Protocol

import msgspec
import torch
from torch import Tensor

from engine._api.errors import StartupError
from engine._ops.quantised_matrix import (
    FP8,
    MICRO_GROUP_SIZE,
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
    ".input_global_scale",
    ".output_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
    ".k_proj.k_bias",
    ".v_proj.v_bias",
    "_proj_input_scale",
    "_proj_input_global_scale",
    ".weight_shape",
    "_proj_shape",
)
DEFAULT_BLOCK_SHAPE = (128, 128)
_WORD_BITS = 32
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # A word's eight outputs have their codes in these nibbles.
_ONE_IN_EACH_CODE = MappingProxyType({4: 0x11111111, 8: 0x01010101})  # The key is a code's bits.
_INT8_OFFSET = 128  # A signed code or zero point is kept as this much more.


class Scheme(msgspec.Struct, frozen=True):
    """How a checkpoint is quantised, as its config says."""

    method: str
    group_sizes: tuple[int, ...] = ()  # The config states these for packed integers.
    # FP8 and int8 share a scale in blocks of this many outputs and inputs, if not in whole rows.
    block_shape: tuple[int, int] = DEFAULT_BLOCK_SHAPE
    symmetric: bool = False  # GPTQ's zero points are then 8 or 128, whatever is stored.
    zeros_less_one: bool = False  # Each stored zero point is one less than the real one.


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
    if scheme and "qweight" in module:
        [num_inputs] = input_shape
        return _read_awq_or_gptq(module, scheme, device, num_outputs, num_inputs)
    if scheme and _is_packed(module, "weight"):
        return _read_packed(module, scheme, "weight", device, (num_outputs, math.prod(input_shape)))
    weight = module.take("weight", num_outputs, *input_shape).flatten(1)
    return _attach_scales(module, scheme, "weight", weight, device)


def read_stack(
    module: StoredModule,
    scheme: Scheme | None,
    name: str,
    device: torch.device,
    shape: tuple[int, int, int],
    transposed: bool,
) -> Matrix:
    """Take the weight of this name, which has a matrix for each expert, in any format.

    `shape` is [experts, outputs, inputs]. With `transposed`, the checkpoint stores the weight and
    its scales with the last two axes swapped.
    """
    if scheme and _is_packed(module, name):
        return _read_packed(module, scheme, name, device, shape, transposed)
    weight = _take_rows(module, name, shape, transposed)
    return _attach_scales(module, scheme, name, weight, device, transposed)


def stack_is_transposed(module: StoredModule, width: int, inner_width: int) -> bool:
    """Return whether a module's stacked experts are stored as [experts, inputs, outputs]."""
    if "gate_up_proj" not in module:
        return False
    # Only the inputs are ever packed. A square tensor cannot show whether it is transposed, but
    # then its partner does.
    gate_up_columns = module.shape("gate_up_proj")[-1]
    down_columns = module.shape("down_proj")[-1]
    return gate_up_columns == 2 * inner_width and down_columns == width


def _take_rows(module: StoredModule, name: str, shape: tuple[int, ...], transposed: bool) -> Tensor:
    """Take a tensor, and return it in this shape, which has a row for each output."""
    if not transposed:
        return module.take(name, *shape)
    *expert_axes, num_rows, num_columns = shape
    return module.take(name, *expert_axes, num_columns, num_rows).mT


def _is_packed(module: StoredModule, name: str) -> bool:
    return f"{name}_packed" in module or _modelopt_global_scale(module, name) is not None


def _modelopt_global_scale(module: StoredModule, name: str) -> str | None:
    return _first_present(module, f"{name}_scale_2", f"{name}_weight_scale_2")


def _read_packed(
    module: StoredModule,
    scheme: Scheme,
    name: str,
    device: torch.device,
    shape: tuple[int, ...],
    transposed: bool = False,
) -> Matrix:
    """Take an NVFP4 weight, or compressed-tensors' packed integers, of [..., outputs, inputs]."""
    if _modelopt_global_scale(module, name) or f"{name}_global_scale" in module:
        return _read_nvfp4(module, name, device, shape, transposed)
    *expert_axes, num_outputs, num_inputs = shape

    def take(suffix: str, num_rows: int, num_columns: int) -> Tensor:
        return module.take(f"{name}_{suffix}", *expert_axes, num_rows, num_columns).to(device)

    bits = _find_bits(num_inputs, num_words=module.shape(f"{name}_packed")[-1])
    codes = _unpack(take("packed", num_outputs, _num_words(num_inputs, bits)), bits)
    num_groups = module.shape(f"{name}_scale")[-1]
    scales = take("scale", num_outputs, num_groups)
    zeros = None
    if f"{name}_zero_point" in module:
        packed_zeros = take("zero_point", _num_words(num_outputs, bits), num_groups)
        zeros = _unpack(packed_zeros.mT, bits).mT[..., :num_outputs, :]
    return _integer_matrix(module, scheme, bits, codes[..., :num_inputs], scales, zeros)


def _read_nvfp4(
    module: StoredModule, name: str, device: torch.device, shape: tuple[int, ...], transposed: bool
) -> Matrix:
    *expert_axes, num_outputs, num_inputs = shape

    def take(stored_name: str, inputs_per_column: int) -> Tensor:
        stored_shape = (*expert_axes, num_outputs, _ceil_div(num_inputs, inputs_per_column))
        return _take_rows(module, stored_name, stored_shape, transposed)

    multiplier_name = _modelopt_global_scale(module, name)
    packed_codes = take(_first_present(module, f"{name}_packed") or name, 2)
    microscales = take(_scale_name(module, name) or f"{name}_scale", MICRO_GROUP_SIZE)
    if packed_codes.dtype is not torch.uint8 or microscales.dtype is not FP8:
        raise StartupError(
            f"model: an NVFP4 weight has codes in {packed_codes.dtype} and scales in "
            f"{microscales.dtype}, and not in uint8 and e4m3"
        )
    global_name = multiplier_name or f"{name}_global_scale"
    scales = module.take(global_name, *module.shape(global_name)).to(device, torch.float32)
    if not multiplier_name:
        scales = 1 / scales
    # There is one global scale in all, or one for each expert, or one for each gate and each up.
    num_experts = math.prod(expert_axes)
    num_parts = 2 if name == "gate_up_proj" else 1
    if scales.numel() not in (1, num_experts, num_experts * num_parts):
        raise StartupError(f"model: {scales.numel()} global scales do not fit a weight of {shape}")
    by_row = scales.flatten().repeat_interleave(num_experts * num_outputs // scales.numel())
    return QuantisedMatrix(
        codes=_unpack(packed_codes.to(device), bits=4)[..., :num_inputs],
        scales=by_row.view(*expert_axes, num_outputs, 1),
        zeros=None,
        group=per_channel_group_size(num_inputs),
        microscales=microscales.view(torch.uint8).to(device),
    )


def _read_awq_or_gptq(
    module: StoredModule, scheme: Scheme, device: torch.device, num_outputs: int, num_inputs: int
) -> Matrix:
    is_awq = scheme.method == "awq"
    bits = 4 if is_awq else _find_bits(num_inputs, num_words=module.shape("qweight")[0])
    num_groups = module.shape("scales")[0]
    scales = module.take("scales", num_groups, num_outputs).to(device).T
    packed_zeros = module.take("qzeros", num_groups, _num_words(num_outputs, bits)).to(device)
    if is_awq:
        packed_codes = module.take("qweight", num_inputs, _num_words(num_outputs, bits)).to(device)
        codes = _unpack_awq(packed_codes).T
        zeros = _unpack_awq(packed_zeros).T
    else:
        packed_codes = module.take("qweight", _num_words(num_inputs, bits), num_outputs).to(device)
        codes = _unpack(packed_codes.T, bits)[:, :num_inputs]
        if scheme.zeros_less_one:
            packed_zeros = packed_zeros + _ONE_IN_EACH_CODE[bits]
        zeros = _unpack(packed_zeros, bits).T[:num_outputs]
    del packed_codes  # The steps that follow may need its memory.
    return _integer_matrix(module, scheme, bits, codes, scales, zeros)


def _find_bits(num_codes: int, num_words: int) -> int:
    """Return 8 if these codes fill these words in 8 bits, and otherwise 4."""
    return 8 if num_words == _num_words(num_codes, bits=8) else 4


def _integer_matrix(
    module: StoredModule,
    scheme: Scheme,
    bits: int,
    codes: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
) -> Matrix:
    """Build a matrix from unpacked codes, with its columns sorted by group."""
    if zeros is None or scheme.symmetric:
        zeros = torch.full_like(scales, 2 ** (bits - 1), dtype=torch.uint8)
    num_inputs = codes.shape[-1]
    group_size = _find_group_size(scheme, num_inputs, num_groups=scales.shape[-1])
    matrix = QuantisedMatrix(
        codes=codes, scales=scales.float(), zeros=zeros, group=group_size, is_int8=bits == 8
    )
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


def _unpack(words: Tensor, bits: int) -> Tensor:
    """Return the codes in each integer along the last axis, the lowest first."""
    code_bytes = words.contiguous().view(-1).view(torch.uint8).view(*words.shape[:-1], -1)
    if bits == 8:
        return code_bytes
    return torch.stack([code_bytes & 15, code_bytes >> 4], dim=-1).flatten(-2)


def _unpack_awq(words: Tensor) -> Tensor:
    """Return eight codes for each int32 of a row, in the order of their outputs."""
    nibbles = _unpack(words, bits=4).view(len(words), -1, len(_AWQ_NIBBLES))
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


def _attach_scales(
    module: StoredModule,
    scheme: Scheme | None,
    name: str,
    weight: Tensor,
    device: torch.device,
    transposed: bool = False,
) -> Matrix:
    """Return an FP8 or int8 weight together with its scales, and a full-precision one as it is.

    `weight` is [..., outputs, inputs], and was taken under `name`. With `transposed`, the
    checkpoint stores it and its scales with those two axes swapped.
    """
    if weight.dtype.itemsize > 1:
        return weight
    scale_name = _scale_name(module, name)
    if weight.dtype not in (FP8, torch.int8) or scheme is None or scale_name is None:
        raise StartupError(f"model: a weight is of the type {weight.dtype}, with no known scheme")
    *expert_axes, num_outputs, num_inputs = weight.shape

    def take_by_block(stored_name: str) -> Tensor:
        """Take a value for each block, as [..., blocks of outputs, blocks of inputs]."""
        values = module.take(stored_name, *module.shape(stored_name)).to(device)
        if values.numel() == 1:
            return values.reshape(1, 1).expand(*expert_axes, 1, 1)
        if values.ndim == weight.ndim + 2:  # ModelOpt has an axis of size 1 after each.
            return values.squeeze((-3, -1))
        if values.ndim < weight.ndim:
            return values.reshape(*expert_axes, -1, 1)
        return values.mT if transposed else values

    scales = take_by_block(scale_name)
    if not scales.is_floating_point():
        raise StartupError(f"model: scales in {scales.dtype}, as MXFP8 has, are not supported")
    block_height, group_size = _find_block_shape(scheme, scales, num_outputs, num_inputs)
    scale_rows = torch.arange(num_outputs, device=device) // block_height
    scales = scales.float()[..., scale_rows, :]
    codes = weight.view(torch.uint8).to(device)
    zeros = None
    is_int8 = weight.dtype is torch.int8
    if is_int8:
        codes = codes + _INT8_OFFSET  # The sum wraps round, so that -128 becomes 0.
        zeros = torch.full_like(scales, _INT8_OFFSET, dtype=torch.uint8)
        if f"{name}_zero_point" in module:
            zeros += take_by_block(f"{name}_zero_point")[..., scale_rows, :].byte()
    matrix = QuantisedMatrix(
        codes=codes, scales=scales, zeros=zeros, group=group_size, is_int8=is_int8
    )
    return _dequantise_if_unsupported(matrix)


def _scale_name(module: StoredModule, name: str) -> str | None:
    return _first_present(module, f"{name}_scale_inv", f"{name}_scale", f"{name}_weight_scale")


def _find_block_shape(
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


def _num_words(num_codes: int, bits: int) -> int:
    return _ceil_div(num_codes * bits, _WORD_BITS)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
