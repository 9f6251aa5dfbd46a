"""Runs the items of one blocking call, and returns their results in order.

The caller's thread reads the items, keeps the results and draws the progress bar. So a generator
that opens files never blocks the event loop. The loop runs a task for each item under way.
"""

import asyncio
import logging
import sys
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import wait
from functools import partial
from queue import SimpleQueue
from typing import Any, Generic, TypeVar

import anyio

from engine._api.errors import EngineError
from engine._offline.engine_thread import EngineThread, closed_error
from engine._offline.failure import Failure

Item = TypeVar("Item")
Result = TypeVar("Result")

_MAX_LOGGED_FAILURES = 10

log = logging.getLogger("foveal")


class Call(Generic[Item, Result]):
    """One call of `LLM`. `answer` takes an item's index and the item, and runs on the loop."""

    def __init__(
        self, thread: EngineThread, answer: Callable[[int, Item], Awaitable[Result]], bar: Any
    ) -> None:
        self._thread = thread
        self._answer = answer
        self._bar = bar
        # The caller has the loop put each index and item here, and None to end the call.
        self._inbox: asyncio.Queue[tuple[int, Item] | None] = asyncio.Queue()
        # The loop puts each index and result here, and None when its side of the call has ended.
        self._finished: SimpleQueue[tuple[int, Result | Failure] | None] = SimpleQueue()
        self._results: list[Any] = []
        self._num_finished = 0
        self._num_failed = 0

    def run(self, items: Iterable[Item], max_pending: int) -> list[Result | Failure]:
        """Return the results. Only `max_pending` items are read ahead of those that have finished.

        Any exception here, such as Ctrl-C's, aborts the items under way before it is raised.
        """
        task = None
        try:
            task = self._thread.start_task(self._answer_all)
            task.add_done_callback(lambda _: self._finished.put(None))
            self._send_and_collect(items, max_pending)
        finally:
            self._send(None)
            if task is not None:
                wait([task])

        if not task.cancelled():
            task.result()  # This raises if a bug has ended the task early.
        if self._num_finished < len(self._results):
            raise closed_error()
        if self._num_failed:
            self._warn(
                f"{self._num_failed:,} of {len(self._results):,} items failed, "
                "and each has a Failure in place of its result"
            )
        return self._results

    def _send_and_collect(self, items: Iterable[Item], max_pending: int) -> None:
        """Return once every item has its result, or once the loop's side has ended."""
        for index, item in enumerate(items):
            self._results.append(None)
            self._send((index, item))
            # A slow generator must not leave the bar behind, so what is ready is taken too.
            while self._num_pending() >= max_pending or not self._finished.empty():
                if not self._collect_one():
                    return
        while self._num_pending():
            if not self._collect_one():
                return

    def _send(self, message: tuple[int, Item] | None) -> None:
        self._thread.call_soon(partial(self._inbox.put_nowait, message))

    def _num_pending(self) -> int:
        return len(self._results) - self._num_finished

    def _collect_one(self) -> bool:
        """Wait for a result and keep it. Return False if no more will come."""
        finished = self._finished.get()
        if finished is None:
            return False
        index, result = finished
        self._results[index] = result
        self._num_finished += 1
        if isinstance(result, Failure):
            self._num_failed += 1
            self._bar.set_postfix(failed=self._num_failed, refresh=False)
            if self._num_failed <= _MAX_LOGGED_FAILURES:
                self._warn(f"Item {index} failed: {type(result.error).__name__}: {result.error}")
        self._bar.update()
        return True

    def _warn(self, message: str) -> None:
        with self._bar.external_write_mode(file=sys.stderr):
            log.warning("%s", message)

    # Everything below runs on the event loop.

    async def _answer_all(self) -> None:
        """Start a task for each item. The end of the call cancels those that still run."""
        async with anyio.create_task_group() as tasks:
            while message := await self._inbox.get():
                tasks.start_soon(self._answer_one, *message)
            tasks.cancel_scope.cancel()

    async def _answer_one(self, index: int, item: Item) -> None:
        result: Result | Failure
        try:
            result = await self._answer(index, item)
        except EngineError as error:
            # Through their frames, these two would keep the item's media for as long as the list.
            error.__traceback__ = None
            error.__context__ = None
            result = Failure(index, error)
        self._finished.put((index, result))
