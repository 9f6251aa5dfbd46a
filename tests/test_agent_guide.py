"""Runs the examples of the guides to agents and to files as they are written, on a tiny model."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from openai.resources.responses import Responses

from bench.harness.inputs import draw_image
from bench.harness.server import Server, foveal
from tests.frontends.wire import PATH, body
from tests.media.samples import make_video
from tests.test_readme import block


@pytest.fixture(scope="module")
def server(checkpoint):
    settings = {"model": checkpoint("qwen3_vl"), "max_model_len": 3000, "max_media_bytes": "1MiB"}
    with Server(foveal(), settings) as started:
        yield started.wait_until_ready()


@pytest.fixture
def run(server, monkeypatch):
    """Run a program, and return its responses. `changes(n)` adds to its request number n."""
    monkeypatch.setenv("NO_PROXY", "*")
    create = Responses.create

    def run(start, argument, changes):
        responses = []

        def recorded(self, **fields):
            responses.append(create(self, **fields | changes(len(responses))))
            return responses[-1]

        monkeypatch.setattr(Responses, "create", recorded)
        monkeypatch.setattr(sys, "argv", ["program", argument])
        exec(block("docs/agents.md", "python", start).replace(":8000", f":{server.port}"), {})
        return responses

    return run


def test_the_screenshot_agent(run, monkeypatch):
    clicks = []
    screen = SimpleNamespace(
        screenshot=lambda: draw_image(len(clicks), 256, 192),
        size=lambda: (256, 192),
        click=lambda x, y: clicks.append((x, y)),
    )
    monkeypatch.setitem(sys.modules, "pyautogui", screen)

    def changes(number):  # A random model has to be made to click, and then to stop.
        choice = "required" if number < 9 else "none"
        return {"tool_choice": choice, "parallel_tool_calls": False, "max_output_tokens": 200}

    responses = run("import base64\nimport io\nimport json", "Open the settings", changes)
    assert len(responses) == len(clicks) + 1 == 10
    assert all(0 <= x <= 256 and 0 <= y <= 192 for x, y in clicks)
    assert responses[-2].usage.input_tokens_details.cached_tokens > 0


def test_the_camera(run, tmp_path, capsys):
    (tmp_path / "live.mp4").write_bytes(make_video(120, fps=1))
    responses = run(
        "import base64\nimport io\nimport sys", str(tmp_path / "live.mp4"), lambda _: {}
    )
    assert "118 s: " in capsys.readouterr().out
    lengths = [response.usage.input_tokens for response in responses]
    assert lengths != sorted(lengths)  # It has outgrown the context.


def test_an_uploaded_video_is_read_by_range(server, tmp_path):
    video = make_video(400, fps=1)
    # An MP4 may end in a box that players skip. This one takes it past `max_media_bytes`.
    padding = (8 << 20).to_bytes(4) + b"free" + bytes((8 << 20) - 8)
    (tmp_path / "meeting.mp4").write_bytes(video + padding)
    script = block("docs/files.md", "sh", "curl").replace(":8000", f":{server.port}")
    reply = subprocess.check_output(
        ["bash", "-c", script], cwd=tmp_path, env=os.environ | {"NO_PROXY": "*"}
    )
    source = {"file_id": json.loads(reply)["id"], "start": 100, "end": 116, "fps": 0.25}
    for kind in ("file", "video_url"):
        tokens = server.http.post("/tokenize", json=body([{"type": kind, kind: source}])).json()
        assert (
            "<100.0 seconds>"
            in server.http.post("/detokenize", json={"tokens": tokens["tokens"]}).json()["prompt"]
        )
        assert server.http.post(PATH, json=body([{"type": kind, kind: source}])).status_code == 200
