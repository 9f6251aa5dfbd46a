"""Tiny checkpoints of Phi-3-V and Phi-4 multimodal, laid out as the published ones are."""

import json
import re
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from bench.checkpoints.tiny import byte_tokenizer, save, text_config

_ROLES = ("<|system|>", "<|user|>", "<|assistant|>", "<|end|>", "<|endoftext|>")
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
_TOWER |= {"num_hidden_layers": 2}
_CLIP = _TOWER | {"image_size": 336, "patch_size": 14}
_RANK, _ALPHA = 4, 6
# From the names in `transformers` to Microsoft's.
_PUBLISHED = {
    "img_projection_up": "img_projection.0",
    "img_projection_down": "img_projection.2",
    "global_img_feature_extensor": "glb_GN",
    "sub_img_feature_extensor": "sub_GN",
    r"(^model\.layers\..*_proj)": r"\1.base_layer",
}


def _template(gap: str, content: str = "{{ m['content'] + '' }}") -> str:
    return (
        f"{{% for m in messages %}}<|{{{{ m['role'] }}}}|>{gap}{content}<|end|>{gap}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{gap}{{% endif %}}"
    )


def _text(tokenizer: Any, rope: str, turned: int) -> dict[str, Any]:
    """A short context of 1,024 tokens, which two pictures may pass."""
    scaling = {"type": rope, "short_factor": [1.1] * turned}
    scaling["long_factor"] = [1.0 + n for n in range(turned)]
    text = text_config(tokenizer, max_position_embeddings=8192, sliding_window=262144)
    return text | {"original_max_position_embeddings": 1024, "rope_scaling": scaling}


def _pieces() -> Any:
    """As Llama 2's: a start token, a space before each run of text, and bytes to fall back on."""
    vocabulary = ["<unk>", "▁", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE({t: n for n, t in enumerate(vocabulary)}, [], byte_fallback=True)
    backend, to, back = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    backend.normalizer = to.Sequence([to.Prepend("▁"), to.Replace(" ", "▁")])
    backend.decoder = back.Sequence([back.Replace("▁", " "), back.ByteFallback(), back.Fuse()])
    backend.add_special_tokens(["<s>", *_ROLES, "<|image|>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", backend.token_to_id("<s>"))]
    )
    roles = {"bos_token": "<s>", "eos_token": _ROLES[-1], "chat_template": _template("\n")}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def _write(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content))


def phi3_v_modules(config: dict[str, Any]) -> Any:
    """`transformers`' Phi-3 and CLIP, under the names of the published weights."""
    text = {name: v for name, v in config.items() if name not in ("model_type", "vision_config")}
    text["rope_scaling"] = text["rope_scaling"] | {"type": "longrope"}
    model: Any = transformers.Phi3ForCausalLM(transformers.Phi3Config(**text))
    merged, width = 4 * _CLIP["hidden_size"], config["hidden_size"]
    own = model.model.vision_embed_tokens = nn.Module()
    clip = transformers.CLIPVisionModel(transformers.CLIPVisionConfig(**config["vision_config"]))
    own.img_processor = nn.ModuleDict({"vision_model": clip})
    own.img_projection = nn.Sequential(nn.Linear(merged, width), nn.GELU(), nn.Linear(width, width))
    own.glb_GN = nn.Parameter(torch.empty(1, 1, merged))
    own.sub_GN = nn.Parameter(torch.empty(1, 1, 1, merged))
    return model.eval()


def phi3_v(folder: Path, tokenizer: Any = None, **changes: Any) -> Path:
    """Crops of 336 pixels, as published. The published config leaves its tower's sizes to code."""
    tokenizer = tokenizer or _pieces()
    layer = {"embedding_cls": "image", "hd_transform_order": "sub_glb", "projection_cls": "mlp"}
    config = _text(tokenizer, "su", 6) | {
        "model_type": "phi3_v",
        "auto_map": {"AutoConfig": "configuration_phi3_v.Phi3VConfig"},
        "embd_layer": layer | {"use_hd_transform": True, "with_learnable_separator": True},
        "img_processor": {"name": "clip_vision_model", "num_img_tokens": 144},
        "vision_config": _CLIP,
    }
    model = phi3_v_modules(config := config | changes)
    save(folder, model, tokenizer)
    save_file(model.state_dict(), folder / "model.safetensors")
    _write(folder / "config.json", config)
    _write(folder / "preprocessor_config.json", {"num_crops": 4, "num_img_tokens": 144})
    return folder


