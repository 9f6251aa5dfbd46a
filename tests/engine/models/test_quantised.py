"""Each published format gives the answer of the checkpoint that it stands for."""

import json
import re

import pytest
import torch

from bench.checkpoints import quantised_copies, tiny
from bench.harness.inputs import user
from engine import Engine, StartupError
from engine._models.quantisation_config import find_scheme
from engine._ops.device import DeviceOps
from engine._ops.quantised_matrix import dequantise, to_fp8, to_int4, to_int8
from tests.engine.asking import assert_matches, greedy, image, logprobs, together
from tests.engine.oracle import Oracle, oracle
from tests.engine.schemes import LAYOUTS, SCHEMES, compressed, twins

pytestmark = pytest.mark.anyio

CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "A long one. " * 9)]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


def weights_of(engine):
    layers = engine._inputs._model.decoder._layers._layers
    mlps = [layer._mlp for layer in layers]
    return [layers[0].mixer._qkv._weight, mlps[0]._experts._weights.down, mlps[1]._down._weight]


@pytest.mark.parametrize("name", SCHEMES | LAYOUTS)
async def test_dense_layers_and_experts_in_each_format(checkpoint, tmp_path, monkeypatch, name):
    quantised, plain = twins(checkpoint("wide_moe"), tmp_path, name)
    if name in ("fp8", "gptq by importance"):
        monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: DeviceOps())
    async with Engine(quantised) as engine:
        outputs = await together(engine, CHATS, greedy())
        bits = [each.bits for each in weights_of(engine)]
    mixed = {"gptq by importance": [4, 0, 4], "modelopt": [4, 4, 8], "auto-round": [8, 4, 4]}
    assert bits == mixed.get(name, [8 if "8" in name else 4] * 3)
    for chat, output in zip(CHATS, outputs, strict=True):
        assert_matches(output, oracle(plain).greedy(chat, 8))


async def test_fused_experts_in_fp8_with_a_quantised_tower(checkpoint, tmp_path):
    model, config = checkpoint("qwen3_vl_moe"), SCHEMES["fp8"]
    state = {n: t.clone() for n, t in oracle(model).model.state_dict().items()}
    stored, wide = quantised_copies.quantise(
        state, config, re.compile(r".*(qkv|_proj)\.weight").fullmatch
    )
    for name in [name for name in state if ".experts." in name]:  # transposed, as published
        made = [quantised_copies.fp8(each, (32, 32), "scale") for each in state[name]]
        wide[name] = torch.stack([each for each, _ in made])
        for key, part in ((name, "weight"), (f"{name}_scale_inv", "scale")):
            stored[key] = torch.stack([own[part] for _, own in made]).mT
    folder = quantised_copies.write(model, tmp_path / "fp8", stored, quantization_config=config)
    expected, chat = Oracle(model), user(image(1), "What?")
    expected.model.load_state_dict(wide)
    async with Engine(folder) as engine:
        assert_matches(await engine.generate(chat, greedy()), expected.greedy(chat, 8))


def stack_experts(stored, as_modelopt):
    """Fuse the experts' modules. ModelOpt transposes them, and names their scales differently."""
    parts = {}
    for key in sorted(key for key in stored if ".experts." in key):  # each gate before its up
        start, number, name, part = re.split(r"(?<=experts)\.(\d+)\.(\w+)\.", key)
        if part == "weight" or not as_modelopt:
            part = part.removeprefix("weight").removeprefix("_")
        name = name if name == "down_proj" else "gate_up_proj"
        own = parts.setdefault(f"{start}.{name}_{part}".removesuffix("_"), {})
        own.setdefault(int(number), []).append(torch.atleast_1d(stored.pop(key)))
    for key, own in parts.items():
        stack = torch.stack([torch.cat(own[number]) for number in sorted(own)])
        stored[key] = stack.mT if as_modelopt and stack.ndim == 3 else stack


def put_index_last(stored, _):
    for key in list(stored):
        stored[re.sub(r"experts\.(\d+)\.(\w+)", r"experts.\2.\1", key)] = stored.pop(key)


@pytest.mark.parametrize(
    ("name", "rearrange"),
    [
        ("w4a16 with zeros", stack_experts),
        ("nvfp4", stack_experts),
        ("modelopt", stack_experts),
        ("modelopt", put_index_last),
    ],
)
async def test_other_layouts_of_four_bit_experts(checkpoint, tmp_path, name, rearrange):
    model, config = checkpoint("wide_moe"), (SCHEMES | LAYOUTS)[name]
    stored, wide = quantised_copies.quantise(quantised_copies.read(model), config)
    rearrange(stored, name == "modelopt")
    folder = quantised_copies.write(model, tmp_path / "q", stored, quantization_config=config)
    async with Engine(folder) as engine:
        output = await engine.generate(CHATS[1], greedy())
        assert weights_of(engine)[1].bits == 4
    plain = quantised_copies.write(model, tmp_path / "plain", wide)
    assert_matches(output, oracle(plain).greedy(CHATS[1], 8))


