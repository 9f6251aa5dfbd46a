"""Runs grpcio on a thread of its own, and carries each call's bytes to and from our loop.

grpcio needs asyncio, and our loop may be trio's. Nothing on that thread touches the engine.
"""

import asyncio
import logging
import threading
import uuid
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.lowlevel
import anyio.to_thread
import grpc
from anyio.abc import TaskGroup

from engine import Settings, StartupError
from media import loop_caller

T = TypeVar("T")
Status = tuple[grpc.StatusCode, str]
Context = grpc.aio.ServicerContext[bytes, bytes]

_LAST_REPLIES = 1.0  # seconds for clients to read what the drain left them
_LOOKS = 10  # at each call in a `client_timeout`

log = logging.getLogger("foveal")


class Wire:
    """One call as bytes, for use on our loop. It is made on grpcio's."""

    def __init__(self, path: str, context: Context, call_soon: Callable[..., None]) -> None:
        self.path = path
        self.id = uuid.uuid4().hex
        self.metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        self.trailers = {"x-request-id": self.id}
        self.ended: Future[Status] = Future()
        self.ended.set_running_or_notify_cancel()  # so that only `run` can end it
        self._scope: anyio.CancelScope | None = None
        self._gone = self._begun = False
        self._last_words: Status = grpc.StatusCode.CANCELLED, ""
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._call_soon = call_soon
        self._writing = asyncio.Lock()  # grpcio takes one write at a time
        self._unread_for: int | None = None  # looks since the pending write began, if there is one

    async def run(self, answer: Callable[["Wire"], Awaitable[Status]]) -> None:
        if not self._gone:
            with anyio.CancelScope() as self._scope:
                self.ended.set_result(await answer(self))
            if not self.ended.done():
                self.ended.set_result(self._last_words)

    async def receive(self) -> bytes | None:
        """None once the client has sent its last message."""
        data = await self._there(self._context.read())
        return data if isinstance(data, bytes) else None

    async def send(self, data: bytes) -> None:
        """Waits while the client's flow-control window is full."""
        self._unread_for = 0
        await self._there(self._write(data))
        self._unread_for = None

    def look(self) -> None:
        """End the call if its client has long read nothing."""
        if self._unread_for is not None:
            self._unread_for += 1
            if self._unread_for > _LOOKS:
                words = "the reply was not read (client_timeout)"
                self._last_words = grpc.StatusCode.DEADLINE_EXCEEDED, words
                self.hang_up()

    def hang_up(self) -> None:
        self._gone = True
        if self._scope is not None:
            self._scope.cancel()

    async def _write(self, data: bytes) -> None:
        async with self._writing:
            if not self._begun:  # sent with a write that is stuck, it would hold the status up
                self._begun = True
                await self._context.send_initial_metadata(())
            await self._context.write(data)

    async def _there(self, work: Coroutine[Any, Any, T]) -> T:
        done = anyio.Event()
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        future.add_done_callback(lambda _: self._call_soon(done.set))
        await done.wait()
        if future.cancelled() or future.exception():  # grpcio fails only once the call is over
            self.hang_up()
            await anyio.sleep_forever()
        return future.result()


class Transport(grpc.GenericRpcHandler):
    """Calls `answer` on our loop for every call, and cancels it if the client leaves."""

    def __init__(self, settings: Settings, answer: Callable[[Wire], Awaitable[Status]]) -> None:
        self._settings = settings
        self._answer = answer
        self._call_soon = loop_caller()
        self._stop: Future[None] = Future()
        self._arrivals: deque[Wire] = deque()
        self._arrived = anyio.Event()
        self._open: set[Wire] = set()

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        started: Future[None] = Future()
        thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="foveal-grpcio", daemon=True
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._accept, tasks)
            tasks.start_soon(self._watch)
            thread.start()
            try:
                error = await anyio.to_thread.run_sync(started.exception)
                if error is None:
                    yield
            finally:
                self._stop.set_result(None)
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(thread.join)
                tasks.cancel_scope.cancel()
        if error is not None:
            raise StartupError(f"grpc_port: {error}")

    async def _serve(self, started: Future[None]) -> None:
        host, port = self._settings.grpc_host, self._settings.grpc_port
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        options = {
            "grpc.max_receive_message_length": min(self._settings.max_body_bytes, 2**31 - 1),
            "grpc.so_reuseport": 0,  # or a second server would silently take half of the calls
            "grpc.max_allowed_incoming_connections": min(self._settings.max_connections, 2**31 - 1),
            "grpc.max_concurrent_streams": min(4 * self._settings.max_requests + 100, 2**31 - 1),
            # What a call may send before we ask for it. Left to grow, this reaches many MiB.
            "grpc.http2.bdp_probe": 0,
            "grpc.http2.lookahead_bytes": 1 << 16,
            # Gateways ping idle connections, for which the default is to hang up on them.
            "grpc.keepalive_permit_without_calls": 1,
            "grpc.http2.min_ping_interval_without_data_ms": 1000,
            "grpc.http2.max_ping_strikes": 0,
        }
        try:
            server = grpc.aio.server(handlers=[self], options=list(options.items()))
            server.add_insecure_port(address)
            await server.start()
        except Exception as error:
            started.set_exception(error)
            return
        log.info("Serving gRPC on %s", address)
        started.set_result(None)
        await asyncio.wrap_future(self._stop)
        await server.stop(_LAST_REPLIES)

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        # On the wire, every kind of call is two streams. Served as such, a request is not taken
        # in until we ask for it, which is after its key has been checked.
        return grpc.stream_stream_rpc_method_handler(partial(self._carry, details.method))

    async def _carry(self, path: str, _: object, context: Context) -> None:
        wire = Wire(path, context, self._call_soon)
        self._call_soon(partial(self._arrive, wire))
        try:
            code, message = await asyncio.wrap_future(wire.ended)
        except asyncio.CancelledError:
            self._call_soon(wire.hang_up)
            raise
        context.set_trailing_metadata(tuple(wire.trailers.items()))
        context.set_code(code)
        context.set_details(message)

    def _arrive(self, wire: Wire) -> None:
        """A bare callback may wake a task, but anyio does not let it start one."""
        self._arrivals.append(wire)
        self._arrived.set()

    async def _accept(self, tasks: TaskGroup) -> None:
        while True:
            await self._arrived.wait()
            self._arrived = anyio.Event()
            while self._arrivals:
                tasks.start_soon(self._run_call, self._arrivals.popleft())
                await anyio.lowlevel.checkpoint()  # a crowd must not fill one turn of the loop

    async def _run_call(self, wire: Wire) -> None:
        self._open.add(wire)
        try:
            await wire.run(self._answer)
        finally:
            self._open.remove(wire)

    async def _watch(self) -> None:
        """One task for all, so that a write needs no timer."""
        while True:
            await anyio.sleep(self._settings.client_timeout / _LOOKS)
            for wire in self._open:
                wire.look()
