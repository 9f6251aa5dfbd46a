"""Qwen2-Audio: up to 30 seconds of sound through a Whisper encoder."""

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

from engine._api.settings import Modality
from engine._models.checkpoint import Weights
from engine._models.families.family import Cost, Family, Processed
from engine._models.step import Tile
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, entries, expect_only
from media import MediaError

_PADDING = 0.1  # seconds that a codec may add to a clip


def _tokens(frames: int) -> int:
    return (frames + 1) // 2 // 2  # a strided convolution, then pooling


class Qwen2Audio(Family):
    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self._extractor = self.processor.feature_extractor
        self._shape = (config.audio_config.num_mel_bins, self._extractor.nb_max_frames)
        self.sample_rate = self._extractor.sampling_rate
        self.placeholders["audio"] = self.processor.audio_token
        self.embedding_tokens["audio"] = config.audio_token_id

    def load_towers(self, weights: Weights) -> None:
        config = self.config
        self._tower = load_module(weights / "audio_tower", Qwen2AudioEncoder, config.audio_config)
        self._projector = load_module(
            weights / "multi_modal_projector", Qwen2AudioMultiModalProjector, config
        )

    def audio_cost(self, seconds: float) -> Cost:
        # The processor would drop the rest without a word.
        if seconds > (most := self._extractor.chunk_length) + _PADDING:
            raise MediaError(f"this model hears {most} s at a time; cut the sound into parts")
        frames = int(max(0, seconds - _PADDING) * self.sample_rate / self._extractor.hop_length)
        return Cost(_tokens(frames), (self._shape[0] + 1) * self._shape[1] * 4)

    def process_audio(self, samples: np.ndarray) -> Processed:
        inputs = self._extractor(
            [samples],
            sampling_rate=self.sample_rate,
            padding="max_length",
            return_attention_mask=True,
            return_tensors="pt",
        )
        mask = inputs["attention_mask"]
        if not (tokens := _tokens(int(mask.sum()))):
            raise MediaError("the sound is too short for this model")
        tensors = {"input_features": inputs["input_features"], "feature_attention_mask": mask}
        return Processed(self.placeholders["audio"] * tokens, tensors)

    def split(self, modality: Modality, tensors: Tensors) -> list[Tile]:
        expect_only(tensors, "input_features", "feature_attention_mask")
        features = entries(tensors, "input_features", *self._shape).float()
        frames = int(entries(tensors, "feature_attention_mask", self._shape[1]).count_nonzero())
        if len(features) != 1 or not 0 < _tokens(frames) <= _tokens(self._shape[1]):
            raise ValueError("an item is one sound, with at least three frames in its mask")
        heard = torch.ones(frames, dtype=torch.bool)  # its length is known without the device
        return [Tile({"features": features[0], "heard": heard}, _tokens(frames))]

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensor]:
        features = torch.stack([tile["features"] for tile in tiles]).to(dtype)
        return [features, *(tile["heard"] for tile in tiles)]

    def encode(self, *inputs: Tensor) -> Tensor:
        features, *heard = inputs
        mask = torch.stack([pad(each, (0, self._shape[1] - len(each)))[::2] for each in heard])
        hidden = self._tower(features, attention_mask=mask[:, None, None])
        outputs = zip(self._projector(hidden.last_hidden_state), heard, strict=True)
        return torch.cat([output[: _tokens(len(each))] for output, each in outputs])
