"""Drafts save steps, and change nothing else. Without a GPU, its runner works on CPU tensors."""

import random

import msgspec
import pytest

from bench.checkpoints import tiny
from bench.harness.inputs import user
from engine import Engine, RawPrompt, SamplingParams
from engine._drafting.drafter import Drafter, as_text
from engine._ops.paging import BLOCK_SIZE
from engine._outputs.replies import ReplyFactory
from engine._runner.cpu import CpuRunner
from engine._runner.cuda.graphs import Graphs
from tests.engine.asking import greedy, image, lined_up, logprobs, until_idle
from tests.engine.models.test_decoder import LONG
from tests.engine.mtp import Head
from tests.engine.runner.cuda.test_runner import mixed_params

pytestmark = pytest.mark.anyio

OFF = {"num_speculative_tokens": 0}


@pytest.fixture
def anyio_backend():  # this is about the scheduler thread
    return "asyncio"


@pytest.fixture(params=["cpu", "gpu"])
def make_engine(request):
    return request.getfixturevalue("on_gpu") if request.param == "gpu" else Engine


@pytest.fixture
def predicting(monkeypatch):
    """Predicts any tokens, as most of a tiny model's are no text."""
    monkeypatch.setattr(ReplyFactory, "_prediction", lambda self: self.params.prediction or "")
    return lambda params, tokens: msgspec.structs.replace(params, prediction=as_text(tokens))


def flawed(tokens, rng):
    return [rng.randrange(200) if rng.random() < 0.08 else token for token in tokens]


def assert_same(outputs, expected, tolerance):
    for output, wanted in zip(outputs, expected, strict=True):
        for name in ("token_ids", "text", "finish_reason", "stop_reason"):
            assert getattr(output, name) == getattr(wanted, name)
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=tolerance)


