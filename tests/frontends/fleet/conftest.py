import pytest
from transformers import AutoTokenizer

from bench.server import hypercorn
from tests.frontends.conftest import SETTINGS
from tests.frontends.fleet.peers import Worker


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("allowed")


@pytest.fixture(scope="package", params=["asyncio", "trio"])
def running(request, tiny_vlm, media_folder):
    """What the `server` fixture hands out here."""
    command = hypercorn(request.param, "tests.frontends.faulty:app")
    settings = SETTINGS | {"allowed_local_media_path": media_folder, "max_body_bytes": "8MiB"}
    with Worker(command, {"model": tiny_vlm, **settings}) as server:
        yield server.wait_until_ready()


@pytest.fixture(scope="session")
def tokenizer(tiny_vlm):
    return AutoTokenizer.from_pretrained(tiny_vlm)
