"""Builds tiny DeepSeek-OCR, DeepSeek-OCR-2 and Unlimited-OCR checkpoints in their makers' layout.

The files have the published fields and weight names, with random weights and a byte tokenizer.
"""

import json
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Kind = Literal["DeepseekOCR", "DeepseekOCR2", "UnlimitedOCR"]
Shapes = dict[str, tuple[int, ...]]

BOS = "<begin>"
EOS = "<end>"
_TAGS = ("<image>", "<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>", "<td>", "</td>")
_VOCAB_SIZE = 272
_WIDTH = 64
_SAM_WIDTH = 8
_ENCODER_WIDTH = 28
_NUM_EXPERTS = 4


def build(folder: Path, kind: Kind) -> Path:
    """Write the checkpoint into the folder, and return the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    tokenizer = _tokenizer()
    tokenizer.save(str(folder / "tokenizer.json"))
    files = {
        "config.json": config(kind),
        "processor_config.json": {"processor_class": "DeepseekVLV2Processor", "patch_size": 16},
        "tokenizer_config.json": {
            "add_bos_token": True,
            "bos_token": BOS,
            "eos_token": EOS,
            "tokenizer_class": "LlamaTokenizerFast",
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    (folder / "modeling_ocr.py").write_text("raise SystemExit('remote code was run')\n")

    shapes = _text_shapes() | _sam_shapes()
    shapes |= _qwen2_shapes() if kind == "DeepseekOCR2" else _clip_shapes()
    generator = torch.Generator().manual_seed(0)
    weights = {name: _random(name, shape, generator) for name, shape in shapes.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    return folder


def config(kind: Kind) -> dict[str, Any]:
    """Return the content of config.json."""
    text = {
        "bos_token_id": 0,
        "eos_token_id": 1,
        "first_k_dense_replace": 1,
        "hidden_size": _WIDTH,
        "intermediate_size": 2 * _WIDTH,
        "kv_lora_rank": None,
        "max_position_embeddings": 8192,
        "moe_intermediate_size": _WIDTH,
        "n_group": 1,
        "n_routed_experts": _NUM_EXPERTS,
        "n_shared_experts": 2,
        "num_attention_heads": 4,
        "num_experts_per_tok": 2,
        "num_hidden_layers": 2,
        "num_key_value_heads": 4,
        "topk_group": 1,
        "topk_method": "greedy",
        "use_mla": False,
        "vocab_size": _VOCAB_SIZE,
    }
    sam = {"width": _SAM_WIDTH, "layers": 1, "heads": 1, "global_attn_indexes": []}
    towers: dict[str, Any] = {"sam_vit_b": sam | {"downsample_channels": [8, 1024]}}
    if kind == "DeepseekOCR2":
        towers["qwen2-0-5b"] = {"dim": _ENCODER_WIDTH}
    else:
        clip = {"width": _ENCODER_WIDTH, "layers": 1, "heads": 2}
        towers["clip-l-14-224"] = clip | {"image_size": 224, "patch_size": 14}
    fields: dict[str, Any] = {
        "architectures": [f"{kind}ForCausalLM"],
        "auto_map": {"AutoConfig": "modeling_ocr.Config", "AutoModel": "modeling_ocr.Model"},
        "language_config": text,
        "model_type": "deepseek_vl_v2",
        "torch_dtype": "bfloat16",
        "vision_config": {"image_size": 1024, "model_type": "vision", "width": towers},
    }
    if kind == "UnlimitedOCR":
        fields |= {"model_type": "unlimited-ocr", "sliding_window": 4, "sliding_window_size": 4}
    return text | fields


def _tokenizer() -> Tokenizer:
    vocabulary = [BOS, EOS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({text: id_ for id_, text in enumerate(vocabulary)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([BOS, EOS, *_TAGS])
    return tokenizer


def _random(name: str, shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    values = torch.randn(shape, generator=generator)
    if len(shape) > 1:
        values /= values[0].numel() ** 0.5
    elif name.endswith(".weight"):  # It is a norm's.
        values = 1 + values / 10
    else:
        values /= 10
    return values.bfloat16()


def _biased(name: str, *shape: int) -> Shapes:
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}


def _gated_mlp(name: str, width: int, inner_width: int) -> Shapes:
    return {
        f"{name}.gate_proj.weight": (inner_width, width),
        f"{name}.up_proj.weight": (inner_width, width),
        f"{name}.down_proj.weight": (width, inner_width),
    }


def _text_shapes() -> Shapes:
    shapes: Shapes = {
        "lm_head.weight": (_VOCAB_SIZE, _WIDTH),
        "model.embed_tokens.weight": (_VOCAB_SIZE, _WIDTH),
        "model.layers.1.mlp.gate.weight": (_NUM_EXPERTS, _WIDTH),
        "model.norm.weight": (_WIDTH,),
        "model.view_seperator": (_WIDTH,),
    }
    for layer in ("model.layers.0", "model.layers.1"):
        shapes[f"{layer}.input_layernorm.weight"] = (_WIDTH,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (_WIDTH,)
        for letter in "qkvo":
            shapes[f"{layer}.self_attn.{letter}_proj.weight"] = (_WIDTH, _WIDTH)
    shapes |= _gated_mlp("model.layers.0.mlp", _WIDTH, 2 * _WIDTH)
    shapes |= _gated_mlp("model.layers.1.mlp.shared_experts", _WIDTH, 2 * _WIDTH)
    for expert in range(_NUM_EXPERTS):
        shapes |= _gated_mlp(f"model.layers.1.mlp.experts.{expert}", _WIDTH, _WIDTH)
    return shapes


def _sam_shapes() -> Shapes:
    width = _SAM_WIDTH
    shapes = {
        "pos_embed": (1, 64, 64, width),
        **_biased("patch_embed.proj", width, 3, 16, 16),
        **_biased("blocks.0.norm1", width),
        **_biased("blocks.0.attn.qkv", 3 * width, width),
        **_biased("blocks.0.attn.proj", width, width),
        "blocks.0.attn.rel_pos_h": (27, width),
        "blocks.0.attn.rel_pos_w": (27, width),
        **_biased("blocks.0.norm2", width),
        **_biased("blocks.0.mlp.lin1", 4 * width, width),
        **_biased("blocks.0.mlp.lin2", width, 4 * width),
        "neck.0.weight": (256, width, 1, 1),
        **_biased("neck.1", 256),
        "neck.2.weight": (256, 256, 3, 3),
        **_biased("neck.3", 256),
        "net_2.weight": (8, 256, 3, 3),
        "net_3.weight": (_ENCODER_WIDTH, 8, 3, 3),
    }
    return {f"model.sam_model.{name}": shape for name, shape in shapes.items()}


def _clip_shapes() -> Shapes:
    width = _ENCODER_WIDTH
    layer = "model.vision_model.transformer.layers.0"
    return {
        "model.image_newline": (_WIDTH,),
        **_biased("model.projector.layers", _WIDTH, 2 * width),
        "model.vision_model.embeddings.class_embedding": (width,),
        "model.vision_model.embeddings.patch_embedding.weight": (width, 3, 14, 14),
        "model.vision_model.embeddings.position_embedding.weight": (257, width),
        **_biased("model.vision_model.pre_layrnorm", width),
        **_biased(f"{layer}.layer_norm1", width),
        **_biased(f"{layer}.self_attn.qkv_proj", 3 * width, width),
        **_biased(f"{layer}.self_attn.out_proj", width, width),
        **_biased(f"{layer}.layer_norm2", width),
        **_biased(f"{layer}.mlp.fc1", 4 * width, width),
        **_biased(f"{layer}.mlp.fc2", width, 4 * width),
    }


def _qwen2_shapes() -> Shapes:
    width = _ENCODER_WIDTH
    shapes = {
        **_biased("model.projector.layers", _WIDTH, width),
        "model.qwen2_model.model.model.norm.weight": (width,),
        "model.qwen2_model.query_768.weight": (144, width),
        "model.qwen2_model.query_1024.weight": (256, width),
    }
    for index in range(24):
        layer = f"model.qwen2_model.model.model.layers.{index}"
        shapes[f"{layer}.input_layernorm.weight"] = (width,)
        shapes[f"{layer}.post_attention_layernorm.weight"] = (width,)
        shapes |= _biased(f"{layer}.self_attn.q_proj", width, width)
        shapes |= _biased(f"{layer}.self_attn.k_proj", width // 7, width)
        shapes |= _biased(f"{layer}.self_attn.v_proj", width // 7, width)
        shapes[f"{layer}.self_attn.o_proj.weight"] = (width, width)
        shapes |= _gated_mlp(f"{layer}.mlp", width, 4864)
    return shapes
