"""Names the `transformers` conversion of a checkpoint whose own layout is refused at start-up."""

from collections.abc import Mapping
from pathlib import PurePath
from types import MappingProxyType
from typing import Any

from engine._api.errors import StartupError

_INTERNVL3_SIZES = ("1B", "2B", "8B", "14B", "38B", "78B")
_INTERNVL3_5_SIZES = ("1B", "2B", "4B", "8B", "14B", "38B", "30B-A3B", "241B-A28B")
_LLAVA = "llava"
# For each refused `model_type`, this has the conversions by the names of their originals. The
# first serves as the example for any other checkpoint of that type.
_CONVERSIONS: Mapping[str, Mapping[str, str]] = MappingProxyType(
    {
        "GOT": {"GOT-OCR2_0": "stepfun-ai/GOT-OCR-2.0-hf"},
        "internvl_chat": {
            **{f"InternVL3-{size}": f"OpenGVLab/InternVL3-{size}-hf" for size in _INTERNVL3_SIZES},
            **{
                f"InternVL3_5-{size}": f"OpenGVLab/InternVL3_5-{size}-HF"
                for size in _INTERNVL3_5_SIZES
            },
        },
        _LLAVA: {
            "llava-v1.5-7b": "llava-hf/llava-1.5-7b-hf",
            "llava-v1.5-13b": "llava-hf/llava-1.5-13b-hf",
            "llava-v1.6-mistral-7b": "llava-hf/llava-v1.6-mistral-7b-hf",
            "llava-v1.6-vicuna-7b": "llava-hf/llava-v1.6-vicuna-7b-hf",
            "llava-v1.6-vicuna-13b": "llava-hf/llava-v1.6-vicuna-13b-hf",
            "llava-onevision-qwen2-0.5b-ov": "llava-hf/llava-onevision-qwen2-0.5b-ov-hf",
            "llava-onevision-qwen2-7b-ov": "llava-hf/llava-onevision-qwen2-7b-ov-hf",
        },
        "multi_modality": {
            "Janus-Pro-1B": "deepseek-community/Janus-Pro-1B",
            "Janus-Pro-7B": "deepseek-community/Janus-Pro-7B",
            "deepseek-vl-1.3b-chat": "deepseek-community/deepseek-vl-1.3b-chat",
            "deepseek-vl-7b-chat": "deepseek-community/deepseek-vl-7b-chat",
        },
        "ovis": {"Ovis2-1B": "thisisiron/Ovis2-1B-hf", "Ovis2-2B": "thisisiron/Ovis2-2B-hf"},
        "videollama3_qwen2": {"VideoLLaMA3-2B-Image": "lkhl/VideoLLaMA3-2B-Image-HF"},
    }
)


def refuse_original_layout(model: str, config: Mapping[str, Any]) -> None:
    """Raise `StartupError`, with the name to use, if only a conversion of this type is served."""
    model_type = str(config.get("model_type"))
    layout = model_type
    if model_type.startswith(_LLAVA):
        # The originals have several types, one of which `transformers` uses too.
        is_original = "mm_vision_tower" in config and "vision_config" not in config
        if not is_original:
            return
        layout = _LLAVA
    conversions = _CONVERSIONS.get(layout)
    if conversions is None:
        return

    conversion = conversions.get(PurePath(model).name)
    if conversion:
        advice = f"serve its conversion for transformers, {conversion}"
    else:
        example = next(iter(conversions.values()))
        advice = f"serve a conversion for transformers if it has one, such as {example}"
    raise StartupError(
        f"model: {model!r} is of type {model_type!r} in its makers' layout, which needs their "
        f"code; {advice}"
    )
