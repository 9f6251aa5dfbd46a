"""Reads a media part in any of the forms that clients send. It mostly runs in a text worker.

Nothing is fetched or decoded here. A `Part` only says where the media is, and how it is wanted.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Annotated, Any, Literal

import msgspec
from msgspec.structs import replace

from engine._api.encoded import structure_of
from engine._api.errors import InvalidRequestError, checked
from engine._api.settings import Modality
from engine._inputs.chat.page_ranges import PageRanges, read_ranges
from engine._inputs.chat.time_ranges import TIME_RANGE_NAMES, TimeRange, read_time_range
from engine._inputs.chat.unknown_keys import UnknownKeys
from engine._inputs.chat.video_options import VIDEO_OPTION_NAMES, VideoOptions, read_video_options

FrameRate = Annotated[float, msgspec.Meta(ge=1e-3, le=1e3)]
_Detail = Literal["auto", "low", "high", "original"] | None
_Filename = Annotated[str, msgspec.Meta(max_length=1024)] | None

MAX_FRAMES = 2048  # One request may list so many frames that each have a source to load.
_MODALITY_BY_TYPE: Mapping[str, Modality] = MappingProxyType(
    {
        "image_url": "image",
        "image": "image",
        "file": "image",  # A PDF or a TIFF is an image for each page, however it is sent.
        "video_url": "video",
        "video": "video",
        "audio_url": "audio",
        "input_audio": "audio",
        "audio": "audio",
    }
)
_URL_START = re.compile(r"\s{0,64}(data|https?):", re.I)
_FRAME_LIST_START = re.compile(r"\s{0,64}data:video/(jpe?g|png);base64,", re.I)


class Part(msgspec.Struct, frozen=True):
    """A media part of a prompt, whose source has not been loaded yet."""

    modality: Modality
    source: Any
    where: str  # Errors name the part by this path, such as `messages[0].content[1]`.
    low_detail: bool = False
    embedded: bool = False  # The source is an `Encoded`, or the bytes of one.
    fps: float | None = None  # A video file is sampled at this rate, or a list of frames was.
    video_index: int = 0  # This is a video's position among the videos of its prompt.
    pages: PageRanges = ()
    is_file: bool = False
    message: int = 0  # This is the index of the message that holds the part.
    filename: str = ""
    time_range: TimeRange | None = None
    video: VideoOptions = VideoOptions()
    is_sound_track: bool = False  # This is the audio of the video part before it.

    def wants_sound_track(self, by_default: bool) -> bool:
        """Return whether this is a video that the model is to hear as well."""
        if self.modality != "video" or self.embedded:
            return False
        if self.video.use_audio_in_video is None:
            return by_default
        return self.video.use_audio_in_video

    def frames(self) -> "list[Part]":
        """Return a part for each frame, if this is a list of frames and some have to be loaded."""
        if self.modality != "video" or not isinstance(self.source, list | tuple):
            return []
        if not any(isinstance(frame, str | Path) for frame in self.source):
            return []
        if len(self.source) > MAX_FRAMES:
            raise _too_many_frames(self.where)
        return [
            Part("image", frame, f"{self.where}[{index}]")
            for index, frame in enumerate(self.source)
        ]


class PartReader:
    """Reads the media parts of one prompt in turn. It numbers the videos and counts the frames."""

    def __init__(self, keys: UnknownKeys, use_audio_in_video: bool = False) -> None:
        self._keys = keys
        self._use_audio_in_video = use_audio_in_video
        self._num_videos = 0
        self._num_frames = 0

    def read(self, raw_part: Mapping[str, Any], where: str) -> list[Part]:
        """Return the prompt's next media part, and after a video its sound track, if it is wanted.

        `transformers` too gives a model the sound as an audio clip that follows the frames.
        """
        part = read_part(raw_part, where, self._keys)
        if part.modality != "video":
            return [part]
        self._num_frames += len(part.frames())
        if self._num_frames > MAX_FRAMES:
            raise _too_many_frames(where)
        part = replace(part, video_index=self._num_videos)
        self._num_videos += 1
        if not part.wants_sound_track(self._use_audio_in_video):
            return [part]
        sound_path = f"{where}.use_audio_in_video"
        return [part, replace(part, modality="audio", where=sound_path, is_sound_track=True)]


def read_part(raw_part: Mapping[str, Any], where: str, keys: UnknownKeys) -> Part:
    """Return one checked media part, whose path in the request is `where`."""
    part_type = checked(raw_part.get("type"), str, f"{where}.type")
    if part_type == "image_embeds":
        return _read_embeddings(raw_part, where, keys)
    if part_type not in _MODALITY_BY_TYPE:
        known_types = ", ".join(["text", *_MODALITY_BY_TYPE, "image_embeds"])
        message = f"unknown part type {part_type[:40]!r}; the types are {known_types}"
        raise InvalidRequestError(message, where)
    return _read_media(raw_part, part_type, where, keys)


def _read_embeddings(raw_part: Mapping[str, Any], where: str, keys: UnknownKeys) -> Part:
    """Read an `image_embeds` part, which may hold the embeddings of any modality."""
    keys.check(raw_part, ("type", "image_embeds", "detail", "fps"), where)
    source = raw_part.get("image_embeds")
    modality = structure_of(source, where).modality
    if isinstance(source, str):
        source = f"data:;base64,{source}"
    return Part(modality, source, where, embedded=True)


def _read_media(raw_part: Mapping[str, Any], part_type: str, where: str, keys: UnknownKeys) -> Part:
    """Read a part whose source is under the key that its type names.

    That source may be an object with options, which win over those beside it. So this part asks
    for low detail:

        {"type": "image_url", "detail": "high", "image_url": {"url": "...", "detail": "low"}}
    """
    modality = _MODALITY_BY_TYPE[part_type]
    is_file = part_type == "file"
    source = raw_part.get(part_type)
    if source is None:
        raise InvalidRequestError(f"a part of type {part_type} needs a field {part_type}", where)
    option_names = ["detail", "fps"]
    if modality == "image":
        option_names.append("pages")
    else:
        option_names += TIME_RANGE_NAMES
    if modality == "video":
        option_names += VIDEO_OPTION_NAMES
    known_keys = ["type", part_type, *option_names]
    if is_file:
        known_keys.append("filename")
    keys.check(raw_part, known_keys, where)

    detail = checked(raw_part.get("detail"), _Detail, f"{where}.detail")
    options = dict(raw_part)
    pages = read_ranges(raw_part.get("pages"), f"{where}.pages")
    filename = _read_filename(raw_part, where) if is_file else ""

    source_path = f"{where}.{part_type}"
    if part_type == "input_audio":
        source = _input_audio_url(source, source_path, keys)
    elif isinstance(source, dict) and (is_file or part_type.endswith("_url")):
        url_object = source
        if is_file:
            filename = _read_filename(source, source_path) or filename
            url_object = _file_as_url_object(source, source_path, keys)
        keys.check(url_object, ("url", *option_names), source_path)
        pages = read_ranges(url_object.get("pages"), f"{source_path}.pages") or pages
        detail = checked(url_object.get("detail"), _Detail, f"{source_path}.detail") or detail
        options |= {name: value for name, value in url_object.items() if value is not None}
        source = url_object.get("url")
        if source is None:
            raise InvalidRequestError("it needs a field url", source_path)

    time_range = None
    if modality != "image":
        source, time_range = read_time_range(source, options, where)
    video_options = VideoOptions()
    if modality == "video":
        video_options = read_video_options(options, where)
        if isinstance(source, str):
            source = _split_frame_list(source, where) or source
    return Part(
        modality=modality,
        source=source,
        where=where,
        low_detail=detail == "low",
        fps=checked(options.get("fps"), FrameRate | None, f"{where}.fps"),
        pages=pages,
        is_file=is_file,
        filename=filename,
        time_range=time_range,
        video=video_options,
    )


def _read_filename(fields: Mapping[str, Any], where: str) -> str:
    """Return the file's name on one line, or an empty string if it has none."""
    name: str | None = checked(fields.get("filename"), _Filename, f"{where}.filename")
    return " ".join((name or "").split())


