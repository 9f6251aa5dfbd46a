"""Importing this fails, with the cause, if another `media` hides Foveal's."""

from importlib.util import find_spec
from pathlib import Path

_ours = Path(__file__).parent.parent / "media" / "__init__.py"
_found = find_spec("media")  # which does not run it
if _found and Path(_found.origin or "").resolve() != _ours.resolve():
    _theirs = next(iter(_found.submodule_search_locations or ()), _found.origin)
    raise ImportError(
        f"Foveal's package `media` is hidden by {_theirs}, which has the same name. "
        "Rename that, or run from a folder where Python does not find it.",
        name="media",
    )
