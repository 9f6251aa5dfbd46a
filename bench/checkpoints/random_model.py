"""Qwen3-VL and Qwen3.5 in a few shapes, with weights that are drawn as they load, and never stored.

`python -m bench.checkpoints.random_model serve` is `foveal serve` on such a folder.
"""

import itertools
import math
import string
import zlib
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import tokenizers
import torch
import transformers
from torch import Tensor

from bench.checkpoints import tiny
from engine._models import checkpoint

_MEDIA_TOKENS = {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
_MEDIA_TOKENS |= {name: f"<|{name}_pad|>" for name in ("image", "video")}


class ModelShape(NamedTuple):
    vocabulary: int
    text: tuple[int, int, int, int, int, int]  # layers, width, MLP, heads, KV heads, head size
    tower: tuple[int, int, int, int]  # blocks, width, MLP, heads
    deepstack: tuple[int, ...]
    most_pixels: int = 4096**2
    recurrent: tuple[int, int, int] | None = None  # Qwen3.5's: key heads, heads, and their size


EIGHT_B = ModelShape(151936, (36, 4096, 12288, 32, 8, 128), (27, 1152, 4304, 16), (8, 16, 24))
SHRUNK = ModelShape(2000, (2, 32, 48, 2, 1, 16), (2, 32, 48, 2), (0,), 256**2)
NINE_B = ModelShape(
    248320, (32, 4096, 12288, 16, 4, 256), EIGHT_B.tower, (), recurrent=(16, 32, 128)
)
SHRUNK_NINE_B = SHRUNK._replace(text=(4, 32, 48, 2, 1, 64), deepstack=(), recurrent=(1, 2, 16))
NEAR_EMPTY = ModelShape(2000, (1, 16, 16, 1, 1, 16), (0, 16, 16, 2), ())


def describe(folder: Path, shape: ModelShape) -> Path:
    """Writes all but the weights. A prompt has a token for each byte; other ids are words."""
    specials = ["<|im_start|>", "<|im_end|>", *_MEDIA_TOKENS.values()]
    words = ("Ġ" + "".join(word) for word in itertools.product(string.ascii_lowercase, repeat=4))
    tokens = itertools.chain(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), words)
    ids = dict(zip(tokens, range(shape.vocabulary - len(specials)), strict=False))
    tokenizer = tiny.tokenizer_of(tokenizers.models.BPE(ids, []), specials, eos_token=specials[1])
    shared: dict[str, Any] = {"patch_size": 16, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    shared["size"] = {"shortest_edge": 64**2, "longest_edge": shape.most_pixels}
    placeholders = {
        n: _MEDIA_TOKENS["vision_start"] + _MEDIA_TOKENS[n] + _MEDIA_TOKENS["vision_end"]
        for n in ("image", "video")
    }
    transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**shared),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**shared),
        chat_template=tiny.parts_template(*specials[:2], **placeholders),
    ).save_pretrained(folder)

    names = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
    sizes = dict(zip((*names, "num_key_value_heads", "head_dim"), shape.text, strict=True))
    rotated = sizes["head_dim"] // (4 if shape.recurrent else 1)
    side = rotated * 5 // 32
    sections = [rotated // 2 - 2 * side, side, side]
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": sections}
    if shape.recurrent:
        key_heads, heads, dim = shape.recurrent
        rope["partial_rotary_factor"] = 0.25
        sizes |= {"linear_num_key_heads": key_heads, "linear_num_value_heads": heads}
        sizes |= {"linear_key_head_dim": dim, "linear_value_head_dim": dim}
    text = tiny.text_config(tokenizer, **sizes, vocab_size=shape.vocabulary, rope_parameters=rope)
    names = ("depth", "hidden_size", "intermediate_size", "num_heads")
    tower: dict[str, Any] = dict(zip(names, shape.tower, strict=True))
    tower["out_hidden_size"] = sizes["hidden_size"]
    if not shape.recurrent:
        tower["deepstack_visual_indexes"] = [*shape.deepstack]
    transformers.AutoConfig.for_model(
        "qwen3_5" if shape.recurrent else "qwen3_vl",
        text_config=text | {"max_position_embeddings": 262144},
        vision_config=tower,
        **{
            f"{name}_token_id": tokenizer.convert_tokens_to_ids(t)
            for name, t in _MEDIA_TOKENS.items()
        },
    ).save_pretrained(folder)
    return folder


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _weight(model_type: str, name: str, shape: tuple[int, ...]) -> Tensor:
    random = torch.Generator(_device()).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=random, device=_device())
    if len(shape) == 1:
        around_zero = model_type == "qwen3_5" and not ("visual" in name or "linear_attn" in name)
        return (noise * 0.02 + (name.endswith("weight") and not around_zero)).bfloat16()
    return (noise / math.sqrt(noise[0].numel())).bfloat16()


class _RandomCheckpoint(checkpoint.Checkpoint):
    def __init__(self, folder: Path, *_: object) -> None:
        self._model_type = transformers.AutoConfig.from_pretrained(folder).model_type
        self._left, self._tower_samples = {}, {}

    def close(self) -> None:
        pass

    def __contains__(self, name: str) -> bool:
        return not name.endswith("bias")  # the decoder has none, and the tower does not ask

    def take(self, name: str, *shape: int) -> Tensor:
        return _weight(self._model_type, name, shape)


def install() -> None:
    """From now on, this process's engines draw their weights, and use the GPU's runner."""
    mock.patch("engine._models.loader.Checkpoint", _RandomCheckpoint).start()
    if _device() == "cpu":
        mock.patch("engine._runner.startup._is_gpu", lambda ops: True).start()
        mock.patch("engine._runner.cuda.encoder._BUDGET", 128).start()  # or it starts slowly


def install_without_values() -> None:
    """From now on, this process's engines get weights that have only shapes, for the simulator."""

    def shape_only(model_type: str, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    mock.patch("engine._models.loader.Checkpoint", _RandomCheckpoint).start()
    mock.patch.dict(globals(), _weight=shape_only).start()


def in_transformers(folder: Path, dtype: torch.dtype) -> Any:
    """The same model, on the same device."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(_device()), torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        for key, weight in model.named_parameters():
            name = checkpoint._WRAPPERS.sub("", key)
            weight.copy_(_weight(config.model_type, name, weight.shape))
    return model.eval()


if __name__ == "__main__":
    from frontends.cli import main

    install()
    main()
