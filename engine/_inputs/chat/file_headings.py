"""Writes a line above each file of a message, so that a model can tell the files apart.

A document reaches the model as one image for each page, which shows neither its name nor its end.
This runs in a text worker.
"""

from collections.abc import Iterable

from engine._inputs.chat.content import Content, text_part


def with_headings(content: Content, filenames: Iterable[str]) -> Content:
    """Return the content with a heading, such as "File 2: a.pdf", before each image part.

    `filenames` has a name for each of those parts, which may be empty.
    """
    numbered_names = enumerate(filenames, start=1)
    result: Content = []
    for part in content:
        if part["type"] == "image":
            number, filename = next(numbered_names)
            heading = f"File {number}: {filename}".rstrip()
            line_break = "\n" if result else ""
            result.append(text_part(f"{line_break}{heading}\n"))
        result.append(part)
    return result
