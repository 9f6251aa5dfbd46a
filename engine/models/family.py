"""What differs between model families. The base class itself serves text-only models."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from PIL.Image import Image
from torch import Tensor
from transformers import AutoTokenizer

from engine._settings import Modality
from engine.models.tower import TowerBuilder
from media import Video, VideoHeader

Tensors = Mapping[str, Tensor]


class Cost(msgspec.Struct, frozen=True):
    """What an item will take, worked out from its header."""

    tokens: int  # embeddings
    bytes: int  # of its tensors
    size: tuple[int, int] = (0, 0)  # the width and height at which the tower sees it


class Processed(msgspec.Struct, frozen=True):
    text: str  # replaces the item's placeholder in the prompt
    tensors: Tensors


class Family:
    """Only `load_towers` and `encode` run on the scheduler thread. The other methods run in
    workers, several at once, and must change nothing."""

    model_types: ClassVar[tuple[str, ...]] = ("llama", "qwen2", "qwen3")
    decoder_prefix: ClassVar[str] = "model."
    option_names: ClassVar[tuple[str, ...]] = ()  # the allowed `mm_processor_kwargs`

    def __init__(self, folder: Path, config: Any) -> None:
        self.config = config
        self.processor = self.load_processor(folder)
        self.tokenizer = getattr(self.processor, "tokenizer", self.processor)
        # For each modality that it takes: what the chat template writes for a part, and the token
        # whose places the embeddings fill.
        self.placeholders: dict[Modality, str] = {}
        self.embedding_tokens: dict[Modality, int] = {}

    def load_processor(self, folder: Path) -> Any:
        return AutoTokenizer.from_pretrained(folder)

    def load_towers(self, towers: TowerBuilder) -> None:
        """Build whatever `encode` needs."""

    def options(self, given: Mapping[str, Any], low_detail: bool) -> Any:
        """Checked preprocessing options, with every default filled in."""
        raise NotImplementedError

    def image_cost(self, width: int, height: int, options: Any) -> Cost:
        raise NotImplementedError

    def process_image(self, image: Image, options: Any) -> Processed:
        raise NotImplementedError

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

    def split(self, modality: Modality, tensors: Tensors) -> list[tuple[Tensors, int]]:
        """One item's independently encoded pieces, each with its number of embeddings.

        The tensors may come from a caller: raise ValueError if the tower could not take them.
        """
        raise NotImplementedError

    def encode(self, modality: Modality, tensors: Tensors) -> Tensor:
        """One piece's embeddings, [tokens, width]."""
        raise NotImplementedError
