import subprocess
from contextlib import ExitStack

import pytest

from bench.harness.server import Server, hypercorn
from tests.engine.templates import QWEN
from tests.frontends.openai.scripted_server import scripted_server

SETTINGS = {
    "served_model_name": "tiny",
    "api_key": "sesame",
    "allowed_media_domains": "127.0.0.1",
    "max_body_bytes": "4MiB",
    "max_media_bytes": "1MiB",
    "max_json_elements": 50_000,
    "max_requests": 4,
}


@pytest.fixture(scope="session")
def shared_server(tiny_vlm):
    """Starts each kind once. A fixture with parameters would be restarted at every switch."""
    started = {}

    def get(kind, worker, settings):
        if (kind, worker) not in started:
            command = hypercorn(worker, "tests.frontends.faulty:app")
            server = stack.enter_context(kind(command, {"model": tiny_vlm, **settings}))
            started[kind, worker] = server.wait_until_ready()
        return started[kind, worker]

    with ExitStack() as stack:
        yield get


@pytest.fixture(scope="session")
def pem(tmp_path_factory):
    """A certificate that signs itself and so serves both ends, and its key."""
    folder = tmp_path_factory.mktemp("tls")
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 -out cert.pem -keyout key.pem"
    )
    subprocess.run(command.split(), cwd=folder, check=True, capture_output=True)
    return str(folder / "cert.pem"), str(folder / "key.pem")


@pytest.fixture(scope="session")
def starting_qwen(tmp_path_factory):
    """A scripted model that thinks and calls tools as Qwen does. It may not be ready yet."""
    marks = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
    with scripted_server(tmp_path_factory.mktemp("qwen"), QWEN, marks, special=False) as server:
        yield server


@pytest.fixture(params=["asyncio", "trio"])
def running(request, shared_server):
    return shared_server(Server, request.param, SETTINGS)


@pytest.fixture
def server(running):
    """A hypercorn process of each worker class. No test may leave it busy, hurt or restarted."""
    worker = running.worker()
    yield running
    running.wait_until_idle()
    assert running.http.get("/health").status_code == 200
    assert running.worker() == worker
    assert "Traceback" not in running.log()
