"""Fixtures for the protocols that need the gRPC port."""

import pytest
from transformers import AutoTokenizer

from tests.frontends.conftest import SETTINGS
from tests.frontends.peers import Worker


@pytest.fixture(scope="session")
def media_folder(tmp_path_factory):
    """Each folder of tests has its own copy of this fixture, and all share the servers."""
    (folder := tmp_path_factory.getbasetemp() / "allowed").mkdir(exist_ok=True)
    return folder


@pytest.fixture(params=["asyncio", "trio"])
def running(request, shared_server, media_folder):
    """What the `server` fixture hands out here."""
    settings = SETTINGS | {"allowed_local_media_path": media_folder, "max_body_bytes": "8MiB"}
    return shared_server(Worker, request.param, settings)


@pytest.fixture(scope="session")
def tokenizer(tiny_vlm):
    return AutoTokenizer.from_pretrained(tiny_vlm)
