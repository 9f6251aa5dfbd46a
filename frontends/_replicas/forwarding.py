"""Forwards a request to a replica, and the reply's bytes to the client, on the parent's loop."""

import math
from collections.abc import Sequence
from contextlib import AsyncExitStack, ExitStack, suppress

import anyio
from starlette.requests import Request
from starlette.types import Receive, Scope, Send

from engine import DeadlineError, UnavailableError
from frontends._replicas.call import (
    HttpRequest,
    NotListeningError,
    ReplicaCall,
    ReplicaLostError,
    call,
)
from frontends._replicas.intake import Clues, read_request
from frontends._replicas.order import index_in_id
from frontends._replicas.replica import Replica
from frontends._replicas.routing import Router
from frontends._replicas.supervisor import Supervisor
from frontends._server.connections import AsyncioConnection

# A request is sent again only once, as it may be what has killed the replica.
_MAX_DELIVERIES = 2
_OWN_HEADERS = (b"date", b"server", b"x-request-id")  # The parent's server writes these.


class Forwarder:
    """The endpoint of every route that a replica answers. Being cancelled cancels it there too."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._router = Router()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if self._supervisor.state != "ready":
            raise self._supervisor.refusal()
        async with AsyncExitStack() as stack:
            reply = await self._start(request, stack)
            await _relay(request, reply, send)

    async def _start(self, request: Request, stack: AsyncExitStack) -> ReplicaCall:
        """Return the call whose reply the client is to get, which is open until `stack` closes.

        The body is kept until then, so that it can go to another replica, and no longer.
        """
        with ExitStack() as memory_scope:
            set_reserved_bytes = memory_scope.enter_context(request.state.engine.hold_memory())
            outgoing, clues = await read_request(request, set_reserved_bytes)
            memory_scope.callback(outgoing.body.clear)
            request.state.is_routine = True  # From here on, the replica logs the request.
            try:
                if clues.stored_ids:
                    timeout = request.state.settings.request_timeout or math.inf
                    return await self._call_owner(outgoing, clues, stack, timeout)
                if clues.is_stop:
                    await self._call_all(outgoing)
                return await self._call_any(outgoing, clues, stack)
            except Exception:
                request.state.is_routine = False
                raise

    async def _call_any(
        self, outgoing: HttpRequest, clues: Clues, stack: AsyncExitStack
    ) -> ReplicaCall:
        """Call the best replica, and another if that one fails before its reply has begun."""
        tried: set[Replica] = set()
        num_deliveries = 0
        while num_deliveries < _MAX_DELIVERIES:
            untried = [replica for replica in self._supervisor.replicas if replica not in tried]
            ready = [replica for replica in untried if replica.state == "ready"]
            candidates = ready or [replica for replica in untried if replica.is_serving]
            if not candidates:
                break
            replica = self._router.choose(candidates, clues.pieces)
            tried.add(replica)
            with suppress(NotListeningError):
                reply = await _try_call(replica, outgoing, clues, stack, unwanted_status=503)
                if reply is not None:
                    return reply
                num_deliveries += 1
        if self._supervisor.is_closing:
            raise self._supervisor.refusal()
        raise UnavailableError("the replicas that could take the request have stopped")

    async def _call_owner(
        self, outgoing: HttpRequest, clues: Clues, stack: AsyncExitStack, timeout: float
    ) -> ReplicaCall:
        """Call the replica that has stored what the request names, once it is serving."""
        owners = self._possible_owners(clues.stored_ids)
        for owner in owners:
            await self._wait_for_restart(owner, timeout)
            # The last one's 404 is the answer, if no replica has it.
            unwanted_status = None if owner is owners[-1] else 404
            with suppress(NotListeningError):
                reply = await _try_call(owner, outgoing, clues, stack, unwanted_status)
                if reply is not None:
                    return reply
        raise UnavailableError("the replica that stores this conversation has stopped")

    def _possible_owners(self, stored_ids: Sequence[str]) -> Sequence[Replica]:
        """Return the replica that an id names, or all of them for ids that the client chose."""
        replicas = self._supervisor.replicas
        for stored_id in stored_ids:
            index = index_in_id(stored_id)
            if index is not None and index < len(replicas):
                return [replicas[index]]
        return replicas

    async def _wait_for_restart(self, replica: Replica, timeout: float) -> None:
        supervisor = self._supervisor
        with anyio.move_on_after(timeout) as timer:
            await supervisor.wait_until(
                lambda: replica.state not in ("stopping", "loading") or supervisor.is_closing
            )
        if timer.cancelled_caught:
            raise DeadlineError("its replica took too long to restart (request_timeout)")
        if supervisor.is_closing:
            raise supervisor.refusal()

    async def _call_all(self, outgoing: HttpRequest) -> None:
        """Send the request to each replica that has requests running, and discard the replies."""
        for replica in self._supervisor.replicas:
            if replica.requests:
                with suppress(NotListeningError, ReplicaLostError):
                    async with call(replica.order.socket_path, outgoing):
                        pass


async def _try_call(
    replica: Replica,
    outgoing: HttpRequest,
    clues: Clues,
    stack: AsyncExitStack,
    unwanted_status: int | None,
) -> ReplicaCall | None:
    """Return a call that stays open with `stack`, unless it is lost or has the unwanted status."""
    async with AsyncExitStack() as attempt:
        attempt.enter_context(replica.counting_request())
        replica.recent.add(clues.pieces)
        try:
            reply = await attempt.enter_async_context(call(replica.order.socket_path, outgoing))
        except ReplicaLostError:
            return None
        if reply.status == unwanted_status:
            return None
        stack.push_async_exit(attempt.pop_all())
        return reply


async def _relay(request: Request, reply: ReplicaCall, send: Send) -> None:
    """Pass the reply on as it arrives. If its replica dies, the client sees it break off."""
    values = dict(reply.headers)
    if b"x-request-id" in values:
        request.state.request_id = values[b"x-request-id"].decode("latin-1")
    headers = [(name, value) for name, value in reply.headers if name not in _OWN_HEADERS]
    await send({"type": "http.response.start", "status": reply.status, "headers": headers})

    is_chunked = request.scope["http_version"] == "1.1" and b"content-length" not in values
    if is_chunked:
        connection: AsyncioConnection = request.state.connection
        reply.try_forward = connection.try_write_chunk
    try:
        while data := await reply.read():
            await send({"type": "http.response.body", "body": data, "more_body": True})
    except ReplicaLostError:
        request.state.is_routine = False
        request.state.note = "its replica broke off the reply"
        return
    await send({"type": "http.response.body"})
