import re
from pathlib import Path

import pytest

from engine import Settings
from tests.public_api import listing

ROOT = Path(__file__).parent.parent
DOCS = ROOT / "docs"


def test_the_public_surface_is_the_one_listed():
    """A program that follows the user docs keeps working.

    A break that users gain from has its upgrade step in the changelog. After any change to the
    public surface, run `python -m tests.public_api > docs/api.txt`.
    """
    assert listing().splitlines() == (DOCS / "api.txt").read_text().splitlines()


def test_the_settings_page_gives_every_setting_its_default_and_meaning(monkeypatch):
    monkeypatch.delenv("FOVEAL_THREADS", raising=False)
    monkeypatch.delenv("FOVEAL_CPU_WORKERS", raising=False)
    page = (DOCS / "settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\| (.*) \|$", page, re.MULTILINE)
    assert {name: meaning for name, _, meaning in rows} == Settings.descriptions()
    defaults = {name: text.strip(" `").replace(",", "") for name, text, _ in rows if text.strip()}
    assert Settings.resolve(**defaults) == Settings()
    assert all(getattr(Settings(), n) in (None, (), {}) for n, text, _ in rows if not text.strip())


def without_code_blocks(page):
    """Return the page's prose, so that a comment in an example is not taken for a heading."""
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def relative_links(page):
    """Return the file name and the anchor of each relative link. Either may be empty."""
    return re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code_blocks(page))


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", without_code_blocks(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_link_between_pages_leads_somewhere():
    for page in (ROOT / "README.md", ROOT / "CHANGELOG.md", *DOCS.glob("*.md")):
        for name, anchor in relative_links(page):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                assert anchor in anchors(target), (page.name, name, anchor)


@pytest.mark.parametrize("index", ["README.md", "docs/README.md"])
def test_both_indexes_list_every_page(index):
    page = ROOT / index
    linked = {page.parent / name for name, _ in relative_links(page)}
    assert set(DOCS.glob("*.md")) - linked == {DOCS / "README.md"}
