"""A tiny checkpoint of any type, made by shrinking its default config and processor."""

import copy
import importlib
import inspect
import re
from collections import Counter
from itertools import product
from pathlib import Path
from typing import Any, Literal

import msgspec
import msgspec.yaml
import tokenizers
import transformers

from bench.checkpoints.tiny import byte_tokenizer, parts_template, save

_CHAT = ("<|turn|>", "<|end|>")
_TEXT, _TOWER = 64, 32  # widths
_LAYERS = 3
_SIDE = 4  # of a square tile, in patches
# By the field's name. `None` stands for the width of the part that has the field.
_SIZES = {
    "hidden_size|d_model|(mm_)?embed_dim|output_proj_dims": None,
    "(out|text)_hidden_size|output_dim|projection_dim": _TEXT,
    r"\w*(intermediate_size|ffn_dim|mlp_dim)\w*|project\w+_hidden_\w+|share_expert_dim": 40,
    r"num_hidden_layers|depth|(en|de)coder_layers": _LAYERS,
    r"\w*attention_heads|num_heads|\w+_n_heads|(linear|mamba)_num_(value_)?heads": 4,
    r"\w*num_key_value_heads|linear_num_key_heads|num_experts_per_tok|moe_k": 2,
    r"\w*head_dim|\w+_lora_rank|query_pre_attn_scalar|num_position_embeddings|pos_emb_[hw]\w+": 16,
    "(moe_)?num_(local_)?experts|n_routed_experts": 4,
    "n_groups?|topk_group|first_k_dense_replace": 1,
    "sliding_window(_size)?|attention_chunk_size|index_topk|indexer_budget": 32,
    "max_position_embeddings": 4096,
    "(base|latent)_channels|num_embeddings": 32,
    "logit_scale|logits_scaling|embedding_multiplier": 2,  # or else pictures hardly change a reply
}
_AUTO: Any = importlib.import_module("transformers.models.auto")
_PARTS = {
    "image_processor": _AUTO.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": _AUTO.video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": _AUTO.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}
_LAYER_NUMBERS = r"\w+_indexes|\w+_layers_indices|cross_attention_layers"
_TOKEN_FIELD = re.compile(r"(\w+_token)_(?:id|index)")


class Recipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    mark: str = "{}"  # what the template writes for a picture, round the processor's image token
    like: str = ""  # the type whose processor it uses
    bos: Literal["", "template", "tokenizer", "both"] = ""  # which puts that token before a prompt
    cell: str = ""  # the special token for a tile's row and column
    roles: dict[str, str] = {}  # of the tokenizer, where `<image>` will not do for `image_token`
    config: dict[str, Any] = {}
    text: dict[str, Any] = {}
    vision: dict[str, Any] = {}
    processor: dict[str, Any] = {}
    images: dict[str, Any] = {}  # options of the image processor
    videos: dict[str, Any] = {}
    classes: dict[str, str] = {}  # of the processor's parts, where `transformers` lists none
    missing: str = ""  # why it cannot be compared


RECIPES = msgspec.yaml.decode(
    Path(__file__).with_name("recipes.yaml").read_bytes(), type=dict[str, Recipe]
)


def build(folder: Path, model_type: str, **changes: Any) -> Path:
    """Writes a config, random weights, a tokenizer and a processor with a chat template.

    `changes` are fields of the config. A dict is merged into the part of that name, as in
    `text_config={"model_type": "phi3", "sliding_window": 40}`.
    """
    recipe = RECIPES.get(model_type, Recipe())
    parts = {"text_config": recipe.text, "vision_config": recipe.vision}
    changes = _merged({name: part for name, part in parts.items() if part} | recipe.config, changes)
    default = transformers.AutoConfig.for_model(model_type)
    fields = _shrunk(default, copy.deepcopy(changes), _TEXT)
    processor = _processor(model_type, recipe, fields)
    _set_tokens(fields, processor)
    config = type(default)(**fields)
    return save(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)


def _merged(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    both = [name for name in new if name.endswith("_config") and old.get(name) and new[name]]
    return old | new | {name: _merged(old[name], new[name]) for name in both}


def _shrunk(default: Any, changes: dict[str, Any], width: int) -> dict[str, Any]:
    """The fields that differ from the class's own. The class derives the rest from them."""
    if "model_type" in changes:
        default = transformers.AutoConfig.for_model(changes["model_type"])
    fields, changes = {"model_type": default.model_type}, dict(changes)
    layers = getattr(default, "num_hidden_layers", None)
    for name, value in vars(default).items():
        sizes = [size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name)]
        if name in default.sub_configs and (value or changes.get(name)):
            inner = _TEXT if name in ("text_config", "decoder") else _TOWER
            value = _shrunk(value, changes.pop(name, {}), inner)
        elif _TOKEN_FIELD.fullmatch(name) or ("vocab_size" in name and value):
            pass  # for `_set_tokens`
        elif name == "head_dim":
            value = width // 4
        elif sizes and type(value) in (int, float):
            value = value and type(value)(sizes[0] or width)
        elif name == "image_size" and hasattr(default, "patch_size"):
            patch = changes.get("patch_size", default.patch_size)
            side = _SIDE * _single(patch)
            value = side if isinstance(value, int) else [side, side]
        elif isinstance(value, list | tuple) and re.fullmatch(_LAYER_NUMBERS, name):
            value = [1]
        elif isinstance(value, list) and len(value) == layers:  # keeps each kind of layer
            kinds = [*Counter(value)][:_LAYERS]
            value = (kinds * _LAYERS)[: changes.get("num_hidden_layers", _LAYERS)]
        elif getattr(type(default), name, None) in (None, value):
            continue
        fields[name] = value
    fields.pop("rope_parameters", None)
    if "kv_lora_rank" in fields:  # latent attention has a key for each head
        fields["num_key_value_heads"] = 4
        del fields["head_dim"]
    return fields | changes


