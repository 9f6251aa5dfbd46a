"""Runs grpcio on a thread of its own, and hands each call to the server's event loop.

grpcio needs asyncio, and the server's loop may be trio's. Nothing on grpcio's thread touches the
engine.
"""

import asyncio
import logging
import threading
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import anyio
import anyio.lowlevel
import anyio.to_thread
import grpc
from anyio.abc import TaskGroup

from engine import Settings, StartupError
from frontends._server.grpc.raw_call import (
    CHECKS_PER_TIMEOUT,
    CallHandler,
    RawCall,
    ServicerContext,
)
from media import loop_caller

# After the drain, clients have this long to read their last replies.
_SHUTDOWN_GRACE_SECONDS = 1.0
_MAX_INT32 = 2**31 - 1

log = logging.getLogger("foveal")


class Transport(grpc.GenericRpcHandler):
    """Calls `handle` on the server's loop for every call, and cancels it if the client leaves."""

    def __init__(self, settings: Settings, handle: CallHandler) -> None:
        self._settings = settings
        self._handle = handle
        self._call_soon = loop_caller()
        self._stop_requested: Future[None] = Future()
        self._new_calls: deque[RawCall] = deque()
        self._has_new_calls = anyio.Event()
        self._running_calls: set[RawCall] = set()

    # The following methods run on the server's loop.

    @asynccontextmanager
    async def run(self) -> AsyncIterator[None]:
        """Serve within the block, or raise `StartupError` if grpcio cannot start."""
        started: Future[None] = Future()
        thread = threading.Thread(
            target=lambda: asyncio.run(self._serve(started)), name="foveal-grpcio", daemon=True
        )
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._start_new_calls, tasks)
            tasks.start_soon(self._watch_for_stalls)
            thread.start()
            try:
                error = await anyio.to_thread.run_sync(started.exception)
                if error is None:
                    yield
            finally:
                self._stop_requested.set_result(None)
                with anyio.CancelScope(shield=True):
                    await anyio.to_thread.run_sync(thread.join)
                tasks.cancel_scope.cancel()
        # This is raised outside the task group, which would wrap it in an exception group.
        if error is not None:
            raise StartupError(f"grpc_port: {error}")

    def _enqueue(self, raw_call: RawCall) -> None:
        """Queue a call for `_start_new_calls`, as anyio lets no plain callback start a task."""
        self._new_calls.append(raw_call)
        self._has_new_calls.set()

    async def _start_new_calls(self, tasks: TaskGroup) -> None:
        while True:
            await self._has_new_calls.wait()
            self._has_new_calls = anyio.Event()
            while self._new_calls:
                tasks.start_soon(self._run_call, self._new_calls.popleft())
                # A burst of calls must not fill one iteration of the loop.
                await anyio.lowlevel.checkpoint()

    async def _run_call(self, raw_call: RawCall) -> None:
        self._running_calls.add(raw_call)
        try:
            await raw_call.run(self._handle)
        finally:
            self._running_calls.remove(raw_call)

    async def _watch_for_stalls(self) -> None:
        """Check all calls until cancelled. With this one task, no write needs a timer."""
        while True:
            await anyio.sleep(self._settings.client_timeout / CHECKS_PER_TIMEOUT)
            for raw_call in self._running_calls:
                raw_call.cancel_if_stalled()

    # The following methods run on grpcio's thread.

    async def _serve(self, started: Future[None]) -> None:
        """Run grpcio's server until a stop is requested, and report its start in `started`."""
        host = self._settings.grpc_host
        port = self._settings.grpc_port
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        options = _server_options(self._settings)
        try:
            server = grpc.aio.server(handlers=[self], options=list(options.items()))
            server.add_insecure_port(address)
            await server.start()
        except Exception as error:
            started.set_exception(error)
            return
        log.info("Serving gRPC on %s", address)
        started.set_result(None)
        await asyncio.wrap_future(self._stop_requested)
        await server.stop(_SHUTDOWN_GRACE_SECONDS)

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any]":
        """Return grpcio's handler for a new call, whatever its method."""
        # On the wire, every kind of call is two streams. Served as such, a request is not taken
        # in until we ask for it, which is after its key has been checked.
        return grpc.stream_stream_rpc_method_handler(partial(self._hand_over, details.method))

    async def _hand_over(self, path: str, _requests: object, context: ServicerContext) -> None:
        """Pass a call to the server's loop, and end it with the status that comes back."""
        raw_call = RawCall(path, context, self._call_soon)
        self._call_soon(partial(self._enqueue, raw_call))
        try:
            status = await asyncio.wrap_future(raw_call.final_status)
        except asyncio.CancelledError:
            self._call_soon(raw_call.cancel)
            raise
        context.set_trailing_metadata(tuple(raw_call.trailers.items()))
        context.set_code(status.code)
        context.set_details(status.message)


def _server_options(settings: Settings) -> dict[str, int]:
    return {
        "grpc.max_receive_message_length": min(settings.max_body_bytes, _MAX_INT32),
        # With port reuse, a second server would silently take half of the calls.
        "grpc.so_reuseport": 0,
        "grpc.max_allowed_incoming_connections": min(settings.max_connections, _MAX_INT32),
        "grpc.max_concurrent_streams": min(4 * settings.max_requests + 100, _MAX_INT32),
        # These limit what a call may send before we ask for it, which would grow to many MiB.
        "grpc.http2.bdp_probe": 0,
        "grpc.http2.lookahead_bytes": 1 << 16,
        # Gateways ping idle connections, and by default grpcio disconnects them for it.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": 1000,
        "grpc.http2.max_ping_strikes": 0,
    }
