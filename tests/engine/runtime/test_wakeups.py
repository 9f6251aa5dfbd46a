import threading

import anyio
import pytest

from engine import Engine
from engine._runner.cpu import CpuRunner
from engine._runtime import wakeups
from engine._runtime.wakeups import Wakeups
from tests.engine.asking import greedy, until

pytestmark = pytest.mark.anyio


def events(count):
    return [anyio.Event() for _ in range(count)]


@pytest.mark.parametrize(("readers", "rests"), [(16, []), (17, [0.0051]), (5000, [0.04])])
async def test_tokens_wait_only_after_many_were_sent_and_never_long(monkeypatch, readers, rests):
    asked, over = [], anyio.Event()

    async def sleep(seconds):
        asked.append(seconds)
        await over.wait()

    monkeypatch.setattr(wakeups.anyio, "sleep", sleep)
    async with anyio.create_task_group() as tasks:
        waker, crowd, (later, urgent) = Wakeups(tasks), events(readers), events(2)
        waker.soon(crowd)
        waker.soon([later])
        waker.now(urgent)
        await urgent.wait()
        assert all(reader.is_set() for reader in crowd)
        assert later.is_set() == (not rests)
        over.set()
        await later.wait()
        tasks.cancel_scope.cancel()
    assert asked == pytest.approx(rests)


async def test_a_crowd_gets_each_token_without_waiting_for_the_next(tiny_llm, monkeypatch):
    steps, execute, seen = threading.Semaphore(0), CpuRunner.execute, [0] * 20
    monkeypatch.setattr(CpuRunner, "execute", lambda *a: steps.acquire(timeout=60) and execute(*a))

    async def read(index, stream):
        async for output in stream:
            seen[index] += len(output.token_ids)

    async with Engine(tiny_llm) as engine, engine.streams("Hi", greedy(12), n=20) as streams:
        async with anyio.create_task_group() as tasks:
            for index, stream in enumerate(streams):
                tasks.start_soon(read, index, stream)
            while min(seen) < 12:
                before = engine._thread.progress
                steps.release()
                await until(lambda before=before: engine._thread.progress > before)
                await until(lambda: sum(seen) == engine.stats().generated_tokens_total)
