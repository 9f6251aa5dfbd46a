"""A folder that `transformers` or PEFT loads gives the same replies, or the cause of a refusal."""

import json

import pytest
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from safetensors.torch import load_file, save_file

from bench.checkpoints import tiny
from engine import Engine, InvalidRequestError, Settings
from engine._models import hub
from tests.engine.asking import assert_matches, greedy, together
from tests.engine.models.test_checkpoint import refusal
from tests.engine.oracle import Oracle
from tests.engine.trained import HELLO, PLAIN_HELLO, SMALL, copy_of, update_json, with_adapter

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]


@pytest.mark.parametrize(
    ("kind", "uses_gpu"),
    [("gemma4_text-e2b", False), ("gemma4_text-e2b", True), ("qwen3_5_moe_text", False)],
)
async def test_an_adapter_on_all_linear_layers(checkpoint, tmp_path, request, kind, uses_gpu):
    model = checkpoint(kind)
    expected = with_adapter(model, tmp_path).greedy(PLAIN_HELLO, 3)
    make_engine = request.getfixturevalue("on_gpu") if uses_gpu else Engine
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "num_speculative_tokens": 0}
    async with make_engine(model, lora_modules={"a": tmp_path}, **SMALL, **small) as engine:
        options = [{"adapter": "a"}, {}]
        tuned, plain = await together(engine, [PLAIN_HELLO] * 2, greedy(3), options)
    assert_matches(tuned, expected)
    assert_matches(plain, Oracle(model).greedy(PLAIN_HELLO, 3))


async def test_language_model_only_leaves_out_an_adapters_tower(checkpoint, tmp_path):
    model = checkpoint("qwen3_vl")
    expected = with_adapter(model, tmp_path).greedy(HELLO, 4)
    settings = SMALL | {"lora_modules": {"a": tmp_path}}
    async with Engine(model, language_model_only=True, **settings) as engine:
        assert_matches(await engine.generate(HELLO, greedy(4), adapter="a"), expected)


async def test_an_adapter_is_not_taken_for_a_model(tiny_llm, tmp_path):
    with_adapter(tiny_llm, tmp_path / "a", ["q_proj"])
    assert f"is an adapter; serve {tiny_llm}, and" in await refusal(tmp_path / "a")
    folder = copy_of(tiny_llm, tmp_path)
    expected = with_adapter(tiny_llm, folder, ["q_proj"]).greedy(PLAIN_HELLO, 4)
    assert "holds an adapter too" in await refusal(folder)
    async with Engine(folder, lora_modules={"a": folder}, **SMALL) as engine:
        assert_matches(await engine.generate(PLAIN_HELLO, greedy(4), adapter="a"), expected)


@pytest.mark.parametrize("last_save", ["single", "sharded", "named"])
async def test_a_merge_that_is_saved_in_place(tiny_llm, tmp_path, caplog, last_save):
    folder = copy_of(tiny_llm, tmp_path)
    merged = with_adapter(tiny_llm, tmp_path / "a").model.merge_and_unload()
    merged.save_pretrained(folder)  # It removes the shards, and leaves their index.
    if last_save != "single":
        Oracle(tiny_llm).model.save_pretrained(folder, max_shard_size="80KB")
    if last_save == "named":
        update_json(folder / "config.json", transformers_weights="model.safetensors.index.json")
    async with Engine(folder, **SMALL) as engine:
        output = await engine.generate(PLAIN_HELLO, greedy(4))
    assert_matches(output, Oracle(folder).greedy(PLAIN_HELLO, 4))
    assert ("the shards are not loaded" in caplog.text) == (last_save == "sharded")


async def test_either_of_two_tied_weights_may_be_the_one_saved(tmp_path):
    folder = tiny.text_model(tmp_path, tie_word_embeddings=True)
    reference = Oracle(folder)
    reference.model.save_pretrained(folder)
    weights = {k: t.clone() for k, t in load_file(folder / "model.safetensors").items()}
    weights["lm_head.weight"] = weights.pop("model.embed_tokens.weight")
    save_file(weights, folder / "model.safetensors")
    async with Engine(folder, **SMALL) as engine:
        output = await engine.generate(PLAIN_HELLO, greedy(4))
    assert_matches(output, reference.greedy(PLAIN_HELLO, 4))