def _set_tokens(fields: dict[str, Any], processor: Any) -> None:
    """A field names its token by role, or else holds the token's text, from a recipe."""
    tokenizer = processor.tokenizer
    for name, value in fields.items():
        if isinstance(value, dict) and "model_type" in value:
            _set_tokens(value, processor)
        elif name in ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input"):
            fields[name] = len(tokenizer) + 3  # published models pad their vocabularies too
        elif name.endswith(("_id", "_ids", "_index")) and isinstance(value, str | list):
            fields[name] = tokenizer.convert_tokens_to_ids(value)
        elif role := _TOKEN_FIELD.fullmatch(name):
            token = getattr(processor, role[1], None) or getattr(tokenizer, role[1], None)
            fields[name] = getattr(processor, f"{role[1]}_id", None) or (
                token and tokenizer.convert_tokens_to_ids(str(token))
            )


def _processor(model_type: str, recipe: Recipe, fields: dict[str, Any]) -> Any:
    like = recipe.like or model_type
    kind = getattr(transformers, _AUTO.processing_auto.PROCESSOR_MAPPING_NAMES[like])
    vision = fields.get("vision_config") or fields
    default = transformers.AutoConfig.for_model(model_type)
    tower = getattr(default, "vision_config", None) or default
    known = (vars(tower) | vars(default) | fields | vision).items()
    shared = {name: _single(value) for name, value in known}
    parts = {"tokenizer": _tokenizer(kind, recipe, fields)}
    for name in _PARTS.keys() & kind.get_attributes():
        listed = recipe.classes.get(name) or _PARTS[name][like]
        part = getattr(transformers, listed if isinstance(listed, str) else min(listed.values()))
        options = _resizing(part(), shared) | recipe.images if name == "image_processor" else {}
        parts[name] = part(**options | recipe.videos if name == "video_processor" else options)
    wanted = inspect.signature(kind).parameters
    options = {name: shared[name] for name in wanted if name in shared and "token" not in name}
    processor = kind(**parts, **options | recipe.processor)
    mark = recipe.mark.format(getattr(processor, "image_token", None))
    start = "{{ bos_token }}" if recipe.bos in ("template", "both") else ""
    processor.chat_template = start + parts_template(*_CHAT, image=mark)
    return processor


def _single(value: Any) -> Any:
    """One side, where a square is given as two."""
    square = isinstance(value, list | tuple) and len(value) == 2 and value[0] == value[1]
    return value[0] if square else value


def _tokenizer(kind: type, recipe: Recipe, fields: dict[str, Any]) -> Any:
    """With each token that the processor spells out, or that it or the config asks for by role."""
    source = Path(inspect.getfile(kind)).read_text()
    spelled = re.findall(r'<[^<>\s"{}\\]+>|\[IMG\w*\]|\]<\][a-z ]+\[>\[', source + recipe.mark)
    spelled += [recipe.cell.format(*at) for at in product(range(1, 7), repeat=2) if recipe.cell]
    asked = re.findall(r"tokenizer\.(?!add_)(\w+_token)(?:_id)?\b", source)
    asked += [role[1] for name in fields if (role := _TOKEN_FIELD.fullmatch(name))]
    roles = {
        name: f"<{name.removesuffix('_token')}>" for name in [*asked, "bos_token", "pad_token"]
    }
    roles |= {"eos_token": _CHAT[1], **recipe.roles}
    tokenizer = byte_tokenizer([*dict.fromkeys([*_CHAT, *spelled])], **roles)
    if recipe.bos in ("tokenizer", "both"):
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
        )
    return tokenizer


def _resizing(default: Any, tower: dict[str, Any]) -> dict[str, Any]:
    """Options of an image processor, so that it cuts pictures as the small tower takes them."""
    options = {"merge_size": tower.get("spatial_merge_size")}
    options |= {
        n: tower.get(n) for n in ("patch_size", "temporal_patch_size", "image_grid_pinpoints")
    }
    for name in ("size", "crop_size"):
        size = {
            key: value for key, value in dict(getattr(default, name, None) or {}).items() if value
        }
        if size.get("shortest_edge", 0) > 3000:  # these are areas
            token = (2 * tower["patch_size"]) ** 2
            options[name] = {"shortest_edge": 4 * token, "longest_edge": 40 * token}
        elif size and "image_size" in tower:
            options[name] = dict.fromkeys(size, tower["image_size"])
    return {name: value for name, value in options.items() if value and hasattr(default, name)}
