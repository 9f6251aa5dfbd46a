"""Runs grpcio on a thread of its own, and carries each call's bytes to and from our loop.

grpcio needs asyncio, and our loop may be trio's. Nothing on that thread touches the engine.
"""

import asyncio
import logging
import threading
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import anyio
import anyio.to_thread
import grpc
from anyio.abc import TaskGroup

from engine import Settings, StartupError
from media import loop_caller

T = TypeVar("T")
Status = tuple[grpc.StatusCode, str]
Context = grpc.aio.ServicerContext[bytes, bytes]

_LAST_REPLIES = 1.0  # seconds for clients to read what the drain left them

log = logging.getLogger("foveal")


class Wire:
    """One call as bytes, for use on our loop. It is made on grpcio's."""

    def __init__(self, path: str, context: Context, call_soon: Callable[..., None]) -> None:
        self.path = path
        self.metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        self.scope: anyio.CancelScope | None = None
        self._context = context
        self._loop = asyncio.get_running_loop()
        self._call_soon = call_soon
        self._writing = asyncio.Lock()  # grpcio takes one write at a time

    async def receive(self) -> bytes | None:
        """None once the client has sent its last message."""
        data = await self._there(self._context.read())
        return data if isinstance(data, bytes) else None

    async def send(self, data: bytes) -> None:
        """Waits while the client's flow-control window is full."""
        await self._there(self._write(data))

    def hang_up(self) -> None:
        if self.scope is not None:
            self.scope.cancel()

    async def _write(self, data: bytes) -> None:
        async with self._writing:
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
        self._tasks: TaskGroup

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        started: Future[None] = Future()
        thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="foveal-grpcio", daemon=True
        )
        async with anyio.create_task_group() as self._tasks:
            thread.start()
            try:
                error = await anyio.to_thread.run_sync(started.exception)
                if error is None:
                    yield
            finally:
                self._stop.set_result(None)
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(thread.join)
                self._tasks.cancel_scope.cancel()
        if error is not None:
            raise StartupError(f"grpc_port: {error}")

    async def _serve(self, started: Future[None]) -> None:
        host, port = self._settings.grpc_host, self._settings.grpc_port
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        options = {
            "grpc.max_receive_message_length": min(self._settings.max_body_bytes, 2**31 - 1),
            "grpc.so_reuseport": 0,  # or a second server would silently take half of the calls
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
        ended: Future[Status] = Future()
        ended.set_running_or_notify_cancel()  # so that only our loop can end it
        self._call_soon(partial(self._begin, wire, ended))
        try:
            code, message = await asyncio.wrap_future(ended)
        except asyncio.CancelledError:
            self._call_soon(wire.hang_up)  # callbacks keep their order, so this follows `_begin`
            raise
        context.set_code(code)
        context.set_details(message)

    def _begin(self, wire: Wire, ended: Future[Status]) -> None:
        wire.scope = scope = anyio.CancelScope()

        async def answer() -> None:
            status = (grpc.StatusCode.CANCELLED, "")
            with scope:
                status = await self._answer(wire)
            ended.set_result(status)

        with suppress(RuntimeError):  # the server has stopped
            self._tasks.start_soon(answer)
