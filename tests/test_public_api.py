import re
from pathlib import Path

from engine import Settings
from tests.public_api import listing

DOCS = Path(__file__).parent.parent / "docs"


def test_the_public_surface_is_the_one_listed():
    """A released line may not change or go. After adding to the surface, write the file anew."""
    assert listing().splitlines() == (DOCS / "api.txt").read_text().splitlines()


def test_the_settings_page_lists_every_setting():
    listed = re.findall(r"^\| `(\w+)` \|", (DOCS / "settings.md").read_text(), re.MULTILINE)
    assert sorted(listed) == sorted(Settings.descriptions())
