"""Builds tiny checkpoints with random weights, offline, for the stress run and the tests."""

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
_TURN_START = "<|im_start|>"
_TURN_END = "<|im_end|>"
_LATER_QWENS = ("qwen3", "qwen4")  # These have the tower and the processor of Qwen3-VL.
# This loops over a message's parts, and takes a plain string as one text part.
_FOR_EACH_PART = (
    "{% for p in ([{'type': 'text', 'text': m.content}] if m.content is string else m.content) %}"
)
_TOWER_SIZES = {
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
    """Return a tokenizer with a token for each byte, one merge (two newlines), and `specials`."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: id_ for id_, token in enumerate([*alphabet, "ĊĊ"])}
    return tokenizer_of(tokenizers.models.BPE(vocabulary, [("Ċ", "Ċ")]), specials, **roles)


def tokenizer_of(model: Any, specials: Sequence[str], **roles: Any) -> Any:
    """Wrap a `tokenizers` model as a byte-level tokenizer. `roles` are such as `eos_token`."""
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(list(specials))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **roles)


def text_config(tokenizer: Any, **changes: Any) -> dict[str, Any]:
    """Return the config fields of a tiny text model for this tokenizer, with `changes`."""
    return {
        "vocab_size": len(tokenizer) + 3,  # Published models pad their vocabularies too.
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
    """Give the model random bf16 weights, and save it with its processor or tokenizer.

    The weights are large enough that the output depends on every input.
    """
    generator = torch.Generator().manual_seed(0)
    for name, weight in sorted(model.named_parameters()):
        noise = torch.randn(weight.shape, generator=generator)
        weight.data = _scale_noise(name, noise).bfloat16()
    model.save_pretrained(folder, **options)
    processor.save_pretrained(folder)
    return folder


def _scale_noise(name: str, noise: torch.Tensor) -> Any:
    """Turn standard normal noise into values that suit the parameter of this name."""
    if noise.ndim == 3 and "experts" in name:
        return noise * 1.5 / max(noise.shape[1:]) ** 0.5
    if name.endswith("A_log"):
        # With these decay rates, some recurrent heads remember for hundreds of tokens.
        return noise * 2 - 3
    if noise.ndim > 1:
        fan_in = noise[0].numel()
        return noise * 1.5 / fan_in**0.5
    mean = 1 if name.endswith("weight") else 0  # A norm's weight is near 1, and a bias near 0.
    return noise * 0.1 + mean


def _chatml_tokenizer(media_tokens: Sequence[str] = ()) -> Any:
    return byte_tokenizer([_TURN_START, _TURN_END, *media_tokens], eos_token=_TURN_END)


def text_model(folder: Path, model_type: str = "llama", **changes: Any) -> Path:
    """Write a text model with a ChatML template. `changes` are fields of its config."""
    tokenizer = _chatml_tokenizer()
    tokenizer.chat_template = CHATML
    config = transformers.AutoConfig.for_model(model_type, **text_config(tokenizer, **changes))
    model = transformers.AutoModelForCausalLM.from_config(config)
    return save(folder, model, tokenizer, max_shard_size="40KB")


def qwen_config_fields(kind: str) -> dict[str, Any]:
    """Return the config fields for the recurrent layers and the experts of a Qwen model type."""
    is_hybrid = kind.startswith(("qwen3_5", "qwen4"))
    fields: dict[str, Any] = {}
    if is_hybrid:
        fields |= {
            "head_dim": 32,
            "rope_parameters": {
                "rope_type": "default",
                "rope_theta": 100.0,
                "partial_rotary_factor": 0.25,
                "mrope_section": [2, 1, 1],
            },
            "num_hidden_layers": 4,
            "full_attention_interval": 3,
            "linear_num_key_heads": 2,
            "linear_key_head_dim": 16,
            "linear_num_value_heads": 4,
            "linear_value_head_dim": 24,
        }
    if kind.startswith("qwen4"):
        fields |= _qwen4_fields(kind)
    if "moe" in kind or "exp" in kind:
        fields |= {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
        if is_hybrid:
            fields |= {"shared_expert_intermediate_size": 28}
        else:
            fields |= {"mlp_only_layers": [1], "norm_topk_prob": True}
    return fields


def _qwen4_fields(kind: str) -> dict[str, Any]:
    """Return what Qwen4 adds. `qwen4_exp` has the traits of its published config."""
    fields: dict[str, Any] = {
        "hc_lowrank": 12,
        "indexer_n_heads": 16,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 16,
        "indexer_compress_ratio": 4,
    }
    ngrams = {"heads_per_ngram": 2, "ngram_vocab_size_base": 500, "split_ngram_parts": 4}
    if "exp" in kind:
        fields |= ngrams | {"ple_layer_ids": [2], "output_gate_type": "sigmoid"}
        fields["indexer_n_heads"] = 4
    elif "moe" in kind:
        fields |= ngrams | {"ple_layer_ids": [1, 4], "ngram_size": 4, "ple_embed_dim": 36}
        fields["indexer_compress_ratio"] = 2
    return fields


def parts_template(start: str, end: str, **placeholders: str) -> str:
    """Return a chat template that puts each message between `start` and `end`.

    `placeholders` has the text to write for each type of media part, as in `image="<image>"`.
    """
    media_branches = "".join(
        "{% elif p.type == '" + part_type + "' %}" + placeholder
        for part_type, placeholder in placeholders.items()
    )
    part = "{% if p.type == 'text' %}{{ p.text }}" + media_branches + "{% endif %}"
    message = start + "{{ m.role }}\n" + _FOR_EACH_PART + part + "{% endfor %}" + end + "\n"
    generation_prompt = "{% if add_generation_prompt %}" + start + "assistant\n{% endif %}"
    return "{% for m in messages %}" + message + "{% endfor %}" + generation_prompt


def _save_multimodal(
    folder: Path,
    model_type: str,
    processor: Any,
    *,
    text_changes: dict[str, Any],
    token_fields: dict[str, str],
    **config_fields: Any,
) -> Path:
    """Build a model of this type around a tiny text model, and save it.

    `token_fields` maps each config field that holds a token's id to the text of that token.
    """
    tokenizer = processor.tokenizer
    for name, token in token_fields.items():
        config_fields[name] = tokenizer.convert_tokens_to_ids(token)
    config = transformers.AutoConfig.for_model(
        model_type, text_config=text_config(tokenizer, **text_changes), **config_fields
    )
    class_name = type(config).__name__.replace("Config", "ForConditionalGeneration")
    model = getattr(transformers, class_name)(config)
    return save(folder, model, processor, max_shard_size="200KB")


def qwen_vl(folder: Path, kind: str = "qwen3_vl", tied: bool = False) -> Path:
    """Write any of Qwen's vision models, by its model type, with the published patch size."""
    token_fields = {
        "vision_start_token_id": "<|vision_start|>",
        "vision_end_token_id": "<|vision_end|>",
        "image_token_id": "<|image_pad|>",
        "video_token_id": "<|video_pad|>",
    }
    tokenizer = _chatml_tokenizer(list(token_fields.values()))
    patch_size = 16 if kind.startswith(_LATER_QWENS) else 14
    return _save_multimodal(
        folder,
        kind,
        _qwen_vl_processor(kind, tokenizer, patch_size),
        text_changes=_qwen_vl_text_changes(kind),
        token_fields=token_fields,
        vision_config=_qwen_vl_vision_config(kind, patch_size),
        tie_word_embeddings=tied,
    )


def _qwen_vl_processor(kind: str, tokenizer: Any, patch_size: int) -> Any:
    pixels_per_token = (2 * patch_size) ** 2
    # Despite their names, Qwen's two edges are areas.
    size = {"shortest_edge": 4 * pixels_per_token, "longest_edge": 64 * pixels_per_token}
    sizing: dict[str, Any] = {"size": size, "patch_size": patch_size}
    image_processor = transformers.Qwen2VLImageProcessor(
        **sizing, image_mean=[0.5] * 3, image_std=[0.5] * 3
    )
    video_processor: Any
    if kind.startswith(_LATER_QWENS):
        video_processor = transformers.Qwen3VLVideoProcessor(**sizing)
    else:
        video_processor = transformers.Qwen2VLVideoProcessor(**sizing)
    template = parts_template(
        _TURN_START,
        _TURN_END,
        image="<|vision_start|><|image_pad|><|vision_end|>",
        video="<|vision_start|><|video_pad|><|vision_end|>",
    )
    class_names = {"qwen2_vl": "Qwen2VLProcessor", "qwen2_5_vl": "Qwen2_5_VLProcessor"}
    processor_class = getattr(transformers, class_names.get(kind, "Qwen3VLProcessor"))
    return processor_class(image_processor, tokenizer, video_processor, chat_template=template)


def _qwen_vl_vision_config(kind: str, patch_size: int) -> dict[str, Any]:
    config: dict[str, Any] = {"depth": 3, "num_heads": 2, "patch_size": patch_size}
    if kind == "qwen2_vl":
        config |= {"embed_dim": 32, "hidden_size": 48, "mlp_ratio": 2}
    else:
        config |= {"hidden_size": 32, "intermediate_size": 64, "out_hidden_size": 48}
    if kind == "qwen2_5_vl":
        config |= {"window_size": 56, "fullatt_block_indexes": [1], "tokens_per_second": 2}
    if kind.startswith(_LATER_QWENS):
        config["num_position_embeddings"] = 16
    if kind.startswith("qwen3"):
        config["deepstack_visual_indexes"] = [] if kind.startswith("qwen3_5") else [0, 1]
    return config


def _qwen_vl_text_changes(kind: str) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2]}
    changes: dict[str, Any] = {"rope_parameters": rope, "num_hidden_layers": 3}
    if kind.startswith(_LATER_QWENS):
        changes["head_dim"] = 16
        rope["mrope_section"] = [4, 2, 2]
    return changes | qwen_config_fields(kind)


