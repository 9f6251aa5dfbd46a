"""Builds a processor of any model type, with a tokenizer and a template, for a tiny config."""

import importlib
import inspect
import re
from itertools import product
from pathlib import Path
from typing import Any

import tokenizers
import transformers

from bench.checkpoints.any_type.configs import TOKEN_FIELD, side_if_square
from bench.checkpoints.any_type.recipes import TypeRecipe
from bench.checkpoints.tiny import byte_tokenizer, parts_template

_TURN_START = "<|turn|>"
_TURN_END = "<|end|>"
_AUTO: Any = importlib.import_module("transformers.models.auto")
# These are `transformers`' class names for each component of a processor, by model type.
_CLASS_NAMES = {
    "image_processor": _AUTO.image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES,
    "video_processor": _AUTO.video_processing_auto.VIDEO_PROCESSOR_MAPPING_NAMES,
    "feature_extractor": _AUTO.feature_extraction_auto.FEATURE_EXTRACTOR_MAPPING_NAMES,
}
# This matches a special token that source code spells out, such as `<image>` or `[IMG_END]`.
_TOKEN_LITERAL = re.compile(r'<[^<>\s"{}\\]+>|\[IMG\w*\]|\]<\][a-z ]+\[>\[')
# This matches where source code asks for a token by role, as in `tokenizer.image_token_id`.
_TOKEN_ROLE = re.compile(r"tokenizer\.(?!add_)(\w+_token)(?:_id)?\b")


def build_processor(model_type: str, recipe: TypeRecipe, fields: dict[str, Any]) -> Any:
    """Return a processor whose sizes suit the tiny config that has these `fields`."""
    processor_type = recipe.like or model_type
    class_name = _AUTO.processing_auto.PROCESSOR_MAPPING_NAMES[processor_type]
    processor_class = getattr(transformers, class_name)
    config_values = _flatten_config(model_type, fields)

    components = {"tokenizer": _build_tokenizer(processor_class, recipe, fields)}
    for name in _CLASS_NAMES.keys() & processor_class.get_attributes():
        components[name] = _build_component(name, processor_type, recipe, config_values)

    # An argument that is named like a field of the config takes that field's value.
    options = {
        name: config_values[name]
        for name in inspect.signature(processor_class).parameters
        if name in config_values and "token" not in name
    }
    options |= recipe.processor
    processor = processor_class(**components, **options)

    placeholder = recipe.placeholder.format(getattr(processor, "image_token", None))
    bos = "{{ bos_token }}" if recipe.bos in ("template", "both") else ""
    processor.chat_template = bos + parts_template(_TURN_START, _TURN_END, image=placeholder)
    return processor


def _flatten_config(model_type: str, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields of the config and of its tower in one dict, tiny values over defaults."""
    default = transformers.AutoConfig.for_model(model_type)
    default_tower = getattr(default, "vision_config", None) or default
    tower_fields = fields.get("vision_config") or fields
    values = vars(default_tower) | vars(default) | fields | tower_fields
    return {name: side_if_square(value) for name, value in values.items()}


def _build_component(
    name: str, processor_type: str, recipe: TypeRecipe, config_values: dict[str, Any]
) -> Any:
    """Return the processor's image processor, video processor or feature extractor."""
    class_name = recipe.classes.get(name) or _CLASS_NAMES[name][processor_type]
    if not isinstance(class_name, str):  # `transformers` lists a class for each backend.
        class_name = min(class_name.values())
    component_class = getattr(transformers, class_name)

    options = {}
    if name == "image_processor":
        options = _resize_options(component_class(), config_values) | recipe.images
    elif name == "video_processor":
        options = recipe.videos
    return component_class(**options)


def _build_tokenizer(processor_class: type, recipe: TypeRecipe, fields: dict[str, Any]) -> Any:
    """Return a byte tokenizer with every special token that the processor and the config need.

    Those are the tokens that the processor's source spells out, and those that it or the config
    asks for by role.
    """
    source = Path(inspect.getfile(processor_class)).read_text()
    specials = [_TURN_START, _TURN_END, *_TOKEN_LITERAL.findall(source + recipe.placeholder)]
    if recipe.cell:
        for row, column in product(range(1, 7), repeat=2):
            specials.append(recipe.cell.format(row, column))

    roles = _TOKEN_ROLE.findall(source)
    for name in fields:
        token_field = TOKEN_FIELD.fullmatch(name)
        if token_field:
            roles.append(token_field[1])
    roles += ["bos_token", "pad_token"]
    token_by_role = {role: f"<{role.removesuffix('_token')}>" for role in roles}
    token_by_role["eos_token"] = _TURN_END
    token_by_role |= recipe.roles

    unique_specials = list(dict.fromkeys(specials))
    tokenizer = byte_tokenizer(unique_specials, **token_by_role)
    if recipe.bos in ("tokenizer", "both"):
        tokenizer.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            "<bos> $A", special_tokens=[("<bos>", tokenizer.bos_token_id)]
        )
    return tokenizer


def _resize_options(default_processor: Any, config_values: dict[str, Any]) -> dict[str, Any]:
    """Return the options with which an image processor cuts images as the tiny tower takes them."""
    options = {"merge_size": config_values.get("spatial_merge_size")}
    for name in ("patch_size", "temporal_patch_size", "image_grid_pinpoints"):
        options[name] = config_values.get(name)

    for name in ("size", "crop_size"):
        default_size = dict(getattr(default_processor, name, None) or {})
        edges = {edge: length for edge, length in default_size.items() if length}
        if edges.get("shortest_edge", 0) > 3000:  # An edge this long is really an area.
            pixels_per_token = (2 * config_values["patch_size"]) ** 2
            options[name] = {
                "shortest_edge": 4 * pixels_per_token,
                "longest_edge": 40 * pixels_per_token,
            }
        elif edges and "image_size" in config_values:
            options[name] = dict.fromkeys(edges, config_values["image_size"])
    return {
        name: value for name, value in options.items() if value and hasattr(default_processor, name)
    }
