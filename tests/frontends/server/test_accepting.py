"""A server that has reached its limit on open files."""

import resource
import socket
from contextlib import ExitStack

import psutil
import pytest

from bench.harness.server import Server, foveal, hypercorn
from tests.frontends.peers import Worker, pb
from tests.frontends.wire import PATH, Http1, body

WARNING = "New connections must wait: Too many open files"
READY = pb.HealthResponse(state="HEALTH_STATE_READY").state
COMMANDS = {"serve": foveal(), "asyncio": hypercorn("asyncio"), "trio": hypercorn("trio")}


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs prlimit")
@pytest.mark.parametrize("command", COMMANDS)
def test_it_says_so_once_keeps_answering_and_accepts_again(tiny_llm, command):
    with Worker(COMMANDS[command], {"model": tiny_llm}) as server, ExitStack() as stack:
        worker = server.wait_until_ready().worker()
        earlier = len(server.log())
        limits = worker.rlimit(resource.RLIMIT_NOFILE)
        worker.rlimit(resource.RLIMIT_NOFILE, (1, limits[1]))
        waiting = stack.enter_context(Http1(server, body())).upload()
        host, grpc_port = server.address.split(":")
        stack.enter_context(socket.create_connection((host, int(grpc_port))))
        server.wait_until(lambda: WARNING in server.log())
        assert server.http.post(PATH, json=body()).status_code == 200  # its connection was open
        assert server.http.get("/metrics").status_code == 200
        needs_a_process = server.http.post(PATH, json=body(regex="a" * 3000))
        assert (needs_a_process.status_code, "open files" in needs_a_process.text) == (429, True)

        worker.rlimit(resource.RLIMIT_NOFILE, limits)
        assert waiting.status() == 200
        assert server.control("Health").state == READY
        log = server.log()[earlier:]
        assert log.count(WARNING) == 1
        assert "Traceback" not in log and len(log.splitlines()) < 20


@pytest.mark.parametrize("worker", ["asyncio", "trio"])
def test_several_workers_point_to_replicas(tmp_path, worker):
    with Server([*hypercorn(worker), "--workers", "2"], {"model": tmp_path}) as server:
        server.wait_until(lambda: "foveal serve --data-parallel-size 2" in server.log())
