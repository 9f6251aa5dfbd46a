"""A slow grammar delays or fails its own request, and no other."""

import random
import threading
import time
from contextlib import AsyncExitStack

import msgspec
import pytest

from engine import Engine, InvalidRequestError, SamplingParams
from engine._grammars.grammar import Grammar
from engine._scheduler.masks import MaskScheduler
from engine._scheduler.pace import Pace
from tests.engine.asking import greedy, lined_up, logprobs, until_idle

pytestmark = pytest.mark.anyio

LETTERS = "start: /[a-z]{40}/"


@pytest.fixture
def anyio_backend():  # this is about the scheduler thread
    return "asyncio"


@pytest.fixture(params=["cpu", "gpu"])
def make_engine(request):
    return request.getfixturevalue("on_gpu") if request.param == "gpu" else Engine


def before_each_mask(monkeypatch, act):
    """Calls `act` in a mask worker, for each mask of a Lark grammar."""
    compute_mask = Grammar.compute_mask

    def slowed(grammar):
        in_worker = threading.current_thread().name.startswith("foveal-masks")
        if in_worker and grammar.budget.param == "grammar":
            act(grammar)
        compute_mask(grammar)

    monkeypatch.setattr(Grammar, "compute_mask", slowed)


async def test_other_streams_run_while_a_mask_hangs(tiny_llm, make_engine, monkeypatch):
    released = threading.Event()
    before_each_mask(monkeypatch, lambda grammar: released.wait(60))
    monkeypatch.setattr(Pace, "prefill_limit", lambda *_: 4)  # The hanging ones could fill this.
    async with make_engine(tiny_llm) as engine, AsyncExitStack() as stack:
        stack.callback(released.set)
        hanging = engine.streams("Hi", greedy(50, grammar=LETTERS), n=8)
        streams = await stack.enter_async_context(hanging)
        assert len((await engine.generate("Hi", greedy(20))).token_ids) == 20
        constrained = await engine.generate("Hi", greedy(50, regex="[a-z]{40}"))
        assert engine.stats().requests_running == 8
        released.set()
        assert {(await stream.read_all()).text for stream in streams} == {constrained.text}
        await until_idle(engine)


@pytest.mark.parametrize("kind", ["qwen3_moe", "qwen3_5_text"])
async def test_late_masks_change_no_token(checkpoint, make_engine, monkeypatch, kind):
    grammar = 'start: (/[a-z]{3}/ "-some forced text-"){3}'
    params = [
        SamplingParams(grammar=grammar, seed=seed, temperature=1, logprobs=0) for seed in range(4)
    ]
    chats = [f"Number {number}?" for number in range(4)]
    async with Engine(checkpoint(kind), num_speculative_tokens=0) as engine:
        expected = await lined_up(engine, chats, params)
    params[0] = msgspec.structs.replace(params[0], prediction=expected[0].text)

    rng = random.Random(0)
    delayed = []
    prepare = MaskScheduler.prepare

    def spy(masks, sequences):
        late = prepare(masks, sequences)
        delayed.extend(late)
        return late

    before_each_mask(monkeypatch, lambda grammar: time.sleep(rng.choice([0, 0.01])))
    monkeypatch.setattr("engine._scheduler.masks._MAX_WAIT_SECONDS", 0.005)
    monkeypatch.setattr(MaskScheduler, "prepare", spy)
    async with make_engine(checkpoint(kind)) as engine:
        outputs = await lined_up(engine, chats, params)
        assert engine.stats().accepted_tokens_total
        await until_idle(engine)
    assert len(set(delayed)) == 4
    for output, wanted in zip(outputs, expected, strict=True):
        assert output.token_ids == wanted.token_ids
        assert logprobs(output) == pytest.approx(logprobs(wanted), abs=1e-3)


async def test_all_choices_and_prompts_draw_on_one_budget(tiny_llm, make_engine, monkeypatch):
    before_each_mask(monkeypatch, lambda grammar: grammar.budget.charge(0.1))
    params = greedy(5, grammar=LETTERS)
    async with make_engine(tiny_llm) as engine:
        for _ in range(4):
            assert len((await engine.generate("Hi", params)).text) == 5
        async with engine.streams("Hi", params, n=8) as streams:
            for stream in streams:
                with pytest.raises(InvalidRequestError, match=r"^grammar: it is too slow"):
                    await stream.read_all()
        with engine.hold_memory(), pytest.raises(InvalidRequestError, match="too slow"):
            for _ in range(4):
                await engine.generate("Hi", params)
        await until_idle(engine)


async def test_an_ambiguous_grammar_is_refused_after_few_tokens(tiny_llm):
    grammar = "start: /[#%]/ x\nx: " + "x " * 20 + '| x x | "~"'
    async with Engine(tiny_llm) as engine:
        params = greedy(2000, grammar=grammar, logit_bias={engine.info.eos_token_ids[0]: -100})
        async with engine.streams("Hi", params, n=16) as streams:
            with pytest.raises(InvalidRequestError, match="too slow"):
                await streams[0].read_all()
        assert engine.stats().generated_tokens_total < 16 * 80
        assert engine.check_health()
