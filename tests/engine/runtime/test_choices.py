"""Several replies to one prompt share its media, and are otherwise requests of their own."""

import weakref
from contextlib import AsyncExitStack

import pytest

from bench.harness.inputs import draw_image, image_part, user
from engine import DeadlineError, Engine, InvalidRequestError, OverloadedError
from engine._inputs.media.processor import MediaProcessor
from engine._outputs.reply import Reply
from engine._runner.cpu import CpuRunner
from engine._scheduler.scheduler import Scheduler
from tests.engine.asking import Gate, greedy, image, until, until_idle
from tests.media.samples import encode

pytestmark = pytest.mark.anyio

NO_CACHES = {"enable_prefix_caching": False, "encoder_cache_bytes": 0, "mm_processor_cache_gb": 0}


@pytest.mark.parametrize("form", [{}, {"regex": "[a-z]{6}"}, {"repetition_penalty": 2}])
async def test_choices_are_the_replies_to_successive_seeds(checkpoint, form):
    chat, options = user(image(1), "What?"), {"temperature": 1, **form}
    async with Engine(checkpoint("qwen3_vl")) as engine:
        async with engine.streams(chat, greedy(seed=5, **options), n=3) as streams:
            outputs = [await stream.read_all() for stream in streams]
        alone = [await engine.generate(chat, greedy(seed=seed, **options)) for seed in (5, 6, 7)]
    assert [output.token_ids for output in outputs] == [output.token_ids for output in alone]
    assert len({output.text for output in outputs}) == 3


@pytest.mark.parametrize("preprocessed", [False, True])
async def test_media_is_loaded_hashed_and_held_once(tiny_vlm, origin, monkeypatch, preprocessed):
    hashed, tiles = [], MediaProcessor.tiles

    def spy(self, modality, tensors, salt):
        hashed.append(weakref.ref((found := tiles(self, modality, tensors, salt))[0].tensors[key]))
        return found

    key, chat = (
        "pixel_values",
        user(image_part(origin.serve(encode(draw_image(1, 128, 96))), "high")),
    )
    async with Engine(tiny_vlm, allowed_media_domains=["127.0.0.1"], **NO_CACHES) as engine:
        prompt = await engine.preprocess(chat) if preprocessed else chat
        monkeypatch.setattr(MediaProcessor, "tiles", spy)
        gate = Gate(monkeypatch, CpuRunner, "execute")
        async with engine.streams(prompt, greedy(2000), n=64) as streams:
            await gate.reached()
            assert engine.stats().media_bytes_held == 13 * 3 * 48 * 48
            gate.open()
            await anext(streams[0])
            stats = engine.stats()
            assert [pixels() for pixels in hashed] == [None]  # while all 64 still run
        await until_idle(engine)
    assert (len(origin.requests), stats.media_decodes_total) == (1, 1)
    assert stats.media_bytes_held == 0


async def test_one_choice_can_be_left_and_an_abort_ends_all(tiny_llm, monkeypatch):
    gate = Gate(monkeypatch, CpuRunner, "execute")
    async with Engine(tiny_llm) as engine:
        async with engine.streams("Hi", greedy(), n=3, request_id="it") as streams:
            assert {stream.request_id for stream in streams} == {"it"}
            assert engine.abort("it")
            assert [(await s.read_all()).finish_reason for s in streams] == ["abort"] * 3
        async with engine.streams("Hi", greedy(), n=2, request_id="it") as (first, second):
            await first.__aexit__()
            gate.open()
            assert (await second.read_all()).finish_reason == "length"
        await until_idle(engine)


async def test_a_deadline_fails_every_choice(tiny_llm, monkeypatch):
    gate = Gate(monkeypatch, CpuRunner, "execute")
    async with Engine(tiny_llm) as engine:
        async with engine.streams("Hi", n=3) as streams:
            await engine._requests._expire(streams[0]._choice().request, 1e-6)
            for stream in streams:
                with pytest.raises(DeadlineError):
                    await stream.read_all()
        gate.open()
        await until_idle(engine)


