"""Supplies what `transformers` needs at start-up, beyond their files, to read Mistral's models."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

_MODEL_TYPES = ("mistral", "ministral", "ministral3", "mistral3")
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json")


def tokenizer_options(folder: Path, config: Any) -> dict[str, Any]:
    """Return the keywords with which `transformers` loads a Mistral tokenizer as it was trained.

    Some were published with the wrong pattern for splitting text, which the library corrects only
    when asked. The keyword also keeps it from choosing mistral-common's backend.
    """
    if config.model_type not in _MODEL_TYPES:
        return {}
    tokenizer_file = folder / "tokenizer.json"
    if tokenizer_file.exists() and b'"[INST]"' not in tokenizer_file.read_bytes():
        return {"fix_mistral_regex": False}  # It has another maker's tokenizer.
    if tokenizer_file.exists() or not (folder / "tekken.json").exists():
        return {"fix_mistral_regex": True}
    # A tekken.json has the right pattern, but does not say which tokens have which roles.
    roles = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}
    return {"fix_mistral_regex": False, **roles}


def lacks_processor(folder: Path, config: Any) -> bool:
    """Return whether this is a Mistral 3 checkpoint without processor files, as Small 3.2 is."""
    has_files = any((folder / name).exists() for name in _PROCESSOR_FILES)
    return config.model_type == "mistral3" and not has_files


def processor_from_config(folder: Path, config: Any) -> Any:
    """Build Mistral 3's processor, all of whose sizes are in config.json too."""
    # These take a while to import, and few checkpoints need them here.
    from transformers import PixtralImageProcessor, PixtralProcessor

    vision = config.vision_config
    size = {"longest_edge": vision.image_size}
    return PixtralProcessor(
        PixtralImageProcessor(size=size, patch_size=vision.patch_size),
        AutoTokenizer.from_pretrained(folder, **tokenizer_options(folder, config)),
        patch_size=vision.patch_size,
        spatial_merge_size=config.spatial_merge_size,
    )
