"""Decoding chosen frames of a video, and as few others as possible."""

from __future__ import annotations

import heapq
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from media._decoders.animation import is_webp, webp_frames
from media._decoders.container import damaged, decode, open_stream, stamped_packets
from media._decoders.decoded import Video
from media._decoders.display import DisplayTransform, FrameConverter
from media._decoders.playback import lacks_display_times, play
from media._decoders.video_index import VideoHeader
from media._decoders.video_peak import check_growth
from media._errors import MediaError
from media._policy import DEFAULT_POLICY, Policy, check_pixels

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.packet import Packet
    from av.video.frame import VideoFrame
    from av.video.stream import VideoStream

_MAX_REORDERED = 16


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
    wanted = sorted({int(index) for index in indices})
    if not wanted or wanted[0] < 0 or wanted[-1] >= header.total_frames:
        raise MediaError(f"expected one or more frame indices in 0..{header.total_frames - 1}")
    check_pixels(header.width, header.height, "video", policy)
    stack: NDArray[Any] | None = None
    found: list[int] = []
    frames = (
        webp_frames(data, wanted, policy) if is_webp(data) else _shown(data, header, wanted, policy)
    )
    with closing(frames):
        for index, pixels in frames:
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


def _shown(
    data: bytes, header: VideoHeader, wanted: list[int], policy: Policy
) -> Generator[tuple[int, NDArray[np.uint8]]]:
    width, height, turns = header.width, header.height, header.quarter_turns
    size = (height, width) if turns % 2 else (width, height)
    display = FrameConverter(header.layout or DisplayTransform(size, degrees=90 * turns))
    with closing(_frames(data, header, deque(wanted), policy)) as frames:
        for index, frame in frames:
            yield index, display.show(frame)


class _SeekFailed(Exception):
    """The container went past the keyframe that it was asked for."""


class _StartedLate(Exception):
    """The decoder could not start from a keyframe in time for the wanted frame."""


def _frames(
    data: bytes, header: VideoHeader, wanted: deque[int], policy: Policy
) -> Generator[tuple[int, VideoFrame]]:
    """Yield at most one frame for each of `wanted`, which is used up as they are found."""
    taken, spare = -1, None
    may_seek, lead = True, 0
    while True:
        with open_stream(data, "video", policy) as (container, stream):
            if header.in_order:
                frames: Iterator[tuple[int, VideoFrame]] = enumerate(
                    frame for _, frame in play(container, stream)
                )
            else:
                frames = _Reader(container, stream, header, may_seek, lead).towards(wanted)
            try:
                for index, frame in frames:
                    check_growth(frame, header.peak_bytes)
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
                may_seek = False  # Read the rest in order. That still decodes nothing extra.
            except _StartedLate:
                lead = 2 * lead + 1
            else:
                if spare is not None:  # The clip's end is damaged: take the last frame before it.
                    yield spare
                return


class _Reader:
    """One pass over a stream, which jumps whenever a keyframe lies before the next wanted frame.

    It jumps to `lead` keyframes before that one, for streams whose pictures build up gradually.
    """

    def __init__(
        self,
        container: InputContainer,
        stream: VideoStream,
        header: VideoHeader,
        may_seek: bool,
        lead: int,
    ) -> None:
        self._container = container
        self._stream = stream
        self._header = header
        # After a seek in a program stream, FFmpeg may give a frame its neighbour's stamp.
        self._may_seek = may_seek and container.format.name != "mpeg"
        self._lead = lead
        self._packets = stamped_packets(container, stream)
        # Such stamps are handed out again, earliest first, as the frames leave the decoder.
        self._restamp = lacks_display_times(container, stream)
        self._unusable = 0
        self._unshown: list[int] = []
        # In other codecs, frames marked as unreferenced can still be needed.
        self._may_drop = stream.codec_context.name == "h264" and not self._restamp

    def towards(self, wanted: deque[int]) -> Iterator[tuple[int, VideoFrame]]:
        """Yield decoded frames and their indices, heading for whatever is first in `wanted`."""
        stamps = self._header.stamps
        needed = {int(stamps[index]) for index in wanted}
        needed.update(stamps[-2:].tolist())  # The last frame's stand-in too.
        reached = key = int(stamps[0])
        heading_for, starting = None, False
        while True:
            if wanted[0] != heading_for:
                heading_for = wanted[0]
                key = self._keyframe_for(heading_for)
            starting |= key > reached
            following = self._jump(key) if key > reached else next(self._packets, None)
            packet = None
            if following is not None:
                stamp, packet = following
                reached = max(reached, stamp)
                self._expect(stamp, starting or stamp in needed)
            for index, frame in self._decode(packet):
                if starting and index > wanted[0]:
                    raise _StartedLate
                starting = False
                yield index, frame
            if packet is None:
                if starting:
                    raise _StartedLate
                return

    def _expect(self, stamp: int, needed: bool) -> None:
        if self._unusable:
            self._unusable -= 1
        elif self._restamp:
            heapq.heappush(self._unshown, stamp)
        if self._may_drop:
            self._stream.codec_context.skip_frame = "DEFAULT" if needed else "NONREF"

    def _keyframe_for(self, index: int) -> int:
        keys, stamps = self._header.key_stamps, self._header.stamps
        # Never straight to the last frame: if that is damaged, the one before stands in for it.
        stamp = stamps[min(index, max(len(stamps) - 2, 0))]
        position = int(np.searchsorted(keys, stamp, side="right")) - self._lead
        return int(keys[position - 1] if position > 0 else stamps[0])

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
                    if self._restamp and self._stream.codec_context.has_b_frames:
                        self._count_unusable(packet)
                    return stamp, packet
                break
        if self._may_seek:
            raise _SeekFailed
        return None

    def _count_unusable(self, key: Packet[Any]) -> None:
        """Frames stored after a keyframe may need those before it. Their stamps must go unused."""
        ahead = list(islice(self._packets, _MAX_REORDERED))
        self._packets = chain(ahead, self._packets)
        trial = [key, *(packet for _, packet in ahead), None]
        self._unusable = len(trial) - 1 - sum(len(decode(self._stream, each)) for each in trial)
        self._stream.codec_context.flush_buffers()

    def _decode(self, packet: Packet[Any] | None) -> Iterator[tuple[int, VideoFrame]]:
        stamps = self._header.stamps
        for frame in decode(self._stream, packet):
            stamp = heapq.heappop(self._unshown) if self._unshown else frame.pts
            if stamp is not None:
                index = int(np.searchsorted(stamps, stamp))
                if index < len(stamps) and stamps[index] == stamp:
                    yield index, frame