async def test_all_choices_are_admitted_or_none(tiny_llm):
    async with Engine(tiny_llm, max_requests=4) as engine:
        async with engine.stream("Hi", greedy(4000)):
            for prompt, n, error, words in [
                ("Hi", 4, OverloadedError, "no capacity for 4 more"),
                ("Hi", 5, InvalidRequestError, "^n: "),
                ("Hi", 0, InvalidRequestError, "^n: "),
                (user(image(1)), 3, InvalidRequestError, "does not take image"),
            ]:
                with pytest.raises(error, match=words):
                    async with engine.streams(prompt, n=n):
                        pytest.fail("entered")
                assert len(engine._requests) == 1
        assert 'requests_total{outcome="invalid"} 1.0' in engine.metrics()
        await until_idle(engine)


async def test_the_lowest_priority_runs_first_and_equals_in_turn(tiny_llm, monkeypatch):
    order, next_ = [], Reply.next
    monkeypatch.setattr(
        Reply, "next", lambda reply, *a: order.append(reply.sampler.params.seed) or next_(reply, *a)
    )
    async with Engine(tiny_llm, max_num_seqs=1) as engine, AsyncExitStack() as stack:
        gate, streams = Gate(monkeypatch, CpuRunner, "execute"), []
        stack.callback(gate.open)
        for seed, priority in enumerate([9, 5, None, -3, 0]):
            stream = engine.stream("Hi", greedy(1, seed=seed), priority=priority)
            streams.append(await stack.enter_async_context(stream))
            await gate.reached()
        gate.open()
        for stream in streams:
            await stream.read_all()
    assert order == [0, 3, 2, 4, 1]


@pytest.mark.parametrize("prompts", [1, 8])
async def test_many_choices_or_prompts_give_way_to_other_requests(tiny_llm, prompts):
    params = greedy(1500)
    async with Engine(tiny_llm, max_num_seqs=8) as engine, AsyncExitStack() as stack:
        streams = []
        with engine.hold_memory():
            for _ in range(prompts):
                choices = engine.streams("Hi", params, n=8 // prompts)
                streams += await stack.enter_async_context(choices)
        await until(lambda: engine.stats().requests_running == 8)
        await engine.generate("Other", greedy(1))
        assert engine.stats().preemptions_total == 1
        assert not any(stream._choice().ended for stream in streams)
        assert len({tuple((await stream.read_all()).token_ids) for stream in streams}) == 1


async def test_the_scores_of_a_requests_prompts_are_bounded(tiny_llm):
    params = greedy(1, prompt_logprobs=9)
    async with Engine(tiny_llm, media_memory_bytes="2MiB") as engine:
        with engine.hold_memory():
            await engine.generate("a" * 100, params)
            with pytest.raises(InvalidRequestError, match=r"^prompt_logprobs: .* 2,048"):
                await engine.generate("a" * 100, params)
        with pytest.raises(InvalidRequestError, match=r"^prompt_logprobs: "):
            async with engine.streams("a" * 100, params, n=2):
                pass


async def test_choices_share_what_they_derive_from_the_prompt_and_the_parameters(
    tiny_llm, monkeypatch
):
    prompt = "A prompt of a few blocks. " * 4
    fields = {"prompt_logprobs": 3, "return_token_ids": True, "repetition_penalty": 1.2}
    params = greedy(2, seed=1, logit_bias={5: 1}, allowed_token_ids=[5, 6], **fields)
    async with Engine(tiny_llm, max_num_batched_tokens=40) as engine:
        alone = await engine.generate(prompt, params, cache_salt="apart")
        gate = Gate(monkeypatch, Scheduler, "add")
        async with engine.streams(prompt, params, n=6) as streams:
            samplers = [stream._choice().sequence.reply.sampler for stream in streams]
            await streams[0].__aexit__()
            gate.open()
            outputs = [await stream.read_all() for stream in streams[1:]]
    for name in ("prompt_logprobs", "prompt_token_ids"):
        assert len({id(getattr(output, name)) for output in outputs}) == 1
    shared = {(id(each.bias), id(each.prompt), id(each.params.logit_bias)) for each in samplers}
    assert len(shared) == 1
    scores = [[token.logprob for token in each.prompt_logprobs] for each in (alone, outputs[0])]
    assert scores[1] == pytest.approx(scores[0], abs=1e-4)
