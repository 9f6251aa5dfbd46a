"""Reads how hidden states become one vector, from a checkpoint's sentence-transformers files.

The scheduler thread runs this while the model loads.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any

import msgspec

from engine._models.files import read_json, read_json_list, weight_files, weight_names

# Older files name a pooling mode by one of these flags.
_MODES_BY_FLAG = MappingProxyType(
    {
        "pooling_mode_lasttoken": "lasttoken",
        "pooling_mode_cls_token": "cls",
        "pooling_mode_max_tokens": "max",
        "pooling_mode_mean_tokens": "mean",
        "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
        "pooling_mode_weightedmean_tokens": "weightedmean",
    }
)
_SUPPORTED_MODULES = frozenset({"Transformer", "Pooling", "Normalize"})


class Pooling(msgspec.Struct, frozen=True):
    """How a checkpoint embeds and reranks its inputs."""

    mode: str = "lasttoken"
    normalize: bool = True
    has_head: bool = True  # A checkpoint that is made for embeddings may have no `lm_head`.
    default_prompt: str = ""  # This serves an input that has no instruction.
    takes_messages: bool = False  # The checkpoint says that inputs go through the chat template.
    refusal: str | None = None  # This says why it cannot embed. It may still generate.
    rerank_prompt: str = ""  # This is a cross-encoder's default instruction.
    # A cross-encoder's score is the difference between these tokens' logits.
    true_token_id: int | None = None
    false_token_id: int | None = None


def read_pooling(folder: Path) -> Pooling:
    """Return a checkpoint's pooling. One that states none gets the last token's, normalised."""
    config = read_json(folder / "config.json")
    model_configs = (config, config.get("text_config") or {})
    module_folders = _read_module_folders(folder)
    pooling_folder = module_folders.get("Pooling", "1_Pooling")
    pooling_path = folder / pooling_folder / "config.json"
    pooling_config = read_json(pooling_path)
    modes = _stated_modes(pooling_config)
    prompt = _read_default_prompt(folder)
    modalities = read_json(folder / "sentence_bert_config.json").get("modality_config") or ()

    unsupported_modules = module_folders.keys() - _SUPPORTED_MODULES
    has_one_known_mode = len(modes) == 1 and modes[0] in _MODES_BY_FLAG.values()
    refusal = None
    if unsupported_modules:
        refusal = f"its modules.json has a {min(unsupported_modules)} module"
    elif any(model_config.get("is_causal") is False for model_config in model_configs):
        refusal = "it attends in both directions"
    elif "Pooling" in module_folders and not pooling_config:
        refusal = f"it lacks {pooling_path.parent.name}/config.json"
    elif pooling_config and not has_one_known_mode:
        refusal = f"its pooling mode is not one of {', '.join(_MODES_BY_FLAG.values())}"
    elif prompt and pooling_config.get("include_prompt") is False and modes != ["lasttoken"]:
        refusal = "its pooling leaves out the tokens of its prompt"

    has_head = True
    if module_folders or pooling_config:
        has_head = _has_lm_head(folder, model_configs)
    is_cross_encoder = "LogitScore" in module_folders
    score_config = {}
    if is_cross_encoder:
        score_config = read_json(folder / module_folders["LogitScore"] / "config.json")
    return Pooling(
        mode=modes[0] if pooling_config and not refusal else "lasttoken",
        normalize="Normalize" in module_folders or not module_folders,
        has_head=has_head,
        default_prompt=prompt,
        takes_messages="message" in modalities,
        refusal=refusal,
        rerank_prompt=prompt if is_cross_encoder else "",
        true_token_id=score_config.get("true_token_id"),
        false_token_id=score_config.get("false_token_id"),
    )


def _read_module_folders(folder: Path) -> dict[str, str]:
    """Return the subfolder of each module in `modules.json`, by the module's class name."""
    module_folders = {}
    for module in read_json_list(folder / "modules.json"):
        if isinstance(module, dict):
            class_name = str(module.get("type")).rpartition(".")[2]
            module_folders[class_name] = Path(str(module.get("path"))).name
    return module_folders


def _stated_modes(pooling_config: Mapping[str, Any]) -> list[Any]:
    """Return the modes that a pooling config states, by name or else by flags."""
    stated = pooling_config.get("pooling_mode")
    if not stated:
        return [mode for flag, mode in _MODES_BY_FLAG.items() if pooling_config.get(flag)]
    return stated if isinstance(stated, list) else [stated]


def _read_default_prompt(folder: Path) -> str:
    config = read_json(folder / "config_sentence_transformers.json")
    prompts = config.get("prompts") or {}
    return str(prompts.get(config.get("default_prompt_name")) or "")


def _has_lm_head(folder: Path, model_configs: Sequence[Mapping[str, Any]]) -> bool:
    if any(config.get("tie_word_embeddings") for config in model_configs):
        return True
    return any("lm_head." in name for path in weight_files(folder) for name in weight_names(path))
