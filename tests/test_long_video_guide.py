"""Runs the examples of the guide to long video as they are written, on a tiny model."""

import json
import os
import subprocess

import pytest

from bench.harness.server import Server, foveal
from tests.media.samples import make_video
from tests.test_readme import block

PAGE = "docs/long-video.md"


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "recording.mp4").write_bytes(make_video(400, fps=1))
    return tmp_path


def test_the_program_describes_each_window(tiny_vlm, folder, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    monkeypatch.setenv("FOVEAL_MODEL", str(tiny_vlm))
    exec(block(PAGE, "python", "from pathlib"), {})
    windows = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert windows == ["0 to 32 s", "16 to 48 s", "32 to 64 s"]


def test_curl_and_the_next_window_share_two_frames(tiny_vlm, folder):
    # The file is over this limit on bytes, so it has to be read by seeking.
    settings = {"model": tiny_vlm, "allowed_local_media_path": folder, "max_media_bytes": 1000}
    with Server(foveal(), settings) as server:
        server.wait_until_ready()
        script = block(PAGE, "sh", "curl").replace(":8000", f":{server.port}")
        script = script.replace("/srv/media", str(folder))
        for command, num_tiles in ((script, 4), (script.replace("16,48", "32,64"), 6)):
            environment = os.environ | {"NO_PROXY": "*"}
            reply = subprocess.check_output(["bash", "-c", command], env=environment)
            assert json.loads(reply)["usage"]["completion_tokens"] > 0
            assert server.metrics()["encoder_tiles_total"] == num_tiles
