"""Where a type needs more than the general rules, or is published unlike its defaults."""

from typing import Any, Literal

import msgspec

TEXT, TOWER = 64, 32  # widths, each of four heads


class Recipe(msgspec.Struct, frozen=True):
    mark: str = "{}"  # what the template writes for a picture, round the processor's image token
    like: str = ""  # the type whose processor it uses
    bos: Literal["", "template", "tokenizer"] = ""  # which of them starts a prompt with that token
    tokens: list[str] = []  # special ones that the processor puts together from pieces
    config: dict[str, Any] = {}
    text: dict[str, Any] = {}
    vision: dict[str, Any] = {}
    processor: dict[str, Any] = {}
    images: dict[str, Any] = {}  # options of the image processor
    classes: dict[str, str] = {}  # of the processor's parts, where `transformers` lists none


def _rope(*sections: int, **more: Any) -> dict[str, Any]:
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": list(sections)}
    return {"rope_parameters": rope | more}


def _but(recipe: Recipe, **changes: Any) -> Recipe:
    return msgspec.structs.replace(recipe, **changes)


_GRIDS = {"image_grid_pinpoints": [[56, 112], [112, 56], [112, 112], [168, 56], [56, 168]]}
_TILES = {"crop_to_patches": True, "max_patches": 4}
_ROWS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_CLIP = Recipe("{}\n", bos="tokenizer", processor={"num_additional_image_tokens": 1})
_QWEN = Recipe("<vision_start>{}<vision_end>", text=_rope(2, 3, 3))
_QWEN3_5 = _but(_QWEN, text=_rope(2, 1, 1, partial_rotary_factor=0.5))
_GLM = Recipe(
    "<image_start>{}<image_end>", like="glm4v", text=_rope(2, 1, 1, partial_rotary_factor=0.5)
)
_GEMMA3 = Recipe(
    "<boi>",
    bos="template",
    vision={"image_size": 128},
    config={"mm_tokens_per_image": 16, "image_token_index": "<image>"},
    processor={"image_seq_length": 16},
)
_PIXTRAL = Recipe(bos="template", vision={"image_size": 168})
_INTERN = Recipe("{}\n", config={"image_seq_length": 4}, images=_TILES)
_SMOL = Recipe(
    tokens=_ROWS,
    processor={"image_seq_len": 4},
    vision={"patch_size": 16},
    images={"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 64}},
)
_SAM = {"image_size": 256, "output_channels": 16, "window_size": 3}
_MINICPM = Recipe(
    config={"insert_layer_id": 1},
    vision={"patch_size": 14},
    images={"scale_resolution": 112, "max_slice_nums": 4},
)

RECIPES = {
    "aya_vision": Recipe(
        "<image>",
        bos="template",
        images=_TILES,
        config={"image_token_index": "<|IMG_PATCH|>"},
        text={"logit_scale": 0.5},
        processor={"img_size": 56, "patch_size": 28, "downsample_factor": 1},
    ),
    "cohere2_vision": Recipe(bos="template", images=_TILES, text={"logit_scale": 0.5}),
    "cohere_compass": _QWEN,
    "cosmos3_edge": _QWEN,
    "cosmos3_omni": _but(_QWEN, like="qwen3_vl"),
    "deepseek_vl": Recipe(processor={"num_image_tokens": 16}),
    "ernie4_5_vl_moe": Recipe(
        "<image_start>{}<image_end>", text=_rope(3, 3, 2) | {"moe_intermediate_size": [40, 24]}
    ),
    "gemma3": _GEMMA3,
    "glm46v": _but(_GLM, like=""),
    "glm4v": _GLM,
    "glm4v_moe": _GLM,
    "glm5_next": _but(_GLM, like="", text={}),
    "glm_ocr": _but(_GLM, like="glm46v", text=_rope(2, 3, 3) | {"head_dim": 16}),
    "glmga": _but(_GLM, like="glm46v", classes={"image_processor": "GlmgaImageProcessor"}),
    "granite_docling": Recipe(
        tokens=_ROWS, images=_TILES, vision={"image_size": 128}, processor={"image_seq_len": 4}
    ),
    "idefics3": _SMOL,
    "internvl": _INTERN,
    "janus": Recipe(processor={"num_image_tokens": 16}),
    "lfm2_vl": Recipe(
        bos="template",
        tokens=[f"<|img_{row[1:-1]}|>" for row in _ROWS],
        text={"layer_types": ["conv", "full_attention", "conv"]},
        images={"tile_size": 64, "max_tiles": 4, "min_image_tokens": 2, "max_image_tokens": 6},
    ),
    "lighton_ocr": _but(_PIXTRAL, bos=""),
    "llava": _CLIP,
    "llava_next": _but(_CLIP, config=_GRIDS),
    "llava_next_video": _but(_CLIP, config=_GRIDS),
    "llava_onevision": Recipe("{}\n", config=_GRIDS, processor={"num_image_tokens": 16}),
    "minicpm_ocr": _MINICPM,
    "minicpmv4_6": _MINICPM,
    "minicpmv4_7": _MINICPM,
    "mistral3": _PIXTRAL,
    "mistral_large4": _PIXTRAL,
    "mllama": Recipe(
        vision={"num_global_layers": 1, "vision_output_dim": 2 * TOWER},
        text={"rope_parameters": {"rope_type": "default", "rope_theta": 100.0}},
    ),
    "paddleocr_vl": _QWEN,
    "paligemma": Recipe(images={"image_seq_length": 16}),
    "qianfan_ocr": _but(_INTERN, mark="<image>"),
    "qwen2_5_vl": _QWEN,
    "qwen2_vl": _but(_QWEN, vision={"hidden_size": TEXT}),
    "qwen3_5": _QWEN3_5,
    "qwen3_5_moe": _QWEN3_5,
    "qwen3_vl": _QWEN,
    "qwen3_vl_moe": _but(_QWEN, like="qwen3_vl"),
    "qwen4": _QWEN,
    "qwen4_exp": _QWEN,
    "qwen4_moe": _QWEN,
    "smolvlm": _SMOL,
    "video_llava": _CLIP,
    "vipllava": _but(_CLIP, config={"vision_feature_layers": [-2, 1]}),
}
