"""Generating, streaming, and what entering and leaving an engine promise."""

import gc
import subprocess
import sys
import threading
import weakref

import anyio
import pytest
import torch

from bench.harness.inputs import user
from engine import Engine, SamplingParams, UnavailableError
from engine._runner.cpu import CpuRunner
from tests.engine.asking import greedy, image, lined_up, until, until_idle
from tests.engine.oracle import oracle

pytestmark = pytest.mark.anyio


def test_importing_does_not_import_torch():
    code = "import sys, frontends.asgi, frontends.cli; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


async def test_leaving_ends_every_task_and_thread_and_frees_the_model(tiny_vlm, monkeypatch):
    runners, init = [], CpuRunner.__init__
    monkeypatch.setattr(
        CpuRunner, "__init__", lambda self, *a: runners.append(weakref.ref(self)) or init(self, *a)
    )
    threads, tasks = set(threading.enumerate()), len(anyio.get_running_tasks())
    async with Engine(tiny_vlm) as engine:
        await engine.generate(user(image(0), "Hi"), greedy(), timeout=1000)
        stream = await engine.stream("Hi", greedy(4000)).__aenter__()
    # pytest runs trio as a guest, which waits for I/O on a thread of trio's.
    assert all(t in threads or t.name.startswith("Trio") for t in threading.enumerate())
    assert len(anyio.get_running_tasks()) == tasks
    with pytest.raises(UnavailableError, match="shutting down"):
        await stream.read_all()
    gc.collect()
    assert runners[0]() is None


async def test_workers_leave_torchs_thread_count_to_the_program(tiny_vlm):
    async with Engine(tiny_vlm, threads=3) as engine:
        await engine.generate(user(image(0)), greedy())
    counts = []
    thread = threading.Thread(target=lambda: counts.append(torch.get_num_threads()))
    thread.start()
    thread.join()
    assert counts == [3]


async def test_the_callers_exception_comes_out_unwrapped(tiny_llm):
    with pytest.raises(KeyError), anyio.CancelScope() as scope:
        async with Engine(tiny_llm):
            scope.cancel()
            raise KeyError


async def test_cancelling_the_load_ends_its_thread(tiny_llm):
    engine = Engine(tiny_llm)
    with anyio.CancelScope() as scope:
        scope.cancel()
        async with engine:
            pytest.fail("entered")
    assert "foveal-scheduler" not in [thread.name for thread in threading.enumerate()]
    assert not engine.engine_dead


async def test_an_engine_that_is_not_running_refuses(tiny_llm):
    engine = Engine(tiny_llm)
    with pytest.raises(UnavailableError, match="not entered"):
        await engine.generate("Hi")
    async with engine:
        assert engine.check_health()
    assert (engine.check_health(), engine.shutdown_started) == (False, True)
    with pytest.raises(UnavailableError):
        await engine.generate("Hi")


async def test_deltas_join_to_the_whole_reply(tiny_llm):
    params = SamplingParams(max_tokens=200, seed=3, ignore_eos=True, logprobs=2)
    async with Engine(tiny_llm) as engine:
        whole = await engine.generate("Hi", params)
        async with engine.stream("Hi", params) as stream:
            deltas = [delta async for delta in stream]
    tokenizer = oracle(tiny_llm).tokenizer
    assert "".join(delta.text for delta in deltas) == whole.text
    assert whole.text == tokenizer.decode(whole.token_ids, skip_special_tokens=True)
    assert [token for delta in deltas for token in delta.logprobs] == whole.logprobs
    assert [delta.finish_reason for delta in deltas] == [None] * (len(deltas) - 1) + ["length"]
    assert whole.usage.completion_tokens == len(whole.token_ids) == 200


async def test_a_seed_gives_the_same_reply_in_any_batch_and_after_preemption(tiny_llm):
    params = [SamplingParams(max_tokens=90, seed=seed, ignore_eos=True) for seed in range(-1, 5)]
    async with Engine(tiny_llm, kv_cache_memory_bytes=12 * 6144) as engine:
        alone = [(await engine.generate("Hi", each)).token_ids for each in params]
        batched = await lined_up(engine, ["Hi"] * 6, params)
        assert engine.stats().preemptions_total
    assert [output.token_ids for output in batched] == alone
    assert len(set(map(tuple, alone))) == 6


async def test_each_way_to_finish(tiny_llm):
    tokenizer = oracle(tiny_llm).tokenizer
    eos, [a] = tokenizer.eos_token_id, tokenizer("a").input_ids
    async with Engine(tiny_llm, max_model_len=40) as engine:

        async def ask(token, **options):
            output = await engine.generate("", SamplingParams(logit_bias={token: 100}, **options))
            return output.text, len(output.token_ids), output.finish_reason

        assert await ask(eos) == ("", 1, "stop")
        assert await ask(eos, ignore_eos=True, max_tokens=3) == ("", 3, "length")
        assert await ask(a, stop="aaa") == ("", 3, "stop")
        assert await ask(a, stop=["ab"], max_tokens=2) == ("aa", 2, "length")
        assert await ask(a, stop_token_ids=[a]) == ("", 1, "stop")
        assert await ask(a) == ("a" * 21, 21, "length")  # the prompt has 19 of the 40


async def test_a_slow_reader_holds_nobody_up_and_loses_nothing(tiny_llm):
    async with Engine(tiny_llm, max_num_seqs=1) as engine:
        async with engine.stream("Hi", greedy(300)) as unread:
            await until(lambda: engine.stats().generated_tokens_total == 300)
            other = await engine.generate("Hi", greedy(300))
            [delta] = [delta async for delta in unread]
    assert delta.token_ids == other.token_ids


async def test_breaking_out_of_a_stream_aborts_it(tiny_llm):
    async with Engine(tiny_llm) as engine:
        async with engine.stream("Hi", greedy(4000)) as stream:
            async for _ in stream:
                break
        await until_idle(engine)
        assert engine.stats().generated_tokens_total < 4000
