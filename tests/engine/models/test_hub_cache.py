"""A cache that `transformers` has filled serves a model while the hub is out of reach."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import transformers
from huggingface_hub import constants

from engine import Engine
from tests.engine.asking import assert_matches, greedy
from tests.engine.models.test_checkpoint import refusal
from tests.engine.oracle import Oracle
from tests.engine.trained import PLAIN_HELLO, SMALL, with_adapter

pytestmark = [pytest.mark.anyio, pytest.mark.parametrize("anyio_backend", ["asyncio"])]

NAME, COMMIT = "some/model", "a" * 40


@pytest.fixture
def published(tiny_llm):
    return tiny_llm


@pytest.fixture
def hub(published, monkeypatch):
    """A hub on the loopback, with one folder and a file of its trainer's."""
    files = {path.name: path.read_bytes() for path in published.iterdir()}
    files["trainer_state.json"] = b"{}"
    ids = {name: hashlib.sha1(data).hexdigest() for name, data in files.items()}
    tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": ids[n]} for n in files]
    info = {"id": NAME, "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            path = urlsplit(self.path).path
            name = path.rpartition("/")[2]
            body = files.get(name)
            if "/tree/" in path:
                body = json.dumps(tree if name in ("main", COMMIT) else []).encode()
            elif path.startswith("/api/"):
                body = json.dumps(info).encode()
            self.send_response(200 if body else 404)
            if not body:
                self.send_header("x-error-code", "EntryNotFound")
            self.send_header("x-repo-commit", COMMIT)
            self.send_header("etag", ids.get(name, "none"))
            self.send_header("content-length", len(body or b""))
            self.end_headers()
            return body or b""

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield
        server.shutdown()


async def test_a_half_filled_cache_serves_offline(hub, tiny_llm, tmp_path, monkeypatch, caplog):
    transformers.AutoModelForCausalLM.from_pretrained(NAME, cache_dir=tmp_path)
    transformers.AutoTokenizer.from_pretrained(NAME, cache_dir=tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    async with Engine(NAME, download_dir=tmp_path, **SMALL) as engine:
        output = await engine.generate(PLAIN_HELLO, greedy(4))
    assert_matches(output, Oracle(tiny_llm).greedy(PLAIN_HELLO, 4))
    assert "trainer_state.json" in caplog.text

    shard = max(tmp_path.glob("*/snapshots/*/*.safetensors"))
    shard.unlink()
    message = await refusal(NAME, download_dir=tmp_path)
    assert f"is missing; run `hf download {NAME} {shard.name}" in message


class TestAnAdapterOnTheHub:
    @pytest.fixture
    def published(self, tiny_llm, tmp_path):
        self.reference = with_adapter(tiny_llm, tmp_path / "adapter")
        return tmp_path / "adapter"

    async def test_it_is_loaded_by_name_while_serving(self, hub, tiny_llm, tmp_path):
        settings = SMALL | {"download_dir": tmp_path, "allow_runtime_lora": True}
        async with Engine(tiny_llm, **settings) as engine:
            await engine.load_lora_adapter("a", NAME)
            output = await engine.generate(PLAIN_HELLO, greedy(4), adapter="a")
        assert_matches(output, self.reference.greedy(PLAIN_HELLO, 4))
        assert not list(tmp_path.glob("*/snapshots/*/trainer_state.json"))
