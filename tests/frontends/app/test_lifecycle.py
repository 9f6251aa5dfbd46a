"""Faults and signals in the real server process."""

import signal
import socket
import subprocess
import sys

import anyio
import pytest

from bench.harness.server import IDLE_GAUGES, Server, foveal, hypercorn
from engine import Engine
from engine._runner.cpu import CpuRunner
from frontends._app import lifespan
from frontends.asgi import create_app
from tests.engine.asking import greedy, until
from tests.frontends.faulty import CRASH, HANG, SLOW
from tests.frontends.wire import PATH, Http1, body

FAULTY = "tests.frontends.faulty"
COMMANDS = {
    "serve": foveal(FAULTY),
    "asyncio": hypercorn("asyncio", f"{FAULTY}:app"),
    "trio": hypercorn("trio", f"{FAULTY}:app"),
}


def probes(server):
    health, live = server.http.get("/health"), server.http.get("/live")
    return health.status_code, live.status_code, health.json()["status"]


@pytest.mark.parametrize(
    ("command", "seed", "error"),
    [
        ("serve", CRASH, "SystemExit: the device is gone xxx"),
        ("serve", HANG, "TimeoutError: no progress for 1 seconds"),
        ("asyncio", HANG, "TimeoutError: no progress for 1 seconds"),
        ("trio", CRASH, "SystemExit: the device is gone xxx"),
    ],
)
def test_a_fatal_error_is_told_and_stops_the_server(tiny_llm, request, command, seed, error):
    if command == "trio":  # hypercorn's own way to start a worker
        request.getfixturevalue("cold")
    with Server(COMMANDS[command], {"model": tiny_llm, "stall_timeout": 1}) as server:
        server.wait_until_ready()
        other = body(seed=SLOW, max_tokens=4000, stream=True)
        with server.http.stream("POST", PATH, json=other) as stream:
            response = server.http.post(PATH, json=body(seed=seed))
            assert probes(server) == (503, 503, "dead")
            said = server.http.get("/health").json()["error"]
            assert server.http.post(PATH, json=body()).status_code == 503
            assert error in stream.read().decode().split("\n\n")[-3]
        assert (response.status_code, response.json()["error"]["message"]) == (503, said)
        assert said.startswith(error)
        assert len(said) <= 200
        code = server.process.wait(60)
        assert code == 1 or command != "serve"  # the bare command's code is hypercorn's
        assert server.log().count("Loading ") == 1


@pytest.mark.parametrize("command", COMMANDS)
def test_a_model_that_fails_to_load_stops_the_server_with_the_cause(tmp_path, command):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    with Server(COMMANDS[command], {"model": tmp_path}) as server:
        assert server.process.wait(120) == 1 or command != "serve"
        assert "is of type 'gpt2'" in server.log()
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("command", COMMANDS)
def test_a_wrong_setting_stops_start_up_with_one_line(command):
    with Server(COMMANDS[command], {"max_num_seqs": "many"}) as server:
        assert server.process.wait(60) == 1 or command != "serve"
        assert server.log().count("'many' is not valid") == 1
        assert "Traceback" not in server.log()


@pytest.mark.parametrize("command", COMMANDS)
def test_loading_is_alive_but_not_ready_and_a_signal_ends_it(tiny_llm, tmp_path, command, cold):
    with Server(COMMANDS[command], {"model": tiny_llm, "test_gate": tmp_path / "never"}) as server:
        server.wait_until(lambda: probes(server))
        assert probes(server) == (503, 200, "loading")
        response = server.http.post(PATH, json=body())
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
        server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_sigterm_drains(tiny_llm):
    with Server(COMMANDS["serve"], {"model": tiny_llm, "shutdown_timeout": 4}) as server:
        server.wait_until_ready()
        short, long = (Http1(server, body(seed=SLOW, max_tokens=n)) for n in (25, 4000))
        with long.upload(), short.upload(), Http1(server, body()).upload(10):  # one is stalled
            server.wait_until(lambda: server.metrics()["requests_running"] == 2)
            server.process.send_signal(signal.SIGTERM)
            server.wait_until(lambda: probes(server) == (503, 200, "draining"))
            assert server.http.post(PATH, json=body()).status_code == 503
            assert (short.status(), long.status()) == (200, 503)
            assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()


def test_a_second_signal_waits_for_no_client_and_no_hung_device(tiny_llm):
    settings = {"model": tiny_llm, "shutdown_timeout": 1000, "stall_timeout": 1000}
    with Server(COMMANDS["serve"], settings) as server:
        server.wait_until_ready()
        with Http1(server, body()).upload(10), Http1(server, body(seed=HANG)).upload():
            server.wait_until(lambda: any(map(server.metrics().get, IDLE_GAUGES)))
            server.process.send_signal(signal.SIGINT)
            server.wait_until(lambda: probes(server) == (503, 200, "draining"))
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(60) == 0
        assert "Traceback" not in server.log()
        assert server.log().endswith("Stopping at once\n")


def test_a_deadline_covers_the_upload_the_fetch_and_the_reply(tiny_vlm, origin):
    settings = {"model": tiny_vlm, "request_timeout": 0.5, "allowed_media_domains": "127.0.0.1"}
    with Server(COMMANDS["trio"], settings) as server:
        server.wait_until_ready()
        with Http1(server, body()) as request:
            assert request.upload(10).status() == 408
        hung = body([{"type": "image_url", "image_url": origin.hang()}])
        for fields in (hung, body(seed=SLOW, max_tokens=4000)):
            assert server.http.post(PATH, json=fields).status_code == 408
        streamed = server.http.post(PATH, json=body(seed=SLOW, max_tokens=4000, stream=True))
        assert '"code":"timeout"' in streamed.text
        server.wait_until_idle()


def test_a_port_in_use_gets_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "frontends.cli", "serve", "--port"]
        done = subprocess.run(
            [*command, str(taken.getsockname()[1])], capture_output=True, text=True
        )
    assert (done.returncode, len(done.stderr.splitlines())) == (1, 1)
    assert "cannot listen" in done.stderr


@pytest.mark.anyio
@pytest.mark.parametrize("draining", [False, True])
async def test_the_server_is_asked_to_stop_once_or_not_at_all(tiny_llm, monkeypatch, draining):
    monkeypatch.setattr(lifespan, "_STOP_DELAY_SECONDS", 0)
    monkeypatch.setattr(lifespan, "tune_process", lambda: None)
    monkeypatch.setattr("gc.freeze", lambda: None)
    engine, stops = Engine(tiny_llm), []
    events, received = anyio.create_memory_object_stream(10)
    with events, received:
        async with anyio.create_task_group() as tasks:
            app = create_app(engine, lambda: stops.append(1))
            tasks.start_soon(app, {"type": "lifespan"}, received.receive, lambda _: anyio.sleep(0))
            events.send_nowait({"type": "lifespan.startup"})
            await until(engine.check_health)
            async with engine.stream("Hi", greedy(4000)), engine.stream("Ho", greedy(4000)):
                if draining:
                    with anyio.move_on_after(0):
                        await engine.drain()
                monkeypatch.setattr(CpuRunner, "execute", None)
                await engine.wait_until_dead()
            await anyio.wait_all_tasks_blocked()
            events.send_nowait({"type": "lifespan.shutdown"})
    assert len(stops) == (not draining)
