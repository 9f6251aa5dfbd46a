"""Builds a tiny checkpoint of any model type, by shrinking its default config and processor."""

import copy
from pathlib import Path
from typing import Any

import transformers

from bench.checkpoints.any_type.configs import set_token_fields, shrink
from bench.checkpoints.any_type.processors import build_processor
from bench.checkpoints.any_type.recipes import RECIPES, TypeRecipe
from bench.checkpoints.tiny import save


def build(folder: Path, model_type: str, **changes: Any) -> Path:
    """Write a config, random weights, a tokenizer and a processor with a chat template.

    `changes` are fields of the config. A dict is merged into the sub-config of that name, as in
    `text_config={"model_type": "phi3", "sliding_window": 40}`.
    """
    recipe = RECIPES.get(model_type, TypeRecipe())
    changes = _merge_configs(_recipe_changes(recipe), changes)
    default = transformers.AutoConfig.for_model(model_type)
    # The fields are changed in place below, which must not reach the recipe's own dicts.
    fields = shrink(default, copy.deepcopy(changes))
    processor = build_processor(model_type, recipe, fields)
    set_token_fields(fields, processor)
    config = type(default)(**fields)
    return save(folder, transformers.AutoModelForImageTextToText.from_config(config), processor)


def _recipe_changes(recipe: TypeRecipe) -> dict[str, Any]:
    changes = {}
    if recipe.text:
        changes["text_config"] = recipe.text
    if recipe.vision:
        changes["vision_config"] = recipe.vision
    return changes | recipe.config


def _merge_configs(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Return `old` updated with `new`. A sub-config that both have is merged in the same way."""
    merged = old | new
    for name in new:
        if name.endswith("_config") and old.get(name) and new[name]:
            merged[name] = _merge_configs(old[name], new[name])
    return merged
