import asyncio

import anyio
import pytest

from media import ByteBudget, MediaError

pytestmark = pytest.mark.anyio


async def test_shrink_and_release_return_bytes_once():
    budget = ByteBudget(10)
    reservation = await budget.reserve(8)
    reservation.shrink(3)
    reservation.shrink(9)
    assert budget.used == 3
    reservation.release()
    reservation.release()
    assert budget.used == 0


async def test_what_can_never_fit_is_refused_at_once():
    with pytest.raises(MediaError, match=r"11 bytes.*limit of 10"):
        await ByteBudget(10).reserve(11)


async def test_small_requests_wait_behind_a_large_one_but_empty_ones_never_wait():
    budget, granted = ByteBudget(10), []

    async def take(n):
        await budget.reserve(n)
        granted.append(n)

    held = await budget.reserve(6)
    async with anyio.create_task_group() as tasks:
        for n in (8, 2, 0):
            tasks.start_soon(take, n)
            await anyio.wait_all_tasks_blocked()
        assert granted == [0]
        held.shrink(2)
        await anyio.wait_all_tasks_blocked()
        assert granted == [0, 8]
        held.release()
    assert (granted, budget.used) == ([0, 8, 2], 10)


async def test_cancelled_waiter_lets_the_next_one_in():
    budget, scope = ByteBudget(10), anyio.CancelScope()

    async def large():
        with scope:
            await budget.reserve(8)

    await budget.reserve(6)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(large)
        await anyio.wait_all_tasks_blocked()
        tasks.start_soon(budget.reserve, 4)
        await anyio.wait_all_tasks_blocked()
        scope.cancel()
    assert budget.used == 10


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
async def test_waiter_cancelled_just_after_its_grant_leaks_nothing(anyio_backend):
    budget = ByteBudget(10)
    held = await budget.reserve(10)
    task = asyncio.create_task(budget.reserve(5))
    await anyio.wait_all_tasks_blocked()
    held.release()
    task.cancel()
    await asyncio.wait([task])
    assert (task.cancelled(), budget.used) == (True, 0)
