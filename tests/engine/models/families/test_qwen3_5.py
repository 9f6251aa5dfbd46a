"""What is particular to Qwen's models with recurrent layers or experts."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from bench.harness.inputs import user
from engine import Engine, RawPrompt, StartupError
from engine._ops.device import DeviceOps
from engine._ops.paging import BLOCK_SIZE
from engine._runner.cpu import CpuRunner
from tests.engine.asking import assert_matches, greedy, image, lined_up, together, until_idle
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio

TEXTS = [[{"role": "user", "content": text}] for text in ("Hi", "é" * 30, "A long one. " * 12)]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"])
async def test_the_text_only_types(checkpoint, monkeypatch, kind):
    if kind == "qwen3_5_moe_text":
        monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: DeviceOps())
    async with Engine(checkpoint(kind), max_num_batched_tokens=50) as engine:
        outputs = await together(engine, TEXTS, greedy())
    for chat, output in zip(TEXTS, outputs, strict=True):
        assert_matches(output, oracle(checkpoint(kind)).greedy(chat, 8))


@pytest.mark.parametrize("kind", ["qwen3_5_moe", "qwen3_vl_moe"])
async def test_the_published_layouts_and_spellings(checkpoint, tmp_path, kind):
    model = checkpoint(kind)
    folder = shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("model*"))
    weights = oracle(model).model.state_dict()
    config = json.loads((folder / "config.json").read_text())
    text = config["text_config"]
    text["num_experts"] = text.pop("num_local_experts", None) or text["num_experts"]
    config["vision_config"]["model_type"] = kind
    for name, weight in weights.items():
        if ".experts." in name:  # fused, and in Qwen3-VL transposed
            assert weight.ndim == 3
            weights[name] = weight.mT if kind == "qwen3_vl_moe" else weight
    if kind == "qwen3_vl_moe":
        rope = text.pop("rope_parameters")
        text |= {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope}
    else:
        weights["mtp.fc.weight"] = torch.zeros(48, 96)
        text |= {"attn_output_gate": True, "mtp_num_hidden_layers": 1}
    save_file({n: t.contiguous().clone() for n, t in weights.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    chat = user(image(1), "What?")
    async with Engine(folder) as engine:
        assert_matches(await engine.generate(chat, greedy()), oracle(model).greedy(chat, 8))


async def test_shares_that_do_not_sum_to_one_are_refused(checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("qwen3_moe"), tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"norm_topk_prob": False}))
    with pytest.raises(StartupError, match="norm_topk_prob"):
        async with Engine(folder):
            pass


async def test_the_first_follow_up_and_an_added_image_resume_at_the_earlier_image(checkpoint):
    model, seen = checkpoint("qwen3_5"), image(1, (256, 256))
    first = user("Look at this.", seen, "A long question. " * 5)
    reply = user("A cat.")[0] | {"role": "assistant"}
    later = [
        user("Look at this.", seen, "Another."),
        user("Look at this.", seen, image(2), "Both?"),
        [*first, reply, *user(image(3), "And this? " * 9)],
    ]
    async with Engine(model) as engine:
        ids = (await engine.tokenize(first)).token_ids
        await engine.generate(first, greedy())
        outputs = [await engine.generate(chat, greedy()) for chat in later]
        assert engine.stats().encoder_tiles_total == 3
    end = len(ids) - ids[::-1].index(oracle(model).model.config.image_token_id)
    for chat, output, fork in zip(later, outputs, (end, end, len(ids) - 12), strict=True):
        assert output.usage.cached_tokens > fork - BLOCK_SIZE
        assert_matches(output, oracle(model).greedy(chat, 8))


async def test_a_reply_is_resumed_at_its_end_even_if_it_was_cancelled(checkpoint):
    prompt = list(range(20))
    async with Engine(checkpoint("qwen3_5_text"), enable_prefix_caching=False) as engine:
        whole = (await engine.generate(RawPrompt(prompt), greedy(400))).token_ids
    async with Engine(checkpoint("qwen3_5_text")) as engine:
        async with engine.stream(RawPrompt(prompt), greedy(390)) as stream:
            await anext(stream)
        await until_idle(engine)
        done = engine.stats().generated_tokens_total
        resumed = await engine.generate(RawPrompt(prompt + whole[:392]), greedy())
    assert resumed.usage.cached_tokens > len(prompt) + done - 2 - BLOCK_SIZE
    assert resumed.token_ids == whole[392:]


async def test_preemption_and_a_failed_step_change_no_token(checkpoint, monkeypatch):
    model, chats = checkpoint("qwen3_5"), [user(image(n), f"{n}?") for n in range(4)]
    expected = [oracle(model).greedy(chat, 40) for chat in chats]
    async with Engine(model, kv_cache_memory_bytes=290_000) as engine:
        # On a busy machine, one reply could end before the next image is encoded.
        for n in range(4):
            await engine.generate(user("Before:", image(n)), greedy(1))
        for output, wanted in zip(await lined_up(engine, chats, greedy(40)), expected, strict=True):
            assert_matches(output, wanted)
        assert engine.stats().preemptions_total

    execute = CpuRunner.execute

    def failing(runner, step):  # after it has moved the states on
        execute(runner, step)
        if len(step.block_tables) == 2:
            raise MemoryError

    monkeypatch.setattr(CpuRunner, "execute", failing)
    async with Engine(model) as engine, engine.stream(chats[0], greedy(1000)) as stream:
        pieces = [await anext(stream)]
        with pytest.raises(Exception, match="MemoryError"):
            await engine.generate(chats[1], greedy())
        pieces.append(await stream.read_all())
        monkeypatch.undo()
        alone = await engine.generate(chats[0], greedy(1000), cache_salt="cold")
    assert pieces[0].token_ids + pieces[1].token_ids == alone.token_ids