def llama4(folder: Path) -> Path:
    """Write a Llama 4 with the published tiles of 336 pixels and 144 tokens.

    Its attention chunks and the steps of its attention temperature are short.
    """
    names = ("image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator", "image")
    processor = transformers.Llama4Processor(
        transformers.Llama4ImageProcessor(max_patches=4),
        _chatml_tokenizer([f"<|{name}|>" for name in names]),
        chat_template=parts_template(_TURN_START, _TURN_END, image="<|image|>"),
    )
    return _save_multimodal(
        folder,
        "llama4",
        processor,
        text_changes={
            "num_hidden_layers": 4,
            "head_dim": 12,
            "intermediate_size_mlp": 70,
            "num_local_experts": 4,
            "interleave_moe_layer_step": 2,
            "no_rope_layer_interval": 3,
            "attention_chunk_size": 96,
            "floor_scale": 20,
        },
        token_fields={
            "image_token_index": "<|patch|>",
            "boi_token_index": "<|image_start|>",
            "eoi_token_index": "<|image_end|>",
        },
        vision_config={
            **_TOWER_SIZES,
            "image_size": 336,
            "patch_size": 14,
            "intermediate_size": 128,
            "projector_input_dim": 40,
            "projector_output_dim": 40,
            "vision_output_dim": 40,
        },
    )


