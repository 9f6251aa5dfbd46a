"""Builds tiny Gemma 4 checkpoints, each with the features of one published variant.

No weight, scale or bound has a neutral value, so a test fails if the engine ignores one.
"""

import string
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints.tiny import text_config

_SPECIAL_TOKENS = {
    "image_token": "<|image|>",
    "boi_token": "<|image>",
    "eoi_token": "<image|>",
    "audio_token": "<|audio|>",
    "boa_token": "<|audio>",
    "eoa_token": "<audio|>",
    "sot_token": "<|turn>",
    "eot_token": "<turn|>",
    "think_token": "<|think|>",
    "soc_token": "<|channel>",
    "eoc_token": "<channel|>",
    "std_token": "<|tool>",
    "etd_token": "<tool|>",
    "stc_token": "<|tool_call>",
    "etc_token": "<tool_call|>",
    "str_token": "<|tool_response>",
    "etr_token": "<tool_response|>",
    "escape_token": '<|"|>',
}
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}"
    "<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n"
    "{% if m.content is string %}{{ m.content | trim }}{% else %}{% for p in m.content %}"
    "{{ p.text | trim if p.type == 'text' else '<|' + p.type + '|>' }}{% endfor %}{% endif %}"
    "<turn|>\n{% endfor %}{% if add_generation_prompt %}<|turn>model\n{% endif %}"
)
_LARGE_MODEL_FIELDS = {
    "attention_k_eq_v": True,
    "use_bidirectional_attention": "vision",
    "num_global_key_value_heads": 1,
    "hidden_size_per_layer_input": 0,
}
# These are the text config's fields for each variant. An image is longer than every sliding
# window, and a video frame fits the window of "experts".
FORMS: dict[str, dict[str, Any]] = {
    "e2b": {
        "sliding_window": 32,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
    },
    "dense": {**_LARGE_MODEL_FIELDS, "sliding_window": 48},
    "experts": {
        **_LARGE_MODEL_FIELDS,
        "sliding_window": 80,
        "enable_moe_block": True,
        "num_experts": 6,
        "top_k_experts": 2,
        "moe_intermediate_size": 20,
    },
}


def gemma_tokenizer() -> Any:
    """Return a tokenizer like the published one: it has byte fallback, and a space is "▁"."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_SPECIAL_TOKENS.values(), "<|video|>"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    tokens += [*string.ascii_letters, *string.digits, *string.punctuation, "▁", "\n", "\n\n"]
    return transformers.GemmaTokenizer(
        {token: id_ for id_, token in enumerate(tokens)},
        [("\n", "\n")],  # type: ignore[list-item]
        extra_special_tokens=["<|video|>"],
        **_SPECIAL_TOKENS,
    )


def gemma_text_config(tokenizer: Any, form: str) -> dict[str, Any]:
    """Return the text config as it is published, which is not how `transformers` saves it."""
    config = text_config(
        tokenizer,
        num_hidden_layers=3,
        bos_token_id=2,
        pad_token_id=0,
        head_dim=16,
        global_head_dim=32,
        final_logit_softcapping=6.0,
    )
    config["vocab_size_per_layer_input"] = config["vocab_size"]
    config |= FORMS[form]
    layer_pattern = ["sliding_attention", "sliding_attention", "full_attention"]
    config["layer_types"] = layer_pattern * (config["num_hidden_layers"] // len(layer_pattern))
    config["rope_parameters"] = {
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
        "full_attention": {
            "rope_type": "proportional",
            "partial_rotary_factor": 0.25,
            "rope_theta": 1000.0,
        },
    }
    return config


def gemma4(folder: Path, form: str = "e2b") -> Path:
    """Write a multimodal Gemma 4 in one of the `FORMS`.

    An image has up to 140 tokens, and a video has 4 frames of 70. Only "e2b" takes audio, for up to
    4 seconds.
    """
    tokenizer = gemma_tokenizer()
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(feature_size=16),
        transformers.Gemma4ImageProcessor(max_soft_tokens=140),
        tokenizer,
        transformers.Gemma4VideoProcessor(num_frames=4),
        chat_template=TEMPLATE,
        audio_seq_length=100,
    )
    is_e2b = form == "e2b"
    tower_sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision_config = {
        **tower_sizes,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "intermediate_size": 40,
        "position_embedding_size": 3360,
        "use_clipped_linears": is_e2b,
        "standardize": not is_e2b,
    }
    audio_config = {
        **tower_sizes,
        "subsampling_conv_channels": [16, 4],
        "output_proj_dims": 24,
        "attention_logit_cap": 4.0,
    }
    id_fields = [f"{name}_token_id" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")]
    config: Any = transformers.AutoConfig.for_model(
        "gemma4",
        text_config=gemma_text_config(tokenizer, form),
        vision_config=vision_config,
        audio_config=audio_config if is_e2b else None,
        video_token_id=processor.video_token_id,
        **{name: getattr(tokenizer, name) for name in id_fields},
    )
    return _save(folder, transformers.Gemma4ForConditionalGeneration(config), processor, tokenizer)


def gemma4_text(folder: Path, form: str = "e2b", **changes: Any) -> Path:
    """Write a text-only Gemma 4 in one of the `FORMS`. `changes` are fields of its config."""
    tokenizer = gemma_tokenizer()
    tokenizer.chat_template = TEMPLATE
    fields = gemma_text_config(tokenizer, form) | changes
    config: Any = transformers.AutoConfig.for_model("gemma4_text", **fields)
    return _save(folder, transformers.Gemma4ForCausalLM(config), tokenizer, tokenizer)


def randomise(model: Any) -> None:
    """Overwrite the model's weights and buffers with random values.

    Each clipping bound cuts some values off, and each scale is far enough from 1 to matter.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.state_dict().items()):
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith("_max"):
            values = 2 + noise.tanh()
        elif name.endswith("_min"):
            values = -(2 + noise.tanh())
        elif weight.ndim == 1:
            mean = 0 if name.endswith("bias") else 1
            values = noise * 0.25 + mean
        else:
            fan_in = weight[0].numel() if "conv" in name else weight.shape[-1]
            values = noise * 1.5 / fan_in**0.5
        if name.endswith("model.norm.weight"):
            # Without these changes of sign, a tied head would repeat the last token.
            values[::2] *= -1
        weight.copy_(values.bfloat16())


def _save(folder: Path, model: Any, processor: Any, tokenizer: Any) -> Path:
    randomise(model)
    stop_tokens = ["<eos>", "<turn|>", "<|tool_response>"]
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(stop_tokens)
    model.bfloat16().save_pretrained(folder, max_shard_size="400KB")
    processor.save_pretrained(folder)
    return folder
