"""Each published format gives the answer of the checkpoint that it stands for."""

import json
import re

import pytest
import torch

from bench.checkpoints import quantised_copies, tiny
from bench.harness.inputs import user
from engine import Engine, StartupError
from engine._models.quantised import find_scheme
from engine._ops.device import DeviceOps
from engine._ops.quantised_matrix import dequantise, to_fp8, to_int4, to_int8
from tests.engine.asking import assert_matches, greedy, image, logprobs, together
from tests.engine.oracle import Oracle, oracle
from tests.engine.schemes import SCHEMES, compressed, twins

pytestmark = pytest.mark.anyio

CHATS = [[{"role": "user", "content": text}] for text in ("Hi", "A long one. " * 9)]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


def weights_of(engine):
    layers = engine._inputs._model.decoder._layers._layers
    mlps = [layer._mlp for layer in layers]
    return [layers[0].mixer._qkv._weight, mlps[0]._experts._weights.down, mlps[1]._down._weight]


@pytest.mark.parametrize("name", SCHEMES)
async def test_dense_layers_and_experts_in_each_format(checkpoint, tmp_path, monkeypatch, name):
    quantised, plain = twins(checkpoint("wide_moe"), tmp_path, name)
    if name in ("fp8", "gptq by importance"):
        monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: DeviceOps())
    async with Engine(quantised) as engine:
        outputs = await together(engine, CHATS, greedy())
        bits = [each.bits for each in weights_of(engine)]
    expected = [8 if "fp8" in name else 4] * 3
    assert bits == ([4, 0, 4] if "importance" in name else expected)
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


async def test_fused_experts_in_four_bits(checkpoint, tmp_path):
    model, config = checkpoint("wide_moe"), SCHEMES["w4a16 with zeros"]
    stored, wide = quantised_copies.quantise(quantised_copies.read(model), config)
    fused = {}
    for key in sorted(key for key in stored if ".experts." in key):  # each gate before its up
        start, number, name, part = re.split(r"(?<=experts)\.(\d+)\.(\w+)\.weight", key)
        name = name if name == "down_proj" else "gate_up_proj"
        own = fused.setdefault(f"{start}.{name}{part}", {})
        own.setdefault(int(number), []).append(stored.pop(key))
    stored |= {k: torch.stack([torch.cat(own[n]) for n in sorted(own)]) for k, own in fused.items()}
    async with Engine(
        quantised_copies.write(model, tmp_path / "q", stored, quantization_config=config)
    ) as e:
        output = await e.generate(CHATS[1], greedy())
        assert [each.bits for each in weights_of(e)] == [4] * 3
    assert_matches(
        output, oracle(quantised_copies.write(model, tmp_path / "w", wide)).greedy(CHATS[1], 8)
    )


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
        ({"quant_algo": "NVFP4"}, "nvfp4"),
        ({"quant_method": "gptq", "bits": 8}, "gptq in 8 bits"),
        ({"quant_method": "gptq", "dynamic": {"+:.*o_proj": {"bits": 2}, "-:x": {}}}, "2 bits"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        (compressed("int-quantized", type="int", num_bits=8), "int-quantized, w8a16"),
        (compressed("nvfp4-pack-quantized", type="float", num_bits=4), "nvfp4"),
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