async def test_other_forms_of_weights_are_refused_with_the_cause(tiny_llm, checkpoint, tmp_path):
    with_adapter(checkpoint("qwen3_moe"), tmp_path / "experts", ["q_proj"])
    update_json(tmp_path / "experts/adapter_config.json", target_parameters=["down_proj"])
    assert "routed experts" in await refusal(tiny_llm, lora_modules={"a": tmp_path / "experts"})
    adapter = with_adapter(tiny_llm, tmp_path / "a", ["q_proj"]).model
    adapter.save_pretrained(tmp_path / "pickled", safe_serialization=False)
    assert "is pickled" in await refusal(tiny_llm, lora_modules={"a": tmp_path / "pickled"})

    folder = copy_of(tiny_llm, tmp_path)
    for path in folder.glob("model*"):
        path.unlink()
    torch.save({}, folder / "pytorch_model.bin")
    assert "are pickled" in await refusal(folder)
    update_json(folder / "hf_quant_config.json", quantization={"quant_algo": "W4A8_AWQ"})
    assert "quantised with ModelOpt's W4A8_AWQ" in await refusal(folder)


async def test_end_tokens_without_a_generation_config(checkpoint, tmp_path):
    folder = copy_of(checkpoint("qwen3_vl"), tmp_path)
    (folder / "generation_config.json").unlink()
    own = json.loads((folder / "config.json").read_text())["text_config"]["eos_token_id"]
    update_json(folder / "config.json", eos_token_id=[0, own])
    assert Oracle(folder).model.generation_config.eos_token_id == [0, own]
    async with Engine(folder, **SMALL) as engine:
        assert engine.info.eos_token_ids == (0, own)


@pytest.mark.parametrize("kind", ["tiny_llm", "tiny_vlm"])
async def test_an_adapter_has_its_own_template_and_end_token(request, tmp_path, kind):
    model = request.getfixturevalue(kind)
    reference = with_adapter(model, tmp_path, r".*(?<!vision_)model\.layers.*q_proj")
    reference.processor.chat_template = "Read receipts.\n" + reference.processor.chat_template
    reference.tokenizer.eos_token = "<|im_start|>"
    reference.processor.save_pretrained(tmp_path)
    chat = PLAIN_HELLO if reference.text_only else HELLO
    ending = greedy(3, ignore_eos=False, logit_bias={reference.tokenizer.eos_token_id: 100})
    async with Engine(model, lora_modules={"a": tmp_path}, **SMALL) as engine:
        output = await engine.generate(chat, greedy(4), adapter="a")
        assert_matches(output, reference.greedy(chat, 4))
        plain = await engine.generate(chat, ending)
        assert output.usage.prompt_tokens - plain.usage.prompt_tokens == 15
        assert plain.finish_reason == "length"
        assert (await engine.generate(chat, ending, adapter="a")).finish_reason == "stop"
        tokens = await engine.tokenize(chat, adapter="a")
        assert len(tokens.token_ids) == output.usage.prompt_tokens


async def test_an_adapters_template_that_cannot_be_followed(tiny_llm, tmp_path, caplog):
    tokenizer = with_adapter(tiny_llm, tmp_path, ["q_proj"]).tokenizer
    settings = SMALL | {"lora_modules": {"a": tmp_path}}
    tokenizer.chat_template = "{% if tools %}<tool_call>{% endif %}" + tiny.CHATML
    tokenizer.save_pretrained(tmp_path)
    async with Engine(tiny_llm, **settings) as engine:
        with pytest.raises(InvalidRequestError, match="calls unlike the model's"):
            await engine.generate("Hi", tools=[{"type": "function"}], adapter="a")

    tokenizer.add_special_tokens({"additional_special_tokens": ["<|shop|>"]})
    tokenizer.chat_template = "<|shop|>" + tiny.CHATML
    tokenizer.save_pretrained(tmp_path)
    assert "'a' uses the token '<|shop|>'" in await refusal(tiny_llm, **settings)
    async with Engine(tiny_llm, chat_template="{{ messages[0].content }}", **settings) as engine:
        assert len((await engine.tokenize("Hi", adapter="a")).token_ids) == 2
    assert "replaces the template of the adapter 'a'" in caplog.text


