"""Loads recipes.yaml, which says what a model type needs beyond the general rules for shrinking."""

from pathlib import Path
from typing import Any, Literal

import msgspec
import msgspec.yaml


class TypeRecipe(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The exceptions for one model type's tiny checkpoint."""

    # The chat template writes this for an image. `{}` stands for the processor's image token.
    placeholder: str = "{}"
    # This is another model type, whose processor it uses.
    like: str = ""
    # This says what puts a BOS token before a prompt.
    bos: Literal["", "template", "tokenizer", "both"] = ""
    # This is the format of the special token for a tile's row and column.
    cell: str = ""
    # These are the tokenizer's tokens by role, as where `image_token` cannot be `<image>`.
    roles: dict[str, str] = {}
    # These are fields of the config, of its `text_config` and of its `vision_config`.
    config: dict[str, Any] = {}
    text: dict[str, Any] = {}
    vision: dict[str, Any] = {}
    # These are options of the processor, of its image processor and of its video processor.
    processor: dict[str, Any] = {}
    images: dict[str, Any] = {}
    videos: dict[str, Any] = {}
    # These are the class names of the processor's components, where `transformers` lists none.
    classes: dict[str, str] = {}
    # If this is set, the type cannot be compared, and this says why.
    missing: str = ""


RECIPES = msgspec.yaml.decode(
    Path(__file__).with_name("recipes.yaml").read_bytes(), type=dict[str, TypeRecipe]
)
