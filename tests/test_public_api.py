import re
from pathlib import Path

from engine import Settings
from tests.public_api import listing

DOCS = Path(__file__).parent.parent / "docs"


def test_the_public_surface_is_the_one_listed():
    """A released program must keep working. After adding to the surface, write the file anew."""
    assert listing().splitlines() == (DOCS / "api.txt").read_text().splitlines()


def test_the_settings_page_gives_every_setting_its_default_and_meaning():
    page = (DOCS / "settings.md").read_text()
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\| (.*) \|$", page, re.MULTILINE)
    assert {name: meaning for name, _, meaning in rows} == Settings.descriptions()
    defaults = {name: text.strip(" `").replace(",", "") for name, text, _ in rows if text.strip()}
    assert Settings.resolve(**defaults) == Settings()
    assert all(getattr(Settings(), n) in (None, (), {}) for n, text, _ in rows if not text.strip())


def test_every_link_between_pages_leads_somewhere():
    for page in (DOCS.parent / "README.md", *DOCS.glob("*.md")):
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
                assert anchor in slugs, (page.name, name, anchor)
