"""Loads a model's family, tokenizer, towers and decoder. The scheduler thread runs it."""

from collections.abc import Mapping, Sequence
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
from engine._models.adapter_identity import Adapter, describe_adapter
from engine._models.adapters.peft_files import read_adapter
from engine._models.adapters.store import AdapterStore
from engine._models.chat_formats import ChatFormat, ChatFormats
from engine._models.checkpoint import Checkpoint, Weights
from engine._models.conversions import refuse_original_layout
from engine._models.decoder import Decoder
from engine._models.families.family import Family, FamilySpec, Tick
from engine._models.families.llama import TEXT_ONLY
from engine._models.files import naming_bad_json, read_json, warn_of_two_saves
from engine._models.generation import (
    TokenRules,
    options_from_settings,
    read_generation,
    resolve_options,
)
from engine._models.hub import locate, locate_adapters
from engine._models.layers.pooling import Pooling, read_pooling
from engine._models.marks import Marks
from engine._models.ocr_layouts import convert_config, has_makers_layout
from engine._models.quantisation_config import find_scheme, with_modelopt
from engine._models.quantised import Scheme
from engine._models.templates import pair_template, template_from_settings
from engine._models.tokenizer import Tokenizer
from engine._ops.device import DeviceOps
from engine._ops.paging import KVCacheLayout

# This names the `FamilySpec` of each `model_type`, in `families/`. Only the one that is needed is
# imported, as importing them all would add seconds to every start.
_FAMILIES = MappingProxyType(
    {
        **dict.fromkeys(TEXT_ONLY, "llama:LLAMA"),
        "gemma4": "gemma4:GEMMA4",
        "gemma4_text": "gemma4_text:GEMMA4_TEXT",
        "idefics3": "smolvlm:SMOLVLM",
        "lfm2": "lfm2:LFM2",
        "lfm2_vl": "lfm2_vl:LFM2_VL",
        "lfm3": "lfm3:LFM3",
        "llama4": "llama4:LLAMA4",
        "llava": "llava:LLAVA",
        "phi3_v": "phi3_v:PHI3_V",
        "phi4_multimodal": "phi4_multimodal:PHI4_CONVERTED",
        "phi4mm": "phi4_multimodal:PHI4_ORIGINAL",
        "qwen2_5_vl": "qwen_vl:QWEN_VL",
        "qwen2_audio": "qwen2_audio:QWEN2_AUDIO",
        "qwen2_vl": "qwen_vl:QWEN_VL",
        "qwen3_5": "qwen3_5:QWEN3_5",
        "qwen3_5_moe": "qwen3_5:QWEN3_5",
        "qwen3_5_moe_text": "qwen3_5:QWEN3_5_TEXT",
        "qwen3_5_text": "qwen3_5:QWEN3_5_TEXT",
        "qwen3_vl": "qwen_vl:QWEN_VL",
        "qwen3_vl_moe": "qwen_vl:QWEN_VL",
        **dict.fromkeys(("qwen4", "qwen4_exp", "qwen4_moe"), "qwen4:QWEN4"),
        **dict.fromkeys(("qwen4_text", "qwen4_exp_text", "qwen4_moe_text"), "qwen4:QWEN4_TEXT"),
        "smolvlm": "smolvlm:SMOLVLM",
    }
)
_DEEPSEEK_OCR = "general.deepseek_ocr:DEEPSEEK_OCR"
# These model types may have Pixtral's tower. Each is listed with the tower that it has by default.
_DEFAULT_TOWERS = MappingProxyType(
    {"llava": "clip", "mistral3": "pixtral", "lighton_ocr": "pixtral"}
)


class Model(msgspec.Struct, frozen=True):
    """A loaded model, with all that its checkpoint says about how to serve it."""

    info: ModelInfo  # It has the checkpoint's own context length, and no KV cache yet.
    fingerprint: str  # It identifies the towers.
    # Larger embeddings could overflow in the decoder, and the NaN would reach shared KV blocks.
    largest_embedding: float
    family: Family
    subfolder: str  # The family read this folder of the checkpoint too.
    tokenizer: Tokenizer
    decoder: Decoder | None  # It is None with `encode_only`.
    layout: KVCacheLayout
    marks: Marks
    pooling: Pooling
    adapters: Sequence[Adapter]  # These are the ones in `lora_modules`.
    adapter_store: AdapterStore | None  # It is None if the model can never have an adapter.
    chat_formats: ChatFormats
    rules: TokenRules
    pair_template: str | None  # A text reranker writes a query and a document with this.

    def chat_format(self, adapter: Adapter | None) -> ChatFormat:
        """Return how a request with this adapter, or with none, writes its chat."""
        return adapter.chat_format if adapter else self.chat_formats.base


