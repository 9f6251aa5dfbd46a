"""Gives each page of a document a media part of its own in the chat. It runs in a text worker."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, repeat

from engine._inputs.chat.content import Chat, Content
from engine._inputs.chat.file_headings import with_headings
from engine._inputs.chat.parts import Part


def expand_pages(
    chat: Chat, parts: list[Part], items_per_part: Sequence[int]
) -> tuple[Chat, list[Part]]:
    """Return the chat and its media parts, with each part repeated once for each of its pages.

    Where the pages of two documents would run together, each file of that message gets a heading.
    """
    counted_parts = list(zip(parts, items_per_part, strict=True))
    remaining = iter(counted_parts)
    expanded_chat = []
    for message in chat:
        content = message["content"]
        message_parts = [next(remaining) for part in content if part["type"] != "text"]
        if _documents_run_together(content, iter(message_parts)):
            content = with_headings(content, repeat(""))
        content = _repeat_media(content, iter(message_parts))
        expanded_chat.append(message | {"content": content})

    expanded_parts = []
    for part, num_items in counted_parts:
        expanded_parts += [part] * num_items
    return expanded_chat, expanded_parts


def _documents_run_together(content: Content, counted_parts: Iterator[tuple[Part, int]]) -> bool:
    """Return whether a document of several pages touches another document."""
    page_counts = []  # A part that is no document counts as 0.
    for content_part in content:
        if content_part["type"] == "text":
            page_counts.append(0)
            continue
        part, num_items = next(counted_parts)
        is_document = part.is_file or num_items > 1
        page_counts.append(num_items if is_document else 0)
    return any(min(pair) > 0 and max(pair) > 1 for pair in pairwise(page_counts))


def _repeat_media(content: Content, counted_parts: Iterator[tuple[Part, int]]) -> Content:
    repeated: Content = []
    for content_part in content:
        if content_part["type"] == "text":
            repeated.append(content_part)
        else:
            _, num_items = next(counted_parts)
            repeated += [content_part] * num_items
    return repeated
