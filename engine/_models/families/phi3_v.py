"""Phi-3-vision and Phi-3.5-vision, which `transformers` has only as remote code."""

import math
from collections.abc import Callable
from pathlib import Path
from types import MappingProxyType
from typing import Any

from PIL import Image
from torch import Tensor
from torchvision.transforms.v2.functional import pil_to_tensor
from transformers import CLIPVisionConfig, CLIPVisionModel, Phi3Config
from transformers.utils.constants import OPENAI_CLIP_MEAN, OPENAI_CLIP_STD

from engine._api.errors import StartupError
from engine._api.settings import Settings
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.families.phi_crops import PATCH, PhiCrops, Shape, expect
from engine._models.files import read_json
from engine._models.quantised import Scheme
from engine._models.towers.builder import load_module
from engine._models.towers.tiles import Tensors, expect_only
from engine._ops.device import DeviceOps

_EDGE = 336
_CLIP_L = MappingProxyType(
    {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    | {"num_attention_heads": 16, "image_size": _EDGE, "patch_size": PATCH}
)


class _Checkpoint(Checkpoint):
    """The tower's module holds the embedding table too, and a trainer may save it under either."""

    def name_of(self, key: str) -> str | None:
        name = super().name_of(key)
        return "embed_tokens.shared" if name == "vision_embed_tokens.wte.weight" else name

    def with_one_table(self) -> "_Checkpoint":
        if shared := self._left.pop("embed_tokens.shared", None):
            self._left.setdefault("embed_tokens.weight", shared)
        return self


class Phi3V(PhiCrops):
    option_names = ("num_crops",)
    _edge, _gap = _EDGE, "\n"
    _defaults = MappingProxyType(
        {"num_crops": 16, "image_mean": OPENAI_CLIP_MEAN, "image_std": OPENAI_CLIP_STD}
    )

    @classmethod
    def read_config(cls, folder: Path) -> Any:
        given = read_json(folder / "config.json")
        expect(given.get("img_processor"), name="clip_vision_model")
        expect({"type_feature": "patch"} | given["img_processor"], type_feature="patch")
        expect(given.get("embd_layer"), use_hd_transform=True, hd_transform_order="sub_glb")
        if (scaling := given.get("rope_scaling") or {}).get(
            "type"
        ) == "su":  # as it was first named
            scaling["type"] = "longrope"
        expect(scaling or {"type": "longrope"}, type="longrope")
        return Phi3Config(**given)

    def __init__(self, folder: Path, config: Any) -> None:
        super().__init__(folder, config)
        self._use_tag(tag := "<|image|>")
        # Its processor tokenises the text after a picture as if that began the prompt.
        encode, start = self.tokenizer.encode, self.tokenizer.bos_token or ""
        wanted = [*encode("a"), self.embedding_tokens["image"], *encode("\nb")]
        fitting = [s for s in (start, f"{start} ", "", " ") if encode(f"a{tag}{s}\nb") == wanted]
        if not fitting:
            raise StartupError("model: its tokenizer is not like Phi-3-V's")
        self._after = fitting[0]
        # The published config names a token that the model never ends on.
        config.eos_token_id = self.tokenizer.get_added_vocab().get("<|end|>", config.eos_token_id)

    def converted(
        self,
        folder: Path,
        ops: DeviceOps,
        tick: Callable[[], None],
        settings: Settings,
        scheme: Scheme | None,
    ) -> Checkpoint:
        return _Checkpoint(folder, tick, settings.encode_only, scheme).with_one_table()

    def load_towers(self, weights: Weights) -> None:
        weights /= "vision_embed_tokens"
        config = CLIPVisionConfig.from_dict(_CLIP_L | getattr(self.config, "vision_config", {}))
        self._tower = load_module(weights / "img_processor.vision_model", CLIPVisionModel, config)
        self._depth = self.config.img_processor.get("layer_idx", -2) % (
            config.num_hidden_layers + 1
        )
        self._load_projector(weights, 4 * config.hidden_size)

    def _shape(self, width: int, height: int, crops: int) -> Shape:
        """The long side fills as many crops as it can."""
        ratio = max(width, height) / min(width, height)
        along = max(n for n in range(1, crops + 1) if n * math.ceil(n / ratio) <= crops)
        size = (along * _EDGE, max(1, int(along * _EDGE / ratio)))
        size = size if width >= height else size[::-1]
        columns, rows = (math.ceil(side / _EDGE) for side in size)
        return Shape(rows, columns, size, (rows * self._side, columns * self._side))

    def _padded(self, image: Image.Image, shape: Shape) -> Tensor:
        """A tall picture is resized on its side, as the order of the two passes shows."""
        tall = image.width < image.height
        size, page = shape.size, (shape.columns * _EDGE, shape.rows * _EDGE)
        if tall:
            image, size, page = image.transpose(Image.Transpose.TRANSPOSE), size[::-1], page[::-1]
        white = Image.new("RGB", page, "white")
        white.paste(image.resize(size, Image.Resampling.BILINEAR), (0, (page[1] - size[1]) // 2))
        pixels: Tensor = pil_to_tensor(white)
        return pixels.mT if tall else pixels

    def accepted(self, tensors: Tensors) -> Tensors:
        expect_only(tensors, "pixel_values", "image_sizes", "num_img_tokens")
        return super().accepted(tensors)

    def _features(self, pixels: Tensor, masks: Tensor) -> Tensor:
        tower, half = self._tower, self._side // 2
        states: Tensor = tower.pre_layrnorm(tower.embeddings(pixels))
        for layer in tower.encoder.layers[: self._depth]:
            states = layer(states, None)
        return states[:, 1:].view(len(states), half, 2, half, 2, -1).transpose(2, 3).flatten(3)
