"""Routes every gRPC call to its method, on the event loop."""

import logging
import time
from collections.abc import Mapping

from grpc import StatusCode

from engine import Engine
from frontends._server.auth import ANONYMOUS_TENANT, tenant_scope
from frontends._server.errors import redact_for_log
from frontends._server.grpc.calls import Call, CallResources, Method
from frontends._server.grpc.errors import GrpcStatus, Refusal, status_of
from frontends._server.grpc.raw_call import RawCall
from frontends._server.metrics import ServerMetrics
from frontends._server.notices import collecting
from media import Pool

log = logging.getLogger("foveal")


class Dispatcher:
    """Checks each call's API key, runs its method, and records its metrics and its log line."""

    def __init__(
        self, engine: Engine, pool: Pool, methods: Mapping[str, Method], metrics: ServerMetrics
    ) -> None:
        self._engine = engine
        self._resources = CallResources(engine, pool)
        self._methods = methods
        self._metrics = metrics

    async def handle(self, raw_call: RawCall) -> GrpcStatus:
        """Serve one call, and return the status that ends it."""
        start_time = time.monotonic()
        call = Call(self._resources, raw_call)
        outcome = "disconnected"  # This stays if the call is cancelled.
        note = ""
        try:
            await self._run_method(call, raw_call)
            outcome = "OK"
            return GrpcStatus(StatusCode.OK)
        except Exception as error:
            status = status_of(error)
            outcome = status.code.name
            note = redact_for_log(error, status.message)
            return status
        finally:
            seconds = time.monotonic() - start_time
            path = raw_call.path
            route = path if path in self._methods else None
            self._metrics.record_reply(route, outcome, seconds)
            # Gateways poll several methods, so only inference calls are logged by default.
            level = logging.INFO if call.is_inference else logging.DEBUG
            log.log(
                level, "%s gRPC %r %s %.3fs %s", raw_call.id, path[:100], outcome, seconds, note
            )

    async def _run_method(self, call: Call, raw_call: RawCall) -> None:
        method = self._methods.get(raw_call.path)
        if method is None:
            raise Refusal(StatusCode.UNIMPLEMENTED, "this method is not served")
        tenant = ANONYMOUS_TENANT if method.probe else call.require_key()
        with tenant_scope(self._engine, tenant), collecting() as notices:
            reply = await method.handle(call)
        raw_call.trailers.update(notices.headers())
        if reply is not None:
            await call.write(reply)