def _input_audio_url(source: object, where: str, keys: UnknownKeys) -> Any:
    """Return the URL of an `input_audio`. Its `format` is unused, as decoders go by the content."""
    audio = checked(source, dict[str, Any], where)
    keys.check(audio, ("data", "format"), where)
    return _as_url(checked(audio.get("data"), str, f"{where}.data"))


def _as_url(data: Any) -> Any:
    """Turn bare base64 into a data URL, and leave any other source as it is."""
    if isinstance(data, str) and not _URL_START.match(data):
        return f"data:;base64,{data}"
    return data


def _file_as_url_object(file: dict[str, Any], where: str, keys: UnknownKeys) -> dict[str, Any]:
    """Rewrite the object of a `file` part in the form that an `image_url` has."""
    if file.get("file_id"):
        raise InvalidRequestError("only a server has stored files; give a URL or a path", where)
    keys.check(file, ("file_data", "url", "filename", "detail", "pages"), where)
    candidates = [_as_url(file.get("file_data")), file.get("url")]
    sources = [source for source in candidates if source is not None]
    if len(sources) != 1:
        raise InvalidRequestError("it needs either file_data or a URL", where)
    return {"url": sources[0], "detail": file.get("detail"), "pages": file.get("pages")}


def _split_frame_list(url: str, where: str) -> list[str]:
    """Return a data URL for each frame of `data:video/jpeg;base64,A,B`, or none for another URL."""
    header = _FRAME_LIST_START.match(url)
    if not header:
        return []
    frames: list[str] = []
    start = header.end()
    # Unlike `split`, going frame by frame neither copies the whole string nor holds the GIL.
    while start < len(url):
        if len(frames) == MAX_FRAMES:
            raise _too_many_frames(where)
        end = url.find(",", start)
        if end == -1:
            end = len(url)
        frames.append(f"data:;base64,{url[start:end]}")
        start = end + 1
    return frames


def _too_many_frames(where: str) -> InvalidRequestError:
    return InvalidRequestError(f"a request may list {MAX_FRAMES:,} frames", where)
