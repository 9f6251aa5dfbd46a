"""Builds tiny checkpoints of Phi-3-V and Phi-4 multimodal, laid out as the published ones are."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import decoders, normalizers
from torch import Tensor, nn

from bench.checkpoints.tiny import byte_tokenizer, save, text_config

_EOS = "<|endoftext|>"
_CHAT_TOKENS = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", _EOS)
_TOWER_SIZES = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
_CLIP_CONFIG = _TOWER_SIZES | {"image_size": 336, "patch_size": 14}
_LORA_RANK = 4
_LORA_ALPHA = 6
_DECODER_PROJECTION = re.compile(r"model\.layers\..*_proj\.weight")
# These substitutions turn the weights' names in `transformers` into Microsoft's.
_PUBLISHED_NAMES = {
    "img_projection_up": "img_projection.0",
    "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN",
    "sub_img_feature_extensor": "sub_GN",
    r"(^model\.layers\..*_proj)": r"\1.base_layer",
}


def _chat_template(separator: str, content: str = "{{ m['content'] + '' }}") -> str:
    """Return Phi's template. With the default `content`, it takes only strings as messages."""
    message = "<|{{ m['role'] }}|>" + separator + content + "<|end|>" + separator
    generation_prompt = "{% if add_generation_prompt %}<|assistant|>" + separator + "{% endif %}"
    return "{% for m in messages %}" + message + "{% endfor %}" + generation_prompt


def _longrope_text_config(tokenizer: Any, rope_type: str, num_frequencies: int) -> dict[str, Any]:
    """Return a text config whose LongRoPE threshold is 1,024 tokens, which two images may pass."""
    return text_config(
        tokenizer,
        max_position_embeddings=8192,
        sliding_window=262144,
        original_max_position_embeddings=1024,
        rope_scaling={
            "type": rope_type,
            "short_factor": [1.1] * num_frequencies,
            "long_factor": [1.0 + index for index in range(num_frequencies)],
        },
    )


def _llama2_style_tokenizer() -> Any:
    """Return a tokenizer with a BOS token, a space before each run of text, and byte fallback."""
    tokens = ["<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    backend.add_special_tokens(["<s>", *_CHAT_TOKENS, "<|image|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token=_EOS,
        chat_template=_chat_template("\n"),
    )


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content))


def phi3_v_modules(config: dict[str, Any]) -> Any:
    """Assemble `transformers`' Phi-3 and CLIP under the names of Phi-3-V's published weights."""
    text_fields = {
        name: value for name, value in config.items() if name not in ("model_type", "vision_config")
    }
    text_fields["rope_scaling"] = text_fields["rope_scaling"] | {"type": "longrope"}
    model: Any = transformers.Phi3ForCausalLM(transformers.Phi3Config(**text_fields))

    merged_size = 4 * _CLIP_CONFIG["hidden_size"]  # Four patches are merged into one token.
    hidden_size = config["hidden_size"]
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**config["vision_config"]))
    vision = nn.Module()
    vision.img_processor = nn.ModuleDict({"vision_model": clip})
    vision.img_projection = nn.Sequential(
        nn.Linear(merged_size, hidden_size), nn.GELU(), nn.Linear(hidden_size, hidden_size)
    )
    vision.glb_GN = nn.Parameter(torch.empty(1, 1, merged_size))
    vision.sub_GN = nn.Parameter(torch.empty(1, 1, 1, merged_size))
    model.model.vision_embed_tokens = vision
    return model.eval()


def phi3_v(folder: Path, tokenizer: Any = None, **changes: Any) -> Path:
    """Write a Phi-3-V with the published crops of 336 pixels. `changes` are fields of its config.

    The published config has no `vision_config`, as it leaves its tower's sizes to code.
    """
    tokenizer = tokenizer or _llama2_style_tokenizer()
    config = {
        **_longrope_text_config(tokenizer, "su", num_frequencies=6),
        "model_type": "phi3_v",
        "auto_map": {"AutoConfig": "configuration_phi3_v.Phi3VConfig"},
        "embd_layer": {
            "embedding_cls": "image",
            "hd_transform_order": "sub_glb",
            "projection_cls": "mlp",
            "use_hd_transform": True,
            "with_learnable_separator": True,
        },
        "img_processor": {"name": "clip_vision_model", "num_img_tokens": 144},
        "vision_config": _CLIP_CONFIG,
        **changes,
    }
    model = phi3_v_modules(config)
    save(folder, model, tokenizer)
    # The published layout replaces the weights and the config that `transformers` has written.
    save_file(model.state_dict(), folder / "model.safetensors")
    _write_json(folder / "config.json", config)
    _write_json(folder / "preprocessor_config.json", {"num_crops": 4, "num_img_tokens": 144})
    return folder


