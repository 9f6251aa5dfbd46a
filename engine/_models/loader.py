"""Loads a model: its family, tokenizer, towers and decoder."""

from collections.abc import Callable, Mapping
from contextlib import closing
from importlib.metadata import version
from pathlib import Path
from pkgutil import resolve_name
from types import MappingProxyType
from typing import Any

import msgspec
import torch
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from engine._api.errors import StartupError
from engine._api.results import ModelInfo
from engine._api.settings import Settings
from engine._models.adapters import Adapters
from engine._models.chat_formats import ChatFormat, load_chat_formats
from engine._models.checkpoint import Checkpoint, Weights, bare_name
from engine._models.decoder import Decoder
from engine._models.families.family import Family
from engine._models.families.llama import TEXT_ONLY
from engine._models.files import naming_bad_json, read_json, warn_of_two_saves
from engine._models.generation import TokenRules, given_options, read_generation, resolve_options
from engine._models.hub import locate, locate_adapters
from engine._models.layers.pooling import Pooling, read_pooling
from engine._models.marks import Marks
from engine._models.quantised import Scheme, find_scheme, refuse_modelopt
from engine._models.templates import given_template, pair_template
from engine._models.tokenizer import Tokenizer
from engine._ops.device import DeviceOps
from engine._ops.paging import KVCacheLayout

# Where the family of each `model_type` is. Importing them all would add seconds to every start.
_FAMILIES = MappingProxyType(
    {
        **dict.fromkeys(TEXT_ONLY, "family:Family"),
        **dict.fromkeys(("idefics3", "smolvlm"), "smolvlm:SmolVlm"),
        **dict.fromkeys(("qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe"), "qwen_vl:QwenVl"),
        **dict.fromkeys(("qwen3_5", "qwen3_5_moe"), "qwen3_5:Qwen35"),
        **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text"), "qwen3_5:Qwen35Text"),
        "gemma4": "gemma4:Gemma4",
        "gemma4_text": "gemma4_text:Gemma4Text",
        "llama4": "llama4:Llama4",
        "llava": "llava:Llava",
        "phi3_v": "phi3_v:Phi3V",
        "phi4mm": "phi4_multimodal:Phi4Multimodal",
        "phi4_multimodal": "phi4_multimodal:Converted",
        "qwen2_audio": "qwen2_audio:Qwen2Audio",
    }
)
# The types that may have Pixtral's tower, and the tower that each has by default.
_TOWERS = MappingProxyType({"llava": "clip", "mistral3": "pixtral", "lighton_ocr": "pixtral"})


class Model(msgspec.Struct, frozen=True):
    info: ModelInfo  # with the checkpoint's own context, and no KV cache yet
    fingerprint: str  # of its towers
    # Larger embeddings could overflow in the decoder, and the NaN would reach shared KV blocks.
    largest_embedding: float
    family: Family
    tokenizer: Tokenizer
    decoder: Decoder | None
    layout: KVCacheLayout  # of the decoder's cache
    marks: Marks
    pooling: Pooling
    adapters: Mapping[str, str]  # the hash of each one's content, in the order of their numbers
    chat_formats: Mapping[str | None, ChatFormat]  # by adapter, with None for the model itself
    rules: TokenRules
    pair_template: str | None  # with which a text reranker writes a query and a document


