"""Opening untrusted video and audio with FFmpeg, and reading its packets, on a worker thread."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any, Literal

from media._decoders.formats import image_format, is_container, wrong_format
from media._errors import MediaError
from media._local_file import LocalFile, head_of
from media._policy import Policy
from media._pool import check_cancelled

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.stream import Stream

# Only self-contained formats are allowed, as a playlist makes FFmpeg open the files that it names.
_FORMATS = (
    "mov,matroska,avi,asf,flv,live_flv,gif,mpeg,mpegts,mpegvideo,ogg,"
    "wav,w64,mp3,flac,aac,aiff,caf,amr"
)
MAX_PACKETS = 2_000_000  # The limits on duration say nothing about packets that take no time.


class _MemoryFile(io.BytesIO):
    """A file that returns -1 for a bad seek, as an exception would surface from some later call."""

    def seek(self, offset: int, whence: int = 0, /) -> int:
        try:
            return super().seek(offset, whence)
        except (ValueError, OverflowError):
            return -1


@contextmanager
def open_stream(
    data: bytes | LocalFile, kind: Literal["video", "audio"], policy: Policy
) -> Iterator[tuple[InputContainer, Any]]:
    """Yield the container and its main stream of `kind`, and report FFmpeg's errors as ours."""
    with _open_file(data) as file, _open_container(file, head_of(data), kind, policy) as opened:
        yield opened


def _open_file(data: bytes | LocalFile) -> AbstractContextManager[io.IOBase]:
    if isinstance(data, LocalFile):
        return data.reader()
    return nullcontext(_MemoryFile(data))


@contextmanager
def _open_container(
    file: Any, head: bytes, kind: Literal["video", "audio"], policy: Policy
) -> Iterator[tuple[InputContainer, Any]]:
    import av

    expected = "a video" if kind == "video" else "audio"
    if not head or image_format(head) not in (None, "GIF"):  # HEIC and AVIF would open as MP4.
        raise wrong_format(head, expected)
    # FFmpeg counts a frame's padding, so this only guards memory; we check the exact size.
    max_padded_pixels = min(2 * policy.max_pixels + 2**16, 2**31 - 1)
    codec_options = {"max_pixels": str(max_padded_pixels), "threads": "1"}
    try:
        container = av.open(
            file,
            "r",
            options=codec_options,  # Opening already decodes a few frames.
            container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "none"},
        )
    except (av.FFmpegError, ValueError) as error:
        if is_container(head) or image_format(head):
            raise damaged(kind) from error
        raise wrong_format(head, expected) from error
    with container:
        stream = main_stream(container, kind)
        stream.codec_context.options = dict(codec_options)
        for other in container.streams:
            if other is not stream:
                other.discard = av.stream.Discard.all
        try:
            yield container, stream
        except av.FFmpegError as error:
            raise damaged(kind) from error


def has_only_audio(data: bytes | LocalFile) -> bool:
    """Say whether a file has sound that can be decoded, and no video track."""
    # With this limit, opening decodes no frame that would take much memory.
    policy = Policy(max_pixels=1)
    try:
        with open_stream(data, "audio", policy) as (container, _):
            return not streams_of(container, "video")
    except MediaError:
        return False


def damaged(kind: str) -> MediaError:
    """Build the error for a file of the right format from which nothing can be decoded."""
    return MediaError(f"the {kind} is empty, truncated or damaged")


def packets(container: InputContainer, stream: Stream) -> Iterator[Packet[Any]]:
    """Yield the stream's packets from the current position to the end, or to where it breaks."""
    import av

    try:
        for count, packet in enumerate(container.demux(stream)):
            check_cancelled()
            if count > MAX_PACKETS:
                raise MediaError(f"the {stream.type} has more than {MAX_PACKETS:,} frames")
            if packet.size:  # An empty packet would tell the decoder that the stream has ended.
                yield packet
    except (av.FFmpegError, IndexError):  # PyAV trips at the end over a track that began late.
        return


def timestamped_packets(
    container: InputContainer, stream: Stream
) -> Iterator[tuple[int, Packet[Any]]]:
    """Yield the packets that can be placed in time, each with the timestamp of its frame."""
    for packet in packets(container, stream):
        if packet.pts is None:
            packet.pts = packet.dts
        if packet.pts is not None:
            yield packet.pts, packet


def decode(stream: Any, packet: Packet[Any] | None) -> list[Any]:
    """Return the frames that `packet` completes, or none if it is bad.

    Passing None drains the decoder of the frames that it still holds.
    """
    import av

    try:
        return list(stream.codec_context.decode(packet))
    except (av.FFmpegError, ValueError):
        return []


def decode_all(container: InputContainer, stream: Stream) -> Iterator[Any]:
    """Yield every frame from the current position to the end of the stream."""
    for packet in packets(container, stream):
        yield from decode(stream, packet)
    yield from decode(stream, None)


def streams_of(container: InputContainer, kind: Literal["video", "audio"]) -> list[Any]:
    """Return the streams of `kind`. Cover art is not a video stream."""
    from av.stream import Disposition

    return [
        stream
        for stream in container.streams
        if stream.type == kind and not stream.disposition & Disposition.attached_pic
    ]


def main_stream(container: InputContainer, kind: Literal["video", "audio"]) -> Any:
    """Return the default stream of `kind`, or else the first."""
    from av.stream import Disposition

    streams = streams_of(container, kind)
    if not streams:
        raise MediaError(f"the file has no {kind} track")
    usable = [stream for stream in streams if stream.codec_context and stream.time_base]
    if not usable:
        raise MediaError(f"the {kind} track uses a codec that is not supported")
    return max(usable, key=lambda stream: bool(stream.disposition & Disposition.default))
