"""The published formats of quantised checkpoints: which they are, and how a matrix lies in each.

A module is quantised if its tensors are, so the configs' lists of exceptions are not read.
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

# For engines that round activations or keys with fixed scales. We use more bits, or none.
UNUSED = tuple(f".{name}_scale" for name in ("input", "activation", "q", "k", "v", "kv", "prob"))
UNUSED += (".input_zero_point", ".weight_shape", "_proj_shape")
_SUPPORTED = "FP8, compressed-tensors FP8 and w4a16, and AWQ and GPTQ in 4 bits are"
_AWQ_NIBBLES = (0, 4, 1, 5, 2, 6, 3, 7)  # of an int32, for its eight outputs


class Scheme(msgspec.Struct, frozen=True):
    method: str
    groups: tuple[int, ...] = ()  # the sizes that the config states, for 4 bits
    block: tuple[int, int] = (128, 128)  # of FP8 weights that share a scale, if not whole rows
    symmetric: bool = False  # GPTQ's zeros are then 8, whatever is stored
    zeros_less_one: bool = False


def find_scheme(config: Mapping[str, Any]) -> Scheme | None:
    """From the content of `config.json`. It raises for any that would be misread."""
    given = config.get("quantization_config") or config.get("compression_config")
    given = given or (config.get("text_config") or {}).get("quantization_config")
    if not given:
        return None
    method = str(
        given.get("quant_method") or given.get("quant_algo") or "an unnamed scheme"
    ).lower()
    if method == "compressed-tensors":
        return _compressed(given)
    if method == "fp8":
        _expect(given.get("fmt", "e4m3") == "e4m3", f"FP8 of the form {given.get('fmt')}")
        height, width = given.get("weight_block_size") or (128, 128)
        return Scheme(method, (), (height, width))
    _expect(method in ("awq", "gptq"), method)
    rules = [given, *(rule for rule in (given.get("dynamic") or {}).values() if rule)]
    for bits in {rule.get("bits", given.get("w_bit", 4)) for rule in rules}:
        _expect(bits == 4, f"{method} in {bits} bits")
    groups = tuple(rule.get("group_size") or rule.get("q_group_size") or 128 for rule in rules)
    if method == "awq":
        form = str(given.get("version") or given.get("format") or "gemm").lower()
        _expect(form == "gemm", f"awq in the {form} layout")
        return Scheme(method, groups)
    form = str(given.get("checkpoint_format") or given.get("format") or "gptq").lower()
    _expect(form in ("gptq", "gptq_v2") and not given.get("is_marlin_format"), f"gptq as {form}")
    _expect(
        given.get("pack_dtype", "int32") == "int32", f"gptq packed in {given.get('pack_dtype')}"
    )
    symmetric = all(rule.get("sym", True) for rule in rules)
    return Scheme(method, groups, symmetric=symmetric, zeros_less_one=form == "gptq")


def refuse_modelopt(config: Mapping[str, Any]) -> None:
    """Raise for the content of `hf_quant_config.json`, where ModelOpt may state its scheme."""
    algorithm = (config.get("quantization") or config).get("quant_algo")
    _expect(not algorithm, f"ModelOpt's {algorithm}")


def _compressed(given: Mapping[str, Any]) -> Scheme:
    name, blocks, groups = "compressed-tensors", {(128, 128)}, []
    _expect(not given.get("transform_config"), f"{name} with transforms")
    sparse = (given.get("sparsity_config") or {}).get("format", "dense")
    _expect(sparse == "dense", f"{name} as {sparse}")
    for group in (given.get("config_groups") or {}).values():
        weights, inputs = group.get("weights") or {}, group.get("input_activations") or {}
        kind, form = (weights.get("type"), weights.get("num_bits")), group.get("format")
        form = form or given.get("format")
        label = f"{name} {form}, w{kind[1]}a{inputs.get('num_bits', 16)} in {kind[0]}"
        is_fp8 = kind == ("float", 8) and form in ("float-quantized", "naive-quantized")
        _expect(is_fp8 or (kind == ("int", 4) and form == "pack-quantized" and not inputs), label)
        groups.append(weights.get("group_size") or -1)
        if block := weights.get("block_structure"):
            blocks = {(int(block[0]), int(block[1]))}
    return Scheme(name, tuple(groups), blocks.pop())


def _expect(supported: bool, what: str) -> None:
    if not supported:
        raise StartupError(
            f"model: it is quantised with {what}, which is not supported; {_SUPPORTED}"
        )


class Stored(Protocol):
    """The tensors of one module."""

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> list[int]: ...

    def take(self, name: str, *shape: int) -> Tensor: ...


def read_matrix(
    module: Stored, scheme: Scheme | None, device: torch.device, outputs: int, *inputs: int
) -> Matrix:
    """A quantised one is unpacked on the device. Any other is still mapped from its file."""

    def take(name: str, *shape: int) -> Tensor:
        return module.take(name, *shape).to(device)

    if scheme and "weight_packed" in module:
        return read_packed(module, scheme, "weight", device, outputs, *inputs)
    if scheme is None or "qweight" not in module:
        weight = module.take("weight", outputs, *inputs).flatten(1)
        return scaled(module, scheme, "weight", weight, device)
    [width], words = inputs, -(-outputs // 8)
    scales = take("scales", module.shape("scales")[0], outputs).T
    packed = take("qzeros", scales.shape[1], words)
    if scheme.method == "awq":
        codes, zeros = (_awq(each).T for each in (take("qweight", width, words), packed))
    else:
        codes = _nibbles(take("qweight", -(-width // 8), outputs).T)[:, :width]
        zeros = _nibbles(packed + 0x11111111 * scheme.zeros_less_one).T[:outputs]
    return _grouped(module, scheme, codes, scales, zeros)


def read_packed(
    module: Stored, scheme: Scheme, name: str, device: torch.device, *shape: int
) -> Matrix:
    """The 4 bits of compressed-tensors, for a weight of that name, [..., outputs, inputs]."""
    (*experts, outputs, width), zeros = shape, None

    def take(part: str, *own: int) -> Tensor:
        return module.take(f"{name}_{part}", *experts, *own).to(device)

    codes = _nibbles(take("packed", outputs, -(-width // 8)))[..., :width]
    scales = take("scale", outputs, groups := module.shape(f"{name}_scale")[-1])
    if f"{name}_zero_point" in module:
        zeros = _nibbles(take("zero_point", -(-outputs // 8), groups).mT).mT[..., :outputs, :]
    return _grouped(module, scheme, codes, scales, zeros)


def _grouped(
    module: Stored, scheme: Scheme, codes: Tensor, scales: Tensor, zeros: Tensor | None
) -> Matrix:
    if zeros is None or scheme.symmetric:
        zeros = torch.full_like(scales, 8, dtype=torch.uint8)
    width, groups = codes.shape[-1], scales.shape[-1]
    sizes = [size for size in scheme.groups if -(-width // size) == groups]
    if not (sizes := [per_channel_group_size(width)] if groups == 1 else sizes):
        raise StartupError(f"model: {groups} scales for {width} inputs fit no group_size")
    matrix = QuantisedMatrix(codes, scales.float(), zeros, sizes[0])
    if names := [name for name in ("g_idx", "weight_g_idx") if name in module]:
        matrix = _sorted(matrix, module.take(names[0], width).to(codes.device))
    return _usable(matrix)


def _nibbles(words: Tensor) -> Tensor:
    """Eight for each int32 of a row, the lowest first."""
    pairs = words.contiguous().view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(-2)


def _awq(words: Tensor) -> Tensor:
    return _nibbles(words).view(len(words), -1, 8)[..., _AWQ_NIBBLES].flatten(1)


def _sorted(matrix: QuantisedMatrix, owners: Tensor) -> QuantisedMatrix:
    """`owners` has each input's group. They are out of order if they went by their importance."""
    plain = torch.arange(len(owners), device=owners.device) // matrix.group
    if owners.min() < 0 or owners.long().equal(plain):
        return matrix
    if not owners[order := owners.argsort(stable=True)].long().equal(plain):
        raise StartupError("model: the groups of a quantised weight differ in size")
    return msgspec.structs.replace(matrix, codes=matrix.codes[:, order], order=order)


