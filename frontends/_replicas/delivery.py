"""Holds a request in the parent while it is tried on replicas. It runs on the event loop."""

from collections.abc import Callable, Container
from contextlib import AsyncExitStack

from engine import OverloadedError
from frontends._replicas.call import (
    HttpRequest,
    NotListeningError,
    ReplicaCall,
    ReplicaLostError,
    call,
)
from frontends._replicas.replica import Replica
from frontends._replicas.request_reader import RoutingHints


class KeptBodies:
    """Bounds the bodies that have been sent, and are kept in case their replica fails.

    A reply that is not streamed begins only at its end. Without a bound, the bodies of running
    requests would fill the parent's budget, and keep new requests from idle replicas.
    """

    def __init__(self, max_bytes: int) -> None:
        self.num_free_bytes = max_bytes


class Delivery:
    """One request on its way to a replica. A call that is returned stays open with `stack`."""

    def __init__(
        self,
        request: HttpRequest,
        hints: RoutingHints,
        stack: AsyncExitStack,
        kept_bodies: KeptBodies,
        set_reserved_bytes: Callable[[int], None],
    ) -> None:
        self.request = request
        self.hints = hints
        self.num_sends = 0
        self.has_body = True
        self._stack = stack
        self._kept_bodies = kept_bodies
        self._set_reserved_bytes = set_reserved_bytes
        self._num_kept_bytes = 0

    async def try_on(
        self, replica: Replica, retried_statuses: Container[int], *, needs_body_again: bool = False
    ) -> ReplicaCall | None:
        """Return the replica's call, or None if it has failed or another replica should be tried.

        A reply with one of `retried_statuses` is discarded, unless the body is no longer kept.
        """

        def on_sent() -> None:
            if not needs_body_again:
                self._keep_or_drop_body()

        async with AsyncExitStack() as attempt:
            attempt.enter_context(replica.counting_request())
            replica.recent.add(self.hints.hashes)
            try:
                opening = call(replica.config.socket_path, self.request, on_sent)
                reply = await attempt.enter_async_context(opening)
            except NotListeningError as error:
                if error.is_out_of_files:
                    raise OverloadedError(f"{error}; raise the limit (ulimit -n)") from None
                return None
            except ReplicaLostError:
                self.num_sends += 1
                return None
            self.num_sends += 1
            if reply.status in retried_statuses and self.has_body:
                return None
            self._stack.push_async_exit(attempt.pop_all())
            return reply

    def drop_body(self) -> None:
        """Free the body, after which the request cannot be sent again."""
        self.has_body = False
        self.request.body.clear()
        self._set_reserved_bytes(0)
        self._kept_bodies.num_free_bytes += self._num_kept_bytes
        self._num_kept_bytes = 0

    def _keep_or_drop_body(self) -> None:
        if self._num_kept_bytes:
            return
        num_bytes = sum(map(len, self.request.body))
        if num_bytes > self._kept_bodies.num_free_bytes:
            self.drop_body()
            return
        self._kept_bodies.num_free_bytes -= num_bytes
        self._num_kept_bytes = num_bytes