def phi4_multimodal(folder: Path) -> Path:
    """Write Phi-4 multimodal as `transformers` converts it, with the vision LoRA in a subfolder."""
    media_tokens = {"image_token": "<|endoftext10|>", "audio_token": "<|endoftext11|>"}
    tokenizer = byte_tokenizer(_CHAT_TOKENS, eos_token=_EOS, extra_special_tokens=media_tokens)
    content = (
        "{% for p in m['content'] %}"
        "{{ p.text if p.type == 'text' else '<|endoftext10|>' }}"
        "{% endfor %}"
    )
    processor = transformers.Phi4MultimodalProcessor(
        transformers.Phi4MultimodalImageProcessor(dynamic_hd=4),
        transformers.Phi4MultimodalFeatureExtractor(),
        tokenizer,
        chat_template=_chat_template("", content),
    )
    config = transformers.AutoConfig.for_model(
        "phi4_multimodal",
        **_longrope_text_config(tokenizer, "longrope", num_frequencies=3),
        partial_rotary_factor=0.5,
        tie_word_embeddings=True,
        vision_config=_TOWER_SIZES | {"image_token_id": tokenizer.image_token_id},
        audio_config={
            "hidden_size": 16,
            "intermediate_size": 16,
            "num_blocks": 1,
            "nemo_conv_channels": 16,
            "ext_pw_out_channel": 16,
            "depthwise_separable_out_channel": 16,
            "audio_token_id": tokenizer.audio_token_id,
        },
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    save(folder, model, processor)

    lora_folder = folder / "vision-lora"
    lora_folder.mkdir()
    save_file(_random_lora(model.state_dict(), seed=1), lora_folder / "adapter_model.safetensors")
    _write_json(lora_folder / "adapter_config.json", {"r": _LORA_RANK, "lora_alpha": _LORA_ALPHA})
    return folder


def _random_lora(weights: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    """Return random LoRA matrices for each projection of the decoder."""
    generator = torch.Generator().manual_seed(seed)
    lora = {}
    for name in sorted(filter(_DECODER_PROJECTION.fullmatch, weights)):
        num_outputs, num_inputs = weights[name].shape
        lora_a = torch.randn(_LORA_RANK, num_inputs, generator=generator) / 6
        lora_b = torch.randn(num_outputs, _LORA_RANK, generator=generator) / 6
        module = name.removesuffix(".weight")
        lora[f"{module}.lora_A.weight"] = lora_a.bfloat16()
        lora[f"{module}.lora_B.weight"] = lora_b.bfloat16()
    return lora


def phi4mm(folder: Path, converted: Path) -> Path:
    """Write the checkpoint `converted`, from `phi4_multimodal`, as Microsoft publishes it.

    That has both LoRAs among its weights, a template that takes strings, and classes that only its
    remote code defines.
    """
    converted_weights = load_file(converted / "model.safetensors")
    save_file(_published_weights(converted_weights), folder / "model.safetensors")

    tokenizer = transformers.AutoTokenizer.from_pretrained(converted)
    tokenizer.chat_template = _chat_template("")
    tokenizer.save_pretrained(folder)

    image_embedding = {
        "crop_size": 448,
        "hd_transform_order": "sub_glb",
        "projection_cls": "mlp",
        "use_hd_transform": True,
        "image_token_compression_cls": "avg_pool_2d",
    }
    config = {
        **_longrope_text_config(tokenizer, "longrope", num_frequencies=3),
        "model_type": "phi4mm",
        "auto_map": {"AutoConfig": "configuration_phi4mm.Phi4MMConfig"},
        "partial_rotary_factor": 0.5,
        "tie_word_embeddings": True,
        "embd_layer": {"image_embd_layer": image_embedding},
        "img_processor": None,
        "_attn_implementation": "flash_attention_2",
        "vision_lora": {"r": _LORA_RANK, "lora_alpha": _LORA_ALPHA, "dp": 0.0},
        "speech_lora": {"r": _LORA_RANK, "lora_alpha": 9, "dp": 0.01},
        "vision_config": _TOWER_SIZES | {"image_token_id": tokenizer.image_token_id},
    }
    _write_json(folder / "config.json", config)
    preprocessor_config = {
        "processor_class": "Phi4MMProcessor",
        "image_processor_type": "Phi4MMImageProcessor",
        "dynamic_hd": 4,
    }
    _write_json(folder / "preprocessor_config.json", preprocessor_config)
    return folder


def _published_weights(converted_weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the weights under Microsoft's names, together with a vision and a speech LoRA."""
    weights = {}
    for name, weight in converted_weights.items():
        for pattern, replacement in _PUBLISHED_NAMES.items():
            name = re.sub(pattern, replacement, name)
        weights[name] = weight
    # The vision LoRA has the same seed as in `phi4_multimodal`, so the two checkpoints agree.
    for adapter, seed in (("vision", 1), ("speech", 2)):
        for name, weight in _random_lora(converted_weights, seed).items():
            weights[name.replace("weight", f"{adapter}.weight")] = weight
    return weights
