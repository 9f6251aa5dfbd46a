"""Builds a tiny HunyuanOCR, with the config fields, weight names and prompts of Tencent's."""

# ruff: noqa: RUF001 (Hunyuan's special tokens have full-width bars.)

import json
from pathlib import Path
from typing import Any

import transformers

from bench.checkpoints.tiny import byte_tokenizer, save, text_config

_BOS = "<｜hy_begin▁of▁sentence｜>"
_SYSTEM_END = "<｜hy_place▁holder▁no▁3｜>"
_USER_END = "<｜hy_User｜>"
_ASSISTANT_END = "<｜hy_Assistant｜>"
_ROLES = {
    "bos_token": _BOS,
    "eos_token": _ASSISTANT_END,
    "pad_token": "<｜hy_▁pad▁｜>",
    "image_start_token": "<｜hy_place▁holder▁no▁100｜>",
    "image_end_token": "<｜hy_place▁holder▁no▁101｜>",
    "image_token": "<｜hy_place▁holder▁no▁102｜>",
}
_IMAGE = _ROLES["image_start_token"] + _ROLES["image_token"] + _ROLES["image_end_token"]
# A role's token comes after its message, so there is no generation prompt. Only a user's content
# may be a list of parts.
_TEMPLATE = "".join(
    [
        _BOS,
        "{% for m in messages %}{% if m.role == 'system' and loop.first %}",
        "{{ m.content if m.content is string else m.content['text'] }}",
        _SYSTEM_END,
        "{% elif m.role == 'assistant' %}{{ m.content }}",
        _ASSISTANT_END,
        "{% elif m.role == 'user' %}",
        "{% for p in ([{'text': m.content}] if m.content is string else m.content) %}",
        "{% if p.type == 'image' %}",
        _IMAGE,
        "{% else %}{{ p.text }}{% endif %}{% endfor %}",
        _USER_END,
        "{% endif %}{% endfor %}",
    ]
)
# The image's index has the lowest frequencies. With the published `alpha` of 1,000 and base of
# 10,000, a wrong index would change no log-probability by 0.001.
_ROPE_THETA = 4.0
_XD_ROPE = {"type": "xdrope", "alpha": 2.0, "factor": 1.0, "xdrope_section": [4, 4, 4, 4]}
_PIXELS_PER_TOKEN = 32 * 32


def hunyuan_ocr(folder: Path, is_flat: bool = False) -> Path:
    """Write the checkpoint. The first release's config `is_flat`: it has no `text_config`."""
    specials = [_SYSTEM_END, _USER_END, *_ROLES.values()]
    tokenizer = byte_tokenizer(specials, **_ROLES)
    image_processor = transformers.HunYuanVLImageProcessor(
        min_pixels=4 * _PIXELS_PER_TOKEN, max_pixels=40 * _PIXELS_PER_TOKEN
    )
    processor = transformers.HunYuanVLProcessor(image_processor, tokenizer, _TEMPLATE)

    # The heads together are wider than the model.
    text = text_config(tokenizer, hidden_size=64, head_dim=32, use_qk_norm=True)
    text |= {"rope_theta": _ROPE_THETA, "rope_scaling": _XD_ROPE}
    fields: dict[str, Any] = {
        "architectures": ["HunYuanVLForConditionalGeneration"],
        "model_type": "hunyuan_vl",
        "image_token_id": tokenizer.image_token_id,
        "tie_word_embeddings": True,
        "vision_config": {
            "hidden_size": 32,
            "intermediate_size": 40,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
            "max_image_size": 128,
        },
    }
    if is_flat:
        fields |= text | {"attention_head_dim": text["head_dim"], "num_experts": 1}
    else:
        fields["text_config"] = text
    published_config = json.dumps(fields)
    config = transformers.HunYuanVLConfig.from_dict(json.loads(published_config))

    # `transformers` saves the weights under their published names, but the config in its own terms.
    save(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)
    (folder / "config.json").write_text(published_config)
    return folder
