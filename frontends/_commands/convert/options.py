"""The arguments of `foveal convert`, and its own defaults for the engine's settings."""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal

import msgspec

# No page comes twice, so caches would only grow. Blank tiles and letterheads do come again.
DEFAULTS: Mapping[str, Any] = MappingProxyType(
    {
        "model": "ibm-granite/granite-docling-258M",
        "enable_prefix_caching": False,
        "mm_processor_cache_gb": 0,
        "encoder_cache_bytes": 64 << 20,
    }
)


class ConvertOptions(msgspec.Struct, frozen=True):
    """Holds the arguments that are not settings of the engine."""

    output: Path | None = None
    format: Literal["markdown", "json"] = "markdown"
    pages: str | None = None
    images: bool = False
    no_headers: bool = False
    no_check: bool = False
    report: Path | None = None
    server: list[str] | None = None
    prompt: str | None = None
    max_tokens: int | None = None
    force: bool = False
    flags: frozenset[str] = frozenset()  # These are the command's flags, for errors to name.

    @property
    def suffix(self) -> str:
        """Return the extension of the files that are written."""
        return ".md" if self.format == "markdown" else ".json"
