"""Each form of Gemma 4 against `transformers`, on tiny random checkpoints."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

import media
from bench.checkpoints import tiny_gemma
from bench.harness.inputs import user
from engine import Engine, Settings, StartupError
from engine._models.decoder import Decoder
from engine._models.loader import load_model, read_config
from engine._ops.cpu.kernels import CKernels
from engine._ops.device import DeviceOps
from engine._ops.paging import BLOCK_SIZE
from engine._scheduler.kv_cache.coordinator import KVCacheCoordinator
from engine._scheduler.scheduler import Scheduler
from tests.engine.asking import assert_matches, greedy, image, lined_up, logprobs, together
from tests.engine.models.families.test_families import check, sound
from tests.engine.oracle import oracle
from tests.media.samples import make_video

pytestmark = pytest.mark.anyio

A, B = image(1, (400, 150)), image(2, (130, 500))
both_masks = pytest.mark.parametrize("form", ["e2b", "dense"], indirect=True)


@pytest.fixture(scope="module")
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(scope="module", params=tiny_gemma.FORMS)
def form(request):
    return request.param


@pytest.fixture(scope="module")
def model(checkpoint, form):
    return checkpoint(f"gemma4-{form}")


@pytest.fixture(scope="module")
def room_for(model):
    """The settings for a cache that holds one sequence of that length, with all its windows."""
    settings = Settings(model=str(model))
    layout = load_model(settings, read_config(settings), DeviceOps(), lambda: None).layout
    return lambda tokens: {
        "max_model_len": tokens,
        "kv_cache_memory_bytes": layout.blocks_needed(tokens, tokens) * layout.block_bytes,
    }


@pytest.fixture
def steps(monkeypatch):
    seen, forward = [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda *a: seen.append(a[1]) or forward(*a))
    return seen


def then(chat, reply, *parts):
    return [*chat, user(reply)[0] | {"role": "assistant"}, *user(*parts)]


async def test_each_kind_of_media(model, form):
    data, indices = make_video(20, size=(160, 96)), [0, 19]
    frames = media.decode_video(data, media.probe_video(data), indices).frames
    metadata = {"total_num_frames": 20, "fps": 10, "frames_indices": indices}
    given = {"videos": [frames], "video_metadata": [metadata], "do_sample_frames": False}
    chats = [user(A, "and", B, "Which?"), user(B, "and", A, "Which?"), user("No media. " * 12)]
    if form == "e2b":
        chats.append(user(sound(1, 1.23), A, sound(2, 2.5), "What?"))
    expected = [oracle(model).greedy(chat, 8) for chat in chats]
    chats.append(user({"type": "video", "video": data}, "and", A, "What?"))
    expected.append(oracle(model).greedy(chats[-1], 8, **given))
    outputs = await check(model, chats, expected, media_io_kwargs={"num_frames": 2})
    assert logprobs(outputs[0]) != pytest.approx(logprobs(outputs[1]), abs=1e-2)


@both_masks
async def test_only_an_image_that_attends_both_ways_exceeds_the_budget(model, form, steps):
    async with Engine(model, max_num_batched_tokens=20) as engine:
        await lined_up(engine, [user("One", A), user("Two", B)], greedy(2))
    images = [count for step in steps if (count := int((step.media_rows >= 0).sum()))]
    if form == "e2b":
        assert max(len(step.token_ids) for step in steps) == 20
    else:
        assert sorted(images) == [133, 138]


async def test_the_layers_that_store_nothing_compute_only_the_outputs(checkpoint, monkeypatch):
    rows, attention = {False: 0, True: 0}, CKernels.attention

    def counted(ops, qkv, cache, *others):
        rows[cache.borrowed] += len(qkv)
        return attention(ops, qkv, cache, *others)

    monkeypatch.setattr(CKernels, "attention", counted)
    async with Engine(checkpoint("gemma4_text-e2b"), max_num_batched_tokens=50) as engine:
        output = await engine.generate(user("x" * 120), greedy(1))
    assert rows == {False: 3 * output.usage.prompt_tokens, True: 3}


async def test_a_scored_prompt_passes_every_layer(checkpoint):
    model, chat = checkpoint("gemma4_text-e2b"), user("A long one. " * 6)
    async with Engine(model, max_num_batched_tokens=50) as engine:
        output = await engine.generate(chat, greedy(1, prompt_logprobs=0))
    [ids] = oracle(model).inputs(chat)["input_ids"]
    with torch.inference_mode():
        scores = oracle(model).model(ids[None]).logits[0].log_softmax(1)
    ours = [token.logprob for token in output.prompt_logprobs[1:]]
    assert ours == pytest.approx(scores[range(len(ids) - 1), ids[1:]].tolist(), abs=1e-3)


@both_masks
async def test_later_turns_reuse_all_up_to_the_block_in_which_an_image_ends(model, room_for):
    first, mark = user(A, "Describe it. " * 50), oracle(model).model.config.image_token_id
    later = [user(A, B), user(A, "Why?"), then(first, "Dots.", B, "And this?")]
    async with Engine(model, **room_for(1000)) as engine:
        prompt = (await engine.tokenize(first)).token_ids
        await engine.generate(first, greedy(20))
        await engine.generate(user("Another chat needs room. " * 16), greedy(1))
        outputs = [await engine.generate(chat, greedy()) for chat in later]
    end = len(prompt) - prompt[::-1].index(mark)
    reused = [output.usage.cached_tokens for output in outputs]
    assert end - BLOCK_SIZE < reused[0] < end  # so it resumes inside the image
    assert reused[1] > end - BLOCK_SIZE
    assert reused[2] > len(prompt) - len("<|turn>model") - BLOCK_SIZE
    for chat, output in zip(later, outputs, strict=True):
        assert_matches(output, oracle(model).greedy(chat, 8))


@pytest.mark.parametrize(("form", "caching"), [("e2b", False), ("dense", True)], indirect=["form"])
async def test_preemption_changes_no_reply(model, room_for, monkeypatch, caching):
    chats, victims, preempt = [user("One"), user("Two"), user(B)], [], Scheduler.preempt
    monkeypatch.setattr(Scheduler, "preempt", lambda *a: victims.append(a[1]) or preempt(*a))
    options = {"max_num_batched_tokens": 40, "enable_prefix_caching": caching}
    async with Engine(model, **room_for(224), **options) as engine:
        alone = [await engine.generate(chat, greedy(50), cache_salt="alone") for chat in chats]
        await engine.encode(B)
        crowd = await lined_up(engine, chats, greedy(50))
    assert any(victim.spans for victim in victims)
    for output, lone in zip(crowd, alone, strict=True):
        assert output.token_ids == lone.token_ids
        assert logprobs(output) == pytest.approx(logprobs(lone), abs=1e-5)


async def test_the_published_layout_on_the_torch_ops(model, form, tmp_path, monkeypatch):
    """Those files have no head, and key weights that no layer uses. Their configs are older."""
    folder = shutil.copytree(model, tmp_path / "m", ignore=shutil.ignore_patterns("model*"))
    weights = {name: t.clone() for name, t in oracle(model).model.state_dict().items()}
    del weights["lm_head.weight"]
    for index in range(3, 6) if form == "e2b" else ():
        for part in ("k_proj", "v_proj", "k_norm"):
            weights[f"model.language_model.layers.{index}.self_attn.{part}.weight"] = torch.ones(1)
    save_file(weights, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    assert "per_layer_config" in config["text_config"]
    config["text_config"] = tiny_gemma.gemma_text_config(oracle(model).tokenizer, form)
    config["vision_config"]["rope_parameters"] = {"rope_theta": 100.0, "rope_type": "default"}
    (folder / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("engine._runner.startup.fastest_ops", lambda *_: DeviceOps())
    chats = [user("What is", A, "this?"), user("No media. " * 12)]
    async with Engine(folder, max_num_batched_tokens=50) as engine:
        outputs = await together(engine, chats, greedy())
    for chat, output in zip(chats, outputs, strict=True):
        assert_matches(output, oracle(model).greedy(chat, 8))


@pytest.mark.parametrize("form", ["e2b", "experts"], indirect=True)
async def test_the_text_only_type(tmp_path, form):
    model = tiny_gemma.gemma4_text(tmp_path, form, rms_norm_eps=0.01)  # large enough to matter
    chats = [user("Hi"), user("A long one. " * 30)]
    async with Engine(model, max_num_batched_tokens=50) as engine:
        outputs = await together(engine, chats, greedy(40))
    for chat, output in zip(chats, outputs, strict=True):
        assert_matches(output, oracle(model).greedy(chat, 40))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_bidirectional_attention": "all"}, "cannot generate"),
        ({"num_kv_shared_layers": 6}, "shares the keys of no earlier layer"),
        ({"hidden_activation": "silu"}, "'silu' is not supported"),
        ({"vocab_size_per_layer_input": 9}, "vocab_size_per_layer_input"),
    ],
)
async def test_a_config_that_it_cannot_follow_is_refused(checkpoint, tmp_path, changes, words):
    path = shutil.copytree(checkpoint("gemma4_text-e2b"), tmp_path / "m") / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(StartupError, match=words):
        async with Engine(path.parent):
            pass


@pytest.mark.parametrize(
    ("period", "layers", "shared", "heads", "full_heads"),
    [(5, 35, 20, 1, 1), (6, 6, 0, 4, 1)],
    ids=["E2B", "31B"],
)
async def test_32_windows_take_at_most_30_percent_of_what_full_layers_would(
    tmp_path, monkeypatch, period, layers, shared, heads, full_heads
):
    """In the published proportions, at the peak, and against layers that each keep every key."""
    window, held, advance = 64, [], KVCacheCoordinator.advance
    kinds = ["sliding_attention"] * (period - 1) + ["full_attention"]
    changes = {"num_hidden_layers": layers, "layer_types": kinds * (layers // period)}
    changes |= {"num_kv_shared_layers": shared, "num_key_value_heads": heads}
    tiny_gemma.gemma4_text(tmp_path, "dense", sliding_window=window, **changes)
    monkeypatch.setattr(
        KVCacheCoordinator,
        "advance",
        lambda *a: held.append(a[0].pool.num_used_blocks) or advance(*a),
    )
    size, tokens = 1 << 24, 32 * window
    options = {"kv_cache_memory_bytes": size, "max_num_batched_tokens": 2 * window}
    async with Engine(tmp_path, max_model_len=tokens, **options) as engine:
        output = await engine.generate(user("x" * (tokens - 100)), greedy(None))
        block_bytes = size / engine.stats().kv_blocks_capacity
    values = layers // period * ((period - 1) * heads * 16 + full_heads * 32)
    assert output.usage.prompt_tokens + len(output.token_ids) == tokens
    assert max(held) * block_bytes <= 0.3 * tokens * 2 * values * 4
