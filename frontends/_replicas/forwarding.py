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
from frontends._replicas.config import index_in_id
from frontends._replicas.delivery import Delivery, KeptBodies
from frontends._replicas.replica import Replica
from frontends._replicas.request_reader import read_request
from frontends._replicas.routing import Router
from frontends._replicas.supervisor import Supervisor
from frontends._server.connections import AsyncioConnection

# A request is sent again only once, as it may be what has killed the replica.
_MAX_SENDS = 2
_BUSY_STATUSES = (429, 503)
_OWN_HEADERS = (b"date", b"server", b"x-request-id")  # The parent's server writes these.


class Forwarder:
    """The endpoint of every route that a replica answers. Being cancelled cancels it there too."""

    def __init__(self, supervisor: Supervisor) -> None:
        self._supervisor = supervisor
        self._router = Router()
        # This is a quarter of the parent's budget, which is that of all replicas together.
        budgets = [replica.config.settings.media_memory_bytes for replica in supervisor.replicas]
        self._kept_bodies = KeptBodies(sum(budgets) // 4)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        if self._supervisor.state != "ready":
            raise self._supervisor.refusal()
        async with AsyncExitStack() as stack:
            reply = await self._start(request, stack)
            await _relay(request, reply, send)

    async def _start(self, request: Request, stack: AsyncExitStack) -> ReplicaCall:
        """Return the call whose reply the client is to get, which is open until `stack` closes.

        The body is kept until then at most, so that it can go to another replica.
        """
        with ExitStack() as memory_scope:
            set_reserved_bytes = memory_scope.enter_context(request.state.engine.hold_memory())
            outgoing, hints = await read_request(request, set_reserved_bytes)
            delivery = Delivery(outgoing, hints, stack, self._kept_bodies, set_reserved_bytes)
            memory_scope.callback(delivery.drop_body)
            request.state.is_routine = True  # From here on, the replica logs the request.
            try:
                if hints.stored_ids:
                    timeout = request.state.settings.request_timeout or math.inf
                    return await self._call_owner(delivery, timeout)
                if hints.is_stop:
                    await self._call_all(outgoing)
                return await self._call_any(delivery)
            except Exception:
                request.state.is_routine = False
                raise

    async def _call_any(self, delivery: Delivery) -> ReplicaCall:
        """Call the best replica, and another if that one is full or fails before it replies."""
        tried: set[Replica] = set()
        while delivery.num_sends < _MAX_SENDS and delivery.has_body:
            untried = [replica for replica in self._supervisor.replicas if replica not in tried]
            serving = [replica for replica in untried if replica.is_serving]
            if not serving:
                break
            ready = [replica for replica in serving if replica.state == "ready"]
            replica = self._router.choose(ready or serving, delivery.hints.hashes)
            tried.add(replica)
            is_last = len(serving) == 1 or delivery.num_sends == _MAX_SENDS - 1
            reply = await delivery.try_on(replica, () if is_last else _BUSY_STATUSES)
            if reply is not None:
                return reply
        if self._supervisor.is_closing:
            raise self._supervisor.refusal()
        raise UnavailableError("the request's replica has stopped, and no other could take it")

    async def _call_owner(self, delivery: Delivery, timeout: float) -> ReplicaCall:
        """Call the replica that has stored what the request names, once it is serving."""
        *others, last = self._possible_owners(delivery.hints.stored_ids)
        for replica in others:
            await self._wait_for_restart(replica, timeout)
            reply = await delivery.try_on(replica, [404], needs_body_again=True)
            if reply is not None:
                return reply
        await self._wait_for_restart(last, timeout)
        reply = await delivery.try_on(last, ())
        if reply is None:
            raise UnavailableError("the replica that stores this conversation has stopped")
        return reply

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
                    async with call(replica.config.socket_path, outgoing):
                        pass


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
