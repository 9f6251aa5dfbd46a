"""Qwen3-VL and Qwen3.5 in a few shapes, with weights that are drawn as they load, and never stored.

`python -m bench.checkpoints.random_model serve` is `foveal serve` on such a folder. The weights are
drawn on the scheduler thread of any process that has called `install`.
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
from engine._models.checkpoint import Checkpoint, bare_name

_TURN_START = "<|im_start|>"
_TURN_END = "<|im_end|>"
_MEDIA_TOKENS = {
    "vision_start": "<|vision_start|>",
    "vision_end": "<|vision_end|>",
    "image": "<|image_pad|>",
    "video": "<|video_pad|>",
}


class ModelShape(NamedTuple):
    """The sizes of a model. One with `recurrent` is a Qwen3.5, and any other is a Qwen3-VL."""

    vocabulary: int
    text: tuple[int, int, int, int, int, int]  # layers, width, MLP, heads, KV heads, head size
    tower: tuple[int, int, int, int]  # blocks, width, MLP, heads
    deepstack: tuple[int, ...]  # The tower gives deepstack features after these blocks.
    most_pixels: int = 4096**2
    recurrent: tuple[int, int, int] | None = None  # key heads, value heads, head size


EIGHT_B = ModelShape(
    vocabulary=151936,
    text=(36, 4096, 12288, 32, 8, 128),
    tower=(27, 1152, 4304, 16),
    deepstack=(8, 16, 24),
)
SHRUNK = ModelShape(
    vocabulary=2000,
    text=(2, 32, 48, 2, 1, 16),
    tower=(2, 32, 48, 2),
    deepstack=(0,),
    most_pixels=256**2,
)
NINE_B = ModelShape(
    vocabulary=248320,
    text=(32, 4096, 12288, 16, 4, 256),
    tower=EIGHT_B.tower,
    deepstack=(),
    recurrent=(16, 32, 128),
)
SHRUNK_NINE_B = SHRUNK._replace(text=(4, 32, 48, 2, 1, 64), deepstack=(), recurrent=(1, 2, 16))
NEAR_EMPTY = ModelShape(
    vocabulary=2000, text=(1, 16, 16, 1, 1, 16), tower=(0, 16, 16, 2), deepstack=()
)


def describe(folder: Path, shape: ModelShape) -> Path:
    """Write every file of a checkpoint except its weights, and return the folder."""
    tokenizer = _build_tokenizer(shape.vocabulary)
    _build_processor(tokenizer, shape.most_pixels).save_pretrained(folder)
    media_token_ids = {
        f"{name}_token_id": tokenizer.convert_tokens_to_ids(token)
        for name, token in _MEDIA_TOKENS.items()
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_5" if shape.recurrent else "qwen3_vl",
        text_config=_text_config(tokenizer, shape),
        vision_config=_vision_config(shape),
        **media_token_ids,
    )
    config.save_pretrained(folder)
    return folder


def _build_tokenizer(vocab_size: int) -> Any:
    """Return a tokenizer that gives a prompt a token for each byte. Its other ids are words."""
    special_tokens = [_TURN_START, _TURN_END, *_MEDIA_TOKENS.values()]
    byte_tokens = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    spellings = itertools.product(string.ascii_lowercase, repeat=4)
    words = ("Ġ" + "".join(letters) for letters in spellings)
    num_ordinary_tokens = vocab_size - len(special_tokens)
    tokens = itertools.islice(itertools.chain(byte_tokens, words), num_ordinary_tokens)
    token_ids = {token: token_id for token_id, token in enumerate(tokens)}
    model = tokenizers.models.BPE(token_ids, [])
    return tiny.tokenizer_of(model, special_tokens, eos_token=_TURN_END)


def _build_processor(tokenizer: Any, max_pixels: int) -> Any:
    pixel_options: dict[str, Any] = {
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "size": {"shortest_edge": 64**2, "longest_edge": max_pixels},
    }
    start = _MEDIA_TOKENS["vision_start"]
    end = _MEDIA_TOKENS["vision_end"]
    placeholders = {name: start + _MEDIA_TOKENS[name] + end for name in ("image", "video")}
    return transformers.Qwen3VLProcessor(
        transformers.Qwen2VLImageProcessor(**pixel_options),
        tokenizer,
        transformers.Qwen3VLVideoProcessor(**pixel_options),
        chat_template=tiny.parts_template(_TURN_START, _TURN_END, **placeholders),
    )


def _text_config(tokenizer: Any, shape: ModelShape) -> dict[str, Any]:
    num_layers, width, inner_width, num_heads, num_kv_heads, head_dim = shape.text
    rotary_dim = head_dim // 4 if shape.recurrent else head_dim
    spatial_frequencies = rotary_dim * 5 // 32  # The height has this many, and so has the width.
    time_frequencies = rotary_dim // 2 - 2 * spatial_frequencies
    rope_parameters = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [time_frequencies, spatial_frequencies, spatial_frequencies],
    }
    sizes = {
        "num_hidden_layers": num_layers,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_attention_heads": num_heads,
        "num_key_value_heads": num_kv_heads,
        "head_dim": head_dim,
        "vocab_size": shape.vocabulary,
    }
    if shape.recurrent:
        num_key_heads, num_value_heads, recurrent_head_dim = shape.recurrent
        rope_parameters["partial_rotary_factor"] = 0.25
        sizes["linear_num_key_heads"] = num_key_heads
        sizes["linear_num_value_heads"] = num_value_heads
        sizes["linear_key_head_dim"] = recurrent_head_dim
        sizes["linear_value_head_dim"] = recurrent_head_dim
    config = tiny.text_config(tokenizer, **sizes, rope_parameters=rope_parameters)
    return config | {"max_position_embeddings": 262144}


def _vision_config(shape: ModelShape) -> dict[str, Any]:
    depth, width, inner_width, num_heads = shape.tower
    _, text_width, *_ = shape.text
    config: dict[str, Any] = {
        "depth": depth,
        "hidden_size": width,
        "intermediate_size": inner_width,
        "num_heads": num_heads,
        "out_hidden_size": text_width,
    }
    if not shape.recurrent:
        config["deepstack_visual_indexes"] = list(shape.deepstack)
    return config


def _device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def _draw_weight(model_type: str, name: str, shape: tuple[int, ...]) -> Tensor:
    """Return a random weight in bf16. Its name is the seed, so every load draws the same one."""
    generator = torch.Generator(_device()).manual_seed(zlib.crc32(name.encode()))
    noise = torch.randn(shape, generator=generator, device=_device())
    if len(shape) > 1:
        num_inputs = noise[0].numel()
        return (noise / math.sqrt(num_inputs)).bfloat16()
    # A norm's weight lies around 1, but Qwen3.5 stores most of its text model's less 1.
    around_zero = model_type == "qwen3_5" and "visual" not in name and "linear_attn" not in name
    mean = 1 if name.endswith("weight") and not around_zero else 0
    return (noise * 0.02 + mean).bfloat16()


class _RandomCheckpoint(Checkpoint):
    """A checkpoint that draws whichever weight it is asked for."""

    def __init__(self, folder: Path, *_: object) -> None:
        self._model_type = transformers.AutoConfig.from_pretrained(folder).model_type
        self._left = {}
        self._tower_samples = {}

    def close(self) -> None:
        pass

    def __contains__(self, name: str) -> bool:
        return not name.endswith("bias")  # The decoder has no bias, and the tower does not ask.

    def take(self, name: str, *shape: int) -> Tensor:
        return _draw_weight(self._model_type, name, shape)


def install() -> None:
    """Make this process's engines draw their weights, and use the GPU's runner even on a CPU."""
    mock.patch("engine._models.loader.Checkpoint", _RandomCheckpoint).start()
    if _device() == "cpu":
        mock.patch("engine._runner.startup._is_gpu", lambda ops: True).start()
        # With the usual budget, the engine would start slowly.
        mock.patch("engine._runner.cuda.encoder._BUDGET", 128).start()


def install_without_values() -> None:
    """Give this process's engines weights that have only shapes, for the simulator."""

    def shape_only(model_type: str, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    mock.patch("engine._models.loader.Checkpoint", _RandomCheckpoint).start()
    mock.patch.dict(globals(), _draw_weight=shape_only).start()


def in_transformers(folder: Path, dtype: torch.dtype) -> Any:
    """Return the `transformers` model with the weights that an engine draws, on the same device."""
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(_device()), torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_config(config, dtype=dtype)
        for key, weight in model.named_parameters():
            weight.copy_(_draw_weight(config.model_type, bare_name(key), weight.shape))
    return model.eval()


if __name__ == "__main__":
    from frontends.cli import main

    install()
    main()
