"""Writes a checkpoint's quantised twin in a published format, and LoRA adapters for it."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

Tensors = dict[str, Tensor]
FP8 = torch.float8_e4m3fn
_PROJECTION = re.compile(r"(?!.*(vis|audio)).*layers\.\d+\..*(_proj|in_proj_qkv|in_proj_z)\.weight")


def read(folder: Path) -> Tensors:
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def write(source: Path, folder: Path, tensors: Tensors, **config: Any) -> Path:
    """A copy of `source` with these weights, and these further fields in its config."""
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("model*.safetensors*"))
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / "model.safetensors")
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    return folder


def _words(levels: Tensor) -> Tensor:
    """Each eight of a row in an int32, the first lowest."""
    eights: Tensor = torch.nn.functional.pad(levels.long(), (0, -levels.shape[1] % 8)).unflatten(
        1, (-1, 8)
    )
    return (eights << torch.arange(0, 32, 4)).sum(-1).int()


def _four_bits(weight: Tensor, owners: Tensor, symmetric: bool) -> tuple[Tensor, ...]:
    """Levels, scales and zeros, and what they stand for. `owners` has each input's group."""
    groups = [weight[:, owners == n] for n in range(int(owners.max()) + 1)]
    high, low = (torch.stack([f(each, 1) for each in groups], 1) for f in (torch.amax, torch.amin))
    scales = (torch.maximum(high, -low) / 7 if symmetric else (high - low) / 15).half().float()
    zeros = torch.full_like(scales, 8) if symmetric else (-low / scales).round().clamp(0, 15)
    levels = (weight / scales[:, owners] + zeros[:, owners]).round().clamp(0, 15)
    return levels, scales.half(), zeros, (levels - zeros[:, owners]) * scales[:, owners]


def fp8(weight: Tensor, block: tuple[int, int], name: str) -> tuple[Tensor, Tensors]:
    rows, columns = (torch.arange(n) // size for n, size in zip(weight.shape, block, strict=True))
    peaks = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0]
    scales = (peaks / 448).bfloat16()
    each = scales.float()[rows][:, columns]
    levels = (weight / each).clamp(-448, 448).to(FP8)
    return levels.float() * each, {"weight": levels, name: scales}


def _stored(weight: Tensor, config: Mapping[str, Any]) -> tuple[Tensor, Tensors]:
    """What a matrix becomes, and its module's tensors."""
    method, (outputs, inputs) = config["quant_method"], weight.shape
    if method == "fp8":
        return fp8(weight, config["weight_block_size"], "weight_scale_inv")
    own = config["config_groups"]["group_0"]["weights"] if "config_groups" in config else config
    if own.get("type") == "float":
        block = (1 if own["strategy"] == "channel" else outputs, inputs)
        wide, tensors = fp8(weight, block, "weight_scale")
        scale = tensors["weight_scale"] if block[0] == 1 else tensors["weight_scale"].view(1)
        return wide, tensors | {"weight_scale": scale, "input_scale": torch.ones(1)}

    owners = torch.arange(inputs) // (own["group_size"] if own["group_size"] > 0 else inputs)
    if own.get("desc_act"):  # modules that share an input share its order
        owners = owners[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
    symmetric = bool(own.get("sym") or own.get("symmetric"))
    levels, scales, zeros, wide = _four_bits(weight, owners, symmetric)
    if method == "gptq":
        less_one = _words(zeros.T) - 0x11111111 * (not symmetric)  # some store 8, as it is unread
        packed = {"qweight": _words(levels).T, "qzeros": less_one, "g_idx": owners.int()}
        return wide, packed | {"scales": scales.T}
    if method == "awq":
        order = (
            torch.arange(0, outputs, 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
        ).flatten()
        packed = {"qweight": _words(levels[order].T), "qzeros": _words(zeros[order].T)}
        return wide, packed | {"scales": scales.T}
    packed = {"weight_packed": _words(levels), "weight_shape": torch.tensor(weight.shape)}
    packed |= {} if symmetric else {"weight_zero_point": _words(zeros.T).T}
    return wide, packed | {"weight_scale": scales}


def quantise(
    tensors: Tensors,
    config: Mapping[str, Any],
    chosen: Callable[[str], object] = _PROJECTION.fullmatch,
) -> tuple[Tensors, Tensors]:
    """The quantised checkpoint's tensors, and those of the plain one that it stands for."""
    narrow, wide = dict(tensors), dict(tensors)
    for name in filter(chosen, tensors):
        wide[name], own = _stored(narrow.pop(name).float(), config)
        narrow |= {name.removesuffix("weight") + part: tensor for part, tensor in own.items()}
    return narrow, wide


def adapter(
    tensors: Tensors, folder: Path, rank: int, seed: int, targets: str = "", **config: Any
) -> Tensors:
    """Writes one in PEFT's format, for the projections that `targets` finds. Gives the merged."""
    random, merged, pairs = torch.Generator().manual_seed(seed), dict(tensors), Tensors()
    for name, weight in sorted(tensors.items()):
        if _PROJECTION.fullmatch(name) and "experts" not in name and re.search(targets, name):
            a = torch.randn(rank, weight.shape[1], generator=random) / weight.shape[1] ** 0.5
            b = torch.randn(len(weight), rank, generator=random) * 0.1
            module = f"base_model.model.{name.removesuffix('.weight')}"
            pairs |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            merged[name] = weight.float() + b @ a * 8 / rank ** (
                0.5 if config.get("use_rslora") else 1
            )
    folder.mkdir(parents=True)
    save_file(pairs, folder / "adapter_model.safetensors")
    config |= {"peft_type": "LORA", "r": rank, "lora_alpha": 8}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return merged
