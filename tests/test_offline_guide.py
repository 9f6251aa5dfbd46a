"""Runs the examples of docs/offline.md as they are written, on a tiny model.

For Ray's, opt in by naming, in FOVEAL_TEST_RAY, the Python of an environment that has Foveal and
`ray[data]`.
"""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from bench.harness.inputs import draw_image, user
from engine import LLM, SamplingParams
from tests.test_readme import block

RAY_PYTHON = os.environ.get("FOVEAL_TEST_RAY")
# The cores are only Ray's bookkeeping. `ray start` would report even that its reports are off.
START_RAY = """import ray, sys
ray.init("local", num_cpus=9, num_gpus=0, include_dashboard=False, _temp_dir=sys.argv[1])
assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]
"""
SAVE_ROWS = """
import json, pyarrow.parquet
with open("rows.json", "w") as file:
    json.dump(pyarrow.parquet.read_table("descriptions").to_pylist(), file)
"""
NOT_AN_IMAGE = "messages[0].content[0]: expected an image, but the file is plain text"


@pytest.fixture
def answers(tiny_vlm, tmp_path, monkeypatch):
    """Fill the examples' folder, and return the answer about each photo that is sound."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FOVEAL_MODEL", str(tiny_vlm))
    Path("photos").mkdir()
    Path("photos/damaged.jpg").write_text("no image")
    paths = [Path(f"photos/{seed}.jpg") for seed in range(6)]
    chats = []
    for seed, path in enumerate(paths):
        draw_image(seed, 128, 96).save(path)
        chats.append(user({"type": "image", "image": path, "detail": "low"}, "What is this?"))
    with LLM() as llm:
        outputs = llm.chat(chats, SamplingParams(max_tokens=32, temperature=0))
    assert len({output.text for output in outputs}) > 1
    return {path.name: output.text for path, output in zip(paths, outputs, strict=True)}


def test_the_script_describes_each_photo(answers, capsys):
    names = {}
    exec(block("docs/offline.md", "python", "from pathlib"), names)
    names["llm"].close()
    lines = [f"photos/{name} {text}\n" for name, text in answers.items()]
    assert capsys.readouterr().out == f"{''.join(lines)}photos/damaged.jpg {NOT_AN_IMAGE}\n"


@pytest.mark.skipif(not RAY_PYTHON, reason="FOVEAL_TEST_RAY is not set")
def test_ray_data_describes_each_photo(answers, tmp_path, request):
    # Without this file, Ray asks the clouds' metadata addresses where it runs, even with its
    # reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        "HOME": str(tmp_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        # On any system, this makes Ray use the loopback, and not the route to a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    script = START_RAY + block("docs/offline.md", "python", "import ray") + SAVE_ROWS
    python = request.config.invocation_params.dir / RAY_PYTHON
    with tempfile.TemporaryDirectory() as ray_folder:  # A socket's path must be short.
        command = [python, "-c", script, ray_folder]
        subprocess.run(command, env=os.environ | variables, check=True, timeout=600)

    rows = json.loads(Path("rows.json").read_text())
    expected = [(name, text, "") for name, text in answers.items()]
    expected.append(("damaged.jpg", "", NOT_AN_IMAGE))
    assert sorted((Path(row["path"]).name, row["text"], row["error"]) for row in rows) == expected
