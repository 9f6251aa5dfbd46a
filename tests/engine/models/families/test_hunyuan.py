"""HunyuanOCR against `transformers`, on a tiny checkpoint in the published form."""

# ruff: noqa: RUF001 (Hunyuan's special tokens have full-width bars.)

import pytest
import transformers
from packaging.version import Version

from bench.checkpoints import quantised_copies
from bench.checkpoints.tiny_hunyuan import hunyuan_ocr
from bench.harness.inputs import user
from engine import Engine
from tests.engine.asking import assert_matches, greedy, image, lined_up
from tests.engine.oracle import Oracle

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(Version(transformers.__version__) < Version("5.27"), reason="it is new"),
]

WIDE, TALL = image(1, (200, 70)), image(2, (70, 170))
# `TALL` is the first image of one chat, the second of another, and the first and third of a third.
CHATS = [user(TALL, "Read."), user(WIDE, "and", TALL, "Which?"), user("See", TALL, WIDE, TALL)]
NUM_TOKENS = 24


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return hunyuan_ocr(tmp_path_factory.mktemp("hunyuan"))


@pytest.fixture(scope="module")
def reference(model):
    return Oracle(model)


@pytest.fixture(scope="module")
def expected(reference):
    return [reference.greedy(chat, NUM_TOKENS) for chat in CHATS]


def assert_all_match(outputs, expected):
    for output, (prompt, tokens, values) in zip(outputs, expected, strict=True):
        count = len(output.token_ids)
        assert_matches(output, (prompt, tokens[:count], values[:count]))


async def test_an_image_takes_its_index_from_each_prompt_that_has_it(model, expected):
    names = quantised_copies.read(model).keys()
    assert {"vit.perceive.image_sep", "model.layers.0.self_attn.key_layernorm.weight"} <= names
    async with Engine(model) as engine:
        assert_all_match([await engine.generate(chat, greedy()) for chat in CHATS], expected)
        assert engine.stats().encoder_tiles_total == 2
        again = await lined_up(engine, CHATS, greedy())
        assert_all_match(again, expected)
        assert all(output.usage.cached_tokens for output in again)

        encoded = await engine.encode(TALL)
        chat = user(WIDE, "and", {"type": "image_embeds", "image_embeds": encoded}, "Which?")
        assert_all_match([await engine.generate(chat, greedy())], expected[1:2])


async def test_a_later_turn_continues_from_the_prefix_cache(model, reference):
    """The template would drop a system message that is a list, and quote an assistant's."""
    first = [{"role": "system", "content": [{"type": "text", "text": "Be brief."}]}, *CHATS[0]]
    reply = {"role": "assistant", "content": [{"type": "text", "text": "Done."}]}
    history = [
        "Be brief.<｜hy_place▁holder▁no▁3｜>",
        TALL,
        "Read.<｜hy_User｜>Done.<｜hy_Assistant｜>",
    ]
    async with Engine(model) as engine:
        await engine.generate(first, greedy(1))
        output = await engine.generate([*first, reply, *user(WIDE, "Next.")], greedy())
    assert_matches(output, reference.greedy(user(*history, WIDE, "Next."), 8))
    assert output.usage.cached_tokens


async def test_the_flat_config_with_chunked_prefill_and_preemption(tmp_path, expected):
    model = hunyuan_ocr(tmp_path, is_flat=True)
    settings = {"max_num_batched_tokens": 13, "kv_cache_memory_bytes": 10 * 16 * 1024}
    async with Engine(model, **settings) as engine:
        assert_all_match(await lined_up(engine, CHATS, greedy(NUM_TOKENS)), expected)
        assert engine.stats().preemptions_total


async def test_the_text_model_of_transformers_gets_the_same_positions(model, expected):
    async with Engine(model, model_impl="transformers") as engine:
        assert_all_match(await lined_up(engine, CHATS, greedy()), expected)


async def test_the_simulated_gpu_with_its_graphs(model, expected, gpu, on_gpu):
    async with on_gpu(model, max_num_seqs=2, num_speculative_tokens=0) as engine:
        replays = gpu.replays if gpu else -1
        assert_all_match(await lined_up(engine, CHATS[:2], greedy(3)), expected[:2])
    assert gpu is None or gpu.replays > replays
