"""LLaVA 1.5: one square crop through CLIP, read from a layer before its last."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor
from transformers import CLIPVisionModel
from transformers.models.llava.modeling_llava import LlavaMultiModalProjector

from engine._models.checkpoint import Weights
from engine._models.families.family import Cost, Processed
from engine._models.families.square_tiles import SquareTiles, has_plain_text
from engine._models.towers.builder import load_module
from engine._models.towers.pixel_table import AS_BYTES


class Llava(SquareTiles):
    unused_tensors = ("image_sizes",)
    max_ratio = 400  # the short side is scaled up before the crop, so a thin strip becomes huge

    def __init__(self, folder: Path, config: Any) -> None:
        vision = config.vision_config
        super().__init__(folder, config)
        self._edge = vision.image_size
        self._skipped = int(config.vision_feature_select_strategy == "default")  # the class token
        self._tile_tokens = (self._edge // vision.patch_size) ** 2 + 1 - self._skipped
        self.placeholders["image"] = self.processor.image_token
        self.embedding_tokens["image"] = config.image_token_id

    @classmethod
    def serves(cls, config: Mapping[str, Any]) -> bool:
        tower = (config.get("vision_config") or {}).get("model_type", "clip_vision_model")
        return tower == "clip_vision_model" and has_plain_text(config)

    def load_towers(self, weights: Weights) -> None:
        config = self.config
        self._tower = load_module(weights / "vision_tower", CLIPVisionModel, config.vision_config)
        self._projector = load_module(
            weights / "multi_modal_projector", LlavaMultiModalProjector, config
        )

    def image_cost(self, width: int, height: int, options: None) -> Cost:
        scale = self._edge / min(width, height)
        return self._cost(1, (int(width * scale), int(height * scale)))

    def process_image(self, image: Image, options: None) -> Processed:
        pixels = self._images([image], return_tensors="pt", **AS_BYTES)["pixel_values"]
        return Processed(self.placeholders["image"] * self._tile_tokens, {"pixel_values": pixels})

    def encode(self, *inputs: Tensor) -> Tensor:
        tower, wanted = self._tower, self.config.vision_feature_layer
        states = [tower.pre_layrnorm(tower.embeddings(*inputs))]
        layers = tower.encoder.layers
        depths = [n % (len(layers) + 1) for n in ([wanted] if isinstance(wanted, int) else wanted)]
        for layer in layers[: max(depths)]:
            states.append(layer(states[-1], None))
        features = torch.cat([states[depth][:, self._skipped :] for depth in depths], dim=-1)
        embeddings: Tensor = self._projector(features).flatten(0, 1)
        return embeddings
