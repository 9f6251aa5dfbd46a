import json
import re
from contextlib import closing

import anyio
import pytest

import media
from engine import Engine
from frontends._commands.convert.options import DEFAULTS, ConvertOptions
from frontends._commands.convert.run import convert
from tests.frontends.commands.convert.scripted import scripted_server


@pytest.fixture
def server():
    with scripted_server() as started:
        yield started


@pytest.fixture(scope="module")
def renderer():
    with closing(media.PdfRenderer()) as started:
        yield started


class Conversion:
    """Converts `page.pdf` with the model's replies as given, and returns the Markdown."""

    def __init__(self, server, folder):
        self.server = server
        self.source = folder / "page.pdf"
        self.target = folder / "page.md"
        self.report = folder / "report.jsonl"

    def __call__(self, data, *replies, backend="asyncio", force=True, **options):
        self.source.write_bytes(data)
        self.server.replies[:] = replies
        self.server.requests.clear()
        options = {"server": [self.server.url], "report": self.report, "force": force} | options
        arguments = (Engine(**DEFAULTS), [self.source], ConvertOptions(**options))
        self.code = anyio.run(convert, *arguments, backend=backend)
        if not self.target.exists():
            return None
        return re.sub(r"\n\n<!-- foveal: source .* -->\n\Z", "", self.target.read_text())

    @property
    def reading(self):
        return json.loads(self.report.read_text().splitlines()[-1])


@pytest.fixture
def converted(server, tmp_path):
    return Conversion(server, tmp_path)
