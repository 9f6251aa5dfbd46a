"""Routes every gRPC call to its method, on the event loop."""

from collections.abc import Mapping

from grpc import StatusCode

from engine import Engine
from frontends._server.auth import ANONYMOUS_TENANT, tenant_scope
from frontends._server.grpc.call_report import CallReport
from frontends._server.grpc.calls import Call, CallResources, Method
from frontends._server.grpc.errors import GrpcStatus, Refusal
from frontends._server.grpc.raw_call import RawCall
from frontends._server.metrics import ServerMetrics
from frontends._server.notices import collecting
from frontends._server.reports import SERVER_TIMING, Tracer
from media import Pool


class Dispatcher:
    """Checks each call's API key, runs its method, and records its metrics and its log line."""

    def __init__(
        self,
        engine: Engine,
        pool: Pool,
        methods: Mapping[str, Method],
        metrics: ServerMetrics,
        tracer: Tracer | None,
    ) -> None:
        self._engine = engine
        self._resources = CallResources(engine, pool, tracer)
        self._methods = methods
        self._metrics = metrics

    async def handle(self, raw_call: RawCall) -> GrpcStatus:
        """Serve one call, and return the status that ends it."""
        call = Call(self._resources, raw_call)
        route = raw_call.path if raw_call.path in self._methods else None
        report = CallReport(self._resources.tracer, raw_call, raw_call.id, route)
        try:
            with report:
                await self._run_method(call, raw_call)
            return report.succeed()
        except Exception as error:
            return report.fail(error)
        finally:
            server_timing = report.server_timing()
            if server_timing:
                raw_call.trailers[SERVER_TIMING] = server_timing
            # Gateways poll several methods, so only inference calls are logged by default.
            report.finish_call(is_routine=not call.is_inference)
            self._metrics.record_reply(route, report.status, report.seconds)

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
