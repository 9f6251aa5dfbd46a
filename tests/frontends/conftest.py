import pytest

from bench.server import Server, hypercorn

SETTINGS = {
    "served_model_name": "tiny",
    "api_key": "sesame",
    "allowed_media_domains": "127.0.0.1",
    "max_body_bytes": "4MiB",
    "max_media_bytes": "1MiB",
    "max_json_elements": 50_000,
    "max_requests": 4,
}


@pytest.fixture(scope="package", params=["asyncio", "trio"])
def running(request, tiny_vlm):
    command = hypercorn(request.param, "tests.frontends.faulty:app")
    with Server(command, {"model": tiny_vlm, **SETTINGS}) as server:
        yield server.wait_until_ready()


@pytest.fixture
def server(running):
    """A hypercorn process of each worker class. No test may leave it busy, hurt or restarted."""
    worker = running.worker()
    yield running
    running.wait_until_idle()
    assert running.http.get("/health").status_code == 200
    assert running.worker() == worker
    assert "Traceback" not in running.log()
