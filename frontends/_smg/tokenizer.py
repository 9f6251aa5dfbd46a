"""The archive that a gateway on another machine builds its tokenizer and processor from."""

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


def archive(folder: str) -> tuple[bytes, str]:
    """A zip file and its SHA-256. Replicas of one model give the same bytes."""
    paths = {path for pattern in _PATTERNS for path in Path(folder).glob(pattern) if path.is_file()}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zipped:
        for path in sorted(paths):
            zipped.writestr(zipfile.ZipInfo(path.name), path.read_bytes(), zipfile.ZIP_DEFLATED)
    return buffer.getvalue(), hashlib.sha256(buffer.getbuffer()).hexdigest()
