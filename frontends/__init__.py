"""The protocols that Foveal speaks. Each only translates to the public engine API."""

from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path

# The engine checks `media` in the same way, but cannot speak if it is the one that is hidden.
_ours = _Path(__file__).parent.parent / "engine" / "__init__.py"
_found = _find_spec("engine")
if _found and _Path(_found.origin or "").resolve() != _ours.resolve():
    _theirs = next(iter(_found.submodule_search_locations or ()), _found.origin)
    raise ImportError(
        f"Foveal's package `engine` is hidden by {_theirs}, which has the same name. "
        "Rename that, or run from a folder where Python does not find it.",
        name="engine",
    )
