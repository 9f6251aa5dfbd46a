"""Reads DeepSeek-OCR, DeepSeek-OCR-2 and Unlimited-OCR in the layout that their makers publish.

Such a checkpoint names code of its own, which is never run. Its config and its processor are
rebuilt here as those of a `transformers` type, which already reads the makers' weight names:

    DeepSeek-OCR      `unlimited_ocr`, with full attention in every layer
    DeepSeek-OCR-2    `deepseek_ocr2`
    Unlimited-OCR     `unlimited_ocr`

Any thread may use this module. Importing it does not import `transformers`.
"""

from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any, NamedTuple

from tokenizers.processors import TemplateProcessing

from engine._api.errors import StartupError
from engine._models.files import read_json

# A fine-tune that the makers' code has saved has one of the capitalised types.
_DEEPSEEK_TYPES = ("deepseek_vl_v2", "DeepseekOCR", "DeepseekOCR2")
_BAIDU_TYPES = ("unlimited-ocr", "unlimited_ocr")
_CLIP = "clip-l-14-224"
_QWEN2 = "qwen2-0-5b"
_SAM = "sam_vit_b"
_IMAGE_TOKEN = "<image>"
_DEEPSEEK_OCR_MAX_CROPS = 9  # For the other two, `transformers`' defaults are the makers'.
# These mean the same to the makers' code and to `transformers`.
_TEXT_FIELDS = (
    "attention_bias",
    "bos_token_id",
    "eos_token_id",
    "hidden_act",
    "hidden_size",
    "intermediate_size",
    "max_position_embeddings",
    "moe_intermediate_size",
    "n_group",
    "n_routed_experts",
    "n_shared_experts",
    "num_attention_heads",
    "num_experts_per_tok",
    "num_hidden_layers",
    "num_key_value_heads",
    "rms_norm_eps",
    "rope_parameters",
    "rope_theta",
    "routed_scaling_factor",
    "topk_group",
    "topk_method",
    "vocab_size",
)
# The makers' code has these options too, but `transformers` computes only with these values.
_FIXED_TEXT_FIELDS = MappingProxyType(
    {
        "moe_layer_freq": 1,
        "norm_topk_prob": False,
        "rope_scaling": None,
        "scoring_func": "softmax",
        "tie_word_embeddings": False,
        "use_mla": False,
    }
)
# DeepSeek-OCR-2's encoder has these sizes in its makers' code, and not in its config.
_QWEN2_SIZES = MappingProxyType(
    {
        "intermediate_size": 4864,
        "num_attention_heads": 14,
        "num_hidden_layers": 24,
        "num_key_value_heads": 2,
        "rope_theta": 1_000_000.0,
        "vocab_size": 1,
    }
)
# The models were trained without roles. A message's images come first, unless its text has marked
# their places. `gap` is what follows such an image.
_CHAT_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- elif message.content | selectattr('is_placed') | list -%}
    {%- for part in message.content -%}
      {{- part.text if part.type == 'text' else '<image>' -}}
    {%- endfor -%}
  {%- else -%}
    {%- for part in message.content if part.type != 'text' -%}
      {{- '<image>' + gap -}}
    {%- endfor -%}
    {{- message.content | selectattr('type', 'eq', 'text') | join('\\n', 'text') -}}
  {%- endif -%}
{%- endfor -%}"""


class TransformersParts(NamedTuple):
    """The config and the processor with which `transformers` runs a checkpoint."""

    config: Any
    processor: Any


def has_makers_layout(config: Mapping[str, Any]) -> bool:
    """Return whether config.json is laid out as DeepSeek's and Baidu's are."""
    model_type = config.get("model_type")
    if model_type == "unlimited_ocr":  # This is also the name of `transformers`' own layout.
        return "language_config" in config
    return model_type in (*_DEEPSEEK_TYPES, *_BAIDU_TYPES)


def convert_layout(folder: str | Path) -> TransformersParts | None:
    """Return what `transformers` needs to run a checkpoint in its makers' own layout.

    Return None for any checkpoint that needs no conversion. Pass the config to `from_pretrained`,
    together with the same folder.
    """
    folder = Path(folder)
    published = read_json(folder / "config.json")
    if not has_makers_layout(published):
        return None
    config = convert_config(published)
    processor = _build_processor(folder, config, published)
    config.image_token_id = processor.image_token_id
    return TransformersParts(config, processor)


def convert_config(published: Mapping[str, Any]) -> Any:
    """Return the `transformers` config for the content of config.json, or raise `StartupError`."""
    import transformers

    towers = (published.get("vision_config") or {}).get("width")
    if not (isinstance(towers, dict) and _SAM in towers and towers.keys() & {_CLIP, _QWEN2}):
        raise StartupError(
            "model: it cannot be served, as its vision encoder is not DeepSeek-OCR's; "
            "DeepSeek-VL2 has the same model_type, but transformers has no code for it"
        )
    if "sparse_attention_config" in published:
        raise StartupError(
            "model: it cannot be served, as it has a sparse_attention_config; "
            "Unlimited-OCR-2 has the same model_type, but transformers has no code for it"
        )
    model_type = "deepseek_ocr2" if _QWEN2 in towers else "unlimited_ocr"
    if model_type not in transformers.CONFIG_MAPPING:
        raise StartupError(
            f"model: it runs as {model_type!r}, which transformers {transformers.__version__} "
            "lacks; upgrade transformers"
        )
    try:
        text_config = _text_config(published, model_type)
        vision_config = _vision_config(towers)
    except KeyError as error:
        raise StartupError(f"model: config.json lacks {error.args[0]}") from None
    return transformers.AutoConfig.for_model(
        model_type,
        architectures=published.get("architectures"),
        text_config=text_config,
        vision_config=vision_config,
    )


def _text_config(published: Mapping[str, Any], model_type: str) -> dict[str, Any]:
    # The fields are there twice. The makers' code reads those at the top level.
    stated = {**(published.get("language_config") or {}), **published}
    for name, expected in _FIXED_TEXT_FIELDS.items():
        if stated.get(name, expected) != expected:
            raise StartupError(
                f"model: config.json has {name}={stated[name]!r}, and only {expected!r} is served"
            )

    config = {name: stated[name] for name in _TEXT_FIELDS if name in stated}
    num_layers = stated["num_hidden_layers"]
    num_dense_layers = min(stated.get("first_k_dense_replace", 0), num_layers)
    num_sparse_layers = num_layers - num_dense_layers
    config["mlp_layer_types"] = ["dense"] * num_dense_layers + ["sparse"] * num_sparse_layers
    if published["model_type"] in _BAIDU_TYPES:
        config["sliding_window"] = stated.get("sliding_window") or stated["sliding_window_size"]
    elif model_type == "unlimited_ocr":
        config["layer_types"] = ["full_attention"] * num_layers
        config["sliding_window"] = stated["max_position_embeddings"]  # It may not be None.
    return config


def _vision_config(towers: Mapping[str, Any]) -> dict[str, Any]:
    sam = towers[_SAM]
    if _QWEN2 in towers:
        encoder_config = {"hidden_size": towers[_QWEN2]["dim"], **_QWEN2_SIZES}
    else:
        clip = towers[_CLIP]
        encoder_config = {
            "hidden_size": clip["width"],
            "image_size": clip["image_size"],
            "intermediate_size": 4 * clip["width"],
            "num_attention_heads": clip["heads"],
            "num_hidden_layers": clip["layers"],
            "patch_size": clip["patch_size"],
        }
    sam_config = {
        # SAM ends as wide as the encoder that follows it. OCR-2's config states another width.
        "downsample_channels": [sam["downsample_channels"][0], encoder_config["hidden_size"]],
        "global_attn_indexes": sam["global_attn_indexes"],
        "hidden_size": sam["width"],
        "mlp_dim": 4 * sam["width"],
        "num_attention_heads": sam["heads"],
        "num_hidden_layers": sam["layers"],
    }
    return {"sam_config": sam_config, "encoder_config": encoder_config}


def _build_processor(folder: Path, config: Any, published: Mapping[str, Any]) -> Any:
    """Build the processor. The makers' code does not read processor_config.json either."""
    import transformers

    # The files name Llama's tokenizer class, which would split text in Llama's way.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    if _IMAGE_TOKEN not in tokenizer.get_added_vocab() or tokenizer.bos_token is None:
        raise StartupError(f"model: its tokenizer lacks {_IMAGE_TOKEN} or a start token")
    start_token = ("start", tokenizer.bos_token_id)
    add_start_token = TemplateProcessing("start $A", special_tokens=[start_token])
    tokenizer.backend_tokenizer.post_processor = add_start_token

    is_baidus = published["model_type"] in _BAIDU_TYPES
    template = _chat_template(is_baidus)
    if config.model_type == "deepseek_ocr2":
        images: Any = transformers.DeepseekOcr2ImageProcessor()
        return transformers.DeepseekOcr2Processor(images, tokenizer, template)
    images = transformers.UnlimitedOcrImageProcessor()
    if not is_baidus:
        images.max_patches = _DEEPSEEK_OCR_MAX_CROPS
    return transformers.UnlimitedOcrProcessor(images, tokenizer, template)


def _chat_template(is_baidus: bool) -> str:
    """Return a template for the makers' prompts. Only DeepSeek's break the line after an image."""
    gap = "" if is_baidus else "\\n"
    return f"{{%- set gap = '{gap}' -%}}\n{_CHAT_TEMPLATE}"
