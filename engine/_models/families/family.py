"""What differs between model families. The base class itself serves text-only models."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
import torch
from PIL.Image import Image
from torch import Tensor
from transformers import AutoConfig, AutoProcessor, AutoTokenizer
from transformers.video_utils import VideoMetadata

from engine._api.settings import Modality, Settings
from engine._models import mistral
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.decoder import Decoder
from engine._models.families.llama import load_llama
from engine._models.quantised import Scheme
from engine._models.step import Tile
from engine._models.towers.tiles import Tensors
from engine._ops.reference import Ops
from media import Video, VideoHeader


class Cost(msgspec.Struct, frozen=True):
    """What an item will take, worked out from its header."""

    tokens: int  # embeddings
    bytes: int  # of its tensors
    size: tuple[int, int] = (0, 0)  # the width and height at which the tower sees it
    tiles: int = 1  # among which its embeddings are shared, if a tile grows with the image
    scratch: int = 0  # bytes of working copies that grow with the tensors, and not with the source


class Processed(msgspec.Struct, frozen=True):
    text: str  # replaces the item's placeholder in the prompt
    tensors: Tensors  # with pixels as bytes


class Family:
    """Only the loads, `prepare` and `encode` run on the scheduler thread. The other methods run
    in workers, several at once, and must change nothing."""

    option_names: tuple[str, ...] = ()  # the allowed `mm_processor_kwargs`
    max_ratio: ClassVar[int | None] = None  # of an image's sides; a thinner one is padded
    pads: ClassVar[bool] = False  # an image keeps its shape within `Cost.size`, and may not fill it
    subfolder: ClassVar[str] = ""  # of the checkpoint, that it reads too
    needs_media = ""  # why it cannot answer a prompt without any
    sample_rate = 0  # of the sound that it takes
    bidirectional_tokens = (
        0  # if a picture's or a frame's tokens all see one another: the most of them
    )
    other_embedding_tokens: frozenset[int] = frozenset()  # whose places a picture's fill too
    _tower: Any = None
    _projector: Any = None

    def __init__(self, folder: Path, config: Any) -> None:
        self.config = config
        self.processor = self._read_processor(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        self.embedding_width: int = config.get_text_config().hidden_size
        # For each modality that it takes: what the chat template writes for a part, and the token
        # whose places the embeddings fill.
        self.placeholders: dict[Modality, str] = {}
        self.embedding_tokens: dict[Modality, int] = {}

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def _read_processor(self, folder: Path) -> Any:
        if mistral.lacks_processor(folder, self.config):
            return mistral.processor_from_config(folder, self.config)
        loader: Any = AutoProcessor if self.has_towers() else AutoTokenizer
        return loader.from_pretrained(folder, **mistral.tokenizer_options(folder, self.config))

    @classmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        """Some types take any tower and text model. What it leaves is the general family's."""
        return True

    @classmethod
    def has_towers(cls) -> bool:
        return cls.load_towers is not Family.load_towers

    def converted(
        self,
        folder: Path,
        ops: Ops,
        tick: Callable[[], None],
        settings: Settings,
        scheme: Scheme | None,
    ) -> Checkpoint | None:
        """The weights, unless they are to be read by the names in the files."""

    def load_decoder(self, weights: Weights) -> Decoder:
        return load_llama(weights, self.config)

    def load_towers(self, weights: Weights) -> None:
        """Build `_tower`, and `_projector` if `encode` needs one."""

    def skip_towers(self, weights: Weights) -> None:
        """Prepare to serve text alone. The loader calls this in place of `load_towers`."""
        weights.checkpoint.skip_towers()
        self.bidirectional_tokens = 0

    def unload_towers(self) -> None:
        """Let go of the weights, whoever still holds the family."""
        self._tower = self._projector = None

    def with_placeholders(self, prompt: str) -> str:
        """A raw prompt, which may mark its media in the way of the model's makers."""
        return prompt

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Any:
        """Checked preprocessing options, with every default filled in."""

    def bounds(self, modality: Modality) -> set[str]:
        """The options that say how large such an item may be."""
        return set(self.option_names) if modality == "image" else set()

    def ceiling_options(self) -> set[str]:
        """Return the options that, given to the engine, make its sizes a ceiling for requests.

        One that bounds images alone is a ceiling for video too, or a request could enlarge frames.
        """
        return self.bounds("image") | self.bounds("video")

    def smaller(self, options: Any, cost: Cost, frames: int) -> Any:
        """The next options down for an image, or with `frames`, a video. None at the least."""

    def image_cost(self, width: int, height: int, options: Any) -> Cost:
        raise NotImplementedError

    def process_image(self, image: Image, options: Any) -> Processed:
        raise NotImplementedError

    def numbered(self, text: str, index: int) -> str:
        """`Processed.text`, for the item that has this index in its prompt."""
        return text

    def default_frames(self, header: VideoHeader) -> list[int]:
        """The frames that the checkpoint's own sampling picks."""
        raise NotImplementedError

    def video_cost(self, width: int, height: int, frames: int, options: Any) -> Cost:
        raise NotImplementedError

    def frame_processor(
        self, width: int, height: int, frames: int, options: Any
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Applied to each frame as it is decoded, so that full-size frames never pile up."""
        raise NotImplementedError

    def process_video(self, video: Video, options: Any) -> Processed:
        raise NotImplementedError

    def audio_cost(self, seconds: float) -> Cost:
        raise NotImplementedError

    def process_audio(self, samples: np.ndarray) -> Processed:
        raise NotImplementedError

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        """Those of `Processed`, as the checkpoint's processor gives them."""
        return tensors

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        """The tensors are those of `Processed`, or a caller's in the processor's form, and then
        never uint8. Raise ValueError if the tower could not take them."""
        raise NotImplementedError

    def usual_tokens(self) -> list[int]:
        """Ascending: the sizes of the batches of tiles that a GPU replays."""
        return []

    def blanks(self, tokens: int) -> list[Tile]:
        """Tiles of bytes that fill a batch up to one of `usual_tokens`."""
        raise NotImplementedError

    def stays_on_host(self, name: str, tensor: Tensor) -> bool:
        """Return whether `prepare` gets this tensor of a tile on the host, unsent."""
        return False

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        """The arguments of `encode`. As a rule, their shapes depend on the tokens in all."""
        raise NotImplementedError

    def encode(self, *inputs: Tensor) -> Tensor:
        """The embeddings of the tiles, one after another: [tokens, embedding_width].

        It neither changes its inputs nor waits for the device.
        """
        raise NotImplementedError


def timed_metadata(video: Video) -> VideoMetadata:
    """Processors divide indices by the rate, so microseconds carry the true timestamps."""
    microseconds = [round(seconds * 1e6) for seconds in video.timestamps]
    return VideoMetadata(
        video.total_frames, fps=1e6, duration=video.duration, frames_indices=microseconds
    )
