"""Unlimited-OCR and DeepSeek-OCR against `transformers`, with replies of several windows."""

import functools
import json

import pytest
import transformers

from bench.checkpoints import quantised_copies
from bench.checkpoints.any_type.checkpoints import build
from bench.harness.inputs import user
from bench.harness.reference import Reference
from engine import Engine, NgramBanParams, Preprocessed, StartupError
from engine._drafting.drafter import as_text
from engine._models.general.text_model import TextModel
from engine._outputs.replies import ReplyFactory
from engine._scheduler.kv_cache.block_pool import BlockPool
from engine._scheduler.scheduler import Scheduler
from tests.engine.asking import assert_matches, greedy, image, lined_up, logprobs, together
from tests.engine.schemes import SCHEMES

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif(not hasattr(transformers, "UnlimitedOcrConfig"), reason="it lacks the type"),
]

NUM_TOKENS = 90
TEXT_CONFIG = {
    "sliding_window": 20,
    "mlp_layer_types": ["dense", "sparse", "sparse"],
    "num_key_value_heads": 4,
    "intermediate_size": 128,
    "moe_intermediate_size": 64,
    "routed_scaling_factor": 1.5,
}
CHATS = [user(image(1), "Parse."), user("A prompt of more than two whole blocks."), user("Hi")]
TEXT_CHATS = CHATS[1:]


@pytest.fixture
def anyio_backend():  # this is about numbers
    return "asyncio"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return build(tmp_path_factory.mktemp("ocr"), "unlimited_ocr", text_config=TEXT_CONFIG)


@pytest.fixture(scope="module")
def expected(model):
    reference = Reference(model)
    return [reference.greedy(chat, NUM_TOKENS) for chat in CHATS]


text_engine = functools.partial(Engine, language_model_only=True)


def variant(model, folder, **text_fields):
    text_config = transformers.AutoConfig.from_pretrained(model).text_config.to_dict()
    tensors = quantised_copies.read(model)
    return quantised_copies.write(model, folder, tensors, text_config=text_config | text_fields)


def assert_all_match(outputs, expected):
    for output, wanted in zip(outputs, expected, strict=True):
        assert_matches(output, wanted)


async def test_long_replies_in_chunks_from_the_cache_and_as_choices(model, expected):
    async with Engine(model, max_num_batched_tokens=29) as engine:
        assert_all_match(await together(engine, CHATS, greedy(NUM_TOKENS)), expected)
        async with engine.streams(CHATS[0], greedy(NUM_TOKENS), n=2) as streams:
            choices = [await stream.read_all() for stream in streams]
    assert_all_match(choices, expected[:1] * 2)
    assert choices[0].usage.cached_tokens > 250


async def test_a_reply_and_a_prompt_share_no_kv_past_the_first_window(model, expected, monkeypatch):
    prompt, reply, _ = expected[1]
    sent_back = Preprocessed([*prompt, *reply])
    async with text_engine(model) as engine:
        fresh = await engine.generate(sent_back, greedy(4), cache_salt="apart")
        assert_matches(await engine.generate(CHATS[1], greedy(NUM_TOKENS)), expected[1])
        after_reply = await engine.generate(sent_back, greedy(4))
        assert after_reply.usage.cached_tokens == (len(prompt) + 20) // 16 * 16
        assert logprobs(after_reply) == pytest.approx(logprobs(fresh), abs=1e-4)

        # The cache now has the reply's tokens as a prompt, which a preempted reply must not take.
        schedule = Scheduler.schedule

        def preempt_once(self, *args):
            for sequence in list(self.running):
                if sequence.num_tokens > len(prompt) + 70 and not sequence.num_preemptions:
                    self.preempt(sequence)
            return schedule(self, *args)

        monkeypatch.setattr(Scheduler, "schedule", preempt_once)
        assert_matches(await engine.generate(CHATS[1], greedy(NUM_TOKENS)), expected[1])
        assert engine.stats().preemptions_total == 1


async def test_the_blocks_of_a_reply_do_not_grow(model, monkeypatch):
    allocate = BlockPool.allocate
    num_used = []

    def counting(self, *args):
        blocks = allocate(self, *args)
        num_used.append(self.num_used_blocks)
        return blocks

    monkeypatch.setattr(BlockPool, "allocate", counting)
    async with text_engine(model, num_speculative_tokens=0) as engine:
        await engine.generate(Preprocessed(list(range(30))), greedy(500))
    assert max(num_used) == 2 + 3  # The prompt has two, and the window is in up to three.


