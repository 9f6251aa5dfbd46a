"""Shrinks the default config of any model type to a tiny one, by the names of its fields."""

import re
from typing import Any

import transformers

_TEXT_WIDTH = 64
_TOWER_WIDTH = 32
_NUM_LAYERS = 3
_NUM_HEADS = 4
_PATCHES_PER_TILE_SIDE = 4
# A numeric field takes the value of the first pattern that matches its name. `None` stands for the
# width of the model that has the field: the text model's or a tower's.
_SIZE_BY_PATTERN = {
    "hidden_size|d_model|(mm_)?embed_dim|output_proj_dims": None,
    "(out|text)_hidden_size|output_dim|projection_dim": _TEXT_WIDTH,
    r"\w*(intermediate_size|ffn_dim|mlp_dim)\w*|project\w+_hidden_\w+|share_expert_dim": 40,
    r"num_hidden_layers|depth|(en|de)coder_layers": _NUM_LAYERS,
    r"\w*attention_heads|num_heads|\w+_n_heads|(linear|mamba)_num_(value_)?heads": _NUM_HEADS,
    r"\w*num_key_value_heads|linear_num_key_heads|num_experts_per_tok|moe_k": 2,
    r"\w*head_dim|\w+_lora_rank|query_pre_attn_scalar|num_position_embeddings|pos_emb_[hw]\w+": 16,
    "(moe_)?num_(local_)?experts|n_routed_experts": 4,
    "n_groups?|topk_group|first_k_dense_replace": 1,
    "sliding_window(_size)?|attention_chunk_size|index_topk|indexer_budget": 32,
    "max_position_embeddings": 4096,
    "(base|latent)_channels|num_embeddings": 32,
    # With the default values of these, images would hardly change a reply.
    "logit_scale|logits_scaling|embedding_multiplier": 2,
}
_LAYER_INDICES_FIELD = re.compile(r"\w+_indexes|\w+_layers_indices|cross_attention_layers")
_VOCABULARY_FIELDS = ("vocab_size", "unpadded_vocab_size", "vocab_size_per_layer_input")
# This matches a field that holds a token's id. Its group is the role, such as `image_token`.
TOKEN_FIELD = re.compile(r"(\w+_token)_(?:id|index)")
_OMIT = object()


def shrink(default: Any, changes: dict[str, Any], width: int = _TEXT_WIDTH) -> dict[str, Any]:
    """Return the fields of a tiny version of the config `default`, with `changes` applied.

    Fields that the config's class would give the same value, or derives from others, are left out.
    """
    if "model_type" in changes:
        default = transformers.AutoConfig.for_model(changes["model_type"])
    changes = dict(changes)
    fields = {"model_type": default.model_type}
    for name, value in vars(default).items():
        if name in default.sub_configs and (value or changes.get(name)):
            sub_width = _TEXT_WIDTH if name in ("text_config", "decoder") else _TOWER_WIDTH
            fields[name] = shrink(value, changes.pop(name, {}), sub_width)
            continue
        tiny_value = _shrink_field(default, name, value, changes, width)
        if tiny_value is not _OMIT:
            fields[name] = tiny_value

    fields.pop("rope_parameters", None)
    if "kv_lora_rank" in fields:
        # Latent attention has a key for each head.
        fields["num_key_value_heads"] = _NUM_HEADS
        del fields["head_dim"]
    return fields | changes


def _shrink_field(default: Any, name: str, value: Any, changes: dict[str, Any], width: int) -> Any:
    """Return the tiny value of one field of `default`, or `_OMIT` to leave it to the class."""
    if TOKEN_FIELD.fullmatch(name) or ("vocab_size" in name and value):
        return value  # `set_token_fields` replaces it, once there is a tokenizer.
    if name == "head_dim":
        return width // _NUM_HEADS

    sizes = [size for pattern, size in _SIZE_BY_PATTERN.items() if re.fullmatch(pattern, name)]
    if sizes and type(value) in (int, float):
        if value == 0:
            return value
        number_type = type(value)
        return number_type(sizes[0] or width)

    if name == "image_size" and hasattr(default, "patch_size"):
        patch_size = changes.get("patch_size", default.patch_size)
        side = _PATCHES_PER_TILE_SIDE * side_if_square(patch_size)
        return side if isinstance(value, int) else [side, side]
    if isinstance(value, list | tuple) and _LAYER_INDICES_FIELD.fullmatch(name):
        return [1]
    if isinstance(value, list) and len(value) == getattr(default, "num_hidden_layers", None):
        # The list has an entry for each layer. The tiny model keeps each kind of layer.
        layer_kinds = list(dict.fromkeys(value))[:_NUM_LAYERS]
        num_layers = changes.get("num_hidden_layers", _NUM_LAYERS)
        return (layer_kinds * _NUM_LAYERS)[:num_layers]

    class_default = getattr(type(default), name, None)
    return _OMIT if class_default in (None, value) else value


def side_if_square(value: Any) -> Any:
    """Return one side of a square that is given as two, and any other value as it is."""
    is_square = isinstance(value, list | tuple) and len(value) == 2 and value[0] == value[1]
    return value[0] if is_square else value


def set_token_fields(fields: dict[str, Any], processor: Any) -> None:
    """Fit the vocabulary sizes and token ids in `fields`, and its sub-configs, to the processor.

    A field either names its token by role, or holds the token's text, which a recipe has put there.
    """
    tokenizer = processor.tokenizer
    for name, value in fields.items():
        token_field = TOKEN_FIELD.fullmatch(name)
        if isinstance(value, dict) and "model_type" in value:
            set_token_fields(value, processor)
        elif name in _VOCABULARY_FIELDS:
            fields[name] = len(tokenizer) + 3  # Published models pad their vocabularies too.
        elif name.endswith(("_id", "_ids", "_index")) and isinstance(value, str | list):
            fields[name] = tokenizer.convert_tokens_to_ids(value)
        elif token_field:
            fields[name] = _token_id(processor, role=token_field[1])


def _token_id(processor: Any, role: str) -> Any:
    """Return the id of the token in this role, from the processor or else its tokenizer."""
    token_id = getattr(processor, f"{role}_id", None)
    if token_id:
        return token_id
    token = getattr(processor, role, None) or getattr(processor.tokenizer, role, None)
    if not token:
        return token
    return processor.tokenizer.convert_tokens_to_ids(str(token))
