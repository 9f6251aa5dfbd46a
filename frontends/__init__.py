"""This package holds Foveal's protocols. Each only translates to the public engine API."""

from importlib.util import find_spec as _find_spec
from pathlib import Path as _Path


def _check_engine_is_not_shadowed() -> None:
    """Raise `ImportError` if `import engine` would find something other than Foveal's package.

    The engine checks `media` in the same way, but it cannot report that it is itself shadowed.
    """
    spec = _find_spec("engine")
    if spec is None:
        return
    expected = _Path(__file__).parent.parent / "engine" / "__init__.py"
    if _Path(spec.origin or "").resolve() == expected.resolve():
        return
    package_folders = list(spec.submodule_search_locations or ())
    location = package_folders[0] if package_folders else spec.origin
    raise ImportError(
        f"Foveal's package `engine` is hidden by {location}, which has the same name. "
        "Rename that, or run from a folder where Python does not find it.",
        name="engine",
    )


_check_engine_is_not_shadowed()
