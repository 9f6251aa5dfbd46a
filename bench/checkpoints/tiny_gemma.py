"""Tiny Gemma 4 checkpoints, with each trait of a published form, and nothing left neutral."""

import string
from pathlib import Path
from typing import Any

import torch
import transformers

from bench.checkpoints.tiny import text_config

_ROLES = {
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
_LARGE = {"attention_k_eq_v": True, "use_bidirectional_attention": "vision"}
_LARGE |= {"num_global_key_value_heads": 1, "hidden_size_per_layer_input": 0}
# A picture is longer than each window, and a frame fits that of the experts.
FORMS: dict[str, dict[str, Any]] = {
    "e2b": {
        "sliding_window": 32,
        "num_hidden_layers": 6,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 8,
    },
    "dense": _LARGE | {"sliding_window": 48},
    "experts": _LARGE
    | {"sliding_window": 80, "enable_moe_block": True}
    | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 20},
}


def gemma_tokenizer() -> Any:
    """As published, it falls back to bytes, and writes a space as a character of its own."""
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *_ROLES.values(), "<|video|>"]
    tokens += [f"<0x{byte:02X}>" for byte in range(256)]
    tokens += [*string.ascii_letters, *string.digits, *string.punctuation, "▁", "\n", "\n\n"]
    return transformers.GemmaTokenizer(
        {token: id_ for id_, token in enumerate(tokens)},
        [("\n", "\n")],  # type: ignore[list-item]
        extra_special_tokens=["<|video|>"],
        **_ROLES,
    )


def gemma_text_config(tokenizer: Any, form: str) -> dict[str, Any]:
    """In the published spelling, which is not the one that `transformers` saves."""
    config = text_config(tokenizer, num_hidden_layers=3, bos_token_id=2, pad_token_id=0)
    config |= {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 6.0}
    config |= {"vocab_size_per_layer_input": config["vocab_size"], **FORMS[form]}
    kinds = ["sliding_attention", "sliding_attention", "full_attention"]
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0}
    return config | {
        "layer_types": kinds * (config["num_hidden_layers"] // 3),
        "rope_parameters": {
            kinds[0]: {"rope_type": "default", "rope_theta": 100.0},
            kinds[2]: full,
        },
    }


def gemma4(folder: Path, form: str = "e2b") -> Path:
    """A picture has up to 140 tokens, and a clip 4 frames of 70. `e2b` hears 4 seconds."""
    tokenizer, small = gemma_tokenizer(), form == "e2b"
    processor = transformers.Gemma4Processor(
        transformers.Gemma4AudioFeatureExtractor(feature_size=16),
        transformers.Gemma4ImageProcessor(max_soft_tokens=140),
        tokenizer,
        transformers.Gemma4VideoProcessor(num_frames=4),
        chat_template=TEMPLATE,
        audio_seq_length=100,
    )
    tower = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = tower | {"num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 40}
    vision |= {"position_embedding_size": 3360, "use_clipped_linears": small}
    audio = tower | {"subsampling_conv_channels": [16, 4], "output_proj_dims": 24}
    ids = [f"{name}_token_id" for name in ("image", "boi", "eoi", "audio", "boa", "eoa")]
    config: Any = transformers.AutoConfig.for_model(
        "gemma4",
        text_config=gemma_text_config(tokenizer, form),
        vision_config=vision | {"standardize": not small},
        audio_config=audio | {"attention_logit_cap": 4.0} if small else None,
        video_token_id=processor.video_token_id,
        **{name: getattr(tokenizer, name) for name in ids},
    )
    return _save(folder, transformers.Gemma4ForConditionalGeneration(config), processor, tokenizer)


def gemma4_text(folder: Path, form: str = "e2b", **changes: Any) -> Path:
    tokenizer = gemma_tokenizer()
    tokenizer.chat_template = TEMPLATE
    config: Any = transformers.AutoConfig.for_model(
        "gemma4_text", **gemma_text_config(tokenizer, form) | changes
    )
    return _save(folder, transformers.Gemma4ForCausalLM(config), tokenizer, tokenizer)


def randomise(model: Any) -> None:
    """Each bound cuts some values off, and each scale is far enough from 1 to be missed."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.state_dict().items()):
        noise = torch.randn(weight.shape, generator=generator)
        if name.endswith(("_min", "_max")):
            noise = (2 + noise.tanh()) * (-1 if name.endswith("_min") else 1)
        elif weight.ndim == 1:
            noise = noise * 0.25 + (not name.endswith("bias"))
        else:
            noise = noise * 1.5 / (weight[0].numel() if "conv" in name else weight.shape[-1]) ** 0.5
        if name.endswith("model.norm.weight"):  # or a tied head would repeat the last token
            noise[::2] *= -1
        weight.copy_(noise.bfloat16())


def _save(folder: Path, model: Any, processor: Any, tokenizer: Any) -> Path:
    randomise(model)
    stops = ["<eos>", "<turn|>", "<|tool_response>"]
    model.generation_config.eos_token_id = tokenizer.convert_tokens_to_ids(stops)
    model.bfloat16().save_pretrained(folder, max_shard_size="400KB")
    processor.save_pretrained(folder)
    return folder
