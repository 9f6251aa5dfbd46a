import subprocess
import sys

import media


def test_exports_are_the_public_names_and_all_have_docstrings():
    assert sorted(media.__all__) == sorted(name for name in vars(media) if name[0] != "_")
    assert all(getattr(media, name).__doc__ for name in media.__all__)


def test_heavy_libraries_are_not_imported_for_an_ordinary_image():
    script = """
import io, sys, media
from PIL import Image
file = io.BytesIO()
Image.new("RGB", (2, 2)).save(file, "PNG")
media.content_hash(media.decode_image(file.getvalue()))
print(*{"av", "torch", "engine", "httpx2", "pillow_heif"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
