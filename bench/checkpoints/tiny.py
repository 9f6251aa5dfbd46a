"""Tiny checkpoints with random weights, built offline, for the stress run and the tests."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_CHAT = ("<|im_start|>", "<|im_end|>")
_STRING_OR_PARTS = (
    "{% for p in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}"
)
_VISION = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_SMOLVLM_TEMPLATE = (
    "<|im_start|>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_utterance>\n"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def byte_tokenizer(specials: Sequence[str], **roles: Any) -> Any:
    """One token for each byte, one merge (two newlines), and the special tokens."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, "ĊĊ"])}
    return tokenizer_of(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]), specials, **roles)


def tokenizer_of(model: Any, specials: Sequence[str], **roles: Any) -> Any:
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def text_config(tokenizer: Any, **changes: Any) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer) + 3,  # published models pad their vocabularies too
        "hidden_size": 48,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 4096,
        "bos_token_id": None,
        "eos_token_id": tokenizer.eos_token_id,
        "pad_token_id": None,
    } | changes


def save(folder: Path, model: Any, processor: Any, **options: Any) -> Path:
    """Weights are drawn large enough that the output depends on every input."""
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim == 3 and "experts" in name:
            weight.data = noise * 1.5 / max(weight.shape[1:]) ** 0.5
        elif name.endswith("A_log"):  # some heads remember for hundreds of tokens
            weight.data = noise * 2 - 3
        elif weight.ndim > 1:
            weight.data = noise * 1.5 / weight[0].numel() ** 0.5
        else:
            weight.data = noise * 0.1 + name.endswith("weight")
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


def text_model(folder: Path, model_type: str = "llama", **changes: Any) -> Path:
    tokenizer = byte_tokenizer(_CHAT, eos_token=_CHAT[1])
    tokenizer.chat_template = CHATML
    config = transformers.AutoConfig.for_model(model_type, **text_config(tokenizer, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    return save(folder, model, tokenizer, max_shard_size="40KB")


def qwen_traits(kind: str) -> dict[str, Any]:
    """Of the text models that have recurrent layers or experts."""
    traits: dict[str, Any] = {}
    if kind.startswith("qwen3_5"):
        rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}
        traits |= {"head_dim": 32, "rope_parameters": rope | {"mrope_section": [2, 1, 1]}}
        traits |= {"num_hidden_layers": 4, "full_attention_interval": 3}
        traits |= {"linear_num_key_heads": 2, "linear_key_head_dim": 16}
        traits |= {"linear_num_value_heads": 4, "linear_value_head_dim": 24}
    if "moe" in kind:
        traits |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
        if kind.startswith("qwen3_5"):
            traits |= {"shared_expert_intermediate_size": 28}
        else:
            traits |= {"mlp_only_layers": [1], "norm_topk_prob": True}
    return traits


def parts_template(start: str, end: str, **marks: str) -> str:
    branches = "".join(f"{{% elif p.type == '{kind}' %}}{mark}" for kind, mark in marks.items())
    return (
        f"{{% for m in messages %}}{start}{{{{ m.role }}}}\n{_STRING_OR_PARTS}"
        f"{{% if p.type == 'text' %}}{{{{ p.text }}}}{branches}{{% endif %}}{{% endfor %}}{end}\n"
        f"{{% endfor %}}{{% if add_generation_prompt %}}{start}assistant\n{{% endif %}}"
    )


def _family(
    folder: Path, kind: str, processor: Any, text: dict[str, Any], ids: dict[str, str], **rest: Any
) -> Path:
    tokenizer = processor.tokenizer
    rest |= {name: tokenizer.convert_tokens_to_ids(token) for name, token in ids.items()}
    config = transformers.AutoConfig.for_model(
        kind, text_config=text_config(tokenizer, **text), **rest
    )
    name = type(config).__name__.replace("Config", "ForConditionalGeneration")
    return save(folder, getattr(transformers, name)(config), processor, max_shard_size="200KB")


def qwen_vl(folder: Path, kind: str = "qwen3_vl", tied: bool = False) -> Path:
    """Any of Qwen's vision models, with the published sizes of patches."""
    marks = {name: f"<|{name}|>" for name in ("vision_start", "vision_end")}
    marks |= {name: f"<|{name}_pad|>" for name in ("image", "video")}
    tokenizer = byte_tokenizer([*_CHAT, *marks.values()], eos_token=_CHAT[1])
    parts = {n: marks["vision_start"] + marks[n] + marks["vision_end"] for n in ("image", "video")}
    third, patch = kind.startswith("qwen3"), 16 if kind.startswith("qwen3") else 14
    size = {"shortest_edge": 4 * (2 * patch) ** 2, "longest_edge": 64 * (2 * patch) ** 2}
    shared: dict[str, Any] = {"size": size, "patch_size": patch}
    videos = transformers.Qwen3VLVideoProcessor if third else transformers.Qwen2VLVideoProcessor
    name = {"qwen2_vl": "Qwen2VL", "qwen2_5_vl": "Qwen2_5_VL"}.get(kind, "Qwen3VL")
    processor = getattr(transformers, f"{name}Processor")(
        transformers.Qwen2VLImageProcessor(**shared, image_mean=[0.5] * 3, image_std=[0.5] * 3),
        tokenizer,
        videos(**shared),
        chat_template=parts_template(*_CHAT, **parts),
    )
    vision: dict[str, Any] = {"depth": 3, "num_heads": 2, "patch_size": patch}
    if kind == "qwen2_vl":
        vision |= {"embed_dim": 32, "hidden_size": 48, "mlp_ratio": 2}
    else:
        vision |= {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 48}
    if kind == "qwen2_5_vl":
        vision |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    text: dict[str, Any] = {"rope_parameters": rope, "num_hidden_layers": 3}
    if third:
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
        text |= {"head_dim": 16, "rope_parameters": rope | {"mrope_section": [4, 2, 2]}}
    if kind.startswith("qwen3_5"):
        vision |= {"deepstack_visual_indexes": []}
    text |= qwen_traits(kind)
    ids = {f"{name}_token_id": token for name, token in marks.items()}
    return _family(
        folder, kind, processor, text, ids, vision_config=vision, tie_word_embeddings=tied
    )


def llama4(folder: Path) -> Path:
    """Tiles of 336 pixels and 144 tokens, as published. Chunks and temperature steps are short."""
    names = ("image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator", "image")
    tokenizer = byte_tokenizer([*_CHAT, *(f"<|{name}|>" for name in names)], eos_token=_CHAT[1])
    processor = transformers.Llama4Processor(
        transformers.Llama4ImageProcessor(max_patches=4),
        tokenizer,
        chat_template=parts_template(*_CHAT, image="<|image|>"),
    )
    text = {"num_hidden_layers": 4, "head_dim": 12, "intermediate_size_mlp": 70}
    text |= {"num_local_experts": 4, "interleave_moe_layer_step": 2, "no_rope_layer_interval": 3}
    text |= {"attention_chunk_size": 96, "floor_scale": 20}
    vision = {**_VISION, "image_size": 336, "patch_size": 14, "intermediate_size": 128}
    vision |= {"projector_input_dim": 40, "projector_output_dim": 40, "vision_output_dim": 40}
    ids = {"image_token_index": "<|patch|>"}
    ids |= {"boi_token_index": "<|image_start|>", "eoi_token_index": "<|image_end|>"}
    return _family(folder, "llama4", processor, text, ids, vision_config=vision)


def llava(folder: Path) -> Path:
    """A crop of 336 pixels and 576 tokens, as published."""
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336),
        byte_tokenizer([*_CHAT, "<image>"], eos_token=_CHAT[1]),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=parts_template(*_CHAT, image="<image>\n"),
    )
    vision = {**_VISION, "model_type": "clip_vision_model", "image_size": 336, "patch_size": 14}
    ids = {"image_token_index": "<image>"}
    return _family(folder, "llava", processor, {"model_type": "llama"}, ids, vision_config=vision)


