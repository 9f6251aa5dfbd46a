"""Runs an async function over many items, a few at a time. It runs on the event loop."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import anyio

Item = TypeVar("Item")
Result = TypeVar("Result")


async def map_concurrently(
    function: Callable[[Item], Awaitable[Result]],
    items: Sequence[Item],
    limit: int,
    after_first: anyio.Event | None = None,
) -> list[Result]:
    """Return the function's result for each item. The first failure cancels the rest and is raised.

    Only `limit` calls are under way at once, so in any queue, another request never waits behind
    all of the items. With `after_first`, one call runs alone until that event is set.
    """
    results: dict[int, Result] = {}
    failures: list[Exception] = []
    remaining = iter(range(len(items)))  # The workers share it, so each index is taken once.

    async def work(is_first_worker: bool) -> None:
        if after_first is not None and not is_first_worker:
            await after_first.wait()
        for index in remaining:
            try:
                results[index] = await function(items[index])
            except Exception as error:
                failures.append(error)
            if failures:
                tasks.cancel_scope.cancel()
                return

    async with anyio.create_task_group() as tasks:
        for worker in range(min(limit, len(items))):
            tasks.start_soon(work, worker == 0)
    if failures:
        # An error that stayed in the list would form a cycle, which keeps the items alive.
        del failures[1:]
        raise failures.pop()
    return [results[index] for index in range(len(items))]