async def test_a_template_in_a_file_that_the_processor_does_not_read(tiny_vlm, tmp_path):
    folder = copy_of(tiny_vlm, tmp_path)
    expected = transformers.AutoProcessor.from_pretrained(folder).apply_chat_template(
        HELLO, add_generation_prompt=True
    )
    template = folder / "chat_template.jinja"
    update_json(folder / "tokenizer_config.json", chat_template=template.read_text())
    template.unlink()
    async with Engine(folder, **SMALL) as engine:
        assert await engine.detokenize((await engine.tokenize(HELLO)).token_ids) == expected


@pytest.mark.parametrize("as_jinja_files", [True, False])
async def test_an_adapter_has_its_own_template_for_tools(tiny_llm, tmp_path, as_jinja_files):
    model = copy_of(tiny_llm, tmp_path)
    adapter = tmp_path / "adapter"
    tokenizer = with_adapter(model, adapter, ["q_proj"]).tokenizer
    with_tools = "<tool_call>{{ tools | tojson }}" + tiny.CHATML
    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": with_tools}
    tokenizer.save_pretrained(model)
    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": "Tuned." + with_tools}
    tokenizer.save_pretrained(adapter, save_jinja_files=as_jinja_files)
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    async with Engine(model, lora_modules={"a": adapter}, **SMALL) as engine:
        for name, folder in [("a", adapter), (None, model)]:
            reference = transformers.AutoTokenizer.from_pretrained(folder)
            for offered in (tools, None):
                tokens = await engine.tokenize(PLAIN_HELLO, tools=offered, adapter=name)
                assert await engine.detokenize(tokens.token_ids) == reference.apply_chat_template(
                    PLAIN_HELLO, tools=offered, add_generation_prompt=True, tokenize=False
                )

    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": "{% if tools %}"}
    tokenizer.save_pretrained(adapter, save_jinja_files=as_jinja_files)
    assert "'a' has a tool_use template: line 1" in await refusal(
        model, lora_modules={"a": adapter}
    )


async def test_a_vision_models_adapter_has_its_own_template_for_tools(tiny_vlm, tmp_path):
    model = copy_of(tiny_vlm, tmp_path)
    adapter = tmp_path / "adapter"
    processor = with_adapter(model, adapter, r".*(?<!vision_)model\.layers.*q_proj").processor
    default = processor.chat_template
    with_tools = "<tool_call>{{ tools | tojson }}" + tiny.CHATML
    for folder, start in [(model, ""), (adapter, "Tuned.")]:
        processor.chat_template = {"default": default, "tool_use": start + with_tools}
        processor.save_pretrained(folder)
    tools = [{"type": "function", "function": {"name": "look_up"}}]
    async with Engine(model, lora_modules={"a": adapter}, **SMALL) as engine:

        async def prompt(**options):
            return await engine.detokenize((await engine.tokenize(HELLO, **options)).token_ids)

        assert "Tuned.<tool_call>" in await prompt(tools=tools, adapter="a")
        assert "Tuned." not in await prompt(tools=tools)
        assert await prompt(adapter="a") == await prompt()


async def test_an_adapters_named_templates_are_downloaded(tmp_path, monkeypatch):
    published = ["adapter_config.json", "additional_chat_templates/tool_use.jinja", "a/b.json"]
    downloaded = []

    def download(name, allow_patterns, ignore_patterns, **_):
        downloaded.extend(
            filter_repo_objects(
                published, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns
            )
        )
        return tmp_path

    monkeypatch.setattr(hub, "snapshot_download", download)
    hub.locate_adapters(Settings(lora_modules={"a": "owner/adapter"}))
    assert downloaded == published[:2]
