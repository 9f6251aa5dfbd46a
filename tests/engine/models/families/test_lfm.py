"""LFM2, LFM2-VL and LFM3 against `transformers`."""

import random
from itertools import combinations_with_replacement

import pytest
import torch
import transformers

from bench.checkpoints import quantised_copies
from bench.harness.inputs import user
from engine import Engine, InvalidRequestError
from engine._drafting.drafter import as_text
from engine._models.families import lfm2_vl
from engine._ops.quantised_matrix import to_int8
from engine._outputs.replies import ReplyFactory
from tests.engine.asking import assert_matches, batched, greedy, image, lined_up, together
from tests.engine.oracle import oracle
from tests.engine.schemes import SCHEMES

pytestmark = pytest.mark.anyio

LONG = "".join(random.Random(0).choices("abcdefghijklmnopqrstuvwxyz ", k=120))
TILED = image(1, (300, 200))  # It has 3 x 2 tiles, and a thumbnail.
CHATS = [user(TILED, "and", image(2, (70, 130)), "Which?"), user(image(3, (20, 9))), user(LONG)]
TEXTS = [[{"role": "user", "content": LONG[start : start + 20]}] for start in (0, 20, 40)]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


def assert_all_match(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert_matches(output, wanted)


@pytest.mark.parametrize("kind", ["lfm2_vl", "lfm2_vl-2.5"])
async def test_images_whole_from_the_caches_and_in_chunks(checkpoint, kind):
    model = checkpoint(kind)
    expected = [oracle(model).greedy(chat, 8) for chat in CHATS]
    async with Engine(model) as engine:
        assert_all_match(await together(engine, CHATS, greedy()), expected)
        again = await together(engine, CHATS, greedy())
        assert engine.stats().encoder_tiles_total == 7 + 1 + 1
    assert_all_match(again, expected)
    assert all(output.usage.cached_tokens for output in again)
    async with Engine(model, max_num_batched_tokens=13) as engine:
        assert_all_match(await together(engine, CHATS, greedy()), expected)


async def test_size_options_are_honoured_or_refused(checkpoint):
    model, chat = checkpoint("lfm2_vl"), user(TILED, image(2, (1, 1)))
    async with Engine(model) as engine:
        for options in (
            {"max_tiles": 3, "min_image_tokens": 4},
            {"do_image_splitting": False, "max_image_tokens": 20},
        ):
            output = await engine.generate(chat, greedy(2), mm_processor_kwargs=options)
            assert_matches(output, oracle(model).greedy(chat, 2, **options))
        low = await engine.tokenize(user(TILED | {"detail": "low"}))
        whole = {"do_image_splitting": False}
        assert low == await engine.tokenize(user(TILED), mm_processor_kwargs=whole)
        # `transformers` fails on a strip whose thumbnail has more patches than a square tile.
        await engine.generate(user(image(1, (5000, 3))), greedy(1))

        for name, value in (("max_tiles", 11), ("max_tiles", 1), ("max_image_tokens", 0)):
            with pytest.raises(InvalidRequestError, match=f"mm_processor_kwargs.{name}"):
                await engine.tokenize(chat, mm_processor_kwargs={name: value})
        ids = [engine.info.placeholder_token_ids["image"]] * 4
        with pytest.raises(InvalidRequestError, match="no preprocessed tensors"):
            await engine.generate(batched(ids, whole=torch.zeros(1, 3, 32, 32)), greedy(1))


async def test_an_image_that_does_not_fit_loses_tiles(checkpoint):
    model, chat = checkpoint("lfm2_vl"), user(TILED)
    async with Engine(model, max_model_len=200) as engine:
        output = await engine.generate(chat, greedy(2))
    assert_matches(output, oracle(model).greedy(chat, 2, max_tiles=3))


@pytest.mark.parametrize(("kind", "num_blocks"), [("lfm2", 14), ("lfm3", 26)])
async def test_preemption_and_drafts_change_no_token(checkpoint, monkeypatch, kind, num_blocks):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip("this version of transformers lacks the type")
    monkeypatch.setattr(ReplyFactory, "_prediction", lambda self: self.params.prediction or "")
    model = checkpoint(kind)
    expected = [oracle(model).greedy(chat, 40) for chat in TEXTS]
    params = []
    for _, tokens, _ in expected:  # Every seventh draft token is wrong.
        draft = [token if index % 7 else 5 for index, token in enumerate(tokens, 1)]
        params.append(greedy(40, prediction=as_text(draft)))
    async with Engine(model, kv_cache_memory_bytes=num_blocks * 4096) as engine:
        assert_all_match(await lined_up(engine, TEXTS, params), expected)
        assert engine.stats().preemptions_total
    async with Engine(model) as engine:
        assert_all_match([await engine.generate(TEXTS[0], params[0])], expected[:1])
        stats = engine.stats()
    assert 0 < stats.accepted_tokens_total < stats.draft_tokens_total


async def test_fp8_weights_with_an_adapter_on_two_ranks(checkpoint, tmp_path):
    model = checkpoint("lfm2")
    scheme = SCHEMES["fp8"]
    tensors = quantised_copies.read(model)
    stored, plain = quantised_copies.quantise(tensors, scheme)
    served = quantised_copies.write(model, tmp_path / "fp8", stored, quantization_config=scheme)
    merged = quantised_copies.adapter(plain, tmp_path / "a", 4, 1)
    reference = oracle(quantised_copies.write(model, tmp_path / "merged", merged))
    async with Engine(served, tensor_parallel_size=2, lora_modules={"a": tmp_path / "a"}) as engine:
        outputs = await together(engine, TEXTS, greedy(), adapter="a")
    assert_all_match(outputs, [reference.greedy(chat, 8) for chat in TEXTS])


async def test_int8_at_load_equals_the_rounded_checkpoint(checkpoint, tmp_path):
    model = checkpoint("lfm2")
    tensors = quantised_copies.read(model)
    tensors.setdefault("lm_head.weight", tensors["model.embed_tokens.weight"])
    for name, weight in tensors.items():
        if weight.ndim == 2 and "embed_tokens" not in name:
            codes, scales = to_int8(weight)
            tensors[name] = (codes * scales.float()).flatten(1)[:, : weight.shape[1]]
    rounded = quantised_copies.write(model, tmp_path / "int8", tensors, tie_word_embeddings=False)
    async with Engine(model, quantization="int8") as engine:
        assert_matches(
            await engine.generate(TEXTS[0], greedy()), oracle(rounded).greedy(TEXTS[0], 8)
        )


async def test_the_general_family_has_the_same_decoder(checkpoint):
    model = checkpoint("lfm2_vl-2.5")
    async with Engine(model, model_impl="general") as engine:
        assert_matches(await engine.generate(CHATS[0], greedy()), oracle(model).greedy(CHATS[0], 8))


def test_grids_are_in_the_processors_order_which_breaks_its_ties():
    theirs = transformers.Lfm2VlImageProcessor()
    for bounds in combinations_with_replacement(range(1, 11), 2):
        assert lfm2_vl._grids(*bounds) == theirs._target_ratios(*bounds)