def llava(folder: Path) -> Path:
    """Write a LLaVA with the published crop of 336 pixels and 576 tokens."""
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessor(size={"shortest_edge": 336}, crop_size=336),
        _chatml_tokenizer(["<image>"]),
        patch_size=14,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=parts_template(_TURN_START, _TURN_END, image="<image>\n"),
    )
    return _save_multimodal(
        folder,
        "llava",
        processor,
        text_changes={"model_type": "llama"},
        token_fields={"image_token_index": "<image>"},
        vision_config={
            **_TOWER_SIZES,
            "model_type": "clip_vision_model",
            "image_size": 336,
            "patch_size": 14,
        },
    )


def pixtral(folder: Path, kind: str = "llava") -> Path:
    """Write a model with Pixtral's tower.

    Pixtral 12B has the model type `llava`. Mistral 3 merges that tower's patches in fours.
    """
    patch_size = 16 if kind == "llava" else 14
    merge_size = 1 if kind == "llava" else 2
    processor = transformers.PixtralProcessor(
        transformers.PixtralImageProcessor(size={"longest_edge": 168}, patch_size=patch_size),
        _chatml_tokenizer(["[IMG]", "[IMG_BREAK]", "[IMG_END]"]),
        patch_size=patch_size,
        spatial_merge_size=merge_size,
        chat_template=parts_template(_TURN_START, _TURN_END, image="[IMG]"),
    )
    return _save_multimodal(
        folder,
        kind,
        processor,
        text_changes={"model_type": "mistral", "head_dim": 16},
        token_fields={"image_token_index": "[IMG]"},
        vision_config={
            **_TOWER_SIZES,
            "model_type": "pixtral",
            "image_size": 224,
            "patch_size": patch_size,
        },
        vision_feature_layer=-1,
        vision_feature_select_strategy="full",
        spatial_merge_size=merge_size,
    )


def qwen2_audio(folder: Path) -> Path:
    """Write a Qwen2-Audio that takes up to 4 seconds of audio."""
    processor = transformers.Qwen2AudioProcessor(
        transformers.WhisperFeatureExtractor(feature_size=32, chunk_length=4),
        _chatml_tokenizer(["<|audio_bos|>", "<|AUDIO|>", "<|audio_eos|>"]),
    )
    return _save_multimodal(
        folder,
        "qwen2_audio",
        processor,
        text_changes={"model_type": "qwen2"},
        token_fields={"audio_token_index": "<|AUDIO|>"},
        audio_config={
            "num_mel_bins": 32,
            "d_model": 32,
            "encoder_ffn_dim": 64,
            "encoder_layers": 2,
            "encoder_attention_heads": 2,
            "max_source_positions": 200,
        },
    )


def smolvlm(folder: Path) -> Path:
    """Write a SmolVLM2 with tiles of 48 pixels and 9 tokens.

    A 4:3 image has 13 tiles, as it does in the published model.
    """
    grid_tokens = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    specials = ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>"]
    tokenizer = byte_tokenizer(
        [*specials, "<global-img>", *grid_tokens], eos_token="<end_of_utterance>"
    )
    tile_size = {"longest_edge": 48}
    processor = transformers.SmolVLMProcessor(
        transformers.SmolVLMImageProcessor(size={"longest_edge": 192}, max_image_size=tile_size),
        tokenizer,
        transformers.SmolVLMVideoProcessor(
            size=tile_size, max_image_size=tile_size, fps=1, num_frames=8
        ),
        image_seq_len=9,
        chat_template=_SMOLVLM_TEMPLATE,
    )
    config = transformers.AutoConfig.for_model(
        "smolvlm",
        text_config=text_config(tokenizer, model_type="llama"),
        vision_config={**_TOWER_SIZES, "image_size": 48, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=None,
        scale_factor=2,
    )
    return save(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)