@pytest.mark.parametrize("kind", ["qwen3_vl", "qwen3_5", "gemma4-e2b"])
async def test_no_way_of_sampling_notices_drafts(
    checkpoint, make_engine, predicting, monkeypatch, kind
):
    rng, model, replayed, run = random.Random(0), checkpoint(kind), set(), Graphs.run
    chats = [user(*[image(n % 5, detail="low")] * (n % 2), f"Number {n}?") for n in range(18)]
    params = [mixed_params(rng, n, n % 3) for n in range(18)]
    params = [msgspec.structs.replace(each, max_tokens=each.max_tokens + 30) for each in params]
    async with Engine(model, **OFF) as engine:
        expected, layout = await lined_up(engine, chats, params), engine._inputs._model.layout
        assert not engine.stats().drafts_total
    params = [
        predicting(p, flawed(o.token_ids, rng)) for p, o in zip(params, expected, strict=True)
    ]
    longest = max(each.usage.total_tokens for each in expected)
    room = (layout.blocks_needed(longest, longest) * 5 // 4 + 1) * layout.block_bytes
    settings = {"max_num_seqs": 3, "max_num_batched_tokens": 40, "kv_cache_memory_bytes": room}

    def spy(graphs, size, work):
        replayed.update([size in graphs] * (graphs._name != "the tower"))
        return run(graphs, size, work)

    async with make_engine(model, **settings) as engine:
        monkeypatch.setattr(Graphs, "run", spy)
        outputs = await lined_up(engine, chats, params)
        await until_idle(engine)
        stats = engine.stats()
    assert_same(outputs, expected, 1e-3)
    assert stats.preemptions_total and replayed <= {True}
    assert stats.generated_tokens_total / 6 < stats.accepted_tokens_total < stats.draft_tokens_total
    for name in ("accepted_prediction_tokens", "rejected_prediction_tokens"):
        assert 0 < sum(getattr(each.usage, name) for each in outputs) < stats.draft_tokens_total


@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text-dense", "qwen3_moe"])
async def test_what_a_drafted_reply_leaves_in_the_cache_is_right(checkpoint, predicting, kind):
    prompt, rng = list(range(20)), random.Random(1)
    async with Engine(checkpoint(kind), **OFF) as engine:
        whole = (await engine.generate(RawPrompt(prompt), greedy(108))).token_ids
    async with Engine(checkpoint(kind)) as engine:
        first = await engine.generate(RawPrompt(prompt), predicting(greedy(99), flawed(whole, rng)))
        second = await engine.generate(RawPrompt(prompt + whole[:100]), greedy(8))
    assert first.usage.accepted_prediction_tokens > 30
    assert second.usage.cached_tokens == (len(prompt) + 98) // BLOCK_SIZE * BLOCK_SIZE
    assert (first.token_ids, second.token_ids) == (whole[:99], whole[100:])


async def test_no_draft_passes_the_short_context_or_the_whole_one(tmp_path, predicting):
    limits = {"original_max_position_embeddings": 44, "max_position_embeddings": 77}
    model, prompt = (
        tiny.text_model(tmp_path, "phi3", rope_parameters=LONG, **limits),
        RawPrompt([1]),
    )
    async with Engine(model, **OFF) as engine:
        expected = await engine.generate(prompt, greedy(None))
    async with Engine(model) as engine:
        output = await engine.generate(prompt, predicting(greedy(None), expected.token_ids * 2))
    assert output.usage.accepted_prediction_tokens > 50
    assert_same([output], [expected], 0)


async def test_drafts_follow_their_cap_their_record_and_the_crowd(
    tiny_llm, predicting, monkeypatch
):
    sizes, execute = [], CpuRunner.execute
    params = greedy(200, temperature=9, seed=1)  # which never repeats itself

    async def drafted(engine, tokens, count=1):
        sizes.clear()
        await lined_up(engine, ["Hi"] * count, predicting(params, tokens))
        return [rows / streams - 1 for rows, streams in sizes if streams == count]

    def spy(runner, step):
        sizes.append((len(step.output_rows), len(step.block_tables)))
        execute(runner, step)

    monkeypatch.setattr(CpuRunner, "execute", spy)
    async with Engine(tiny_llm, num_speculative_tokens=9) as engine:
        right = (await engine.generate("Hi", params)).token_ids
        assert max(alone := await drafted(engine, right)) == 9 and len(alone) < 30
        assert max(await drafted(engine, right, 16)) < 5
        # Each pair of tokens is followed by a wrong one.
        teasing = await drafted(engine, [t if n % 3 else 256 for n, t in enumerate(right)])
        assert sum(teasing[:20]) > 2 * sum(teasing[-20:])


async def test_what_a_grammar_forces_takes_one_step(tiny_llm, make_engine):
    schema = {"type": "object", "properties": {"a_long_name": {"type": "boolean"}}}
    schema |= {"required": ["a_long_name"], "additionalProperties": False}
    params = SamplingParams(json_schema=schema, seed=3, temperature=1, logprobs=2)
    async with Engine(tiny_llm, **OFF) as engine:
        expected = await engine.generate("Hi", params)
    async with make_engine(tiny_llm) as engine:
        assert_same([await engine.generate("Hi", params)], [expected], 1e-3)
        assert engine.stats().accepted_tokens_total >= len('"a_long_name":')


async def test_a_grammar_that_forbids_forcing_may_force_without_end(tiny_llm):
    grammar = '%llguidance {"no_forcing": true}\nstart: /[A-Z]/ rest\nrest: "ab " rest'
    params = SamplingParams(grammar=grammar, max_tokens=12, temperature=0, logprobs=1)
    async with Engine(tiny_llm, **OFF) as plain, Engine(tiny_llm) as engine:
        expected = await plain.generate("Hi", params)
        assert_same([await engine.generate("Hi", params)], [expected], 1e-3)
    assert "ab ab " in expected.text


async def test_a_prediction_is_cut_by_its_tokens_too(tiny_llm, monkeypatch):
    lengths, build = [], Drafter.__init__
    monkeypatch.setattr(Drafter, "__init__", lambda *a: lengths.append(len(a[1])) or build(*a))
    async with Engine(tiny_llm) as engine:
        await engine.generate("Hi", SamplingParams(max_tokens=2, prediction="\U00020000" * 99_999))
    assert max(lengths) == 65_536


@pytest.mark.parametrize(
    ("kind", "make_engine", "ranks"),
    [("qwen3_5", "cpu", 1), ("qwen3_5", "gpu", 1), ("qwen3_5_moe", "cpu", 2)],
    indirect=["make_engine"],
)
async def test_the_mtp_head_guesses_as_its_definition_does(
    checkpoint, make_engine, predicting, monkeypatch, tmp_path, kind, ranks
):
    head, chat, guesses = Head(checkpoint(kind)), user(image(1), "What is it? " * 3), {}
    model, suggest = head.save(checkpoint(kind), tmp_path / "m"), Drafter.suggest
    params = greedy(60, temperature=1, seed=1, allowed_token_ids=[*range(256)])
    async with Engine(model, **OFF) as engine:
        expected, without = await engine.generate(chat, params), engine._inputs._model.layout

    def spy(drafter, position, token):
        guesses[position] = token
        suggest(drafter, position, token)

    monkeypatch.setattr(Drafter, "suggest", spy)
    monkeypatch.setattr(Drafter, "head_rate", 0.9)  # a random head is soon asked no more
    settings = {"max_num_batched_tokens": 20, "tensor_parallel_size": ranks}
    async with make_engine(model, **settings) as engine:
        outputs = [await engine.generate(chat, params)]
        assert engine.stats().draft_tokens_total > engine.stats().accepted_tokens_total
        first, _ = dict(guesses), guesses.clear()
        outputs.append(await engine.generate(chat, predicting(params, expected.token_ids)))
        assert outputs[1].usage.cached_tokens and outputs[1].usage.accepted_prediction_tokens
        assert ranks > 1 or engine._inputs._model.layout.block_bytes > without.block_bytes
    assert_same(outputs, [expected] * 2, 1e-3)
    right = head.guesses(chat, expected.token_ids)
    assert len(first) > 25 and first.items() <= right.items()
    assert guesses and guesses.items() <= right.items()
