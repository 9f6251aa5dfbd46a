"""Builds tiny LFM checkpoints with random weights, and the published ones' traits."""

import json
from itertools import product
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from bench.checkpoints import tiny

_BICUBIC = 3
_BOS = "<|startoftext|>"
_IMAGE_MARKS = ("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
_CALL_MARKS = ("<|tool_call_start|>", "<|tool_call_end|>")
_TEXT_FIELDS = {
    "num_hidden_layers": 5,
    "full_attn_idxs": [2],
    "hidden_size": 64,
    "intermediate_size": 150,  # This becomes 128.
    "block_multiple_of": 32,
}


def lfm2_processor(**image_options: Any) -> Any:
    """Return a processor whose template and tokenizer each write a BOS token, as published."""
    cells = [f"<|img_row_{row}_col_{column}|>" for row, column in product(range(1, 11), repeat=2)]
    specials = [_BOS, "<|im_start|>", "<|im_end|>", *_IMAGE_MARKS, *_CALL_MARKS, *cells]
    tokenizer = tiny.byte_tokenizer(specials, bos_token=_BOS, eos_token="<|im_end|>")
    tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        f"{_BOS} $A", special_tokens=[(_BOS, tokenizer.bos_token_id)]
    )
    template = tiny.parts_template("<|im_start|>", "<|im_end|>", image="<image>")
    return transformers.Lfm2VlProcessor(
        transformers.Lfm2VlImageProcessor(**image_options),
        tokenizer,
        chat_template="{{ bos_token }}" + template,
    )


def lfm2(folder: Path) -> Path:
    """Write a text model that has what the published ones lack: biases, and four taps."""
    changes = {"conv_bias": True, "conv_L_cache": 4, "block_auto_adjust_ff_dim": False}
    return tiny.text_model(folder, "lfm2", **_TEXT_FIELDS | changes | {"intermediate_size": 128})


def lfm3(folder: Path) -> Path:
    """Write a text model with convolutions, full attention and a short sliding window."""
    sizes = {"hidden_size": 64, "intermediate_size": 128, "head_dim": 16, "sliding_window": 20}
    return tiny.text_model(folder, "lfm3", num_hidden_layers=5, **sizes)


def lfm2_vl(folder: Path, version: str = "2") -> Path:
    """Write an LFM2-VL, or in version 2.5 an LFM2.5-VL, with square tiles of 36 tokens."""
    is_first = version == "2"
    patch_size = 8 if is_first else 4
    image_options = {"tile_size": 12 * patch_size, "encoder_patch_size": patch_size}
    if is_first:
        image_options |= {"min_image_tokens": 9, "max_image_tokens": 36, "resample": _BICUBIC}
    processor = lfm2_processor(**image_options)
    config = transformers.AutoConfig.for_model(
        "lfm2_vl",
        text_config=tiny.text_config(processor.tokenizer, **_TEXT_FIELDS),
        vision_config={
            "hidden_size": 32,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "patch_size": patch_size,
            "num_patches": 64,
            "vision_use_head": False,
        },
        image_token_id=processor.image_token_id,
        projector_hidden_size=40,
        projector_use_layernorm=is_first,
    )
    tiny.save(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)
    if is_first:
        _use_older_field_names(folder / "config.json")
    return folder


def _use_older_field_names(path: Path) -> None:
    config = json.loads(path.read_text())
    text_config = config["text_config"]
    del text_config["layer_types"]
    text_config["block_ff_dim"] = text_config.pop("intermediate_size")
    text_config["rope_theta"] = text_config.pop("rope_parameters")["rope_theta"]
    path.write_text(json.dumps(config))
