"""docling's own pipeline converts a page through Foveal, on granite-docling's real weights."""

import re
from pathlib import Path

from bench.harness.server import Server, foveal
from frontends._commands.convert.options import DEFAULTS
from tests.media.documents import QUICK, notice

MANUAL = Path(__file__).parents[3] / "docs" / "documents.md"


def test_the_manuals_example(tmp_path, monkeypatch, capsys):
    [example] = re.findall(r"```python\n(from docling.*?)```", MANUAL.read_text(), re.DOTALL)
    (tmp_path / "notice.pdf").write_bytes(notice())
    with Server(foveal(), {"model": DEFAULTS["model"], **QUICK}) as server:
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert "http://127.0.0.1:8000/" in example
        *setup, last = example.replace(":8000/", f":{server.port}/").splitlines()
        names = {}
        exec("\n".join(setup), names)  # Its imports are slow, and the model loads meanwhile.
        server.wait_until_ready()
        exec(last, names)
        names.clear()  # Otherwise its finalisers would run, and fail, as the interpreter exits.
    assert (
        capsys.readouterr().out == "## Library notice\n\nThe reading room closes at 5 on Friday.\n"
    )
