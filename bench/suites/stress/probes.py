"""Probes that time a server's health checks while it is under load.

Each runs in a process of its own, so that it measures the server and not the load generator. That
process imports this module, which must therefore not import torch.
"""

import http.client
import math
import multiprocessing
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any

import grpc

GENERATE_METHOD = "/vllm.grpc.engine.VllmEngine/Generate"
ABORT_METHOD = "/vllm.grpc.engine.VllmEngine/Abort"
HEALTH_METHOD = "/grpc.health.v1.Health/Check"
LIVENESS_REQUEST = b"\x0a\x08liveness"  # This is HealthCheckRequest(service="liveness").
# These give a channel a direct connection that it shares with no other channel.
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
_INTERVAL_SECONDS = 0.02


class ProbeProcess:
    """Runs one of this module's probes against `address`, from its creation until `stop`."""

    def __init__(self, probe: Callable[[str, Connection], None], address: str) -> None:
        self._pipe, self._child_pipe = multiprocessing.Pipe()
        context = multiprocessing.get_context("spawn")
        context.Process(target=probe, args=(address, self._child_pipe), daemon=True).start()
        self._pipe.recv()  # The probe says when it is ready.

    def stop(self) -> list[float]:
        """End the probe, and return the seconds of each check, with infinity for a failed one."""
        self._pipe.send("stop")
        latencies: list[float] = self._pipe.recv()
        return latencies


def probe_http(address: str, pipe: Connection) -> None:
    """Time `GET /health` over and over, until the pipe says to stop."""
    connection = http.client.HTTPConnection(address)
    latencies = []
    pipe.send("ready")
    while not pipe.poll(_INTERVAL_SECONDS):
        start = time.monotonic()
        connection.request("GET", "/health")
        response = connection.getresponse()
        response.read()
        latencies.append(time.monotonic() - start if response.status == 200 else math.inf)
    pipe.send(latencies)


def probe_grpc(address: str, pipe: Connection) -> None:
    """Time gRPC's liveness check and `Abort` over and over, until the pipe says to stop."""
    latencies = []
    channel: Any = grpc.insecure_channel(address, CHANNEL_OPTIONS)
    with channel:
        channel.unary_unary(HEALTH_METHOD)(LIVENESS_REQUEST)  # This opens the connection.
        pipe.send("ready")
        while not pipe.poll(_INTERVAL_SECONDS):
            for method, request in ((HEALTH_METHOD, LIVENESS_REQUEST), (ABORT_METHOD, b"")):
                start = time.monotonic()
                try:
                    channel.unary_unary(method)(request)
                    latencies.append(time.monotonic() - start)
                except grpc.RpcError:
                    latencies.append(math.inf)
    pipe.send(latencies)
