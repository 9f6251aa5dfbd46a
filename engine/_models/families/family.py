"""The record that describes a model family to the rest of the engine.

A family's file defines a `FamilySpec`, whose `build` returns a `Family`. The scheduler thread
builds it at start-up. After the load, any thread may read it.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from engine._api.errors import InvalidRequestError
from engine._api.settings import Modality, Settings
from engine._models import mistral
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.decoder import Decoder
from engine._models.families.encoder import MultimodalEncoder
from engine._models.families.processors import (
    AudioProcessor,
    ImageProcessor,
    ModalityProcessor,
    VideoProcessor,
)
from engine._models.quantised import Scheme
from engine._models.step import PositionScheme
from engine._models.towers.tiles import Tensors
from engine._ops.device import DeviceOps

Tick = Callable[[], None]  # It is called before each weight is read, and may raise to stop a load.
DecoderLoader = Callable[[Weights, Any], Decoder]  # The second argument is the model's config.
CheckpointOpener = Callable[[DeviceOps, Tick, Scheme | None], Checkpoint]


def _without_number(text: str, index: int) -> str:
    return text


def _unchanged(prompt: str) -> str:
    return prompt


class Family(msgspec.Struct, frozen=True, kw_only=True, eq=False):
    """The parts that serve one model. A text-only model has no processors and no encoder."""

    config: Any
    # This has the chat template. It is `transformers`' processor, or a text model's tokenizer.
    hf_processor: Any
    load_decoder: DecoderLoader
    image: ImageProcessor | None = None
    video: VideoProcessor | None = None  # It takes the options that `image` has parsed.
    audio: AudioProcessor | None = None
    encoder: MultimodalEncoder | None = None
    # A family sets this if its weights are not to be read by the names in the files.
    open_checkpoint: CheckpointOpener | None = None
    # This returns `Processed.text` as it is written for the item at that index in its prompt.
    numbered: Callable[[str, int], str] = _without_number
    # This rewrites a raw prompt that marks its media in the way of the model's makers.
    with_placeholders: Callable[[str], str] = _unchanged
    needs_media: str = ""  # If the model cannot answer a prompt without media, this says why.
    typed_tokens: tuple[str, ...] = ()  # These special tokens count as such in a caller's text.
    # With this, a message's text may mark the places of its images, with their placeholder.
    takes_typed_placeholders: bool = False

    @property
    def tokenizer(self) -> Any:
        """Return the `transformers` tokenizer."""
        return getattr(self.hf_processor, "tokenizer", self.hf_processor)

    @property
    def processors(self) -> dict[Modality, ModalityProcessor]:
        """Return the processor of each modality that the model takes."""
        processors: dict[Modality, ModalityProcessor] = {}
        if self.image:
            processors["image"] = self.image
        if self.video:
            processors["video"] = self.video
        if self.audio:
            processors["audio"] = self.audio
        return processors

    @property
    def placeholders(self) -> dict[Modality, str]:
        """Return what the chat template writes for a part of each modality."""
        return {modality: processor.placeholder for modality, processor in self.processors.items()}

    @property
    def embedding_tokens(self) -> dict[Modality, int]:
        """Return, for each modality, the token whose positions its embeddings take."""
        return {
            modality: processor.embedding_token
            for modality, processor in self.processors.items()
            if processor.embedding_token is not None
        }

    @property
    def other_embedding_tokens(self) -> frozenset[int]:
        """Return any further tokens whose positions an image's embeddings take."""
        return self.image.other_embedding_tokens if self.image else frozenset()

    @property
    def position_scheme(self) -> PositionScheme:
        """Return how the tiles that have a grid get their rotary positions."""
        return self.image.position_scheme if self.image else PositionScheme.MROPE

    @property
    def embedding_width(self) -> int:
        """Return the width of a row of media embeddings."""
        if self.encoder:
            return self.encoder.embedding_width
        return int(self.config.get_text_config().hidden_size)

    @property
    def bidirectional_tokens(self) -> int:
        """Return the length of the longest span of tokens that all attend to one another, or 0."""
        return self.encoder.bidirectional_tokens if self.encoder else 0

    @property
    def option_names(self) -> tuple[str, ...]:
        """Return the names that `mm_processor_kwargs` may have."""
        return self.image.option_names if self.image else ()

    def options(self, mm_processor_kwargs: Mapping[str, Any], low_detail: bool) -> Any:
        """Return the checked options for images and video, or None if the model has none."""
        if self.image is None:
            return None
        return self.image.parse_options(mm_processor_kwargs, low_detail)

    def ceiling_options(self) -> set[str]:
        """Return the options that, given to the engine, make its sizes a ceiling for requests.

        One that bounds images alone is a ceiling for video too, or a request could enlarge frames.
        """
        return {name for processor in self.processors.values() for name in processor.size_options()}

    def exported(self, modality: Modality, tensors: Tensors) -> Tensors:
        """Return an item's tensors in the form of the checkpoint's own processor, for a caller."""
        processor = self.processors[modality]
        if not processor.has_preprocessed_form:
            message = "this model has no preprocessed form; use `encode`"
            raise InvalidRequestError(message, "messages")
        return processor.export(tensors)


def _serves_every_config(config: Mapping[str, Any]) -> bool:
    return True


class FamilySpec(msgspec.Struct, frozen=True, kw_only=True):
    """What is known of a family before its checkpoint is downloaded, and how to build it."""

    build: Callable[[Path, Settings], Family]  # It reads the folder's configs, and no weight.
    has_towers: bool = True
    subfolder: str = ""  # The family reads this folder of the checkpoint too.
    # Some model types take any tower and text model. This says from config.json whether the
    # family serves that combination. The general family serves the others.
    serves: Callable[[Mapping[str, Any]], bool] = _serves_every_config


def text_only_spec(load_decoder: DecoderLoader) -> FamilySpec:
    """Return the spec of a family that has a decoder and nothing else."""

    def build(folder: Path, settings: Settings) -> Family:
        config = read_config(folder)
        tokenizer_options = mistral.tokenizer_options(folder, config)
        tokenizer = AutoTokenizer.from_pretrained(folder, **tokenizer_options)
        return Family(config=config, hf_processor=tokenizer, load_decoder=load_decoder)

    return FamilySpec(build=build, has_towers=False)


def read_config(folder: Path) -> Any:
    """Return the checkpoint's `transformers` config. No remote code is run."""
    return AutoConfig.from_pretrained(folder, trust_remote_code=False)


def read_hf_processor(folder: Path, config: Any) -> Any:
    """Return the checkpoint's `transformers` processor."""
    if mistral.lacks_processor(folder, config):
        return mistral.processor_from_config(folder, config)
    return AutoProcessor.from_pretrained(folder, **mistral.tokenizer_options(folder, config))
