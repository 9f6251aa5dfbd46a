import asyncio
import gc
import threading
import weakref
from contextlib import suppress

import anyio
import pytest

from media import Pool, check_cancelled, loop_caller

pytestmark = pytest.mark.anyio
asyncio_only = pytest.mark.parametrize("anyio_backend", ["asyncio"])


class Gate:
    """A job that says when it has started, and then blocks until it is opened."""

    def __init__(self):
        self.started = anyio.Event()
        self._call_soon = loop_caller()
        self._open = threading.Event()
        self.open = self._open.set
        self.saw_cancel = False

    def block(self):
        self._call_soon(self.started.set)
        assert self._open.wait(20)

    def poll(self):
        self._call_soon(self.started.set)
        try:
            while not self._open.wait(0.001):
                with suppress(Exception):  # As a decoder would.
                    check_cancelled()
        except BaseException:
            self.saw_cancel = True
            raise


class Payload:
    pass


def threads_of(name):
    return [thread for thread in threading.enumerate() if thread.name.startswith(name)]


async def start_then_cancel(pool, gate, job):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(pool.run, job)
        await gate.started.wait()
        tasks.cancel_scope.cancel()


@pytest.fixture
def without_gc():
    gc.disable()
    yield
    gc.enable()


async def test_results_and_errors_come_back_from_a_worker_thread():
    async with Pool("test", 2) as pool:
        assert await pool.run(divmod, 7, 2) == (3, 1)
        assert await pool.run(threading.get_ident) != threading.get_ident()
        with pytest.raises(ZeroDivisionError):
            await pool.run(divmod, 7, 0)
        assert (pool.jobs, pool.busy) == (0, 0)


async def test_initializer_runs_once_on_the_thread():
    seen = []
    async with Pool("test", 1, lambda: seen.append(threading.get_ident())) as pool:
        await pool.run(int)
        assert seen == [await pool.run(threading.get_ident)]


async def test_failed_initializer_fails_the_job_instead_of_hanging():
    async with Pool("test", 1, lambda: 1 / 0) as pool:
        with pytest.raises(ZeroDivisionError):
            await pool.run(int)


async def test_cancel_returns_at_once_but_the_slot_stays_taken():
    gate = Gate()
    async with Pool("test", 1) as pool:
        await start_then_cancel(pool, gate, gate.block)
        assert (pool.jobs, pool.busy) == (1, 1)
        gate.open()
        await pool.run(int)
        assert (pool.jobs, pool.busy) == (0, 0)


async def test_cancel_drops_queued_work_and_its_arguments(without_gc):
    gate, ran, payload = Gate(), [], Payload()
    alive = weakref.ref(payload)
    async with Pool("test", 1) as pool:
        await start_then_cancel(pool, gate, gate.block)
        held = [payload]
        del payload

        async def queue():
            await pool.run(ran.append, held.pop())

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(queue)
            await anyio.wait_all_tasks_blocked()
            assert (pool.jobs, pool.busy) == (2, 1)
            tasks.cancel_scope.cancel()
        assert pool.jobs == 1
        assert alive() is None
        gate.open()
        await pool.run(int)
    assert ran == []


async def test_running_work_stops_at_its_next_check_and_the_next_job_is_unaffected():
    gate = Gate()
    async with Pool("test", 1) as pool:
        await start_then_cancel(pool, gate, gate.poll)
        assert await pool.run(check_cancelled) is None
        assert gate.saw_cancel


def test_check_cancelled_does_nothing_outside_a_pool():
    assert check_cancelled() is None


async def test_storm_of_cancels_never_exceeds_the_capacity():
    first, second, extra = Gate(), Gate(), []
    async with Pool("storm", 2) as pool:
        await start_then_cancel(pool, first, first.block)
        await start_then_cancel(pool, second, second.block)
        for _ in range(50):
            with anyio.move_on_after(0.001):
                await pool.run(extra.append, 1)
        assert (pool.jobs, pool.busy, len(threads_of("storm")), extra) == (2, 2, 2, [])
        first.open()
        second.open()


@asyncio_only
async def test_storm_of_native_cancels_never_exceeds_the_capacity(anyio_backend):
    gates = [Gate() for _ in range(50)]
    async with Pool("storm", 2) as pool:
        for gate in gates:
            task = asyncio.create_task(pool.run(gate.poll))
            await gate.started.wait()
            task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()
            assert len(threads_of("storm")) <= 2
    assert all(gate.saw_cancel for gate in gates)


@pytest.mark.parametrize("fails", [False, True])
async def test_nothing_of_a_finished_job_waits_for_the_collector(fails, without_gc):
    alive = []

    def job(argument):
        result = Payload()
        alive.extend([weakref.ref(argument), weakref.ref(result)])
        if fails:
            raise KeyError
        return result

    async with Pool("test", 1) as pool:
        with suppress(KeyError):
            await pool.run(job, Payload())
        assert [reference() for reference in alive] == [None, None]


async def test_leaving_cancels_jobs_wakes_their_callers_and_joins_the_threads():
    gate, errors = Gate(), []

    async def call(pool):
        with pytest.raises(RuntimeError, match="closed") as caught:
            await pool.run(gate.poll)
        errors.append(caught.value)

    async with anyio.create_task_group() as tasks, Pool("leaving", 1) as pool:
        tasks.start_soon(call, pool)
        tasks.start_soon(call, pool)
        await gate.started.wait()
        await anyio.wait_all_tasks_blocked()
    assert (len(errors), gate.saw_cancel, pool.jobs, threads_of("leaving")) == (2, True, 0, [])
    with pytest.raises(RuntimeError, match="not open"):
        await pool.run(int)


async def test_leaving_while_cancelled_joins_without_blocking_the_loop():
    gate, leaving = Gate(), anyio.Event()

    async def open_from_the_loop():
        await leaving.wait()
        await anyio.wait_all_tasks_blocked()
        gate.open()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(open_from_the_loop)
        with anyio.CancelScope() as scope:
            async with Pool("leaving", 1) as pool:
                await start_then_cancel(pool, gate, gate.block)
                scope.cancel()
                leaving.set()
        assert threads_of("leaving") == []


@asyncio_only
async def test_native_cancels_cannot_interrupt_leaving(anyio_backend):
    gate, leaving = Gate(), anyio.Event()

    async def own_a_pool():
        async with Pool("leaving", 1) as pool:
            await start_then_cancel(pool, gate, gate.block)
            leaving.set()

    task = asyncio.create_task(own_a_pool())
    await leaving.wait()
    for _ in range(3):
        task.cancel()
        await anyio.wait_all_tasks_blocked()
    assert not task.done()
    gate.open()
    await asyncio.wait([task])
    assert task.cancelled()
    assert threads_of("leaving") == []


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_loop_caller_does_nothing_once_the_loop_has_closed(backend):
    async def get():
        return loop_caller()

    calls = []
    anyio.run(get, backend=backend)(lambda: calls.append(1))
    assert calls == []
