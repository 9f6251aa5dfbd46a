import json
import logging
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

from engine import Engine, SamplingParams
from tests.engine.models.test_checkpoint import refusal

pytestmark = pytest.mark.anyio


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
def greedy_model(tiny_llm, tmp_path):
    folder = shutil.copytree(tiny_llm, tmp_path / "model")
    defaults = {"top_k": 1, "temperature": 0.1, "max_new_tokens": 2}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    return folder


@pytest.mark.parametrize(
    ("source", "override", "expected"),
    [
        ("auto", {}, {"top_k": 1, "temperature": 0.1}),
        ("auto", {"top_k": None, "top_p": 0.5}, {"temperature": 0.1, "top_p": 0.5}),
        ("vllm", {"min_p": 0.1}, {"min_p": 0.1}),
        ("model", {"temperature": 2}, {"top_k": 1, "temperature": 2, "max_tokens": 2}),
    ],
)
async def test_sampling_defaults(greedy_model, monkeypatch, caplog, source, override, expected):
    monkeypatch.chdir(greedy_model.parent)
    caplog.set_level(logging.INFO, "foveal")
    settings = {"generation_config": source, "override_generation_config": override}
    async with Engine(greedy_model, **settings) as engine:
        assert engine.info.sampling == expected
        output = await engine.generate("Hi", SamplingParams(max_tokens=5, ignore_eos=True))
        assert len(output.token_ids) == expected.get("max_tokens", 5)
    assert all(f"{key}={value}" in caplog.text for key, value in expected.items())
    assert ("temperature does nothing" in caplog.text) == ("top_k" in expected)


async def test_a_seed_repeats_a_run_but_not_a_reply(tiny_llm):
    async def run(seed):
        async with Engine(tiny_llm, seed=seed) as engine:
            asked = [SamplingParams(max_tokens=8, temperature=9, seed=s) for s in (None, None, 5)]
            return [(await engine.generate("Hi", params)).token_ids for params in asked]

    first, again, other = await run(0), await run(0), await run(1)
    assert first == again and first[0] != first[1]
    assert other[0] not in first and other[2] == first[2]


async def test_a_template_from_a_file_replaces_the_checkpoints(tiny_vlm, tmp_path):
    template = "{% for part in messages[0].content %}<<{{ part.text }}>>{% endfor %}"
    (tmp_path / "t.jinja").write_text(template, "utf-8-sig")
    async with Engine(tiny_vlm, chat_template=tmp_path / "t.jinja") as engine:
        assert await engine.detokenize((await engine.tokenize("Ho")).token_ids) == "<<Ho>>"


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("chat_template", "examples/none.jinja", "leave it out"),
        ("chat_template", "\n{% for %}", "line 2"),
        ("chat_template", "{{ messages[0].content }}", "looping over the parts"),
        ("chat_template", "{{ 'User: ' + messages[0].content }}", "looping over the parts"),
        ("generation_config", "nowhere", "give auto, vllm or a folder"),
        ("override_generation_config", {"top_p": 2}, "top_p"),
        ("override_generation_config", {"presence_penalty": 1}, "with each request"),
    ],
)
async def test_a_wrong_override_stops_start_up(tiny_vlm, name, value, cause):
    message = await refusal(tiny_vlm, **{name: value})
    assert message.startswith(f"{name}: ") and cause in message


async def test_a_revision_is_taken_from_the_download_folder(tiny_llm, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    cached = tmp_path / "models--some--model"
    (cached / "refs").mkdir(parents=True)
    for name, commit in (("main", "a" * 40), ("v1", "b" * 40)):
        shutil.copytree(tiny_llm, cached / "snapshots" / commit)
        (cached / "refs" / name).write_text(commit)
    async with Engine("some/model", revision="v1", download_dir=tmp_path) as engine:
        assert Path(engine.info.folder).name == "b" * 40


async def test_a_checkpoints_code_is_neither_run_nor_asked_about(tiny_vlm, tmp_path, monkeypatch):
    folder, asked = shutil.copytree(tiny_vlm, tmp_path / "model"), []
    monkeypatch.setattr("builtins.input", lambda question: asked.append(question) or "n")
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    for path in folder.glob("*config.json"):
        own = {"AutoConfig": "own.A", "AutoProcessor": "own.B", "AutoImageProcessor": "own.C"}
        own["AutoTokenizer"] = ["own.D", "own.D"]
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": own}))
    async with Engine(folder) as engine:
        assert (await engine.tokenize("Hi")).token_ids
    assert not asked and not (tmp_path / "ran").exists()