def pixtral(folder: Path, kind: str = "llava") -> Path:
    """Pixtral 12B is of type `llava`. Mistral 3 merges the patches of that tower in fours."""
    marks = ["[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    patch, merge = (16, 1) if kind == "llava" else (14, 2)
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 168}, patch_size=patch),
        byte_tokenizer([*_CHAT, *marks], eos_token=_CHAT[1]),
        patch_size=patch,
        spatial_merge_size=merge,
        chat_template=parts_template(*_CHAT, image=marks[0]),
    )
    vision = {**_VISION, "model_type": "pixtral", "image_size": 224, "patch_size": patch}
    rest: dict[str, Any] = {"vision_config": vision, "vision_feature_layer": -1}
    rest |= {"vision_feature_select_strategy": "full", "spatial_merge_size": merge}
    text, ids = {"model_type": "mistral", "head_dim": 16}, {"image_token_index": marks[0]}
    return _family(folder, kind, processor, text, ids, **rest)


def qwen2_audio(folder: Path) -> Path:
    """It hears 4 seconds."""
    marks = ["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=32, chunk_length=4),
        byte_tokenizer([*_CHAT, *marks], eos_token=_CHAT[1]),
    )
    audio = {"num_mel_bins": 32, "d_model": 32, "encoder_ffn_dim": 64, "encoder_layers": 2}
    audio |= {"encoder_attention_heads": 2, "max_source_positions": 200}
    text, ids = {"model_type": "qwen2"}, {"audio_token_index": marks[1]}
    return _family(folder, "qwen2_audio", processor, text, ids, audio_config=audio)


def smolvlm(folder: Path) -> Path:
    """SmolVLM2 with tiles of 48 pixels and 9 tokens. A 4:3 image has 13, as in the real one."""
    grid = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    marks = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    tokenizer = byte_tokenizer([*marks, "<global-img>", *grid], eos_token="<end_of_utterance>")
    tile = {"longest_edge": 48}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 192}, max_image_size=tile),
        tokenizer,
        transformers.SmolVLMVideoProcessor(size=tile, max_image_size=tile, fps=1, num_frames=8),
        image_seq_len=9,
        chat_template=_SMOLVLM_TEMPLATE,
    )
    config = transformers.AutoConfig.for_model(
        "smolvlm",
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config={**_VISION, "image_size": 48, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    return save(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)
