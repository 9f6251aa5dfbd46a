"""Carries one gRPC call's bytes between grpcio's thread and the server's event loop."""

import asyncio
import uuid
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import Any, TypeVar

import anyio
import grpc

from frontends._server.grpc.errors import GrpcStatus

T = TypeVar("T")
ServicerContext = grpc.aio.ServicerContext[bytes, bytes]
CallHandler = Callable[["RawCall"], Awaitable[GrpcStatus]]

# `cancel_if_stalled` must be called this many times in each `client_timeout`.
CHECKS_PER_TIMEOUT = 10


class RawCall:
    """Reads and writes one call's messages as bytes.

    It is created on grpcio's loop, and its public methods are for the server's loop. `call_soon`
    schedules a callback on the server's loop from any thread.
    """

    def __init__(self, path: str, context: ServicerContext, call_soon: Callable[..., None]) -> None:
        self.path = path
        self.id = uuid.uuid4().hex
        self.metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        self.trailers = {"x-request-id": self.id}
        self.final_status: Future[GrpcStatus] = Future()
        # A running future cannot be cancelled, so only `run` can complete it.
        self.final_status.set_running_or_notify_cancel()
        self._call_soon = call_soon

        # These belong to the server's loop.
        self._cancel_scope: anyio.CancelScope | None = None
        self._cancelled = False
        self._status_if_cancelled = GrpcStatus(grpc.StatusCode.CANCELLED)
        # This counts the checks since the pending write began, and is None without one.
        self._num_stalled_checks: int | None = None

        # These belong to grpcio's loop.
        self._context = context
        self._grpcio_loop = asyncio.get_running_loop()
        self._write_lock = asyncio.Lock()  # grpcio takes one write at a time.
        self._sent_initial_metadata = False

    async def run(self, handle: CallHandler) -> None:
        """Run `handle` until it returns or the call is cancelled, and set `final_status`."""
        if self._cancelled:
            return
        self._cancel_scope = anyio.CancelScope()
        with self._cancel_scope:
            status = await handle(self)
            self.final_status.set_result(status)
        if not self.final_status.done():
            self.final_status.set_result(self._status_if_cancelled)

    async def receive(self) -> bytes | None:
        """Return the next message, or None once the client has sent its last."""
        data = await self._run_on_grpcio_loop(self._context.read())
        return data if isinstance(data, bytes) else None

    async def send(self, data: bytes) -> None:
        """Send a message, and wait while the client's flow-control window is full."""
        self._num_stalled_checks = 0
        await self._run_on_grpcio_loop(self._write(data))
        self._num_stalled_checks = None

    def cancel_if_stalled(self) -> None:
        """End the call if one write has waited for the client for `client_timeout`."""
        if self._num_stalled_checks is None:
            return
        self._num_stalled_checks += 1
        if self._num_stalled_checks > CHECKS_PER_TIMEOUT:
            self._status_if_cancelled = GrpcStatus(
                grpc.StatusCode.DEADLINE_EXCEEDED, "the reply was not read (client_timeout)"
            )
            self.cancel()

    def cancel(self) -> None:
        """Cancel the call's handler, or keep it from starting."""
        self._cancelled = True
        if self._cancel_scope is not None:
            self._cancel_scope.cancel()

    async def _write(self, data: bytes) -> None:
        async with self._write_lock:
            if not self._sent_initial_metadata:
                # If the metadata went with a write that is stuck, it would hold up the status.
                self._sent_initial_metadata = True
                await self._context.send_initial_metadata(())
            await self._context.write(data)

    async def _run_on_grpcio_loop(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Return the coroutine's result. If it fails, cancel the call and never return."""
        done = anyio.Event()
        future = asyncio.run_coroutine_threadsafe(coroutine, self._grpcio_loop)
        future.add_done_callback(lambda _: self._call_soon(done.set))
        await done.wait()
        if future.cancelled() or future.exception():  # grpcio fails only once the call is over.
            self.cancel()
            await anyio.sleep_forever()
        return future.result()
