"""The `quantization_config` of each published format, with groups that suit a tiny model."""

from bench.checkpoints import quantised_copies


def compressed(form, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": None}
    return {
        "quant_method": "compressed-tensors",
        "format": form,
        "config_groups": {"group_0": group},
    }


_W4 = {"type": "int", "num_bits": 4, "strategy": "group"}
_W8 = {"type": "float", "num_bits": 8}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32}
SCHEMES = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [32, 32]},
    "fp8 by rows": compressed("float-quantized", **_W8, strategy="channel"),
    "fp8 by tensors": compressed("naive-quantized", **_W8, strategy="tensor"),
    "w4a16": compressed("pack-quantized", **_W4, group_size=32, symmetric=True),
    "w4a16 with zeros": compressed("pack-quantized", **_W4, group_size=64, symmetric=False),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm"},
    "gptq": _GPTQ | {"sym": True, "group_size": -1},
    "gptq by importance": _GPTQ | {"sym": False, "desc_act": True},
}


def twins(model, folder, name):
    """The quantised checkpoint, and the plain one that it stands for."""
    stored, wide = quantised_copies.quantise(quantised_copies.read(model), SCHEMES[name])
    quantised = quantised_copies.write(
        model, folder / "quantised", stored, quantization_config=SCHEMES[name]
    )
    return quantised, quantised_copies.write(model, folder / "plain", wide)
