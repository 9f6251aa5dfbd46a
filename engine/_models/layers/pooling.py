"""How a checkpoint's hidden states become one vector, as its sentence-transformers files say."""

from pathlib import Path
from types import MappingProxyType

import msgspec

from engine._models.files import read_json, read_json_list, weight_files, weight_names

# Each mode, by the switch that stands for it in older files.
_MODES = MappingProxyType(
    {
        "pooling_mode_lasttoken": "lasttoken",
        "pooling_mode_cls_token": "cls",
        "pooling_mode_max_tokens": "max",
        "pooling_mode_mean_tokens": "mean",
        "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
        "pooling_mode_weightedmean_tokens": "weightedmean",
    }
)


class Pooling(msgspec.Struct, frozen=True):
    mode: str = "lasttoken"
    normalize: bool = True
    has_head: bool = True  # a checkpoint that is made for embeddings may have no `lm_head`
    default_prompt: str = ""  # for an input that has no instruction
    takes_messages: bool = False  # It says that its inputs go through the chat template.
    refusal: str | None = None  # why its vectors cannot be computed. It may still generate
    rerank_prompt: str = ""  # a cross-encoder's default instruction
    # A cross-encoder's score is the difference between these tokens' logits.
    true_token_id: int | None = None
    false_token_id: int | None = None


def read_pooling(folder: Path) -> Pooling:
    config = read_json(folder / "config.json")
    configs = (config, config.get("text_config") or {})
    modules = [each for each in read_json_list(folder / "modules.json") if isinstance(each, dict)]
    paths = {str(each.get("type")).rpartition(".")[2]: str(each.get("path")) for each in modules}
    path = folder / Path(paths.get("Pooling", "1_Pooling")).name / "config.json"
    given = read_json(path)
    named = given.get("pooling_mode") or [mode for key, mode in _MODES.items() if given.get(key)]
    modes = named if isinstance(named, list) else [named]
    own = read_json(folder / "config_sentence_transformers.json")
    prompt = (own.get("prompts") or {}).get(own.get("default_prompt_name")) or ""
    modalities = read_json(folder / "sentence_bert_config.json").get("modality_config") or ()
    refusal = None
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        refusal = f"its modules.json has a {min(others)} module"
    elif any(each.get("is_causal") is False for each in configs):
        refusal = "it attends in both directions"
    elif "Pooling" in paths and not given:
        refusal = f"it lacks {path.parent.name}/config.json"
    elif given and not (len(modes) == 1 and modes[0] in _MODES.values()):
        refusal = f"its pooling mode is not one of {', '.join(_MODES.values())}"
    elif prompt and given.get("include_prompt") is False and modes != ["lasttoken"]:
        refusal = "its pooling leaves out the tokens of its prompt"
    mode = modes[0] if given and not refusal else "lasttoken"
    tied = any(each.get("tie_word_embeddings") for each in configs)
    has_head = (
        not (paths or given)
        or tied
        or any("lm_head." in name for file in weight_files(folder) for name in weight_names(file))
    )
    scoring = {}
    if "LogitScore" in paths:
        scoring = read_json(folder / Path(paths["LogitScore"]).name / "config.json")
    return Pooling(
        mode=mode,
        normalize="Normalize" in paths or not paths,
        has_head=has_head,
        default_prompt=str(prompt),
        takes_messages="message" in modalities,
        refusal=refusal,
        rerank_prompt=str(prompt) if "LogitScore" in paths else "",
        true_token_id=scoring.get("true_token_id"),
        false_token_id=scoring.get("false_token_id"),
    )