async def test_gemmas_experts_may_lie_in_a_module_named_moe(checkpoint, tmp_path):
    model, config = (
        checkpoint("gemma4_text-experts"),
        {"quant_method": "modelopt", "quant_algo": "FP8"},
    )
    stored, wide = quantised_copies.read(model), quantised_copies.read(model)
    for key in [key for key in stored if ".experts." in key]:
        start, name = key.split(".experts.")
        parts = ["down_proj"] if name == "down_proj" else ["gate_proj", "up_proj"]
        for number, matrix in enumerate(stored.pop(key)):
            names = [f"{start}.moe.experts.{number}.{part}.weight" for part in parts]
            modules = dict(zip(names, matrix.chunk(len(parts)), strict=True))
            quantised, dequantised = quantised_copies.quantise(modules, config)
            stored |= quantised
            wide[key] = wide[key].float()
            wide[key][number] = torch.cat(list(dequantised.values()))
    folder = quantised_copies.write(model, tmp_path / "q", stored, quantization_config=config)
    async with Engine(folder) as engine:
        output = await engine.generate(CHATS[0], greedy())
    plain = quantised_copies.write(model, tmp_path / "plain", wide)
    assert_matches(output, oracle(plain).greedy(CHATS[0], 8))


async def test_modelopts_own_file_with_a_quantised_head_and_scales_for_the_cache(
    checkpoint, tmp_path
):
    """This is laid out as NVIDIA's Qwen3.6 is, with FP8 around the recurrent layers."""
    model, chat = checkpoint("qwen3_5"), user(image(1), "What?")
    layers = {".*attn.*": {"quant_algo": "FP8"}, ".*": {"quant_algo": "W4A16_NVFP4"}}
    details = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    stored, wide = quantised_copies.quantise(
        quantised_copies.read(model),
        details | {"quant_method": "modelopt"},
        re.compile(r"(lm_head|(?!.*(visual|down_proj)).*proj(_qkv|_z)?)\.weight").fullmatch,
    )
    [keys, *_] = [name for name in stored if name.endswith("k_proj.weight")]
    stored[keys.replace("weight", "k_scale")] = torch.tensor(0.02)
    folder = quantised_copies.write(model, tmp_path / "quantised", stored)
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": details}))
    async with Engine(folder, quantization="modelopt_mixed") as engine:
        output = await engine.generate(chat, greedy())
        assert engine._inputs._model.decoder._head._weight.code_type == "fp4"
    plain = quantised_copies.write(model, tmp_path / "plain", wide)
    assert_matches(output, oracle(plain).greedy(chat, 8))
    with pytest.raises(StartupError, match="lm_head is quantised, and only"):
        async with Engine(folder, model_impl="general"):
            pass


@pytest.mark.parametrize(
    ("name", "tensor", "value", "words"),
    [
        ("modelopt", "weight_scale_2", torch.ones(3), "3 global scales do not fit"),
        ("modelopt", "pre_quant_scale", torch.ones(64), "unexpected weight, .*pre_quant_scale"),
        ("nvfp4", "weight_scale", torch.ones(64, 4).byte(), "scales in torch.uint8"),
        ("fp8 by rows", "weight_scale", torch.ones(64, 2).byte(), "as MXFP8 has"),
    ],
)
async def test_tensors_that_belie_the_config_stop_the_load(
    checkpoint, tmp_path, name, tensor, value, words
):
    model, config = checkpoint("wide_moe"), (SCHEMES | LAYOUTS)[name]
    stored, _ = quantised_copies.quantise(quantised_copies.read(model), config)
    stored[f"model.layers.0.self_attn.o_proj.{tensor}"] = value
    folder = quantised_copies.write(model, tmp_path / "q", stored, quantization_config=config)
    with pytest.raises(StartupError, match=words):
        async with Engine(folder):
            pass


async def test_the_general_family_reads_quantised_layers(checkpoint, tmp_path):
    (quantised, plain), chat = twins(checkpoint("qwen3_vl"), tmp_path, "w4a16"), user(image(1))
    async with Engine(quantised, model_impl="general") as engine:
        assert_matches(await engine.generate(chat, greedy()), oracle(plain).greedy(chat, 8))


