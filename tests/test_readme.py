"""Runs the examples of the README and the Python page as they are written, most on a tiny model."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from fastapi.testclient import TestClient

from bench.harness.inputs import draw_image
from bench.harness.server import Server, foveal
from tests.media.documents import QUICK, notice

ROOT = Path(__file__).parent.parent


def block(page, language, start):
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    [found] = [text for text in blocks if text.startswith(start)]
    return found


@pytest.fixture
def run(tiny_vlm, tmp_path):
    draw_image(0).save(tmp_path / "photo.jpg")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    variables = {"FOVEAL_MODEL": str(tiny_vlm), "FOVEAL_MAX_MODEL_LEN": "200", "NO_PROXY": "*"}

    def run(*command, **changes):
        done = subprocess.run(
            command, cwd=tmp_path, env=os.environ | variables | changes, capture_output=True
        )
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return run


def test_curl(run, tiny_vlm, cold):
    with Server(foveal(), {"model": tiny_vlm}) as server:
        server.wait_until_ready()
        script = block("README.md", "sh", "curl").replace(":8000", f":{server.port}")
        assert json.loads(run("bash", "-c", script))["choices"][0]["message"]["content"]
        assert server.metrics()["encoder_tiles_total"] == 1


def test_convert_on_the_default_model(run, tmp_path):
    (tmp_path / "notice.pdf").write_bytes(notice())
    variables = {f"FOVEAL_{name.upper()}": value for name, value in QUICK.items()}
    variables |= {"FOVEAL_MODEL": "", "FOVEAL_MAX_MODEL_LEN": "400"}
    variables["NO_PROXY"] = os.environ.get("NO_PROXY", "")  # the model may have to be downloaded
    script = block("README.md", "sh", ".venv/bin/foveal convert")
    assert run("bash", "-c", script, **variables) == b"notice.md\n"
    markdown = "## Library notice\n\nThe reading room closes at 5 on Friday.\n"
    assert (tmp_path / "notice.md").read_text().startswith(f"{markdown}\n<!-- foveal: source ")


def test_ask(run):
    assert run("bash", "-c", block("README.md", "sh", ".venv/bin/foveal ask")).strip()


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_python(run, page):
    assert run(sys.executable, "-c", block(page, "python", "from pathlib")).strip()


def test_fastapi(tiny_vlm, tmp_path, monkeypatch):
    monkeypatch.setenv("FOVEAL_MODEL", str(tiny_vlm))
    draw_image(0).save(photo := tmp_path / "photo.jpg")
    exec(block("docs/python.md", "python", "from contextlib"), names := {})
    with TestClient(names["app"]) as client:
        assert client.post("/describe", content=photo.read_bytes()).json()["text"]
        assert client.post("/describe", content=b"no picture").status_code == 400