def load_model(settings: Settings, config: Mapping[str, Any], ops: DeviceOps, tick: Tick) -> Model:
    """Download and load the model whose `config` is from `read_config`.

    `tick` is called before each weight, and may raise to stop.
    """
    # These checks come first, so that they fail before any weight is downloaded.
    generation_overrides = options_from_settings(settings)
    spec, scheme = family_of(settings, config)
    template_override = template_from_settings(settings, spec.has_towers)
    adapter_folders = locate_adapters(settings)
    adapter_pairs = {
        name: read_adapter(name, adapter_folder, settings.language_model_only)
        for name, adapter_folder in adapter_folders.items()
    }
    if settings.encode_only and not spec.has_towers:
        raise StartupError("encode_only: this model has no tower")

    folder = locate(settings, subfolder=spec.subfolder)
    generation_config = read_generation(folder)
    with naming_bad_json(folder):
        family = spec.build(folder, settings)
    tokenizer = Tokenizer(family.tokenizer.backend_tokenizer, family.placeholders.values())
    chat_formats = ChatFormats(family, tokenizer, folder, template_override)
    adapter_formats = {
        name: chat_formats.read_for_adapter(name, adapter_folder)
        for name, adapter_folder in adapter_folders.items()
    }

    pooling = read_pooling(folder)
    if not pooling.has_head:
        # The embedding table stands in for the missing head, which costs no memory.
        family.config.get_text_config().tie_word_embeddings = True
    sampling_defaults: dict[str, Any] = {}
    rules = TokenRules()
    if pooling.has_head and not settings.encode_only:
        sampling_defaults, rules = resolve_options(
            settings, generation_config, generation_overrides
        )

    warn_of_two_saves(folder)
    if family.open_checkpoint:
        checkpoint = family.open_checkpoint(ops, tick, scheme)
    else:
        checkpoint = Checkpoint(folder, tick, settings.encode_only, scheme)
    adapter_store = None
    if adapter_folders or settings.allow_runtime_lora:
        adapter_store = AdapterStore(settings, ops, checkpoint.name_of, checkpoint.is_decoders)
    with closing(checkpoint):
        decoder = _load_weights(family, checkpoint, adapter_store, settings, ops)

    adapters = []
    for number, name in enumerate(adapter_folders, start=1):
        assert adapter_store is not None
        tick()
        adapter_weights = adapter_store.match(name, adapter_pairs.pop(name))
        adapter_store.add(number, adapter_weights)
        adapters.append(describe_adapter(name, number, adapter_weights, adapter_formats[name]))

    return Model(
        info=_describe(folder, chat_formats.base, tokenizer, sampling_defaults, settings, ops),
        fingerprint=checkpoint.tower_fingerprint(),
        largest_embedding=1e4 if ops.dtype is torch.float16 else 1e15,
        family=family,
        subfolder=spec.subfolder,
        tokenizer=tokenizer,
        decoder=decoder,
        layout=decoder.layout if decoder else KVCacheLayout(block_bytes=0),
        marks=chat_formats.base.marks,
        pooling=pooling,
        adapters=adapters,
        adapter_store=adapter_store,
        chat_formats=chat_formats,
        rules=rules,
        pair_template=None if family.placeholders else pair_template(family.hf_processor),
    )


def _load_weights(
    family: Family,
    checkpoint: Checkpoint,
    adapters: AdapterStore | None,
    settings: Settings,
    ops: DeviceOps,
) -> Decoder | None:
    """Load the family's encoder, and return its decoder. Refuse any weight that neither takes."""
    if settings.language_model_only:
        checkpoint.skip_towers()
    elif family.encoder:
        family.encoder.load(Weights(checkpoint, ops, adapters=adapters, is_tower=True))
    decoder = None
    if not settings.encode_only:
        weights = Weights(
            checkpoint,
            ops,
            quantization=settings.quantization,
            adapters=adapters,
            drafts=settings.num_speculative_tokens > 0,
        )
        decoder = family.load_decoder(weights, family.config)
    checkpoint.expect_all_taken()
    return decoder


