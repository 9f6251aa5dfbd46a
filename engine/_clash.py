"""Refuses to import the engine, and says why, if another package named `media` hides Foveal's."""

from importlib.util import find_spec
from pathlib import Path


def _check_media_package() -> None:
    ours = Path(__file__).parent.parent / "media" / "__init__.py"
    found = find_spec("media")  # This does not run the package.
    if found is None or Path(found.origin or "").resolve() == ours.resolve():
        return
    folders = list(found.submodule_search_locations or ())
    location = folders[0] if folders else found.origin
    raise ImportError(
        f"Foveal's package `media` is hidden by {location}, which has the same name. "
        "Rename that, or run from a folder where Python does not find it.",
        name="media",
    )


_check_media_package()
