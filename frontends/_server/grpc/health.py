"""Serves the standard health checks of `grpc.health.v1`, on the event loop."""

from typing import Any

import anyio
from grpc import StatusCode

from engine import Engine
from frontends._server.grpc.calls import Call, Method, with_service_path
from frontends._server.grpc.errors import Refusal
from frontends._server.grpc.messages import load_proto

pb = load_proto(__package__, "health")

_WATCH_POLL_SECONDS = 0.1
_READINESS_SERVICES = {
    "",
    "readiness",
    "vllm.grpc.engine.VllmEngine",
    "inference.GRPCInferenceService",
    "openengine.v1.Inference",
    "openengine.v1.Control",
}


class HealthService:
    """Reports readiness, except that the service `liveness` fails only when the engine is dead."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def methods(self) -> dict[str, Method]:
        """Return the service's methods by their paths."""
        methods = {
            "Check": Method(self._check, probe=True),
            "Watch": Method(self._watch, probe=True),
        }
        return with_service_path("grpc.health.v1.Health", methods)

    def _status(self, service: str) -> str:
        if service == "liveness":
            return "NOT_SERVING" if self._engine.engine_dead else "SERVING"
        if service in _READINESS_SERVICES:
            return "SERVING" if self._engine.check_health() else "NOT_SERVING"
        return "SERVICE_UNKNOWN"

    async def _check(self, call: Call) -> Any:
        request = await call.read(pb.HealthCheckRequest)
        status = self._status(request.service)
        if status == "SERVICE_UNKNOWN":
            raise Refusal(StatusCode.NOT_FOUND, "there is no such service")
        return pb.HealthCheckResponse(status=status)

    async def _watch(self, call: Call) -> None:
        """Send the status now and after each change, until the client leaves."""
        request = await call.read(pb.HealthCheckRequest)
        last_sent = None
        while True:
            status = self._status(request.service)
            if status != last_sent:
                await call.write(pb.HealthCheckResponse(status=status))
                last_sent = status
            await anyio.sleep(_WATCH_POLL_SECONDS)
