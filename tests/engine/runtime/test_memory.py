"""One budget for all that requests hold, and their fair shares of it and of the pools."""

from contextlib import ExitStack
from contextvars import Context

import anyio
import anyio.to_thread
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bench.harness.inputs import image_part, user
from engine import Engine, InvalidRequestError, OverloadedError, TooLargeError
from engine._models.families.smolvlm import SmolVlmImageProcessor
from engine._runtime.memory import Hold, MemoryBudget
from engine._scheduler.scheduler import Scheduler
from tests.engine.asking import Gate, greedy, image, together, until, until_idle
from tests.media import samples

pytestmark = pytest.mark.anyio

MIB = 2**20


def others(budget, size):
    hold = Context().run(Hold, budget, "input")
    hold.resize(size)
    return hold


@given(st.lists(st.integers(1, 100_000), max_size=10))
def test_whatever_ten_stalled_uploads_hold_a_small_one_fits(sizes):
    budget = MemoryBudget(160_000)
    for size in sizes:
        try:
            others(budget, size)
        except OverloadedError:
            assert size > 100
    others(budget, 100)
    assert budget.used <= 150_000  # the rest is for small work


async def test_input_leaves_memory_for_waiting_work_and_small_work_passes_it():
    budget, granted = MemoryBudget(1600), []

    async def work(size):
        granted.append((await budget.reserve_work(size)).size)

    running, _ = await budget.reserve_work(300), others(budget, 100)
    async with anyio.create_task_group() as tasks:
        for size in (1200, 50, 20):
            tasks.start_soon(work, size)
            await anyio.wait_all_tasks_blocked()
        assert granted == [20]
        with pytest.raises(OverloadedError):
            others(budget, 101)  # it is free now, but the waiter could then never start
        with pytest.raises(OverloadedError):
            await budget.reserve_work(1301)  # it would have to wait for a client
        running.release()
        await anyio.wait_all_tasks_blocked()
        assert (granted, budget.used) == ([20, 1200], 1320)
        tasks.cancel_scope.cancel()
    assert budget.used == 1320


async def test_what_one_request_can_never_have_is_not_called_overload():
    budget = MemoryBudget(1600)
    with budget.hold_input() as body, budget.hold_input() as files:
        body.resize(600)
        files.resize(600)  # over half, as it is alone
        with pytest.raises(TooLargeError, match="needs 1,401 bytes"):
            files.add(201)
        with pytest.raises(InvalidRequestError, match="needs 1,401 bytes"):
            await budget.reserve_work(201)
    assert budget.used == 0


@pytest.mark.parametrize("anyio_backend", ["trio"])
@given(
    st.lists(st.tuples(st.integers(0, 900), st.integers(0, 900), st.integers(0, 3)), max_size=30)
)
async def test_no_mix_of_requests_passes_the_budget_or_waits_for_ever(anyio_backend, requests):
    budget, peaks = MemoryBudget(1600), [0]
    budget.on_change = lambda _: peaks.append(budget.used)

    async def request(size, scratch, turns):
        try:
            with ExitStack() as held:
                hold = held.enter_context(budget.hold_input())
                for _ in range(3):
                    hold.add(size // 3)
                    await anyio.lowlevel.checkpoint()
                held.callback((await budget.reserve_work(scratch)).release)
                for _ in range(turns):
                    await anyio.lowlevel.checkpoint()
        except (OverloadedError, InvalidRequestError):
            pass

    with anyio.fail_after(10):
        async with anyio.create_task_group() as tasks:
            for each in requests:
                tasks.start_soon(request, *each)
    assert (max(peaks) <= 1600, budget.used) == (True, 0)


async def test_one_gauge_counts_all_until_the_worker_has_stopped(tiny_vlm, monkeypatch):
    gate, file = (
        Gate(monkeypatch, SmolVlmImageProcessor, "process"),
        samples.make_image() + bytes(MIB),
    )
    async with Engine(tiny_vlm) as engine:

        async def ask():
            with engine.hold_memory() as hold:
                hold(5 * MIB)
                await engine.generate(user(image_part(samples.data_uri(file))), greedy())

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask)
            await gate.reached()
            held = engine.stats().media_bytes_held
            tasks.cancel_scope.cancel()
        await anyio.wait_all_tasks_blocked()
        scratch = engine.stats().media_bytes_held
        assert scratch > 0
        assert held - scratch == pytest.approx(5 * MIB + len(file), abs=100)
        gate.open()
        await until_idle(engine)


async def test_the_cache_gives_way_to_requests(tiny_vlm):
    async with Engine(tiny_vlm, media_memory_bytes=MIB, mm_processor_cache_gb=2**-10) as engine:
        for seed in range(24):
            await engine.preprocess(user(image(seed, (48, 48), "low")))
        cached = engine.stats().media_cache_bytes
        with engine.hold_memory() as hold:
            hold(MIB // 4)
            assert engine.stats().media_cache_bytes == cached
            hold(MIB * 7 // 8)
            assert 0 < engine.stats().media_cache_bytes <= MIB // 8 < cached


async def test_one_request_takes_neither_all_downloads_nor_the_whole_queue(
    tiny_vlm, origin, monkeypatch
):
    settings = {"allowed_media_domains": ["127.0.0.1"], "cpu_workers": 1}
    async with Engine(tiny_vlm, **settings) as engine, anyio.create_task_group() as tasks:
        tasks.start_soon(engine.generate, user(*[image_part(origin.hang())] * 64))
        await origin.wait_until(requests=16)
        await engine.generate(user(image_part(origin.serve(samples.make_image()))), greedy())
        assert len(origin.requests) == 17

        gate = Gate(monkeypatch, SmolVlmImageProcessor, "process")
        many = user(*(image(seed, detail="low") for seed in range(20)))
        tasks.start_soon(together, engine, [many], greedy())
        await gate.reached()
        await anyio.wait_all_tasks_blocked()
        assert engine.stats().media_jobs == 1
        gate.open()
        await until(lambda: gate.calls == 20)
        tasks.cancel_scope.cancel()


@pytest.mark.parametrize("other", ["asyncio", "trio"])
async def test_a_call_from_another_loop_raises_at_once(tiny_llm, other, monkeypatch):
    async def elsewhere():
        for call in (engine.generate, engine.tokenize, engine.preprocess, engine.encode):
            with pytest.raises(RuntimeError, match="event loop that entered it"):
                await call("Hi")
        for call in (
            stream.read_all,
            engine.drain,
            engine.wait_until_dead,
            lambda: engine.abort("a"),
        ):
            with pytest.raises(RuntimeError, match="event loop that entered it"):
                await call()

    async with Engine(tiny_llm) as engine:
        gate = Gate(monkeypatch, Scheduler, "add")
        async with engine.stream("Hi") as stream:
            await anyio.to_thread.run_sync(lambda: anyio.run(elsewhere, backend=other))
        gate.open()
        assert len((await engine.generate("Hi", greedy())).token_ids) == 8