def phi4_multimodal(folder: Path) -> Path:
    """As `transformers` converts it, with the vision LoRA in a folder of its own."""
    marks = {"image_token": "<|endoftext10|>", "audio_token": "<|endoftext11|>"}
    tokenizer = byte_tokenizer(_ROLES, eos_token=_ROLES[-1], extra_special_tokens=marks)
    parts = "{% for p in m['content'] %}{{ p.text if p.type == 'text' else '<|endoftext10|>' }}"
    processor = transformers.Phi4MultimodalProcessor(
        transformers.Phi4MultimodalImageProcessor(dynamic_hd=4),
        transformers.Phi4MultimodalFeatureExtractor(),
        tokenizer,
        chat_template=_template("", parts + "{% endfor %}"),
    )
    sound = {"hidden_size": 16, "intermediate_size": 16, "num_blocks": 1, "nemo_conv_channels": 16}
    sound |= {"ext_pw_out_channel": 16, "depthwise_separable_out_channel": 16}
    config = transformers.AutoConfig.for_model(
        "phi4_multimodal",
        **_text(tokenizer, "longrope", 3),
        partial_rotary_factor=0.5,
        tie_word_embeddings=True,
        vision_config=_TOWER | {"image_token_id": tokenizer.image_token_id},
        audio_config=sound | {"audio_token_id": tokenizer.audio_token_id},
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    save(folder, model, processor)
    (adapter := folder / "vision-lora").mkdir()
    save_file(_lora(model.state_dict(), 1), adapter / "adapter_model.safetensors")
    _write(adapter / "adapter_config.json", {"r": _RANK, "lora_alpha": _ALPHA})
    return folder


def _lora(weights: dict[str, Tensor], seed: int) -> dict[str, Tensor]:
    random, lora = torch.Generator().manual_seed(seed), {}
    for name in sorted(filter(re.compile(r"model\.layers\..*_proj\.weight").fullmatch, weights)):
        outputs, inputs = weights[name].shape
        for half, shape in (("A", (_RANK, inputs)), ("B", (outputs, _RANK))):
            values = torch.randn(shape, generator=random) / 6
            lora[name.replace(".weight", f".lora_{half}.weight")] = values.bfloat16()
    return lora


def phi4mm(folder: Path, converted: Path) -> Path:
    """That model as Microsoft publishes it: with both LoRAs among the weights, a template that
    takes strings, and classes that only its remote code has."""
    given, weights = load_file(converted / "model.safetensors"), {}
    for name, weight in given.items():
        for theirs, published in _PUBLISHED.items():
            name = re.sub(theirs, published, name)
        weights[name] = weight
    for seed, adapter in enumerate(("vision", "speech"), start=1):
        weights |= {
            n.replace("weight", f"{adapter}.weight"): t for n, t in _lora(given, seed).items()
        }
    save_file(weights, folder / "model.safetensors")
    tokenizer = transformers.AutoTokenizer.from_pretrained(converted)
    tokenizer.chat_template = _template("")
    tokenizer.save_pretrained(folder)
    layer = {"crop_size": 448, "hd_transform_order": "sub_glb", "projection_cls": "mlp"}
    layer |= {"use_hd_transform": True, "image_token_compression_cls": "avg_pool_2d"}
    config = _text(tokenizer, "longrope", 3) | {
        "model_type": "phi4mm",
        "auto_map": {"AutoConfig": "configuration_phi4mm.Phi4MMConfig"},
        "partial_rotary_factor": 0.5,
        "tie_word_embeddings": True,
        "embd_layer": {"image_embd_layer": layer},
        "img_processor": None,
        "_attn_implementation": "flash_attention_2",
        "vision_lora": {"r": _RANK, "lora_alpha": _ALPHA, "dp": 0.0},
        "speech_lora": {"r": _RANK, "lora_alpha": 9, "dp": 0.01},
        "vision_config": _TOWER | {"image_token_id": tokenizer.image_token_id},
    }
    _write(folder / "config.json", config)
    images = {"processor_class": "Phi4MMProcessor", "image_processor_type": "Phi4MMImageProcessor"}
    _write(folder / "preprocessor_config.json", images | {"dynamic_hd": 4})
    return folder
