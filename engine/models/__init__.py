"""Loads a model: its family, tokenizer, towers and decoder."""

from collections.abc import Callable, Mapping
from typing import Literal

import msgspec
from transformers import AutoConfig

from engine._errors import StartupError
from engine._tokenizer import Tokenizer
from engine.models.checkpoint import Weights, locate, read_json
from engine.models.decoder import Decoder
from engine.models.family import Family
from engine.models.smolvlm import SmolVlm
from engine.models.tower import TowerBuilder
from engine.ops import Ops

_FAMILIES = (SmolVlm, Family)
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class Model(msgspec.Struct, frozen=True):
    identity: str  # its folder, which for a hub model names the revision
    family: Family
    tokenizer: Tokenizer
    decoder: Decoder
    vocabulary: int
    context: int
    eos: frozenset[int]
    sampling: Mapping[str, float]  # the checkpoint's defaults
    tool_call_format: Literal["qwen"] | None


def load_model(name: str, ops: Ops, tick: Callable[[], None], pause: Callable[[], None]) -> Model:
    family_type = _family_of(name)  # before any weight is downloaded
    folder = locate(name)
    config = AutoConfig.from_pretrained(folder)
    text = config.get_text_config()
    if text is not config and text.model_type not in Family.model_types:
        raise StartupError(f"model: its text model, {text.model_type!r}, is not supported")
    family = family_type(folder, config)
    tokenizer = Tokenizer(family.tokenizer.backend_tokenizer, family.placeholders.values())

    weights = Weights(folder, tick)
    tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    decoder = Decoder(text, weights, ops, family.decoder_prefix, tied)
    family.load_towers(TowerBuilder(weights, ops, pause))
    weights.expect_all_taken()

    generation = read_json(folder / "generation_config.json")
    eos = generation.get("eos_token_id", text.eos_token_id)
    eos = {*(eos if isinstance(eos, list) else [eos]), family.tokenizer.eos_token_id} - {None}
    template = str(family.processor.chat_template)
    return Model(
        str(folder.resolve()),
        family,
        tokenizer,
        decoder,
        text.vocab_size,
        text.max_position_embeddings,
        frozenset(eos),
        {key: generation[key] for key in _SAMPLING if generation.get(key) is not None},
        "qwen" if "<tool_call>" in template and "tools" in template else None,
    )


def _family_of(name: str) -> type[Family]:
    config = read_json(locate(name, only_config=True) / "config.json")
    if not config:
        raise StartupError(f"model: {name!r} has no config.json")
    if config.get("quantization_config"):
        raise StartupError(f"model: {name!r} is quantised; use the original checkpoint")
    families = {kind: family for family in _FAMILIES for kind in family.model_types}
    if config.get("model_type") not in families:
        raise StartupError(
            f"model: {name!r} is of type {config.get('model_type')!r}; "
            f"the supported types are {', '.join(sorted(families))}"
        )
    return families[config["model_type"]]
