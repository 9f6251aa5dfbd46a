import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from engine import Engine, SamplingParams, Settings, StartupError
from engine._models.hub import locate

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


async def test_a_bad_shard_is_named_with_its_cure(tiny_llm, tmp_path):
    folder = shutil.copytree(tiny_llm, tmp_path / "model")
    shard = max(folder.glob("*.safetensors"))
    whole = shard.read_bytes()
    for content in (whole[:-100], whole[:20], b""):
        shard.write_bytes(content)
        assert await refusal(folder) == (
            f"model: {shard} is cut short or damaged, at {len(content):,} bytes; "
            "download or copy it again"
        )
    shard.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n")
    assert f"{shard} is only a Git LFS pointer; run `git lfs pull`" in await refusal(folder)
    for path in (shard, folder / "model.safetensors.index.json"):
        path.unlink()
        assert f"{path} is missing; download" in await refusal(folder)


async def test_a_bad_file_in_the_hubs_cache_gets_the_command_that_replaces_it(tiny_vlm, tmp_path):
    folder = shutil.copytree(tiny_vlm, tmp_path / "models--org--name" / "snapshots" / "abc")
    (folder / "model.safetensors").write_bytes(b"")
    assert "`hf download org/name model.safetensors --force-download`" in await refusal(folder)


@pytest.mark.parametrize("model", ["tiny_vlm", "tiny_llm"])
async def test_each_broken_json_file_is_named(request, tmp_path, model):
    folder = shutil.copytree(request.getfixturevalue(model), tmp_path / "model")
    paths = sorted(folder.glob("*.json"))
    assert len(paths) >= 5
    (folder / "all_results.json").write_text("{")  # a trainer's, which nothing reads
    for path in paths:
        whole = path.read_bytes()
        for content in (whole[:-9], b"", b"[1]", b"\xff" + whole):
            path.write_bytes(content)
            message = await refusal(folder)
            assert message.startswith(f"model: {path} is not ")
            assert message.endswith("; correct it, or download it again")
        path.write_bytes(whole)
    path = folder / "tokenizer_config.json"
    path.write_text(path.read_text(), "utf-8-sig")
    assert f"{path} has a byte order mark; save it as plain UTF-8" in await refusal(folder)


async def test_a_missing_tokenizer_or_processor_is_named(folder):
    (folder / "tokenizer.json").unlink()
    assert f"{folder / 'tokenizer.json'} is missing; download" in await refusal(folder)
    (folder / "processor_config.json").unlink()
    assert f"{folder / 'preprocessor_config.json'} is missing; download" in await refusal(folder)


@pytest.fixture
def empty_hub(monkeypatch, tmp_path):
    """A hub that has no model, and a cache that has one."""

    class NotFound(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(404)
            self.send_header("x-error-code", "RepoNotFound")
            self.end_headers()

    (tmp_path / "cache" / "models--Qwen--Qwen3-VL-8B").mkdir(parents=True)
    with HTTPServer(("127.0.0.1", 0), NotFound) as hub:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{hub.server_port}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield
        hub.shutdown()


async def test_a_misspelt_model_gets_the_nearest_name(folder, empty_hub, monkeypatch):
    message = await refusal("Qwen/Qwen3VL-8B")
    assert "nor on the hub; check the spelling" in message
    assert message.endswith("Did you mean 'Qwen/Qwen3-VL-8B'?")
    assert "Did you mean" not in await refusal("someone/else")
    message = await refusal(folder.with_name("modle"))
    assert message.endswith(f"check the path. Did you mean '{folder}'?")
    assert "is a file; give the folder" in await refusal(folder / "model.safetensors")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "check the spelling and the network" in await refusal("someone/else")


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


def test_shards_of_any_name_are_downloaded_and_no_other_weights(tmp_path, monkeypatch):
    shards = {"a": "layers-0.safetensors", "b": "outside.safetensors"}  # as Qwen's FP8 has them
    wanted = {"model.safetensors.index.json", *shards.values()}

    def download(name, allow_patterns, **_):
        files = [*wanted, "consolidated.safetensors"]
        for file in filter_repo_objects(files, allow_patterns=allow_patterns):
            (tmp_path / file).write_text(json.dumps({"weight_map": shards}))
        return tmp_path

    monkeypatch.setattr("engine._models.hub.snapshot_download", download)
    assert {path.name for path in locate(Settings(model="some/model")).iterdir()} == wanted
