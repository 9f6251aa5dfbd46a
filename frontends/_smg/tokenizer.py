"""Packs the files from which a gateway on another machine builds its tokenizer and processor.

It runs in a worker thread.
"""

import hashlib
import io
import zipfile
from pathlib import Path

_PATTERNS = (
    "config.json",
    "generation_config.json",
    "*processor_config.json",
    "tokenizer*",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "chat_template.*",
)


def build_archive(folder: str) -> tuple[bytes, str]:
    """Return a zip file and its SHA-256. Replicas of one model give the same bytes."""
    paths: set[Path] = set()
    for pattern in _PATTERNS:
        paths.update(path for path in Path(folder).glob(pattern) if path.is_file())
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for path in sorted(paths):
            entry = zipfile.ZipInfo(path.name)  # Its date is fixed, unlike the file's.
            zipped.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue(), hashlib.sha256(buffer.getbuffer()).hexdigest()