def scaled(
    module: Stored,
    scheme: Scheme | None,
    name: str,
    weight: Tensor,
    device: torch.device,
    transposed: bool = False,
) -> Matrix:
    """The `weight` of that name, [..., outputs, inputs], with its scales if it is FP8."""
    if weight.dtype.itemsize > 1:
        return weight
    names = [each for each in (f"{name}_scale_inv", f"{name}_scale") if each in module]
    if weight.dtype is not FP8 or not (scheme and names):
        raise StartupError(f"model: a weight is of the type {weight.dtype}, with no known scheme")
    scales = module.take(names[0], *module.shape(names[0])).to(device, torch.float32)
    *experts, outputs, inputs = weight.shape
    if scales.ndim < weight.ndim:
        scales = scales.reshape(*experts, -1, 1)
    elif transposed:
        scales = scales.mT
    rows, groups = scales.shape[-2:]
    height = outputs if rows == 1 else 1 if rows == outputs else scheme.block[0]
    group = (
        per_channel_group_size(inputs)
        if groups == 1
        else scheme.block[1]
        if height > 1
        else inputs // groups
    )
    if (rows, groups) != (-(-outputs // height), -(-inputs // group)):
        raise StartupError(
            f"model: scales of shape {(rows, groups)} do not fit {(outputs, inputs)}"
        )
    scales = scales[..., torch.arange(outputs, device=device) // height, :]
    return _usable(QuantisedMatrix(weight.view(torch.uint8).to(device), scales, None, group))


def _usable(matrix: QuantisedMatrix) -> Matrix:
    return dequantise(matrix) if matrix.group % MIN_GROUP_SIZE else matrix
