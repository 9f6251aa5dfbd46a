"""Qwen2-Audio, which puts up to 30 seconds of audio through a Whisper encoder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.models.qwen2_audio.modeling_qwen2_audio import (
    Qwen2AudioEncoder,
    Qwen2AudioMultiModalProjector,
)

from engine._api.settings import Settings
from engine._models.checkpoint import Weights
from engine._models.families.encoder import MultimodalEncoder
from engine._models.families.family import Family, FamilySpec, read_config, read_hf_processor
from engine._models.families.llama import load_llama
from engine._models.families.processors import (
    CODEC_PADDING_SECONDS,
    AudioProcessor,
    Cost,
    Processed,
    check_audio_length,
)
from engine._models.step import Tile
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, entries, expect_only
from media import MediaError


def _num_tokens(num_frames: int) -> int:
    """Return the tokens that are left of mel frames after a strided convolution and pooling."""
    return (num_frames + 1) // 2 // 2


class WhisperAudioProcessor(AudioProcessor):
    """Turns a clip into one tile of mel frames, padded to the longest clip."""

    def __init__(self, config: Any, hf_processor: Any) -> None:
        self._extractor = hf_processor.feature_extractor
        self._num_mel_bins: int = config.audio_config.num_mel_bins
        self._max_frames: int = self._extractor.nb_max_frames
        self.sample_rate = self._extractor.sampling_rate
        self.placeholder = hf_processor.audio_token
        self.embedding_token = config.audio_token_id

    def cost(self, seconds: float) -> Cost:
        check_audio_length(seconds, self._extractor.chunk_length)
        min_seconds = max(0, seconds - CODEC_PADDING_SECONDS)
        num_frames = int(min_seconds * self.sample_rate / self._extractor.hop_length)
        # Each frame has four bytes for each bin, and four in the mask.
        num_bytes = (self._num_mel_bins + 1) * self._max_frames * 4
        return Cost(_num_tokens(num_frames), num_bytes)

    def process(self, samples: np.ndarray) -> Processed:
        inputs = self._extractor(
            [samples],
            sampling_rate=self.sample_rate,
            padding="max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        mask = inputs["attention_mask"]
        num_tokens = _num_tokens(int(mask.sum()))
        if num_tokens == 0:
            raise MediaError("the audio is too short for this model")
        tensors = {"input_features": inputs["input_features"], "feature_attention_mask": mask}
        return Processed(self.placeholder * num_tokens, tensors)

    def split(self, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, "input_features", "feature_attention_mask")
        features = entries(tensors, "input_features", self._num_mel_bins, self._max_frames).float()
        mask = entries(tensors, "feature_attention_mask", self._max_frames)
        num_frames = int(mask.count_nonzero())
        num_tokens = _num_tokens(num_frames)
        if len(features) != 1 or not 0 < num_tokens <= _num_tokens(self._max_frames):
            raise ValueError("an item is one audio clip, with at least three frames in its mask")
        # The length of this tensor is the clip's, and can be read without waiting for the device.
        heard = torch.ones(num_frames, dtype=torch.bool)
        return [Tile({"features": features[0], "heard": heard}, num_tokens)]


class WhisperEncoder(MultimodalEncoder):
    """Runs `transformers`' audio tower and projector."""

    def load(self, weights: Weights) -> None:
        config = self._config
        self._tower = load_module(weights / "audio_tower", Qwen2AudioEncoder, config.audio_config)
        self._projector = load_module(
            weights / "multi_modal_projector", Qwen2AudioMultiModalProjector, config
        )

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        features = torch.stack([tile["features"] for tile in tiles]).to(dtype)
        return [features, *(tile["heard"] for tile in tiles)]

    def encode(self, *inputs: Tensor) -> Tensor:
        features, *frame_masks = inputs
        max_frames = features.shape[-1]
        # The strided convolution leaves attention with every second frame.
        padded_masks = [pad(mask, (0, max_frames - len(mask)))[::2] for mask in frame_masks]
        attention_mask = torch.stack(padded_masks)[:, None, None]
        hidden = self._tower(features, attention_mask=attention_mask).last_hidden_state
        clips = zip(self._projector(hidden), frame_masks, strict=True)
        return torch.cat([embeddings[: _num_tokens(len(mask))] for embeddings, mask in clips])


def _build(folder: Path, settings: Settings) -> Family:
    config = read_config(folder)
    hf_processor = read_hf_processor(folder, config)
    return Family(
        config=config,
        hf_processor=hf_processor,
        audio=WhisperAudioProcessor(config, hf_processor),
        encoder=WhisperEncoder(config),
        load_decoder=load_llama,
    )


QWEN2_AUDIO = FamilySpec(build=_build)
