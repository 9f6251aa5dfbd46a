"""LoRA adapters equal their merged checkpoints, whatever shares their step."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from bench.checkpoints import quantised_copies
from bench.harness.inputs import user
from engine import Engine, InvalidRequestError, Settings, StartupError
from tests.engine.asking import assert_matches, greedy, image, together
from tests.engine.oracle import Oracle
from tests.engine.schemes import twins

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.mark.parametrize(
    ("kind", "scheme", "uses_gpu"),
    [("qwen3_5", None, False), ("qwen3_vl", "w4a16", True), ("gemma4-e2b", None, False)],
)
async def test_one_step_mixes_adapters_and_the_base(
    checkpoint, tmp_path, request, kind, scheme, uses_gpu
):
    served, plain = twins(checkpoint(kind), tmp_path, scheme) if scheme else [checkpoint(kind)] * 2
    make_engine = request.getfixturevalue("on_gpu") if uses_gpu else Engine
    tensors, chat = quantised_copies.read(plain), user(image(1), "What is this?")
    merged = {
        "all": quantised_copies.adapter(tensors, tmp_path / "all", 4, 1),
        "some": quantised_copies.adapter(
            tensors, tmp_path / "some", 3, 2, "[qv]_proj", use_rslora=True
        ),
    }
    folders = {
        name: quantised_copies.write(plain, tmp_path / f"m-{name}", merged[name]) for name in merged
    }
    expected = {name: Oracle(f).greedy(chat, 8) for name, f in (folders | {None: plain}).items()}
    names, adapters = [*expected] * 2, {name: tmp_path / name for name in merged}
    small = {"max_num_seqs": 6, "max_num_batched_tokens": 64, "kv_cache_memory_bytes": "16MiB"}
    async with make_engine(served, lora_modules=adapters, **small) as engine:
        outputs = await together(engine, [chat] * 6, greedy(), [{"adapter": n} for n in names])
        assert engine.stats().encoder_tiles_total == 1
        with pytest.raises(InvalidRequestError, match="none named 'other'"):
            await engine.generate(chat, adapter="other")
    assert sum(output.usage.cached_tokens > 0 for output in outputs) == 3
    assert len({tuple(values) for *_, values in expected.values()}) == 3
    for name, output in zip(names, outputs, strict=True):
        assert_matches(output, expected[name])


def pair(module, outputs, inputs, value=1.0):
    a, b = torch.ones(2, inputs), torch.full((outputs, 2), value)
    return {
        f"base_model.model.{module}.lora_{n}.weight": t for n, t in zip("AB", (a, b), strict=True)
    }


LAYER, TOWER = "model.language_model.layers.0", "model.visual.blocks.0.attn.proj"


@pytest.mark.parametrize(
    ("extra", "config", "words"),
    [
        (pair(TOWER, 32, 31), {}, "another model: visual.blocks.0.attn.proj"),
        (pair("model.visual.patch_embed.proj", 32, 3), {}, "changes visual.patch_embed.proj"),
        (pair("lm_head", 300, 48), {}, "changes lm_head"),
        (pair(f"{LAYER}.mlp.experts.0.up_proj", 20, 48), {}, "without its experts"),
        (pair("model.layers.9.mlp.up_proj", 100, 48), {}, "none of Foveal's layers"),
        (pair(f"{LAYER}.mlp.up_proj", 99, 48), {}, "another model"),
        (pair(f"{LAYER}.mlp.up_proj", 100, 48, torch.nan), {}, "not finite"),
        (pair(f"{LAYER}.mlp.up_proj", 100, 48, 1e30), {}, "over 10000"),
        ({"base_model.model.lm_head.weight": torch.ones(1)}, {}, "no LoRA matrix"),
        ({}, {"use_dora": True}, "use_dora"),
        ({}, {"init_lora_weights": "pissa_niter_4"}, "pissa"),
        ({}, {"init_lora_weights": "astra"}, "astra"),
        ({}, {"init_lora_weights": "OLoRA"}, "OLoRA"),
        ({}, {"peft_type": "IA3"}, "IA3"),
        (pair(TOWER, 32, 32, 0.0), {"init_lora_weights": True}, None),  # it was never trained
    ],
)
async def test_no_weight_is_skipped_silently(checkpoint, tmp_path, extra, config, words):
    model, folder = checkpoint("qwen3_vl"), tmp_path / "a"
    quantised_copies.adapter(quantised_copies.read(model), folder, 2, 0, "q_proj")
    file, path = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    save_file({name: t.clone() for name, t in load_file(file).items()} | extra, file)
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    engine = Engine(model, lora_modules=f"a={folder}")
    if words is None:
        async with engine:
            assert (await engine.generate("Hi", greedy(), adapter="a")).token_ids
        return
    with pytest.raises(StartupError, match=f"^lora_modules: 'a' .*{words}"):
        await engine.__aenter__()


@pytest.mark.parametrize(
    "given",
    [
        "a=x,b=y/z",
        '{"a": "x", "b": "y/z"}',
        ["a=x", '{"name": "b", "path": "y/z", "base_model_name": "m"}'],
        '[{"name": "a", "path": "x"}, "b=y/z"]',
    ],
)
def test_each_spelling_of_the_setting(given):
    assert Settings.resolve(lora_modules=given).lora_modules == {"a": "x", "b": "y/z"}


@pytest.mark.parametrize("given", ["x", "a=x,a=y", {"m": "x"}, {"a": 1}])
def test_a_wrong_setting(given):
    with pytest.raises(StartupError, match=r"^lora_modules: "):
        Settings.resolve(model="m", lora_modules=given)
