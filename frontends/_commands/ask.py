"""`foveal ask`: one question, answered on standard output."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from engine import Engine, InvalidRequestError, SamplingParams
from frontends._server.errors import renaming

_VIDEOS = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ogv", ".wmv", ".flv", ".mpg", ".mpeg")
_DOCUMENTS = (".pdf", ".tif", ".tiff")
_SOUNDS = (".wav", ".mp3", ".m4a", ".flac", ".ogg", ".opus")


async def ask(
    engine: Engine,
    media: Sequence[str],
    question: str,
    detail: str,
    params: SamplingParams,
    pages: str | None = None,
) -> None:
    # Checked first, as loading may begin with a long download.
    if _is_url(question) or os.path.isfile(question):
        raise InvalidRequestError("this is media; put a question after it", question)
    parts = [_part(source, detail) for source in media]
    if pages is not None:
        for part in _documents(parts):
            part["pages"] = pages
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": question}]}]
    names = {f"messages[0].content[{number}]": source for number, source in enumerate(media)}
    names |= {f"{place}.pages": "--pages" for place in names}
    with renaming(names):
        async with engine, engine.stream(messages, params) as stream:
            for place, (width, height) in stream.scaled_media.items():
                dropped = stream.dropped_frames.get(place)
                frames = f", with {dropped} frames dropped" if dropped else ""
                note = f"{names[place]} is scaled down to {width}x{height} to fit{frames}"
                print(f"({note})", file=sys.stderr)
            started = thinking = False
            async for output in stream:
                thinking |= bool(output.reasoning)
                ends = thinking and bool(output.text or output.finish_reason)
                print(output.reasoning, end="\n\n" * ends, file=sys.stderr, flush=True)
                thinking &= not ends
                text = output.text if started else output.text.lstrip()
                started |= bool(text)
                print(text, end="", flush=True)
    print()
    if output.finish_reason == "length":
        print(f"(cut off after {output.usage.completion_tokens} tokens)", file=sys.stderr)


def _documents(parts: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Those named like one, or else every picture, as a URL may have no extension."""
    if not (pictures := [part for part in parts if part["type"] == "image"]):
        raise InvalidRequestError("there is no document to choose them from", "--pages")
    return [part for part in pictures if _name(part["image"]).endswith(_DOCUMENTS)] or pictures


def _name(source: str | Path) -> str:
    return (source.name if isinstance(source, Path) else source.partition("?")[0]).lower()


def _is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://")) and " " not in text


def _part(source: str, detail: str) -> dict[str, Any]:
    remote = _is_url(source)
    if not (remote or os.path.isfile(source)):
        raise InvalidRequestError("no such file (a question of several words needs quotes)", source)
    name = _name(given := source if remote else Path(source))
    kind = "video" if name.endswith(_VIDEOS) else "audio" if name.endswith(_SOUNDS) else "image"
    return {"type": kind, kind: given, "detail": detail}
