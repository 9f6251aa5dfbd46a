"""Implements `foveal ask`, which answers one question. It runs on the event loop.

The answer goes to standard output, and the model's thought and any notes go to standard error.
"""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine import Engine, InvalidRequestError, Output, SamplingParams
from frontends._server.errors import renaming

_VIDEO_SUFFIXES = (
    ".mp4",
    ".m4v",
    ".mov",
    ".mkv",
    ".webm",
    ".avi",
    ".ogv",
    ".wmv",
    ".flv",
    ".mpg",
    ".mpeg",
)
_DOCUMENT_SUFFIXES = (".pdf", ".tif", ".tiff")
_AUDIO_SUFFIXES = (".wav", ".mp3", ".m4a", ".flac", ".ogg", ".opus")


async def ask(
    engine: Engine,
    media: Sequence[str],
    question: str,
    detail: str,
    params: SamplingParams,
    pages: str | None = None,
) -> None:
    """Start the engine, and print its answer to a question about these files or URLs."""
    # The arguments are checked first, as loading the model may begin with a long download.
    if _is_url(question) or os.path.isfile(question):
        raise InvalidRequestError("this is media; put a question after it", question)
    parts = [_content_part(source, detail) for source in media]
    if pages is not None:
        for part in _document_parts(parts):
            part["pages"] = pages
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]

    # The engine names a part by its path in the request, but the user knows it as they typed it.
    names_by_path = {}
    for index, source in enumerate(media):
        names_by_path[f"messages[0].content[{index}]"] = source
    for path in list(names_by_path):
        names_by_path[f"{path}.pages"] = "--pages"

    printer = _ReplyPrinter()
    with renaming(names_by_path):
        async with engine, engine.stream(messages, params) as stream:
            for path, (width, height) in stream.scaled_media.items():
                note = f"{names_by_path[path]} is scaled down to {width}x{height} to fit"
                num_dropped_frames = stream.dropped_frames.get(path)
                if num_dropped_frames:
                    note += f", with {num_dropped_frames} frames dropped"
                print(f"({note})", file=sys.stderr)
            async for output in stream:
                printer.print_output(output)
    print()
    if output.finish_reason == "length":
        print(f"(cut off after {output.usage.completion_tokens} tokens)", file=sys.stderr)


class _ReplyPrinter:
    """Prints a reply as it streams: any thought, a blank line, and then the answer."""

    def __init__(self) -> None:
        self._in_thought = False
        self._answer_started = False

    def print_output(self, output: Output) -> None:
        reasoning = output.reasoning
        if reasoning:
            self._in_thought = True
        if self._in_thought and (output.text or output.finish_reason):
            reasoning += "\n\n"
            self._in_thought = False
        print(reasoning, end="", file=sys.stderr, flush=True)

        text = output.text if self._answer_started else output.text.lstrip()
        if text:
            self._answer_started = True
        print(text, end="", flush=True)


def _document_parts(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the parts that are named like a document, to which `--pages` applies.

    If there is none, return every image part, as a URL may have no extension.
    """
    images = [part for part in parts if part["type"] == "image"]
    if not images:
        raise InvalidRequestError("there is no document to choose them from", "--pages")
    documents = [part for part in images if _has_suffix(part["image"], _DOCUMENT_SUFFIXES)]
    return documents or images


def _has_suffix(source: str | Path, suffixes: tuple[str, ...]) -> bool:
    """Return whether a file's name, or a URL's path, has one of these endings."""
    if isinstance(source, Path):
        return source.name.lower().endswith(suffixes)
    without_fragment = source.partition("#")[0]
    return without_fragment.partition("?")[0].lower().endswith(suffixes)


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://")) and " " not in text


def _content_part(source: str, detail: str) -> dict[str, Any]:
    """Return the content part for a file or a URL. Its extension decides the modality."""
    location: str | Path
    if _is_url(source):
        location = source
    elif os.path.isfile(source):
        location = Path(source)
    else:
        raise InvalidRequestError("no such file (a question of several words needs quotes)", source)

    if _has_suffix(location, _VIDEO_SUFFIXES):
        modality = "video"
    elif _has_suffix(location, _AUDIO_SUFFIXES):
        modality = "audio"
    else:
        modality = "image"
    return {"type": modality, modality: location, "detail": detail}
