"""The interfaces through which a family turns decoded media into tensors for its encoder.

Workers call a processor from several threads at once, so its methods must change nothing.
`options` is always a value that the family's `ImageProcessor.parse_options` has returned.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
import numpy as np
from PIL.Image import Image
from transformers.video_utils import VideoMetadata

from engine._models.step import PositionScheme, Tile
from engine._models.towers.tiles import Tensors
from media import MediaError, Video, VideoHeader

FrameProcessor = Callable[[np.ndarray], np.ndarray]
CODEC_PADDING_SECONDS = 0.1  # A codec may add this much to an audio clip.


class Cost(msgspec.Struct, frozen=True):
    """What a media item will take, worked out from its header before it is decoded."""

    tokens: int  # This is the number of its embeddings.
    bytes: int  # This is the size of its tensors.
    size: tuple[int, int] = (0, 0)  # The tower sees it at this width and height.
    tiles: int = 1  # If a tile grows with the image, the embeddings are shared among this many.
    scratch: int = 0  # These are bytes of working copies that grow with the tensors.


class Processed(msgspec.Struct, frozen=True):
    """A media item, ready to be put in a prompt and cut into tiles."""

    text: str  # It replaces the item's placeholder in the prompt.
    tensors: Tensors  # Pixels are bytes, and are yet to be normalised.


class ModalityProcessor(ABC):
    """What the processors of all modalities have."""

    placeholder: str  # The chat template writes this for a part.
    # The embeddings take the positions of this token. The general family learns it as it loads
    # the tower, and so leaves it None where only the language model is served.
    embedding_token: int | None = None
    has_preprocessed_form = True  # A caller may ask for the item's tensors.

    def size_options(self) -> set[str]:
        """Return the names of the options that say how large such an item may be."""
        return set()

    @abstractmethod
    def split(self, tensors: Tensors) -> list[Tile]:
        """Cut an item into tiles, or raise ValueError if the tower could not take it.

        The tensors are those of `Processed`, or a caller's in the form that `export` gives. A
        caller's are never uint8.
        """

    def export(self, tensors: Tensors) -> Tensors:
        """Return the tensors of `Processed` as the checkpoint's own processor gives them."""
        return tensors


class ImageProcessor(ModalityProcessor):
    """Sizes and preprocesses images, and parses the options for both images and video."""

    option_names: tuple[str, ...] = ()  # `mm_processor_kwargs` may have these.
    max_ratio: int | None = None  # An image whose sides are further apart than this is padded.
    pads = False  # An image keeps its shape within `Cost.size`, and so may not fill it.
    other_embedding_tokens: frozenset[int] = frozenset()  # Embeddings take their positions too.
    position_scheme = PositionScheme.MROPE  # This applies to the tiles that have a grid.

    def parse_options(self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool) -> Any:
        """Return the checked options, with every default filled in, or None if there are none."""
        return None

    def size_options(self) -> set[str]:
        return set(self.option_names)

    def smaller(self, options: Any, cost: Cost) -> Any:
        """Return the options for the next size down, or None if this is the smallest."""
        return None

    @abstractmethod
    def cost(self, width: int, height: int, options: Any) -> Cost:
        """Return what an image of this size will take."""

    @abstractmethod
    def process(self, image: Image, options: Any) -> Processed:
        """Return the image's tensors, and the text that its placeholder expands to."""


class VideoProcessor(ModalityProcessor):
    """Samples, sizes and preprocesses video."""

    frames_per_tile = 1  # The encoder takes this many consecutive frames together.

    @abstractmethod
    def default_frames(self, header: VideoHeader) -> list[int]:
        """Return the indices of the frames that the checkpoint's own sampling picks."""

    def smaller(self, options: Any, cost: Cost, num_frames: int) -> Any:
        """Return the options for the next size of frame down, or None if this is the smallest."""
        return None

    @abstractmethod
    def cost(self, width: int, height: int, num_frames: int, options: Any) -> Cost:
        """Return what that many frames of this size will take."""

    @abstractmethod
    def frame_processor(
        self, width: int, height: int, num_frames: int, options: Any
    ) -> FrameProcessor:
        """Return a function for each frame as it is decoded, so full-size frames never pile up."""

    @abstractmethod
    def process(self, video: Video, options: Any) -> Processed:
        """Return the tensors and the text of a video whose frames `frame_processor` has made."""


class AudioProcessor(ModalityProcessor):
    """Sizes and preprocesses audio."""

    sample_rate: int

    @abstractmethod
    def cost(self, seconds: float) -> Cost:
        """Return what a clip of this length will take, or raise MediaError if it is too long."""

    @abstractmethod
    def process(self, samples: np.ndarray) -> Processed:
        """Return the tensors and the text of mono samples at `sample_rate`."""


def check_audio_length(seconds: float, max_seconds: float) -> None:
    """Refuse a clip that is longer than the model takes, rather than drop the rest silently."""
    if seconds > max_seconds + CODEC_PADDING_SECONDS:
        raise MediaError(
            f"this model hears {max_seconds:g} s at a time; choose a range with start and end"
        )


def header_metadata(header: VideoHeader) -> VideoMetadata:
    """Return a video's header in the form from which `transformers` samples frames."""
    return VideoMetadata(header.total_frames, fps=header.fps, duration=header.duration)


def timed_metadata(video: Video) -> VideoMetadata:
    """Return metadata from which `transformers` works out the frames' true timestamps.

    Its processors divide each frame's index by the rate, so the indices here are microseconds.
    """
    microseconds = [round(seconds * 1e6) for seconds in video.timestamps]
    return VideoMetadata(
        video.total_frames, fps=1e6, duration=video.duration, frames_indices=microseconds
    )
