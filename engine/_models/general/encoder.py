"""The general family's encoder, which runs the model's own forward pass on one image at a time.

The scheduler thread runs it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from engine._models.checkpoint import Weights
from engine._models.families.encoder import MultimodalEncoder
from engine._models.general.image_processor import GeneralImageProcessor
from engine._models.general.model import GeneralModel
from engine._models.general.placement import stays_on_host
from engine._models.general.refusal import on_trial
from engine._models.towers.tiles import Tensors
from media import MediaError


class GeneralEncoder(MultimodalEncoder):
    """Takes an image's embeddings from the arguments that the model gives its text model."""

    def __init__(self, config: Any, model: GeneralModel, image: GeneralImageProcessor) -> None:
        super().__init__(config)
        self._model = model
        self._image = image

    def load(self, weights: Weights) -> None:
        model = self._model
        self._ops = weights.ops
        model.load_tower(weights)
        with on_trial("its forward pass"):
            self._image.calibrate(model.findings, model.modules.model)
        hidden_size = model.modules.embedding_table.shape[1]
        self.embedding_width = hidden_size * (1 + len(model.findings.deepstack_keys))
        if model.findings.bidirectional_layers:
            self.bidirectional_tokens = self._image.max_tokens()

    def unload(self) -> None:
        self._model.unload()

    def stays_on_host(self, name: str, tensor: Tensor) -> bool:
        return stays_on_host(name, tensor)

    def prepare(self, tiles: Sequence[Tensors], dtype: torch.dtype) -> list[Tensors]:
        return [self._image.export(tile) for tile in tiles]

    def encode(self, *inputs: Tensors) -> Tensor:
        return torch.cat([self._encode_image(tile) for tile in inputs])

    def _encode_image(self, tile: Tensors) -> Tensor:
        """Return the text model's input embeddings at the image's positions.

        The token ids stay on the host, so finding those positions reads nothing back from a GPU.
        """
        findings = self._model.findings
        forward = self._model.forward
        ids = tile["input_ids"]
        arguments = forward(tile)
        rows = arguments["inputs_embeds"][0]
        is_image = torch.isin(ids[0], findings.image_tokens)

        # The text must keep its embeddings, and each token must have the labels seen at start-up.
        surprises = [forward.replaced_rows(ids[0], rows) & self._ops.send(~is_image)]
        for name, table in findings.token_labels.items():
            surprises.append(self._ops.send(arguments[name]) != self._ops.send(table[ids]))

        image_positions = self._ops.send(is_image.nonzero()[:, 0])
        deepstack = [arguments[findings.deepstack_argument][key] for key in findings.deepstack_keys]
        embeddings = torch.cat([rows[image_positions], *deepstack], dim=1)
        has_surprise = torch.stack([surprise.any() for surprise in surprises])
        if forward.placement.read(has_surprise).any():
            raise MediaError("the model treats it unlike the images that were tried at start-up")
        return embeddings