async def test_fp8_at_load_rounds_each_row_by_itself(checkpoint, tmp_path):
    model = checkpoint("wide_moe")
    tensors = quantised_copies.read(model)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        scales = tensors[name].float().abs().amax(1, keepdim=True) / 448
        tensors[name] = (tensors[name] / scales).to(quantised_copies.FP8).float() * scales
    async with Engine(model, quantization="fp8") as engine:
        output = await engine.generate(CHATS[1], greedy())
        assert [each.bits for each in weights_of(engine)] == [8] * 3
    rounded = quantised_copies.write(model, tmp_path / "rounded", tensors)
    assert_matches(output, oracle(rounded).greedy(CHATS[1], 8))
    assert logprobs(output) != pytest.approx(oracle(model).greedy(CHATS[1], 8)[2], abs=1e-3)


def test_four_bits_are_within_half_a_step_of_each_weight():
    matrix = torch.randn(5, 200, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1], matrix[2], matrix[3, 7] = 0, matrix[1].abs() + 3, -matrix[2].abs(), 900
    quantised = to_int4(matrix)
    steps = quantised.scales.repeat_interleave(quantised.group, dim=1)[:, :200]
    assert ((dequantise(quantised) - matrix).abs() <= 0.56 * steps).all()
    assert steps[4].max() < 0.5 and not dequantise(quantised)[0].any()


async def test_int4_at_load_rounds_the_layers_to_4_bits_and_the_head_to_8(checkpoint, tmp_path):
    model = checkpoint("wide_moe")
    tensors = quantised_copies.read(model)
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        tensors[name] = dequantise(to_int4(tensors[name]))
    codes, scales = to_int8(tensors["lm_head.weight"])
    tensors["lm_head.weight"] = (codes * scales.float()).flatten(1)
    async with Engine(model, quantization="int4") as engine:
        output = await engine.generate(CHATS[1], greedy())
        assert [each.bits for each in weights_of(engine)] == [4] * 3
    rounded = quantised_copies.write(model, tmp_path / "rounded", tensors)
    assert_matches(output, oracle(rounded).greedy(CHATS[1], 8))


@pytest.mark.parametrize(("kind", "impl"), [("llama4", "auto"), ("qwen2_5_vl", "transformers")])
async def test_fp8_at_load_takes_one_expert_at_a_time_and_no_head(
    checkpoint, monkeypatch, kind, impl
):
    shapes = []
    monkeypatch.setattr(
        "engine._models.checkpoint.to_fp8", lambda m: shapes.append(m.shape) or to_fp8(m)
    )
    async with Engine(checkpoint(kind), quantization="fp8", model_impl=impl) as engine:
        assert {len(shape) for shape in shapes} == {2}
        assert engine.info.vocab_size not in [shape[0] for shape in shapes]


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_algo": "NVFP4_AWQ"}, "ModelOpt's NVFP4_AWQ"),
        ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        (SCHEMES["modelopt"] | {"quantized_layers": {"a": {"quant_algo": "MXFP8"}}}, "MXFP8"),
        (LAYOUTS["auto-round"] | {"extra_config": {"a": {"bits": 3}}}, "auto-round in 3 bits"),
        (LAYOUTS["auto-round"] | {"data_type": "mx_fp"}, "auto-round in mx_fp"),
        (LAYOUTS["auto-round"] | {"packing_format": "mlx"}, "packed as mlx"),
        (LAYOUTS["auto-round"] | {"rotation_config": {"block_size": 32}}, "rotation_config"),
        (LAYOUTS["auto-round as awq"] | {"bits": 8}, "awq in 8 bits"),
        ({"quant_method": "gptq", "bits": 3}, "gptq in 3 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*o_proj": {"bits": 2}, "-:x": {}}}, "2 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        (compressed("int-quantized", type="int", num_bits=4), "int-quantized, w4a16"),
        (compressed("pack-quantized", {"num_bits": 8}, type="int", num_bits=4), "w4a8"),
        (compressed("mxfp4-pack-quantized", type="float", num_bits=4), "mxfp4"),
        (SCHEMES["w4a16"] | {"transform_config": {"config_groups": {}}}, "transforms"),
    ],
)
def test_any_other_scheme_is_refused_by_name(config, named):
    with pytest.raises(StartupError, match=f"quantised with .*{named}"):
        find_scheme({"quantization_config": config})


async def test_that_is_before_any_weight_is_read_and_bytes_with_no_scheme_stop_the_load(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "llama", "quantization_config": {"quant_method": "hqq"}})
    )
    tensors = quantised_copies.read(plain := tiny.text_model(tmp_path / "plain"))
    stored, _ = quantised_copies.quantise(tensors, SCHEMES["fp8"])
    unnamed = quantised_copies.write(plain, tmp_path / "unnamed", stored)
    for folder, words in ((tmp_path, "hqq"), (unnamed, "float8_e4m3fn, with no known scheme")):
        with pytest.raises(StartupError, match=words):
            async with Engine(folder):
                pass
