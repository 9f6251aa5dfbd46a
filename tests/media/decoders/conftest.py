from contextlib import closing

import pytest

from media import PdfRenderer


@pytest.fixture(scope="module")
def renderer():
    with closing(PdfRenderer()) as renderer:
        yield renderer
