import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import Engine, SamplingParams, StartupError

pytestmark = pytest.mark.anyio


@pytest.fixture
def folder(tiny_vlm, tmp_path):
    return shutil.copytree(tiny_vlm, tmp_path / "model")


async def refusal(model, **settings):
    engine = Engine(model, **settings)
    with pytest.raises(StartupError) as caught:
        async with engine:
            pass
    assert engine.fatal_error is caught.value
    assert not engine.check_health()
    assert "\n" not in str(caught.value)
    return str(caught.value)


async def test_an_unsupported_model_gets_one_line_that_lists_the_supported(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    message = await refusal(tmp_path)
    assert all(word in message for word in ("gpt2", "smolvlm", "idefics3", "llama", "qwen3"))


async def test_a_folder_that_is_no_model(tmp_path):
    assert "no config.json" in await refusal(tmp_path)
    assert "is not a folder" in await refusal(tmp_path / "missing")


@pytest.mark.parametrize(
    "name",
    ["model.text_model.layers.1.mlp.up_proj.weight", "model.vision_model.post_layernorm.bias"],
)
async def test_a_missing_misshapen_or_unexpected_weight_is_named(folder, name):
    weights = load_file(folder / "model.safetensors")
    for changed in (
        {key: value for key, value in weights.items() if key != name},
        weights | {name: torch.zeros(3)},
        weights | {f"{name}_extra": torch.zeros(3)},
    ):
        save_file(changed, folder / "changed")
        (folder / "changed").replace(folder / "model.safetensors")
        assert name.partition("_model.")[2] in await refusal(folder)


async def test_a_truncated_file(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    assert "cannot load" in await refusal(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"max_model_len": 5000},
        {"kv_cache_memory_bytes": 100},
        {"mm_processor_kwargs": {"do_resize": False}},
        {"media_io_kwargs": {"video": {"fps": 0}}},
    ],
)
async def test_a_setting_that_does_not_fit_the_model_is_named(tiny_vlm, settings):
    assert (await refusal(tiny_vlm, **settings)).startswith(*settings)


async def test_sampling_defaults_come_from_the_checkpoint(folder):
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1}))
    async with Engine(folder) as engine:
        replies = [
            (await engine.generate("Hi", SamplingParams(max_tokens=20, seed=1, **given))).token_ids
            for given in ({}, {"temperature": 0}, {"top_k": 0})
        ]
    assert replies[0] == replies[1] != replies[2]