def load_model(settings: Settings, ops: DeviceOps, tick: Callable[[], None]) -> Model:
    """`tick` is called before each weight, and may raise to stop the load."""
    # These fail before any weight is downloaded.
    options = given_options(settings)
    family_type, scheme = family_of(settings)
    own_template = given_template(settings, family_type.has_towers())
    folders = {} if settings.encode_only else locate_adapters(settings)
    adapters = None
    if folders:
        adapters = Adapters(folders, ops.device, bare_name, settings.language_model_only)
    if settings.encode_only and not family_type.has_towers():
        raise StartupError("encode_only: this model has no tower")
    folder = locate(settings, subfolder=family_type.subfolder)
    generation = read_generation(folder)
    with naming_bad_json(folder):
        config = family_type.read_config(folder)
        family = family_type(folder, config)
    text = config.get_text_config()
    tokenizer = Tokenizer(family.tokenizer.backend_tokenizer, family.placeholders.values())
    chat_formats = load_chat_formats(family, tokenizer, folder, folders, own_template)

    pooling = read_pooling(folder)
    if not pooling.has_head:
        text.tie_word_embeddings = True  # a stand-in, which costs no memory
    sampling: dict[str, Any] = {}
    rules = TokenRules()
    if pooling.has_head and not settings.encode_only:
        sampling, rules = resolve_options(settings, generation, options)

    warn_of_two_saves(folder)
    converted = family.converted(folder, ops, tick, settings, scheme)
    with closing(converted or Checkpoint(folder, tick, settings.encode_only, scheme)) as checkpoint:
        if settings.language_model_only:
            family.skip_towers(Weights(checkpoint, ops))
        else:
            family.load_towers(Weights(checkpoint, ops))
        decoder = None
        if not settings.encode_only:
            drafts = settings.num_speculative_tokens > 0
            weights = Weights(checkpoint, ops, settings.quantization, adapters, drafts)
            decoder = family.load_decoder(weights)
        checkpoint.expect_all_taken()
    if adapters:
        adapters.expect_all_taken()

    marks = chat_formats[None].marks
    info = ModelInfo(
        folder=str(folder.resolve()),  # for a hub model, it names the revision
        model_type=config.model_type,
        architectures=tuple(config.architectures or ()),
        vocab_size=text.vocab_size,
        max_model_len=text.max_position_embeddings,
        eos_token_ids=chat_formats[None].eos_token_ids,
        bos_token_id=family.tokenizer.bos_token_id,
        pad_token_id=family.tokenizer.pad_token_id,
        placeholder_token_ids={} if settings.language_model_only else dict(family.embedding_tokens),
        sampling=sampling,
        tool_call_format=marks.calls.format if marks.calls else None,
        tool_call_tokens=tokenizer.specials(marks.calls.tokens if marks.calls else ()),
        thinks=marks.thought is not None,
        device=ops.device.type,
        dtype=str(ops.kernels.matmul_dtype).removeprefix("torch."),
        kernels=ops.kernels.name,
        kv_cache_tokens=0,
    )
    largest = 1e4 if ops.dtype is torch.float16 else 1e15
    layout = decoder.layout if decoder else KVCacheLayout(block_bytes=0)
    return Model(
        info=info,
        fingerprint=checkpoint.tower_fingerprint(),
        largest_embedding=largest,
        family=family,
        tokenizer=tokenizer,
        decoder=decoder,
        layout=layout,
        marks=marks,
        pooling=pooling,
        adapters=adapters.keys if adapters else {},
        chat_formats=chat_formats,
        rules=rules,
        pair_template=None if family.placeholders else pair_template(family.processor),
    )


def family_of(settings: Settings) -> tuple[type[Family], Scheme | None]:
    """Return the family class and the quantisation scheme. It downloads no weight."""
    folder = locate(settings, only_config=True)
    _refuse_adapter_as_model(settings, folder)
    config = read_json(folder / "config.json")
    if not config:
        name = settings.model
        raise StartupError(f"model: {name!r} has no config.json; give the folder that has one")
    family = _family(settings, config)
    scheme = find_scheme(config)
    if scheme is None:
        refuse_modelopt(read_json(folder / "hf_quant_config.json"))
    return family, scheme


def _refuse_adapter_as_model(settings: Settings, folder: Path) -> None:
    """Refuse a folder with an adapter that `transformers` would apply, and that we would not."""
    adapter = read_json(folder / "adapter_config.json")
    name = settings.model
    if not adapter:
        return
    if not (folder / "config.json").exists():
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise StartupError(
            f"model: {name!r} is an adapter; serve {base}, and name the adapter in lora_modules"
        )
    places = {Path(place).expanduser().resolve() for place in settings.lora_modules.values()}
    if name not in settings.lora_modules.values() and folder.resolve() not in places:
        raise StartupError(
            f"model: {name!r} holds an adapter too; name it in lora_modules as well, or remove "
            "its adapter_config.json if the adapter is merged into the weights"
        )


def _family(settings: Settings, config: Mapping[str, Any]) -> type[Family]:
    name = settings.model
    kind, family = str(config.get("model_type")), None
    if kind in _FAMILIES:
        family = _imported(f"families.{_FAMILIES[str(kind)]}")
    if kind in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if not (family and family.serves(config)) or settings.model_impl != "auto":
            usual = _TOWERS.get(str(kind))
            tower = (config.get("vision_config") or {}).get("model_type", usual)
            is_pixtral = usual and tower == "pixtral"
            return _imported("general.pixtral:Pixtral" if is_pixtral else "general.family:General")
    elif family and settings.model_impl != "auto":
        raise StartupError(f"model_impl: the general family does not take {kind!r}; use auto")
    if family is None:
        raise StartupError(
            f"model: {name!r} is of type {kind!r}; the supported types are the image-text ones "
            f"of transformers {version('transformers')}, and {', '.join(sorted(_FAMILIES))}"
        )
    return family


def _imported(place: str) -> type[Family]:
    family: type[Family] = resolve_name(f"{__package__}.{place}")
    return family
