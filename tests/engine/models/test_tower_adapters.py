"""Adapters that PEFT writes for all linear layers, which include the towers and the projectors."""

import peft
import pytest
import torch

from bench.harness.inputs import user
from engine import Encoded, Engine, InvalidRequestError
from engine._models.adapters.store import AdapterStore
from engine._runner.cuda.graphs import Graphs
from tests.engine.asking import assert_matches, greedy, image, lined_up, logprobs, together
from tests.engine.models.families.phi3_v_oracle import Phi3VOracle
from tests.engine.models.families.test_families import sound
from tests.engine.trained import SMALL, with_adapter

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

CHAT = user(image(1, (64, 64)), "What is this?")


def merged_reply(model, folder, chat, **options):
    """Save an adapter, and return the reply of the checkpoint that PEFT merges it into."""
    reference = with_adapter(model, folder, **options)
    reference.model = reference.model.merge_and_unload()
    return reference.greedy(chat, 2)


@pytest.mark.parametrize(
    "kind",
    [
        "smolvlm",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "qwen3_5",
        "llava",
        "llama4",
        "mistral3",
        "gemma4-e2b",
        "qwen2_audio",
    ],
)
async def test_each_family_equals_its_merged_checkpoint(checkpoint, tmp_path, kind):
    model = checkpoint(kind)
    chat = user(sound(1, 0.3), "What is this?") if kind == "qwen2_audio" else CHAT
    # Llama 4's router is a subclass of `nn.Linear`, which PEFT cannot wrap.
    options = {"exclude_modules": ["router"]} if kind == "llama4" else {}
    expected = merged_reply(model, tmp_path, chat, **options)
    async with Engine(model, lora_modules={"a": tmp_path}, **SMALL) as engine:
        assert_matches(await engine.generate(chat, greedy(2), adapter="a"), expected)


async def test_phi3_v_equals_its_merged_checkpoint(checkpoint, tmp_path):
    model = checkpoint("phi3_v")
    reference = Phi3VOracle(model)
    config = peft.LoraConfig(target_modules="all-linear", r=2, init_lora_weights=False)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tuned = peft.get_peft_model(reference.model, config)
    tuned.save_pretrained(tmp_path)
    reference.model = tuned.merge_and_unload()
    item = image(1, (64, 64), detail="low")
    prompt = "<|user|>\n<|image_1|>\nWhat?<|end|>\n<|assistant|>\n"
    async with Engine(model, lora_modules={"a": tmp_path}, **SMALL) as engine:
        output = await engine.generate(user(item, "What?"), greedy(2), adapter="a")
    assert_matches(output, reference.greedy(prompt, [item["image"]], 2, crops=1))


async def test_nothing_encoded_under_one_adapter_serves_another(tiny_vlm, tmp_path):
    targets = {"a": "all-linear", "b": ["patch_embedding", "proj"], "text": ["gate_proj"]}
    expected = {
        name: merged_reply(tiny_vlm, tmp_path / name, CHAT, target_modules=modules)
        for name, modules in targets.items()
    }
    settings = SMALL | {"lora_modules": {name: tmp_path / name for name in targets}}
    item = CHAT[0]["content"][0]
    async with Engine(tiny_vlm, **SMALL) as engine:
        saved = {None: await engine.encode(item)}
        num_tiles = engine.stats().encoder_tiles_total
    async with Engine(tiny_vlm, encode_only=True, **settings) as engine:
        for name in targets:
            saved[name] = Encoded.from_bytes((await engine.encode(item, adapter=name)).to_bytes())
    assert saved["text"].metadata == saved[None].metadata

    async with Engine(tiny_vlm, **settings) as engine:
        options = [{"adapter": name} for name in [*targets, None] * 2]
        outputs = await together(engine, [CHAT] * 8, greedy(2), options)
        for output, name in zip(outputs, targets, strict=False):
            assert_matches(output, expected[name])
        assert engine.stats().encoder_tiles_total == 3 * num_tiles
        assert engine.stats().media_decodes_total == 1

        def ask(made_by, adapter):
            part = {"type": "image_embeds", "image_embeds": saved[made_by]}
            return engine.generate(user(part, "What is this?"), greedy(2), adapter=adapter)

        assert_matches(await ask("a", "a"), expected["a"])
        assert_matches(await ask(None, "text"), expected["text"])
        with pytest.raises(InvalidRequestError, match="made without this adapter"):
            await ask(None, "a")
        for adapter in ("b", "text", None):
            with pytest.raises(InvalidRequestError, match="another adapter"):
                await ask("a", adapter)


async def test_on_a_gpu_beside_the_graphs(tiny_vlm, tmp_path, gpu, on_gpu, monkeypatch):
    """The slots hold two of the three adapters, so they are refilled, and three run eagerly."""
    monkeypatch.setattr("engine._models.adapters.store._SLOT_CHANNELS", 8)
    options = {
        "a": {"r": 4},
        "b": {"r": 3, "seed": 1, "rank_pattern": {"k_proj": 1, "down_proj": 2}},
        "c": {"r": 4, "seed": 2, "target_modules": ["v_proj"]},
    }
    expected = {
        name: merged_reply(tiny_vlm, tmp_path / name, CHAT, **own) for name, own in options.items()
    }
    graph_sizes = []
    fitted = {}
    run = Graphs.run
    place = AdapterStore.place_in_slots
    monkeypatch.setattr(Graphs, "run", lambda *given: graph_sizes.append(given[1]) or run(*given))

    def note_placing(store, numbers):
        fitted[numbers] = place(store, numbers)
        return fitted[numbers]

    monkeypatch.setattr(AdapterStore, "place_in_slots", note_placing)
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "num_speculative_tokens": 0}
    adapters = {name: tmp_path / name for name in "ab"}
    async with on_gpu(tiny_vlm, lora_modules=adapters, allow_runtime_lora=True, **small) as engine:
        base = await engine.generate(CHAT, greedy(2))
        assert graph_sizes and not any(getattr(size, "with_adapters", 0) for size in graph_sizes)
        with monkeypatch.context() as patch:
            if gpu:  # A load holds up the steps while it copies the weights.
                patch.setattr(gpu, "waits_are_expected", True)
            await engine.load_lora_adapter("c", tmp_path / "c")
        for names in ("a", "b", "c", "ab", "abc"):
            own_options = [{"adapter": name} for name in [*names, None]]
            chats = [CHAT] * len(own_options)
            *tuned, plain = await lined_up(engine, chats, greedy(2), own_options)
            for name, output in zip(names, tuned, strict=True):
                assert_matches(output, expected[name])
            assert logprobs(plain) == pytest.approx(logprobs(base), abs=1e-4)
        assert fitted[1, 2] and not fitted[1, 2, 3]
        await engine.unload_lora_adapter("a")
        assert_matches(await engine.generate(CHAT, greedy(2), adapter="b"), expected["b"])
