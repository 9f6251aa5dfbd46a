"""The `quantization_config` of each published format, with groups that suit a tiny model."""

from bench.checkpoints import quantised_copies


def compressed(form, activations=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": group},
    }


_W4 = {"type": "int", "num_bits": 4, "strategy": "group"}
_W8 = {"type": "float", "num_bits": 8}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
_I8 = {"type": "int", "num_bits": 8}
_FP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_AUTO_ROUND = {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
_AUTO_ROUND |= {"data_type": "int", "bits": 4, "group_size": 64, "sym": True}
SCHEMES = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]},
    "fp8 by rows": compressed("float-quantized", **_W8, strategy="channel"),
    "fp8 by tensors": compressed("naive-quantized", **_W8, strategy="tensor"),
    "w4a16": compressed("pack-quantized", **_W4, group_size=32, symmetric=True),
    "w4a16 with zeros": compressed("pack-quantized", **_W4, group_size=64, symmetric=False),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"},
    "gptq": _GPTQ | {"sym": True, "group_size": -1},
    "gptq by importance": _GPTQ | {"sym": False, "desc_act": True},
    # Each module has a global scale of its own, and the dense MLP is in two further formats.
    "modelopt": {
        "quant_method": "modelopt",
        "quant_algo": "MIXED_PRECISION",
        "quantized_layers": {
            ".*mlp.(gate|up)_proj": {"quant_algo": "FP8"},
            ".*mlp.down_proj": {"quant_algo": "W8A16"},
            ".*": {"quant_algo": "NVFP4", "group_size": 16},
        },
    },
}
# These differ from one of the above only in how they are read, and so need not run on each device.
LAYOUTS = {
    "w8a8": compressed("int-quantized", _I8, **_I8, strategy="channel", symmetric=True),
    "nvfp4": compressed("nvfp4-pack-quantized", _FP4, **_FP4),
    "int8 with zeros": compressed("int-quantized", **_I8, strategy="channel", symmetric=False),
    "w8a16": compressed("pack-quantized", **_I8, strategy="group", group_size=32, symmetric=False),
    "gptq in 8 bits": _GPTQ | {"bits": 8, "sym": False},
    "auto-round": _AUTO_ROUND | {"extra_config": {".*k_proj": {"bits": 8, "group_size": 32}}},
    "auto-round as awq": _AUTO_ROUND | {"sym": False, "packing_format": "auto_round:auto_awq"},
}


def twins(model, folder, name):
    """The quantised checkpoint, and the plain one that it stands for."""
    config = (SCHEMES | LAYOUTS)[name]
    stored, wide = quantised_copies.quantise(quantised_copies.read(model), config)
    quantised = quantised_copies.write(
        model, folder / "quantised", stored, quantization_config=config
    )
    return quantised, quantised_copies.write(model, folder / "plain", wide)