async def test_preemption_and_drafts_change_no_token(model, expected, monkeypatch):
    monkeypatch.setattr(ReplyFactory, "_prediction", lambda self: self.params.prediction or "")
    monkeypatch.setattr("engine._runner.cpu._FIXED_ROWS_WITH_EXPERTS", 32)  # Drafts become long.
    wanted = expected[1:] * 2
    params = []
    for _, tokens, _ in wanted:  # Every seventh draft token is wrong.
        draft = [token if index % 7 else 5 for index, token in enumerate(tokens, 1)]
        params.append(greedy(NUM_TOKENS, prediction=as_text(draft)))
    block_bytes = 3 * 2 * 64 * 16 * 4
    settings = {"kv_cache_memory_bytes": 11 * block_bytes, "max_num_batched_tokens": 40}
    async with text_engine(model, **settings) as engine:
        assert_all_match(await lined_up(engine, TEXT_CHATS * 2, params), wanted)
        stats = engine.stats()
    assert stats.preemptions_total
    assert stats.drafts_total < stats.accepted_tokens_total < stats.draft_tokens_total


async def test_the_simulated_gpu(model, expected, on_gpu, monkeypatch):
    monkeypatch.setattr(ReplyFactory, "_prediction", lambda self: self.params.prediction or "")
    settings = {"max_num_seqs": 2, "max_num_batched_tokens": 32, "language_model_only": True}
    params = [greedy(NUM_TOKENS, prediction=as_text(reply.tokens[:70])) for reply in expected[1:]]
    async with on_gpu(model, **settings) as engine:
        assert_all_match(await lined_up(engine, TEXT_CHATS, params), expected[1:])
        assert engine.stats().accepted_tokens_total


async def test_fp8_weights_with_an_adapter_on_two_ranks(model, tmp_path):
    stored, plain = quantised_copies.quantise(
        quantised_copies.read(model), SCHEMES["fp8"], is_text_projection
    )
    served = quantised_copies.write(
        model, tmp_path / "fp8", stored, quantization_config=SCHEMES["fp8"]
    )
    merged = quantised_copies.adapter(plain, tmp_path / "a", 4, 1, targets=r"^model\.layers")
    reference = Reference(quantised_copies.write(model, tmp_path / "merged", merged))
    settings = {"tensor_parallel_size": 2, "lora_modules": {"a": tmp_path / "a"}}
    async with text_engine(served, **settings) as engine:
        output = await engine.generate(CHATS[2], greedy(60), adapter="a")
    assert_matches(output, reference.greedy(CHATS[2], 60))


def is_text_projection(name):
    return name.startswith("model.layers.") and name.endswith("_proj.weight")


async def test_the_checkpoints_ngram_ban_has_its_window(model, expected, tmp_path):
    folder = variant(model, tmp_path / "m")
    ban = {"no_repeat_ngram_size": 1, "no_repeat_ngram_window_size": 12}
    (folder / "generation_config.json").write_text(json.dumps(ban))
    async with text_engine(folder) as engine:
        output = await engine.generate(CHATS[2], greedy(40))
        unbounded = await engine.generate(CHATS[2], greedy(40, no_repeat_ngram_window_size=0))
        # A request's own ban takes its place, so the token that it exempts may repeat.
        own_ban = NgramBanParams(ngram_size=1, whitelist_token_ids=[70])
        looping = await engine.generate(
            CHATS[2], greedy(4, ngram_ban=own_ban, logit_bias={70: 100})
        )
    assert looping.token_ids == [70] * 4
    assert output.token_ids == Reference(folder).greedy(CHATS[2], 40).tokens
    assert output.token_ids not in (expected[2].tokens[:40], unbounded.token_ids)


async def test_full_attention_as_in_deepseek_ocr(model, expected, tmp_path):
    full = variant(model, tmp_path / "full", layer_types=["full_attention"] * 3)
    async with text_engine(full) as engine:
        assert not isinstance(engine._inputs._model.decoder, TextModel)
        output = await engine.generate(CHATS[2], greedy(40))
    assert_matches(output, Reference(full).greedy(CHATS[2], 40))
    assert logprobs(output) != pytest.approx(expected[2].logprobs[:40], abs=0.01)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"layer_types": ["full_attention"] + ["reference_sliding_attention"] * 2}, "be mixed"),
        ({"topk_method": "group_limited_greedy"}, "reference_sliding_attention"),
    ],
)
async def test_what_would_be_misread_is_refused(model, tmp_path, fields, words):
    with pytest.raises(StartupError, match=words):
        async with text_engine(variant(model, tmp_path / "m", **fields)):
            pass
