"""Decoding chosen frames of a video, and as few others as possible."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from media._decoders.container import damaged, decode, open_stream, stamped_packets
from media._decoders.decoded import Video
from media._decoders.video_index import VideoHeader
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream


def decode_video(
    data: bytes,
    header: VideoHeader,
    indices: Sequence[int],
    *,
    each: Callable[[NDArray[np.uint8]], NDArray[Any]] | None = None,
    policy: Policy = DEFAULT_POLICY,
) -> Video:
    """Decode the frames at `indices`, in ascending order and each once.

    `each` receives every frame as it is decoded (upright, HxWx3 uint8, the header's size), and
    only its result is kept. A frame that will not decode gives way to a neighbour, or is left
    out: the result's `frame_indices` and `timestamps` describe what it really holds.
    """
    from av.video.reformatter import VideoReformatter

    wanted = sorted({int(index) for index in indices})
    if not wanted or wanted[0] < 0 or wanted[-1] >= header.total_frames:
        raise MediaError(f"expected one or more frame indices in 0..{header.total_frames - 1}")
    check_pixels(header.width, header.height, "video", policy)
    size = (header.width, header.height)
    width, height = reversed(size) if header.quarter_turns % 2 else size
    reformatter = VideoReformatter()
    stack: NDArray[Any] | None = None
    found: list[int] = []
    with closing(_frames(data, header, deque(wanted), policy)) as frames:
        for index, frame in frames:
            try:
                rgb = reformatter.reformat(frame, width, height, "rgb24", threads=1).to_ndarray()
            except Exception as error:
                raise MediaError("the video's pixel format is not supported") from error
            pixels = np.ascontiguousarray(np.rot90(rgb, header.quarter_turns), np.uint8)
            kept = pixels if each is None else each(pixels)
            if stack is None:
                stack = np.empty((len(wanted), *kept.shape), kept.dtype)
            stack[len(found)] = kept
            found.append(index)
    if stack is None:
        raise damaged("video")
    start = int(header.stamps[0])
    return Video(
        frames=stack[: len(found)],
        timestamps=tuple((int(header.stamps[i]) - start) * header.tick for i in found),
        frame_indices=tuple(found),
        fps=header.fps,
        duration=header.duration,
        total_frames=header.total_frames,
    )


class _SeekFailed(Exception):
    """The container went past the keyframe that it was asked for."""


def _frames(
    data: bytes, header: VideoHeader, wanted: deque[int], policy: Policy
) -> Generator[tuple[int, VideoFrame]]:
    """Yield at most one frame for each of `wanted`, which is used up as they are found."""
    taken = -1
    spare = None
    # If seeking proves unreliable, read the rest in order. That still decodes nothing extra.
    for may_seek in (True, False):
        with open_stream(data, "video", policy) as (container, stream):
            try:
                for index, frame in _Reader(container, stream, header, may_seek).towards(wanted):
                    if index >= wanted[0]:
                        while wanted and wanted[0] <= index:
                            wanted.popleft()
                        taken, spare = index, None
                        yield index, frame
                        if not wanted:
                            return
                    elif index > taken:
                        spare = index, frame
            except _SeekFailed:
                continue
            if spare is not None:  # The clip's end is damaged: take the last frame before it.
                yield spare
            return


class _Reader:
    """One pass over a stream, which jumps whenever a keyframe lies before the next wanted frame."""

    def __init__(
        self, container: InputContainer, stream: VideoStream, header: VideoHeader, may_seek: bool
    ) -> None:
        self._container = container
        self._stream = stream
        self._header = header
        self._may_seek = may_seek
        self._packets = stamped_packets(container, stream)
        codec = stream.codec_context.name
        # AVI stores no display times. For these codecs FFmpeg's guesses follow the packet order,
        # so they are handed out again, earliest first, as the frames leave the decoder.
        self._restamp = container.format.name == "avi" and codec in ("h264", "hevc")
        self._unshown: list[int] = []
        # In other codecs, frames marked as unreferenced can still be needed.
        self._may_drop = codec == "h264" and not self._restamp

    def towards(self, wanted: deque[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Yield decoded frames and their indices, heading for whatever is first in `wanted`."""
        stamps = self._header.stamps
        needed = {int(stamps[index]) for index in wanted}
        needed.update(stamps[-2:].tolist())  # The last frame's stand-in too.
        reached = key = int(stamps[0])
        heading_for = None
        while True:
            if wanted[0] != heading_for:
                heading_for = wanted[0]
                key = self._keyframe_for(heading_for)
            following = self._jump(key) if key > reached else next(self._packets, None)
            if following is None:
                break
            stamp, packet = following
            reached = max(reached, stamp)
            if self._restamp:
                heapq.heappush(self._unshown, stamp)
            if self._may_drop:
                self._stream.codec_context.skip_frame = "DEFAULT" if stamp in needed else "NONREF"
            yield from self._decode(packet)
        yield from self._decode(None)

    def _keyframe_for(self, index: int) -> int:
        keys, stamps = self._header.key_stamps, self._header.stamps
        # Never straight to the last frame: if that is damaged, the one before stands in for it.
        stamp = stamps[min(index, max(len(stamps) - 2, 0))]
        position = int(np.searchsorted(keys, stamp, side="right"))
        return int(keys[position - 1] if position else stamps[0])

    def _jump(self, key: int) -> tuple[int, Packet[Any]] | None:
        """Return the packet of the keyframe at `key`, passing over the ones before it."""
        import av

        self._stream.codec_context.flush_buffers()
        self._unshown.clear()
        if self._may_seek:
            try:
                self._container.seek(key, stream=self._stream)
            except av.FFmpegError:
                raise _SeekFailed from None
            self._packets = stamped_packets(self._container, self._stream)
        for stamp, packet in self._packets:
            if packet.is_keyframe and stamp >= key:
                if stamp == key or not self._may_seek:
                    return stamp, packet
                break
        if self._may_seek:
            raise _SeekFailed
        return None

    def _decode(self, packet: Packet[Any] | None) -> Iterator[tuple[int, VideoFrame]]:
        stamps = self._header.stamps
        for frame in decode(self._stream, packet):
            stamp = heapq.heappop(self._unshown) if self._unshown else frame.pts
            if stamp is not None:
                index = int(np.searchsorted(stamps, stamp))
                if index < len(stamps) and stamps[index] == stamp:
                    yield index, frame