def _describe(
    folder: Path,
    chat_format: ChatFormat,
    tokenizer: Tokenizer,
    sampling_defaults: dict[str, Any],
    settings: Settings,
    ops: DeviceOps,
) -> ModelInfo:
    """Return the public description of a model whose weights are loaded."""
    family = chat_format.family
    calls = chat_format.marks.calls
    text_config = family.config.get_text_config()
    return ModelInfo(
        folder=str(folder.resolve()),  # For a model from the hub, this names the revision.
        model_type=family.config.model_type,
        architectures=tuple(family.config.architectures or ()),
        vocab_size=text_config.vocab_size,
        max_model_len=text_config.max_position_embeddings,
        eos_token_ids=chat_format.eos_token_ids,
        bos_token_id=family.tokenizer.bos_token_id,
        pad_token_id=family.tokenizer.pad_token_id,
        placeholder_token_ids={} if settings.language_model_only else family.embedding_tokens,
        sampling=sampling_defaults,
        tool_call_format=calls.format if calls else None,
        tool_call_tokens=tokenizer.specials(calls.tokens if calls else ()),
        thinks=chat_format.marks.thought is not None,
        device=ops.device.type,
        dtype=str(ops.kernels.matmul_dtype).removeprefix("torch."),
        kernels=ops.kernels.name,
        kv_cache_tokens=0,
    )


def read_config(settings: Settings) -> dict[str, Any]:
    """Return the content of the model's `config.json`, with its scheme. Download no weight."""
    folder = locate(settings, only_config=True)
    _refuse_adapter_as_model(settings, folder)
    config = read_json(folder / "config.json")
    if not config:
        name = settings.model
        raise StartupError(f"model: {name!r} has no config.json; give the folder that has one")
    config = with_modelopt(config, read_json(folder / "hf_quant_config.json"))
    find_scheme(config)  # This refuses a scheme that is not supported.
    return config


def family_of(settings: Settings, config: Mapping[str, Any]) -> tuple[FamilySpec, Scheme | None]:
    """Return the spec of the model's family and its quantisation scheme."""
    return _choose_family(settings, config), find_scheme(config)


def prefers_bf16(settings: Settings, config: Mapping[str, Any]) -> bool:
    """Return whether the model was made in bf16, or is quantised.

    Either section may say so. SmolVLM2's files hold bf16 values in fp32, and only its text config
    tells. Older files name the field `torch_dtype`.
    """
    if settings.quantization or find_scheme(config):
        return True
    sections = (config, config.get("text_config") or {})
    dtypes = [section.get("dtype") or section.get("torch_dtype") for section in sections]
    return "bfloat16" in dtypes


def _refuse_adapter_as_model(settings: Settings, folder: Path) -> None:
    """Refuse a folder with an adapter that `transformers` would apply, and that we would not."""
    adapter_config = read_json(folder / "adapter_config.json")
    if not adapter_config:
        return
    name = settings.model
    if not (folder / "config.json").exists():
        base = adapter_config.get("base_model_name_or_path") or "its base model"
        raise StartupError(
            f"model: {name!r} is an adapter; serve {base}, and name the adapter in lora_modules"
        )
    adapter_sources = settings.lora_modules.values()
    adapter_folders = {Path(source).expanduser().resolve() for source in adapter_sources}
    if name not in adapter_sources and folder.resolve() not in adapter_folders:
        raise StartupError(
            f"model: {name!r} holds an adapter too; name it in lora_modules as well, or remove "
            "its adapter_config.json if the adapter is merged into the weights"
        )


def _choose_family(settings: Settings, config: Mapping[str, Any]) -> FamilySpec:
    """Return the model type's own family if it serves this config, or else the general family."""
    model_type = str(config.get("model_type"))
    refuse_original_layout(settings.model, config)
    if has_makers_layout(config):
        convert_config(config)  # This refuses DeepSeek-VL2 before its weights are downloaded.
        return _import_spec(_DEEPSEEK_OCR)
    spec = None
    if model_type in _FAMILIES:
        spec = _import_spec(f"families.{_FAMILIES[model_type]}")
    wants_general = settings.model_impl != "auto"

    if model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES:
        if spec and spec.serves(config) and not wants_general:
            return spec
        if _has_pixtrals_tower(model_type, config):
            return _import_spec("general.pixtral:PIXTRAL")
        if model_type in ("deepseek_ocr2", "unlimited_ocr"):
            return _import_spec(_DEEPSEEK_OCR)
        return _import_spec("general.family:GENERAL")

    if spec is None:
        raise StartupError(
            f"model: {settings.model!r} is of type {model_type!r}; the supported types are the "
            f"image-text ones of transformers {version('transformers')}, and "
            f"{', '.join(sorted(_FAMILIES))}"
        )
    if wants_general:
        raise StartupError(f"model_impl: the general family does not take {model_type!r}; use auto")
    return spec


def _has_pixtrals_tower(model_type: str, config: Mapping[str, Any]) -> bool:
    if model_type not in _DEFAULT_TOWERS:
        return False
    vision_config = config.get("vision_config") or {}
    return bool(vision_config.get("model_type", _DEFAULT_TOWERS[model_type]) == "pixtral")


def _import_spec(path: str) -> FamilySpec:
    spec: FamilySpec = resolve_name(f"{__package__}.{path}")
    return spec
