"""Puts the path of a stored file in each content part that has a `file_id`.

This runs wherever the request is read. What is malformed is left for the engine to refuse.
"""

from typing import Any

from engine import InvalidRequestError
from frontends._server.errors import NotFoundError, typed
from frontends._storage.tenants import current_storage

_TYPES = ("file", "image_url", "video_url", "audio_url")
_TYPE_BY_KIND = {"video": "video_url", "audio": "audio_url"}


def messages_with_files(messages: list[Any], path: str, may_drop: bool = False) -> list[Any]:
    """Return the messages with their files.

    With `may_drop`, a file that is gone is an error only if the engine comes to read it.
    """
    resolved = []
    for index, message in enumerate(messages):
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list):
            parts = parts_with_files(content, f"{path}[{index}].content", may_drop)
            message = {**message, "content": parts}
        resolved.append(message)
    return resolved


def parts_with_files(parts: Any, path: str, may_drop: bool = False) -> Any:
    """Return a content with its files. One that is a string is returned as it is."""
    if not isinstance(parts, list):
        return parts
    return [part_with_file(part, f"{path}[{index}]", may_drop) for index, part in enumerate(parts)]


def part_with_file(part: Any, path: str, may_drop: bool = False) -> Any:
    """Return the part with its file. A `file` that is a video or audio becomes such a part."""
    part_type = part.get("type") if isinstance(part, dict) else None
    source = part.get(part_type) if part_type in _TYPES else None
    if not isinstance(source, dict) or source.get("file_id") is None:
        return part
    options = {name: value for name, value in source.items() if value is not None}
    file_id = typed(options.pop("file_id"), str, f"{path}.{part_type}.file_id")
    if options.keys() & {"url", "file_data"}:
        raise InvalidRequestError("it needs either a file_id or its content, and not both", path)

    storage = current_storage()
    if storage is None:
        raise InvalidRequestError("only a server has stored files; give a URL or a path", path)
    record = storage.files.get(file_id)
    if record is None and not may_drop:
        raise no_such_file(file_id, path)
    others = {
        name: value for name, value in part.items() if name != part_type and value is not None
    }
    if record and part_type == "file":
        kind = record.media_type.partition("/")[0]
        part_type = _TYPE_BY_KIND.get(kind, "file")
        if part_type != "file":
            options.pop("filename", None)
            others.pop("filename", None)
        elif kind != "image" and "filename" not in others:
            options.setdefault("filename", record.filename)
    return {**others, "type": part_type, part_type: {**options, "url": storage.files.path(record)}}


def no_such_file(file_id: str, param: str) -> NotFoundError:
    """Return the error for an id that this key has no file for."""
    return NotFoundError(f"there is no file {file_id[:80]!r}; it may have been deleted", param)
