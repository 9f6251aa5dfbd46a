"""Translates Anthropic's blocks of text, media and search results into a chat's content parts.

This runs wherever the request is read: on the event loop for a small body, and else in a worker
thread.
"""

from collections.abc import Iterator
from types import MappingProxyType
from typing import Any, Literal

from engine import InvalidRequestError
from frontends._openai.fields import Json
from frontends._openai.request_object import RequestObject, read_as
from frontends._server.errors import typed

# Anthropic's API has no blocks for these, so a chat's parts are accepted as they are.
_CHAT_PART_TYPES = ("video_url", "audio_url", "input_audio", "image_embeds")
_VALUE_FIELDS = MappingProxyType(
    {"base64": "data", "text": "data", "url": "url", "file": "file_id", "content": "content"}
)

Content = str | tuple[Json, ...]
# These are blocks or parts, each with its path in the request.
PartsWithPaths = Iterator[tuple[Json, str]]


class ContentBlock(RequestObject, frozen=True, kw_only=True):
    """A block of a turn's content. Its subclasses have the fields of each type."""

    type: str = "text"


class TextBlock(ContentBlock, frozen=True):
    """A block of plain text."""

    text: str


class _MediaSource(RequestObject, frozen=True):
    type: Literal["base64", "url", "file", "text", "content"]
    media_type: str | None = None  # This is unused, as decoders go by the content.
    data: str | None = None
    url: str | None = None
    file_id: str | None = None
    content: Content | None = None


class _Citations(RequestObject, frozen=True):
    enabled: bool = False

    def __post_init__(self) -> None:
        if self.enabled:
            raise ValueError("citations are not supported")


class _MediaBlock(ContentBlock, frozen=True):
    source: _MediaSource
    title: str = ""
    context: str = ""
    citations: _Citations | None = None
    detail: Any = None
    pages: Any = None


class _SearchResultBlock(ContentBlock, frozen=True):
    source: str
    title: str
    content: tuple[TextBlock, ...]
    citations: _Citations | None = None


def blocks_of(content: Content, path: str) -> PartsWithPaths:
    """Yield each block of a `content`. A string is one block of text."""
    if isinstance(content, str):
        yield from text_part(content, path)
        return
    for index, block in enumerate(content):
        yield block, f"{path}[{index}]"


def text_part(text: str, path: str) -> PartsWithPaths:
    """Yield one part of text, which has the same shape in both APIs."""
    yield {"type": "text", "text": text}, path


def translate_block(block: Json, path: str) -> PartsWithPaths:
    """Yield the chat's parts for one block."""
    block_type = typed(block.get("type"), str, f"{path}.type")
    if block_type == "text":
        yield from text_part(read_as(block, TextBlock, path).text, path)
    elif block_type in ("image", "document"):
        yield from _translate_media(block, path)
    elif block_type == "search_result":
        result: _SearchResultBlock = read_as(block, _SearchResultBlock, path)
        lines = [result.title, result.source]
        lines.extend(text_block.text for text_block in result.content)
        yield from text_part("\n".join(lines) + "\n\n", path)
    elif block_type in _CHAT_PART_TYPES:
        yield block, path
    else:
        message = f"a block of type {block_type[:40]!r} is not supported here"
        raise InvalidRequestError(message, path)


def _translate_media(block: Json, path: str) -> PartsWithPaths:
    """Yield the parts for an image or a document: any title and context, and then its content."""
    source_path = f"{path}.source"
    media: _MediaBlock = read_as(block, _MediaBlock, path)
    source_type = media.source.type
    value_field = _VALUE_FIELDS[source_type]
    value = getattr(media.source, value_field)
    if value is None:
        raise InvalidRequestError("this field is required", f"{source_path}.{value_field}")

    heading = "".join(f"{line}\n" for line in (media.title, media.context) if line)
    if heading:
        yield from text_part(heading, path)
    if source_type in ("base64", "url", "file"):
        file_key = "file_data" if source_type == "base64" else value_field
        file = {file_key: value}
        yield {"type": "file", "file": file, "detail": media.detail, "pages": media.pages}, path
        return

    # What remains is a document that is given as text, or as blocks.
    if media.detail or media.pages or block["type"] == "image":
        raise InvalidRequestError("must be base64, url or file", f"{source_path}.type")
    for inner_block, inner_path in blocks_of(value, f"{source_path}.{value_field}"):
        yield from translate_block(inner_block, inner_path)
    # Without a break, the question would run on from the document's last word.
    yield from text_part("\n\n", path)
