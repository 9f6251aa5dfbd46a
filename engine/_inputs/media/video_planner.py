"""Plans a video file, or a caller's list of frames, from its headers. It runs in a media worker."""

from typing import Any

import numpy as np
from msgspec.structs import replace

import media
from engine._inputs.chat.parts import Part
from engine._inputs.chat.time_ranges import TimeRange
from engine._inputs.media.frame_grid import clip_range
from engine._inputs.media.frame_sampling import FrameSampling
from engine._inputs.media.image_planner import hashable_image
from engine._inputs.media.plan import SCRATCH_BYTES_PER_PIXEL, Recipe
from engine._inputs.media.sizing import SizeLimits, choose_video_size
from engine._inputs.media.video_headers import VideoFile, file_identity
from engine._models.families.processors import Processed, VideoProcessor


class VideoPlanner:
    """Works out which frames of a video are used, what they will cost, and how to process them."""

    def __init__(self, processor: VideoProcessor, policy: media.Policy) -> None:
        self._processor = processor
        self._policy = policy

    def plan_file(
        self,
        data: VideoFile,
        header: media.VideoHeader,
        limits: SizeLimits,
        part: Part,
        sampling: FrameSampling,
    ) -> Recipe:
        """Plan a video file. It loses frames to fit only once they are as small as they get."""
        if part.video.timestamps is not None:
            raise media.MediaError("timestamps are for a list of frames; a file has its own")
        if part.time_range is not None:
            time_range = clip_range(part.time_range, header)
            return self._plan_range(data, header, time_range, limits, part, sampling)
        width = header.width
        height = header.height
        default_frames = self._processor.default_frames
        indices = sampling.sample_file(header, part.fps, part.video_index, default_frames)
        sizing = choose_video_size(self._processor, limits, width, height, len(indices))

        # A caller who has said how many frames it wants gets them all.
        may_drop_frames = sampling.inherited and not part.fps
        while may_drop_frames and sizing.cost.tokens > limits.max_embeddings and len(indices) != 1:
            num_frames = max(1, int(len(indices) * limits.max_embeddings / sizing.cost.tokens))
            indices = media.sample_indices(header, num_frames=num_frames)
            sizing = choose_video_size(self._processor, limits, width, height, len(indices))

        def process() -> Processed:
            resize = self._processor.frame_processor(width, height, len(indices), sizing.options)
            video = media.decode_video(data, header, indices, each=resize, policy=self._policy)
            return self._processor.process(video, sizing.options)

        frame_bytes = SCRATCH_BYTES_PER_PIXEL * width * height
        return Recipe(
            content=(file_identity(data), indices),
            cost=sizing.cost,
            scratch_bytes=header.peak_bytes + frame_bytes + sizing.cost.bytes,
            process=process,
            num_frames=len(indices),
            capped=sizing.capped,
        )

    def _plan_range(
        self,
        data: VideoFile,
        header: media.VideoHeader,
        time_range: TimeRange,
        limits: SizeLimits,
        part: Part,
        sampling: FrameSampling,
    ) -> Recipe:
        """Plan a range of a video file, whose frames lie on a fixed grid.

        The size of a frame may depend on how many there are. So the range is sized for the most
        that its length allows, and a window keeps its pixels as it slides.
        """
        width = header.width
        height = header.height
        grid = sampling.sample_range(header, time_range, part, self._processor)
        sizing = choose_video_size(self._processor, limits, width, height, grid.max_frames())

        may_drop_frames = sampling.inherited and not part.fps
        while (
            may_drop_frames and sizing.cost.tokens > limits.max_embeddings and grid.max_points() > 1
        ):
            grid = grid.thinned(grid.max_points() - 1)
            sizing = choose_video_size(self._processor, limits, width, height, grid.max_frames())
        times = grid.times()

        def process() -> Processed:
            resize = self._processor.frame_processor(
                width, height, grid.max_frames(), sizing.options
            )
            video = media.decode_video_at(data, header, times, each=resize, policy=self._policy)
            # A family that needs the rate of sampling works it out from these two.
            video = replace(video, fps=1 / grid.step, total_frames=len(times))
            return self._processor.process(video, sizing.options)

        frame_bytes = SCRATCH_BYTES_PER_PIXEL * width * height
        return Recipe(
            content=(file_identity(data), grid.step, times),
            cost=sizing.cost,
            scratch_bytes=header.peak_bytes + frame_bytes + sizing.cost.bytes,
            process=process,
            num_frames=len(set(times)),
            capped=sizing.capped,
        )

    def plan_frames(
        self, source: Any, limits: SizeLimits, part: Part, sampling: FrameSampling
    ) -> Recipe:
        """Plan frames that the caller has sampled already."""
        frames = source.frames if isinstance(source, media.Video) else source
        if not (isinstance(frames, list | tuple) or getattr(frames, "ndim", 0) == 4):
            raise media.MediaError("a video is a URL, a path, bytes, or a sequence of frames")
        _check_frame_list_options(source, part)
        headers = [self._probe_frame(frame, index) for index, frame in enumerate(frames)]
        sizes = {(header.width, header.height) for header in headers}
        if len(sizes) != 1:
            raise media.MediaError("a video needs at least one frame, and all of one size")
        width, height = sizes.pop()

        # `timing` is the video without its pixels.
        if isinstance(source, media.Video):
            timing = replace(source, frames=np.empty(0))
            if len(timing.timestamps) != len(frames):
                raise media.MediaError("a video needs one timestamp for each frame")
        else:
            timing = self._sample_timing(len(frames), part, sampling)
            frames = [frames[index] for index in timing.frame_indices]
        sizing = choose_video_size(self._processor, limits, width, height, len(frames))

        def process() -> Processed:
            resize = self._processor.frame_processor(width, height, len(frames), sizing.options)
            images = (media.decode_image(frame, policy=self._policy) for frame in frames)
            pixels = np.stack([resize(np.asarray(image)) for image in images])
            video = replace(timing, frames=pixels)
            return self._processor.process(video, sizing.options)

        peak_bytes = max(header.peak_bytes for header in headers)
        frame_bytes = SCRATCH_BYTES_PER_PIXEL * width * height
        return Recipe(
            content=(timing, [hashable_image(frame) for frame in frames]),
            cost=sizing.cost,
            scratch_bytes=peak_bytes + frame_bytes + sizing.cost.bytes,
            process=process,
            capped=sizing.capped,
        )

    def _sample_timing(self, total_frames: int, part: Part, sampling: FrameSampling) -> media.Video:
        """Return a video without pixels, which says which of a list's frames are used, and when."""
        default_frames = self._processor.default_frames
        fps, indices = sampling.sample_frame_list(total_frames, part, default_frames)
        timestamps = part.video.timestamps or [index / fps for index in range(total_frames)]
        return media.Video(
            frames=np.empty(0),
            timestamps=tuple(timestamps[index] for index in indices),
            frame_indices=tuple(indices),
            fps=fps,
            duration=timestamps[0] + total_frames / fps,
            total_frames=total_frames,
        )

    def _probe_frame(self, frame: Any, index: int) -> media.ImageHeader:
        try:
            if isinstance(frame, bytes) and len(media.tiff_pages(frame)) > 1:
                raise media.MediaError("expected one image, but the TIFF has several pages")
            return media.probe_image(frame, policy=self._policy)
        except media.MediaError as error:
            raise type(error)(f"frame {index}: {error}") from None


def _check_frame_list_options(source: Any, part: Part) -> None:
    """Refuse a part's options that do not fit the list of frames that it has."""
    if part.time_range is not None:
        raise media.MediaError("start and end are for a video file; send only the wanted frames")
    timestamps = part.video.timestamps
    if timestamps is None:
        return
    if isinstance(source, media.Video):
        raise media.MediaError("a media.Video has its own timestamps")
    if part.fps:
        raise media.MediaError("give either timestamps or fps, not both")
    if len(timestamps) != len(source):
        raise media.MediaError(
            f"a video needs one timestamp for each frame, but has {len(timestamps)} "
            f"for {len(source)}"
        )
