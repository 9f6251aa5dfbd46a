"""`grpc.health.v1`. The service `liveness` fails only when the engine is dead."""

from typing import Any

import anyio
from grpc import StatusCode

from engine import Engine
from frontends._server.grpc.calls import Call, Method, Refusal
from frontends._server.grpc.messages import load_proto

pb = load_proto(__package__, "health")

_WATCH_SECONDS = 0.1
_READINESS = {"", "readiness", "vllm.grpc.engine.VllmEngine", "inference.GRPCInferenceService"}
_READINESS |= {"openengine.v1.Inference", "openengine.v1.Control"}


class Health:
    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def methods(self) -> dict[str, Method]:
        return {
            "/grpc.health.v1.Health/Check": Method(self._check, probe=True),
            "/grpc.health.v1.Health/Watch": Method(self._watch, probe=True),
        }

    def _status(self, service: str) -> str:
        if service == "liveness":
            return "NOT_SERVING" if self._engine.engine_dead else "SERVING"
        if service in _READINESS:
            return "SERVING" if self._engine.check_health() else "NOT_SERVING"
        return "SERVICE_UNKNOWN"

    async def _check(self, call: Call) -> Any:
        status = self._status((await call.read(pb.HealthCheckRequest)).service)
        if status == "SERVICE_UNKNOWN":
            raise Refusal(StatusCode.NOT_FOUND, "there is no such service")
        return pb.HealthCheckResponse(status=status)

    async def _watch(self, call: Call) -> None:
        service, told = (await call.read(pb.HealthCheckRequest)).service, None
        while True:
            if (status := self._status(service)) != told:
                await call.write(pb.HealthCheckResponse(status=(told := status)))
            await anyio.sleep(_WATCH_SECONDS)
